"""Texts as a padded array of token ids, in training and at prediction."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.data import limits
from fedley.data.assembly import reassemble
from fedley.data.backbones.tokenizer import Tokenizer, find_tokenizer
from fedley.data.dataset import Dataset
from fedley.data.text.vocabulary import UNKNOWN, learn_vocabulary, vocabulary_ids

USUAL_LENGTH = 128
#: Shorter, since each token passes through the whole pretrained model in every step.
USUAL_FINE_TUNING_LENGTH = 64


def with_tokens(dataset: Dataset, model: str | None, length: int | None) -> Dataset:
    """`model` is the pretrained model whose tokenizer is used. Without one, the training texts give a vocabulary."""
    window, texts, pretrained = dataset.encoding["text"].get("window"), texts_of(dataset), None
    if model is None:
        tokenizer = learn_vocabulary(texts[: len(dataset.train)], length or window or USUAL_LENGTH, bool(window))
        source = f"a vocabulary of {len(tokenizer['tokens']):,} {tokenizer['unit']}s from the training texts"
    else:
        pretrained, name, revision = find_tokenizer(model)
        length = length or min(USUAL_FINE_TUNING_LENGTH, pretrained.limit)
        tokenizer = {"length": length, "padding": pretrained.padding, "size": pretrained.size}
        tokenizer |= {"model": name, "revision": revision}
        source = f"the tokenizer of {Path(name).name if Path(name).is_absolute() else name}"
    shape = {"shape": [tokenizer["length"]], "dtype": "int32", "range": [0, tokenizer["size"] - 1]}
    encoding = dataset.encoding | shape | {"tokenizer": tokenizer}
    ids, notes = token_ids(texts, encoding, pretrained)
    return with_inputs(dataset, ids, encoding, [f"Texts become token ids by {source}.", *notes])


def token_ids(
    texts: Sequence[str], encoding: dict[str, Any], pretrained: Tokenizer | None = None
) -> tuple[NDArray[np.int32], list[str]]:
    """By the tokenizer that `encoding` describes, which is `pretrained` if that is loaded already. Also any notes."""
    tokenizer = encoding["tokenizer"]
    length = tokenizer["length"]
    limits.check_input_bytes(4 * len(texts) * length, "The token ids", "Use fewer texts, or a lower --text-length.")
    if "model" not in tokenizer:
        ids, notes = _padded(vocabulary_ids(texts, tokenizer), len(texts), length, tokenizer["padding"])
        if 2 * np.count_nonzero(ids == UNKNOWN) > np.count_nonzero(ids):
            notes.append(f"Most {tokenizer['unit']}s of these texts are not in the vocabulary, so expect poor results.")
        return ids, notes
    pretrained = pretrained or find_tokenizer(tokenizer["model"], tokenizer["revision"])[0]
    return _padded(
        pretrained.ids(texts, length, "window" in encoding["text"]), len(texts), length, tokenizer["padding"]
    )


def _padded(
    rows: Iterable[tuple[list[int], bool]], count: int, length: int, padding: int
) -> tuple[NDArray[np.int32], list[str]]:
    """`rows` are each text's ids, and whether it was cut."""
    inputs, cut = np.full((count, length), padding, np.int32), 0
    for row, (ids, was_cut) in zip(inputs, rows, strict=True):
        row[: len(ids)] = ids
        cut += was_cut
    return inputs, cut_notes(cut, count, length)


def cut_notes(cut: int, count: int, length: int) -> list[str]:
    return [f"Texts that are cut to {length:,} tokens, the text_length: {cut:,} of {count:,}."] if cut else []


def texts_of(dataset: Dataset) -> list[str]:
    """Those for training, then those for testing."""
    return [text for split in (dataset.train, dataset.test) for text in split.texts or ()]


def with_inputs(
    dataset: Dataset, inputs: NDArray[Any], encoding: dict[str, Any], notes: Sequence[str], **changes: Any
) -> Dataset:
    """`inputs`, in the order of `texts_of`, replace the texts."""
    parts = zip((dataset.train, dataset.test), np.split(inputs, [len(dataset.train)]), strict=True)
    train, test = (replace(split, inputs=own, texts=None) for split, own in parts)
    return reassemble(dataset, train, test, encoding=encoding, notes=(*dataset.notes, *notes), **changes)
