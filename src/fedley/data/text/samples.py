"""From texts and their labels to a data set, whose texts are yet to become inputs."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused
from fedley.core.text import counted
from fedley.data.assembly import assemble_splits, split_of
from fedley.data.dataset import Dataset
from fedley.data.division import Division
from fedley.data.packed_texts import Texts


def cleaned(text: str) -> str:
    """Without what depends on where it was saved: line endings, invisible marks, and how accents are stored."""
    text = re.sub("[\0\u200b\ufeff]", "", unicodedata.normalize("NFC", text))
    return re.sub(r"\r\n?", "\n", text).replace("\xa0", " ")


def with_text(texts: Sequence[str], rows: NDArray[np.int64], name: str, notes: list[str]) -> NDArray[np.int64]:
    """Those of `rows` whose text is not empty."""
    kept = rows[[bool(texts[row].strip()) for row in rows.tolist()]]
    if not len(kept):
        raise Refused(f"Every text in {name} is empty. Check that it is the right data.")
    if empty := len(rows) - len(kept):
        notes.append(f"Left out {counted(empty, 'sample')} with no text.")
    return kept


def assemble_texts(
    name: str, texts: Sequence[str], division: Division, notes: Iterable[str], encoding: dict[str, Any]
) -> Dataset:
    """`encoding["text"]` says where the texts were, so that new ones are found likewise."""
    hashes = b"".join(hashlib.blake2b(text.strip().encode(errors="replace"), digest_size=8).digest() for text in texts)
    inputs = np.frombuffer(hashes, np.uint8).reshape(-1, 8)
    train, test = (
        split_of(division, rows, inputs[rows], texts=Texts.of(texts[row] for row in rows.tolist()))
        for rows in division.rows
    )
    return assemble_splits(name, train, test, division, notes, encoding, "each a text")
