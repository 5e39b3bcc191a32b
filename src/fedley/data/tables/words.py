"""Columns read as words: labels, sites and categories."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedley.core.errors import Refused, some_of
from fedley.data.tables.table import Table, is_numeric, tidy

_TYPOGRAPHY = str.maketrans("‘’“”–—−", "''\"\"---")  # noqa: RUF001


@dataclass(frozen=True)
class Words:
    """For each row an index into `texts`, where an empty cell is the empty text."""

    codes: NDArray[np.int64]
    texts: list[str]
    #: For the user, if different spellings were taken for one word.
    notes: list[str]


def word_key(text: str) -> str:
    """What all spellings of a word share."""
    key = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    if whole := re.fullmatch(r"(-?\d+)\.0+", key):
        return whole[1]
    # Case can be all that tells short codes apart, as with the letters a and A or the genotypes Bb and BB.
    word = key.casefold().removesuffix(".")
    return word if sum(map(str.isalpha, word)) > 2 or word in ("no", "ok", "ja") else key


def read_words(table: Table, column: str) -> Words:
    """Spellings of one word, such as Yes, yes and "yes.", all become the commonest of them."""
    cells = table.columns[column]
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    try:
        encoded = cells.cast(pa.large_string()).fill_null("").combine_chunks().dictionary_encode()
    except pa.ArrowException:
        raise Refused(f"Column {column!r} holds {cells.type}, not a word or number a row. Use another.") from None
    codes, texts = encoded.indices.to_numpy().astype(np.int64), encoded.dictionary.to_pylist()
    if is_numeric(cells.type) or column in table.declared_classes:
        return Words(codes, texts, [])

    texts = [tidy(text) for text in texts]
    keys = [word_key(text) for text in texts]
    spellings: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for key, text, count in zip(keys, texts, np.bincount(codes).tolist(), strict=True):
        spellings[key][text] += count
    usual = {key: max(counts, key=counts.__getitem__) for key, counts in spellings.items()}
    merged = [f"{text!r} as {usual[key]!r}" for key in usual for text in spellings[key] if text != usual[key]]
    index_of = {key: index for index, key in enumerate(usual)}
    return Words(
        np.array([index_of[key] for key in keys], np.int64)[codes],
        list(usual.values()),
        [f"In {column!r}, read {some_of(merged, 3)}."] if merged else [],
    )
