"""Samples that occur more than once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.data.rows import Features, Inputs, Rows
from fedley.streams.by_site import scrambled
from fedley.streams.strata import Indices

#: Samples with more values than this are never equal by chance.
_NARROW = 64
#: Equal samples are copies if chance would give fewer like them than this.
_BY_CHANCE = 0.1
#: A site with fewer different samples than this has equal ones by nature.
_FEWEST_DIFFERENT = 20


def first_copies(rows: Rows) -> Indices:
    """For each row, the first row of its site of which it is a copy, or else itself.

    A table of a few coarse columns has equal rows by nature, and so will new data. Those are no copies.
    """
    own, sites = np.arange(len(rows)), rows.site_codes
    salt = scrambled(sites.astype(np.uint64))
    keys = _sample_hashes(rows) ^ salt
    if not len(repeats := _repeats(keys)):
        return own
    _, first, inverse, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    repeats = repeats[np.bincount(sites[first])[sites[repeats]] >= _FEWEST_DIFFERENT]
    sizes = np.bincount(sites)[sites[repeats]]
    expected = sizes.astype(np.float64) * _is_narrow(rows.inputs)
    for column in _columns(rows.inputs):
        if (expected < _BY_CHANCE).all():
            break
        values = np.sort(cells := column ^ salt)
        expected *= (values.searchsorted(cells[repeats], "right") - values.searchsorted(cells[repeats])) / sizes
    # This bounds Poisson's chance of so many, and is `expected` itself for a single repeat.
    others = (counts[inverse[repeats]] - 1).clip(max=4)
    copies = repeats[(expected < 1) & (expected**others / np.cumprod([1, 1, 2, 3, 4])[others] < _BY_CHANCE)]
    own[copies] = first[inverse[copies]]
    return own


def count_leaked(rows: Rows) -> int:
    """The test rows whose inputs and label a training row has too."""
    keys = scrambled(_sample_hashes(rows)) ^ row_hashes(rows.labels)
    repeats = _repeats(keys)
    keys, is_test = keys[repeats], rows.is_test[repeats]
    return int(np.isin(keys[is_test], keys[~is_test]).sum())


def row_hashes(inputs: Inputs) -> NDArray[np.uint64]:
    if _is_narrow(inputs):
        hashes = np.zeros(len(inputs), np.uint64)
        for column in _columns(inputs):
            hashes = scrambled(hashes ^ column)
        return hashes
    assert isinstance(inputs, np.ndarray)
    return np.fromiter(map(hash, map(_content, inputs)), np.int64, len(inputs)).view(np.uint64)


def _content(sample: Any) -> object:
    if isinstance(sample, tuple):  # a conversation, whose prompt may recur with another answer
        return sample[:-1]
    return sample.strip() if isinstance(sample, str) else sample.tobytes()


def _sample_hashes(rows: Rows) -> NDArray[np.uint64]:
    """Chains of different lengths can share a fingerprint."""
    hashes = row_hashes(rows.inputs)
    return hashes + np.diff(rows.graphs.atom_starts).astype(np.uint64) if rows.graphs else hashes


def _repeats(keys: NDArray[np.uint64]) -> Indices:
    ranked = np.sort(keys)
    return np.flatnonzero(np.isin(keys, ranked[1:][ranked[1:] == ranked[:-1]]))


def _is_narrow(inputs: Inputs) -> bool:
    return isinstance(inputs, Features) or (inputs.dtype != object and inputs[:1].size <= _NARROW)


def _columns(inputs: Inputs) -> Iterator[NDArray[np.uint64]]:
    """Each column's values as bits."""
    if not _is_narrow(inputs):
        return
    numbers: NDArray[Any] = inputs.numbers if isinstance(inputs, Features) else inputs.reshape(len(inputs), -1)
    yield from ((column + 0.0).astype(np.float64, copy=False).view(np.uint64) for column in numbers.T)
    yield from (words.codes.astype(np.uint64) for words in getattr(inputs, "words", ()))
