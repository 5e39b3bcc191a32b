"""A fixed choice of some of a data set's classes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused
from fedley.core.randomness import keyed_seed
from fedley.data.assembly import REPEATS, assemble, reader_notes
from fedley.data.dataset import Dataset
from fedley.data.division import Groups, divide
from fedley.data.labels import Coded, from_indices
from fedley.data.text.samples import assemble_texts
from fedley.streams.groups import renumbered


def choose_classes(names: Sequence[str], count: int) -> list[str]:
    """The names with the lowest hashes, so a smaller choice lies within a larger. Published streams rest on it."""
    return sorted(names, key=lambda name: keyed_seed("class subset", name))[:count]


def with_fewer_classes(dataset: Dataset, count: int) -> Dataset:
    """Each sample that is kept stays in its split, in its order."""
    if not dataset.target.has_classes:
        raise Refused(
            f"--classes does not apply to {dataset.name}, whose target is {dataset.target.name}. Leave it out."
        )
    total = len(dataset.classes)
    if count > total:
        raise Refused(f"classes = {count}, but {dataset.name} has only {total}. Lower it, or leave it out.")
    if count == total:
        return dataset
    chosen = set(choose_classes(dataset.classes, count))
    wanted = np.array([name in chosen for name in dataset.classes])
    train, test = (split.take(wanted[split.labels]) for split in (dataset.train, dataset.test))
    if not len(test):
        raise Refused(f"None of the {count} classes chosen has a test sample. Raise classes, or add some.")

    labels = from_indices(np.concatenate([train.labels, test.labels]), dataset.classes)
    sites = _joined(train.sites, test.sites, dataset.sites)
    domains = _joined(train.domains, test.domains, dataset.domains)
    groups = None
    if dataset.group_column and train.groups is not None and test.groups is not None:
        groups = Groups(dataset.group_column, renumbered(np.concatenate([train.groups, test.groups])))
    division = divide(
        labels, sites, np.arange(len(labels.codes)) >= len(train), domains, asked=dataset.target.name, groups=groups
    )
    division = replace(division, held_out=dataset.held_out)
    notes = [f"Kept {count:,} of {total:,} classes.", *(note for note in reader_notes(dataset) if REPEATS not in note)]
    encoding = dataset.encoding | {"classes": list(labels.names)}
    if train.texts and test.texts:
        subset = assemble_texts(dataset.name, [*train.texts, *test.texts], division, notes, encoding)
    else:
        subset = assemble(dataset.name, np.concatenate([train.inputs, test.inputs]), division, notes, encoding)
    warnings = tuple(dict.fromkeys((*dataset.warnings, *subset.warnings)))
    return replace(subset, notes=tuple(dict.fromkeys(subset.notes)), warnings=warnings)


def _joined(
    train: NDArray[np.int64] | None, test: NDArray[np.int64] | None, names: Sequence[str] | None
) -> Coded | None:
    if train is None or test is None or names is None:
        return None
    return from_indices(np.concatenate([train, test]), names)
