"""From decoded samples to a data set with its statistics, digest and summary."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import some_of
from fedley.core.files import compact_json
from fedley.core.text import counted
from fedley.data.dataset import Dataset, Split
from fedley.data.division import Division
from fedley.targets import Regression, Target
from fedley.targets.ranking import MISSING

ENCODING_FORMAT = 1
#: In a list that users should check.
MOST_NAMED = 30
REPEATS = "Test samples that also occur in training, with the same inputs and label"
_VALUES_AT_ONCE = 1 << 20


def assemble(
    name: str,
    inputs: NDArray[Any],
    division: Division,
    notes: Iterable[str] = (),
    encoding: dict[str, Any] | None = None,
) -> Dataset:
    """`encoding` is what the reader must remember, besides the inputs' shape and range, to read new data."""
    train, test = (split_of(division, rows, _taken(inputs, rows)) for rows in division.rows)
    return assemble_splits(name, train, test, division, notes, encoding)


def split_of(division: Division, rows: NDArray[np.int64], inputs: NDArray[Any], **more: Any) -> Split:
    """`inputs` and `more`, further fields of a `Split`, are those of `rows`."""
    sites, domains = (each.codes[rows] if each else None for each in (division.sites, division.domains))
    targets = None if division.targets is None else division.targets[rows]
    groups = division.groups.codes[rows] if division.groups else None
    return Split(inputs, division.labels.codes[rows], sites, domains, targets, groups=groups, **more)


def assemble_splits(
    name: str,
    train: Split,
    test: Split,
    division: Division,
    notes: Iterable[str] = (),
    encoding: dict[str, Any] | None = None,
    described: str | None = None,
) -> Dataset:
    """`described` says what the inputs are, where their shape does not."""
    classes, sites = division.labels.names, division.sites.names if division.sites else None
    domains, shape = division.domains.names if division.domains else None, train.inputs.shape[1:]
    # Standardising would blow a fingerprint's rare bits up.
    mean, std = (np.zeros(shape, np.float32), np.ones(shape, np.float32)) if train.graphs else _moments(train.inputs)
    if train.inputs.dtype == np.int32:
        described = f"sequences of {counted(shape[0], 'token id')}"
    common = {
        "format": ENCODING_FORMAT,
        "shape": list(shape),
        "dtype": train.inputs.dtype.name,
        "range": [train.inputs.min().item(), train.inputs.max().item()],
    }
    return Dataset(
        name=name,
        train=train,
        test=test,
        classes=classes,
        target=division.target,
        mean=mean,
        std=std,
        digest=content_digest(train, test, classes, sites, domains, division.target),
        encoding=common | (encoding or {}),
        sites=sites,
        domains=domains,
        notes=(
            *_summary(described or describe_shape(shape), division, bool(train.graphs)),
            *notes,
            *division.notes,
            *_repeats(train, test),
        ),
        warnings=division.warnings,
        group_column=division.groups.column if division.groups else None,
        held_out=division.held_out,
    )


def reassemble(dataset: Dataset, train: Split, test: Split, **changes: Any) -> Dataset:
    """The same samples with other inputs."""
    mean, std = _moments(train.inputs)
    digest = content_digest(train, test, dataset.classes, dataset.sites, dataset.domains, dataset.target)
    return replace(dataset, train=train, test=test, mean=mean, std=std, digest=digest, **changes)


def reader_notes(dataset: Dataset) -> tuple[str, ...]:
    """The notes less the opening lines on samples, classes, sites and domains."""
    return dataset.notes[2 + bool(dataset.sites) + bool(dataset.domains) :]


def content_digest(
    train: Split,
    test: Split,
    classes: Sequence[str],
    sites: Sequence[str] | None,
    domains: Sequence[str] | None,
    target: Target,
) -> str:
    outputs = None if target.has_classes else target.outputs
    digest = hashlib.sha256(compact_json([classes, sites, *filter(None, [domains, outputs])]).encode())
    for split in (train, test):
        for array in split.arrays().values():
            digest.update(compact_json([array.dtype.name, array.shape]).encode())
            digest.update(array.data)
    return digest.hexdigest()


