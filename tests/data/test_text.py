import numpy as np
import pandas as pd
import pytest

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused
from fedley.data import load_dataset, read_unlabelled
from fedley.data.dataset import padding_of, vocabulary_of

TRAIN, TEST = ["Good, good film", "bad film", "so bad", "good"], ["good zebra zebra", "bad"]
SPLITS = TRAIN, ["up", "down", "down", "up"], TEST, ["up", "down"]
REVIEWS = [f"{'good' if row % 2 else 'bad'} film, they say, number {row}" for row in range(40)]
MOODS = ["up" if row % 2 else "down" for row in range(40)]
TABLE = pd.DataFrame({"review": REVIEWS, "label": MOODS})


def test_the_vocabulary_is_of_words_that_recur_in_training(load):
    data = load(SPLITS, text_length=4)
    assert data.encoding["tokenizer"]["tokens"] == ["good", "bad", "film"]
    assert data.train.inputs.tolist() == [[2, 1, 2, 4], [3, 4, 0, 0], [1, 3, 0, 0], [2, 0, 0, 0]]
    assert data.test.inputs.tolist() == [[2, 1, 1, 0], [3, 0, 0, 0]]
    assert (padding_of(data.encoding), vocabulary_of(data.encoding)) == (0, 5)
    assert not any("cut" in note for note in data.notes)


def test_long_texts_are_cut_with_a_note(load):
    data = load(SPLITS, text_length=3)
    assert "Texts that are cut to 3 tokens, the text_length: 1 of 6." in data.notes
    found = read_unlabelled(["bad good bad good", ""], data.encoding)
    assert found.inputs.tolist() == [[3, 2, 3], [0, 0, 0]]
    assert "1 of 2" in found.notes[0]
    assert found.notes[1].endswith("mean nothing: 2.")


def test_a_pretrained_model_brings_its_tokenizer(tiny_bert):
    given = (["a b", "c d e f", "A zebra", "b"], [0, 1, 0, 1], ["h", "g"], [0, 1])
    data = load_dataset(DataSettings(text_length=5), given, model=f"hf:{tiny_bert}")
    assert data.train.inputs.tolist() == [[1, 4, 5, 2, 3], [1, 6, 7, 8, 2], [1, 4, 0, 2, 3], [1, 5, 2, 3, 3]]
    assert (padding_of(data.encoding), vocabulary_of(data.encoding)) == (3, 13)
    assert data.notes[-1].endswith("1 of 6.")
    assert read_unlabelled(["h", "[PAD]"], data.encoding).inputs.tolist() == [[1, 11, 2, 3, 3], [1, 0, 0, 0, 2]]
    with pytest.raises(Refused, match="takes from 3 to 16 tokens"):
        load_dataset(DataSettings(text_length=17), given, model=str(tiny_bert))


def test_every_form_of_a_table_gives_the_same_data(load, write):
    clean = load((REVIEWS, MOODS))
    assert load((TABLE["review"], TABLE["label"])).digest == clean.digest
    assert load(TABLE, inputs="text").digest == clean.digest
    path = write(TABLE.assign(stars=3).to_csv(index=False, sep=";"))
    for _ in ("decoded", "cached"):
        data = load(path, text_column="Review")
        assert data.digest == clean.digest
    assert "Text: review. Left out: stars." in data.notes
    expected = read_unlabelled(REVIEWS, clean.encoding).inputs
    for new in (path, TABLE, write(TABLE.rename(columns={"review": "words"}).to_csv(index=False), "new.csv")):
        np.testing.assert_array_equal(read_unlabelled(new, data.encoding).inputs, expected)


def test_free_text_is_pointed_out(load):
    with pytest.raises(Refused, match=r"give --text-column review.$"):
        load(TABLE)
    assert "To learn from the text instead, give --text-column review." in load(TABLE.assign(x=[1, 2] * 20)).notes
