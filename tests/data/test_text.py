import hashlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import fedley
from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused
from fedley.data import load_dataset, named
from fedley.data.new_data import read_new_data
from fedley.data.reading import read_rows
from fedley.data.sources import Sources
from fedley.models import find_model

TRAIN, TEST = ["Good, good film", "bad film", "so bad", "good"], ["good zebra zebra", "bad"]
SPLITS = TRAIN * 3, ["up", "down", "down", "up"] * 3, TEST, ["up", "down"]
REVIEWS = [f"{'good' if row % 2 else 'bad'} film, they say, number {row}" for row in range(40)]
MOODS = ["up" if row % 2 else "down" for row in range(40)]
TABLE = pd.DataFrame({"review": REVIEWS, "label": MOODS})


def test_the_vocabulary_is_of_words_in_five_training_texts(load):
    data = load(SPLITS, text_length=4)
    assert list(data.preprocessor.words) == ["bad", "film", "good"]
    assert data.train.inputs[:4].tolist() == [[4, 1, 4, 3], [2, 3, 0, 0], [1, 2, 0, 0], [4, 0, 0, 0]]
    assert data.test.inputs.tolist() == [[4, 1, 1, 0], [2, 0, 0, 0]]
    assert (data.preprocessor.padding, data.preprocessor.vocabulary) == (0, 5)
    assert not any("cut" in note for note in data.notes)


def test_the_length_holds_the_longest_training_text_as_far_as_the_model_allows(load, tiny_bert, tmp_path):
    long = [f"{'a b ' * 70}{'cd'[row % 2]}" for row in range(20)], [0, 1] * 10
    data = load(long)
    assert data.input_shape == (256,)
    assert len(set(data.train.inputs[:, 140].tolist())) == 2
    assert load_dataset(DataSettings(), long, model=str(tiny_bert)).input_shape == (16,)
    config = (larger := shutil.copytree(tiny_bert, tmp_path / "larger")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 512}))
    assert load_dataset(DataSettings(), long, model=str(larger)).input_shape == (256,)


def test_long_texts_are_cut_with_a_note(load):
    data = load(SPLITS, text_length=3)
    assert "Texts that are cut to 3 tokens, the text_length: 3 of 14." in data.notes
    found = read_new_data(["bad good bad good", ""], data.preprocessor)
    assert found.inputs.tolist() == [[2, 3, 2], [0, 0, 0]]
    assert "1 of 2" in found.notes[1]
    assert found.notes[0].endswith("mean nothing: 2.")


def test_a_pretrained_model_brings_its_tokenizer(tiny_bert):
    given = (["a b", "c d e f", "A zebra", "b"], [0, 1, 0, 1], ["h", "g"], [0, 1])
    data = load_dataset(DataSettings(text_length=5), given, model=f"hf:{tiny_bert}")
    assert data.train.inputs.tolist() == [[1, 4, 5, 2, 3], [1, 6, 7, 8, 2], [1, 4, 0, 2, 3], [1, 5, 2, 3, 3]]
    assert (data.preprocessor.padding, data.preprocessor.vocabulary) == (3, 13)
    assert data.notes[-1].endswith("1 of 6.")
    assert read_new_data(["h", "[PAD]"], data.preprocessor).inputs.tolist() == [[1, 11, 2, 3, 3], [1, 0, 0, 0, 2]]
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
    assert {"Text: review.", "Left out: stars (beside the inputs)."} <= set(data.notes)
    expected = read_new_data(REVIEWS, clean.preprocessor).inputs
    for new in (path, TABLE, write(TABLE.rename(columns={"review": "words"}).to_csv(index=False), "new.csv")):
        np.testing.assert_array_equal(read_new_data(new, data.preprocessor).inputs, expected)


def test_free_text_is_pointed_out(load):
    with pytest.raises(Refused, match=r"give --text-column review.$"):
        load(TABLE)
    assert "To learn from the text instead, give --text-column review." in load(TABLE.assign(x=[1, 2] * 20)).notes


def test_words_of_other_scripts(load):
    text = "It\u2019s नमस्ते 好看 CAFE\u0301!"
    data = load(([text] * 6, [0, 1] * 3, ["x"], [0]))
    assert set(data.preprocessor.words) == {"it", "'", "s", "नमस्ते", "好", "看", "café", "!"}