def describe_shape(shape: Sequence[int]) -> str:
    if len(shape) == 2:
        return f"sequences of {counted(shape[0], 'step')} and {counted(shape[1], 'channel')}"
    return counted(shape[0], "feature") if len(shape) == 1 else "×".join(map(str, shape)) + " images"


def describe_domains(names: Sequence[str]) -> str:
    return f"{counted(len(names), 'domain')}: {some_of(names, 10)}."


def _taken(inputs: NDArray[Any], rows: NDArray[np.int64]) -> NDArray[Any]:
    # A given split is one run of rows, and so needs no copy.
    unbroken = rows[-1] - rows[0] + 1 == len(rows)
    return np.ascontiguousarray(inputs[rows[0] : rows[-1] + 1] if unbroken else inputs[rows])


def _moments(inputs: NDArray[Any]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    return scaling_of(*mean_and_variance(inputs))


def scaling_of(mean: NDArray[Any], variance: NDArray[Any]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    std = np.sqrt(variance).astype(np.float32)
    std[std < np.finfo(np.float32).tiny] = 1
    return mean.astype(np.float32), std


def mean_and_variance(inputs: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Of each channel or feature."""
    values = inputs.transpose(0, 2, 1) if inputs.ndim == 3 else inputs.reshape(len(inputs), inputs.shape[1], -1)
    count = values.shape[0] * values.shape[2]
    mean = np.sum([block.sum((0, 2), np.float64) for block in _blocks(values)], axis=0) / count
    squares = np.zeros_like(mean)
    for block in _blocks(values):
        centred = block - mean[:, None]
        squares += np.einsum("ncp,ncp->c", centred, centred)
    return mean, squares / count


def _blocks(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
    step = max(1, _VALUES_AT_ONCE // values[0].size)
    return (values[start : start + step] for start in range(0, len(values), step))


def count_repeats(train: Split, test: Split) -> int:
    """The test samples that `train` has too. By hashes, so that time and memory are linear."""

    def hashes(split: Split) -> Iterator[int]:
        return (hash(row.tobytes() + truth.tobytes()) for row, truth in zip(split.inputs, split.truth, strict=True))

    tested = Counter(hashes(test))
    return sum(tested.pop(each, 0) for each in hashes(train))


def _repeats(train: Split, test: Split) -> list[str]:
    """Molecules are compared by their SMILES instead."""
    repeated = 0 if train.graphs else count_repeats(train, test)
    note = f"{REPEATS}: {repeated:,} of {len(test):,}. If they are copies, the scores are too high."
    return [note] if repeated else []


def _summary(inputs: str, division: Division, molecules: bool) -> Iterator[str]:
    trained, tested = map(len, division.rows)
    origin = ""
    if division.held_out:
        within = " and ".join(kind for kind, coded in (("site", division.sites), ("domain", division.domains)) if coded)
        within = within or "group of scaffolds" * molecules
        origin = f" (a stratified fifth of each {within})" if within else " (a stratified fifth)"
        if division.groups:
            origin = f" (a fifth of the values of {division.groups.column})"
    yield f"{trained:,} training and {tested:,} test {'molecules' if molecules else 'samples'}{origin}, {inputs}."
    yield _describe_target(division)
    if division.sites:
        yield f"{counted(len(division.sites.names), 'site')}: {some_of(division.sites.names, 10)}."
    if division.domains:
        yield describe_domains(division.domains.names)


def _describe_target(division: Division) -> str:
    names, values = division.target.outputs, division.targets
    if values is None:
        return f"{len(names):,} classes: {some_of(names, 10)}."
    if isinstance(division.target, Regression):
        return (
            f"Regression on {names[0]}, which runs from {values.min():.6g} to {values.max():.6g}. Samples are dealt "
            f"out by {counted(len(division.labels.names), 'range')} of it."
        )
    known = np.count_nonzero(values != MISSING)
    return (
        f"{counted(len(names), 'yes-or-no label')}: {some_of(names, MOST_NAMED)}. {known / values.size:.0%} of the "
        f"outcomes are known, and {np.count_nonzero(values == 1) / known:.1%} of those are positive."
    )
