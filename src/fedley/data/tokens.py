"""Texts as a padded array of token ids, by a pretrained model's tokenizer or by a vocabulary of the training texts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused
from fedley.core.sums import FEWEST, Sums
from fedley.data import limits
from fedley.data.backbones.tokenizer import Tokenizer, find_tokenizer
from fedley.data.schema import Schema
from fedley.data.text.vocabulary import MOST_WORDS, PADDING, UNKNOWN, cut_notes, split_text

#: The length leaves room for new texts of this many tokens, with a vocabulary and with a model's tokenizer.
LEAST_LENGTH, LEAST_MODEL_LENGTH = 128, 64
MOST_LENGTH = 8192


def text_counts(
    texts: Sequence[str], owners: NDArray[np.int64], schema: Schema, persons: NDArray[np.int64] | None
) -> Sums:
    """How many texts need each length, as a power of two, and how many have each word that is not rare.

    Given whose each text is, a word that few `persons` use is rare too, since it may be a name.
    """
    most = schema.text_length or _length_range(schema)[1]
    lengths, rows = Counter[int](), defaultdict[int, Counter[str]](Counter)
    used = defaultdict[int, set[str]](set)
    if not schema.tokenizer:
        for at, (text, owner) in enumerate(zip(texts, owners.tolist(), strict=True)):
            words = split_text(text, bool(schema.window), most)[:most]
            lengths[len(words)] += 1
            rows[owner].update(set(words))
            if persons is not None:
                used[persons[at]].update(words)
    elif not schema.text_length:
        lengths.update(len(ids) for ids, _ in _ids(texts, schema, most, ()))
    needed, common = Counter[str](), Counter[str]()
    for length, count in lengths.items():
        needed[str(1 << (length - 1).bit_length())] += count
    users = Counter(word for own in used.values() for word in own)
    for own in rows.values():
        common.update({word: count for word, count in own.items() if users.get(word, count) >= FEWEST})
    return {"lengths": needed, "words": common}


def length_and_words(schema: Schema, totals: Sums) -> tuple[int, tuple[str, ...]]:
    """A length that holds every training text, as far as the model allows, and the commonest words."""
    (least, most), counts = _length_range(schema), totals["words"]
    words = tuple(sorted(counts, key=lambda word: (-counts[word], word))[:MOST_WORDS])
    if not (words or schema.tokenizer):
        raise Refused(
            f"No word occurs in {FEWEST} training texts of one site, so a vocabulary has nothing to learn from. Check "
            "that they are texts, or give a pretrained --backbone."
        )
    return schema.text_length or min(most, max([least, *map(int, totals["lengths"])])), words


def _length_range(schema: Schema) -> tuple[int, int]:
    if schema.tokenizer:
        return LEAST_MODEL_LENGTH, min(MOST_LENGTH, schema.tokenizer.limit)
    return schema.window or LEAST_LENGTH, schema.window or MOST_LENGTH


def token_ids(
    texts: Sequence[str], schema: Schema, length: int, words: Sequence[str], notes: list[str]
) -> NDArray[np.int32]:
    limits.check_input_bytes(4 * len(texts) * length, "The token ids", "Use fewer texts, or a lower --text-length.")
    inputs, cut = np.full((len(texts), length), schema.tokenizer.padding if schema.tokenizer else PADDING, np.int32), 0
    for row, (ids, was_cut) in zip(inputs, _ids(texts, schema, length, words), strict=True):
        row[: len(ids)] = ids
        cut += was_cut
    notes += cut_notes(cut, len(texts), length)
    if not schema.tokenizer and 2 * np.count_nonzero(inputs == UNKNOWN) > np.count_nonzero(inputs):
        unit = "character" if schema.window else "word"
        notes.append(f"Most {unit}s of these texts are not in the vocabulary, so expect poor results.")
    return inputs


def tokenizer_of(schema: Schema) -> Tokenizer:
    assert schema.tokenizer is not None
    return find_tokenizer(schema.tokenizer.model, schema.tokenizer.revision, schema.generates)[0]


def _ids(texts: Sequence[Any], schema: Schema, length: int, words: Sequence[str]) -> Iterator[tuple[list[int], bool]]:
    """Each text's ids, and whether it was cut."""
    if schema.tokenizer:
        (own := tokenizer_of(schema)).check_length(length)
        if schema.generates:
            yield from (own.chat.ids(conversation, length) for conversation in texts)
        else:
            yield from own.ids(texts, length, bool(schema.window))
        return
    id_of = {word: index for index, word in enumerate(words, 2)}
    for text in texts:
        found = split_text(text, bool(schema.window), length)
        yield [id_of.get(word, UNKNOWN) for word in found[:length]], len(found) > length