def test_typography_has_no_bearing(load):
    plain, typeset = (
        '"It\'s so -- well... 1-2" is it',
        "\u201cIt\u2019s\xa0so \u2014 we\u200bll\u2026 1\u20132\u201d is it",
    )
    data = load(([plain, typeset] * 3, [0, 1] * 3, ["x"], [0]))
    assert data.train.inputs[0].tolist() == data.train.inputs[1].tolist()
    assert 1 not in data.train.inputs


def test_columns_are_joined_and_empty_texts_left_out(load):
    table = TABLE.assign(title="news")
    table.loc[0, ["title", "review"]] = None, " "
    data = load(table, text_column=["title", "review"])
    assert "Left out 1 sample with no text." in data.notes
    assert data.digest == load(([f"news {review}" for review in REVIEWS[1:]], MOODS[1:])).digest


def test_quotation_marks_in_a_file_with_tabs_are_text(load, write):
    reviews = ['"Good" film, they say', 'a 7" film', '"bad, bad', *REVIEWS[3:]]
    path = write("".join(f"{mood}\t{review}\n" for mood, review in zip(MOODS, reviews, strict=True)), "moods.txt")
    data = load(path, label="c1", text_column="c2")
    assert data.digest == load((reviews, MOODS)).digest
    expected = read_new_data(reviews, data.preprocessor).inputs
    for new in (path, write("\r\n".join(reviews), "lines.txt")):
        np.testing.assert_array_equal(read_new_data(new, data.preprocessor).inputs, expected)


def test_other_targets_sites_and_test_data(load, write):
    table = TABLE.assign(stars=np.arange(40) / 8, a=[0, 1] * 20, b=[0, 0, 1, 1] * 10)
    assert load(table, text_column="review", label="stars").target.name == "regression"
    assert load(table, text_column="review", label="a,b").train.targets.shape == (32, 2)
    assert load({"north": (REVIEWS, MOODS), "south": SPLITS[:2]}).sites == ("north", "south")
    test = write("label,review\nup,zebra zebra good\n", "new.csv")
    data = load(write(TABLE.to_csv(index=False)), text_column="review", test_data=str(test), text_length=3)
    assert (len(data.train), data.test.inputs[0, :2].tolist()) == (40, [1, 1])


def test_fewer_classes_give_their_own_vocabulary(load):
    data = load(([f"w{row % 4} {row}" for row in range(40)], np.arange(40) % 4), classes=2)
    assert sorted(data.preprocessor.words) == [f"w{name}" for name in data.classes]


def test_a_folder_for_each_class(load, write, tmp_path):
    for row, (review, mood) in enumerate(zip(REVIEWS, MOODS, strict=True)):
        saved = f"{review}\r\n".encode(("utf-8", "utf-8-sig", "utf-16")[row % 3])
        write(saved, f"films/{'test' if row >= 30 else 'train'}/{mood}/notes {row}{'.txt' * (row > 1)}")
    write("About these files", "films/LICENSE")
    expected = load(
        (REVIEWS[:30:2] + REVIEWS[1:30:2], sorted(MOODS[:30]), REVIEWS[30::2] + REVIEWS[31::2], sorted(MOODS[30:]))
    )
    data = load(tmp_path / "films")
    assert data.digest == expected.digest == load(shutil.make_archive(tmp_path / "z", "zip", tmp_path, "films")).digest
    found = read_new_data(tmp_path / "films" / "test", data.preprocessor)
    assert (found.names[0], found.inputs.tolist()) == ("down/notes 30.txt", data.test.inputs.tolist())

    for site in ("north", "south"):
        shutil.copytree(tmp_path / "films" / "train", tmp_path / "sites" / site)
    assert load(tmp_path / "sites", sites=True).sites == ("north", "south")


def test_tables_in_folders_that_end_in_txt_stay_tables(load, write, tmp_path):
    for number in range(8):
        write("x,label\n1,a\n2,b\n", f"years/{2020 + number % 2}/{number}.txt")
    assert load(tmp_path / "years").input_shape == (1,)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (TABLE, {"text_column": "label"}, "also the label"),
        (TABLE.assign(n=1), {"text_column": "n"}, "holds int64, not text"),
        (TABLE.assign(again=REVIEWS), {"inputs": "text"}, "Name the column of texts"),
        (TABLE.assign(x=[1, 2] * 20), {"text_length": 9}, "--text-length is for texts"),
        (([*REVIEWS[1:], 5], MOODS), {}, r"x\[39\] is of type int"),
        (([""] * 40, MOODS), {}, "Every text"),
        (([*map(str, range(40))], MOODS), {}, "No word occurs in 5 training texts"),
        (SPLITS, {"rotations": 2}, "--rotations is for pictures"),
        (SPLITS, {"inputs": "tokens"}, "holds texts"),
    ],
)
def test_what_cannot_be_read_is_refused(load, data, settings, message):
    with pytest.raises(Refused, match=message):
        load(data, **settings)


def test_padding_has_no_bearing_on_the_lstm():
    padded, plain = (find_model("lstm", vocabulary=6, padding=padding)((5,), 2) for padding in (0, None))
    plain.load_state_dict(padded.state_dict())
    expected = torch.cat([plain(torch.tensor([ids])) for ids in ([3, 4], [5, 1, 2, 2])])
    torch.testing.assert_close(padded(torch.tensor([[3, 4, 0, 0, 0], [5, 1, 2, 2, 0]])), expected)


def test_a_run_predicts_on_raw_text(tmp_path, write):
    given = {"data": TABLE, "text_column": "review", "clients": 2, "alpha": "iid", "workers": 1, "out": tmp_path / "a"}
    with pytest.raises(Refused, match=r"token ids cannot be blended.*--backbone"):
        fedley.run(**given, method="fedeas")
    with pytest.raises(Refused, match="mlp takes no token ids"):
        fedley.run(**given, model="mlp")
    proxy = write(TABLE.assign(review="so " + TABLE["review"]).to_csv(index=False))
    run = fedley.run(**given, method="fedlbw", proxy_data=proxy, rounds=3, batch_size=4)
    assert run.config["model"] == "lstm"
    assert fedley.load(run).predict(["Good film, they say", "bad film, they say"]).labels == ("up", "down")


def test_shakespeare_is_tested_on_what_each_speaker_says_last(load, server, monkeypatch):
    # Each speaker's first four fifths are in lower case, and no two places are alike.
    rng, speeches = np.random.default_rng(0), []
    said = {name: ["".join(rng.choice([*"abc"], 99)) for _ in range(20)] for name in ("ANNE", "First Lord")}
    for lines in said.values():
        lines[16:] = [f"{line[:-19].upper()}{line[-19:]}" for line in lines[16:]]
    for turn in range(20):
        speeches += [f"{name}:\n{lines[turn]}\n" for name, lines in said.items()]
    body = "\n".join([*speeches, "Page:\nAy.\n"]).encode()
    server.bodies = {"/input.txt": [body]}
    monkeypatch.setattr(named, "SYSTEM_FOLDERS", ())
    local = {"mirrors": (f"{server.url}/",), "files": {"input.txt": f"sha256:{hashlib.sha256(body).hexdigest()}"}}
    monkeypatch.setitem(named._NAMED, "shakespeare", replace(named._NAMED["shakespeare"], **local))

    data = load("shakespeare")
    assert data.sites == ("ANNE", "First Lord")
    assert "Left out 1 speaker with under 2,000 characters." in data.notes
    settings, anne = DataSettings(data="shakespeare"), "\n".join(said["ANNE"]) + "\n"
    rows = read_rows(Sources.of(settings), settings)
    for tested, part in ((False, anne[:1600]), (True, anne[1600:])):
        own, starts = (rows.is_test == tested) & (rows.sites.codes == 0), range(0, len(part) - 40, 20)
        assert rows.inputs[own].tolist() == [part[start : start + 40] for start in starts]
        assert [rows.target.outputs[label] for label in rows.labels[own]] == [part[start + 40] for start in starts]

    np.testing.assert_array_equal(read_new_data("shakespeare", data.preprocessor).inputs, data.test.inputs)
    ids = [2 + list(data.preprocessor.words).index(character) for character in "ab\n"]
    assert read_new_data(["c" * 90 + "ab\n"], data.preprocessor).inputs[0, -3:].tolist() == ids
    assert load("shakespeare", sites=False).sites is None


@pytest.mark.slow
def test_the_real_shakespeare(load, shared_data):
    data = load("shakespeare")
    assert (len(data.sites), len(data.train), len(data.test), data.warnings) == (99, 36_542, 9_025, ())
    assert data.classes[np.bincount(data.train.labels).argmax()] == "space"
