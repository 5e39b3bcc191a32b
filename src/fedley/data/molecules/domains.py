"""Cutting a data set's scaffolds into domains, and measuring how far those differ."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused
from fedley.core.randomness import frozen_rng
from fedley.core.text import counted
from fedley.data import limits
from fedley.data.dataset import Dataset
from fedley.streams.strata import Indices
from fedley.targets.ranking import MISSING

#: The molecules whose pairs are compared, over all domains.
SAMPLED = 1_500


def scaffold_domains(dataset: Dataset, count: int) -> tuple[Indices, Indices]:
    """The domain of each training molecule, and of each test molecule."""
    tree, train, test = dataset.scaffold_tree, dataset.train.scaffolds, dataset.test.scaffolds
    assert tree is not None and train is not None and test is not None  # noqa: PT018
    if count > (most := len(tree["cuts"]) + 1):
        scaffolds = counted(len(np.union1d(train, test)), "scaffold")
        reason = (
            "that is the limit"
            if most == limits.MAX_SCAFFOLD_DOMAINS
            else f"it has {scaffolds}, none may span two domains, and each needs molecules to train and to test on"
        )
        raise Refused(
            f"tasks = {count}, but {dataset.name} forms {counted(most, 'domain')} at most: {reason}. Lower it."
        )
    cuts = sorted(tree["cuts"][: count - 1])
    of_train, of_test = (np.searchsorted(cuts, each, side="right") for each in (train, test))
    if len(np.unique(of_train)) < count:
        raise Refused(f"Of {count} scaffold domains, one would hold test molecules only. Lower tasks.")
    return of_train, of_test


def describe_domains(dataset: Dataset, of_train: Indices, of_test: Indices) -> list[dict[str, Any]]:
    """As `domain_facts` in stream.json."""
    train, tree = dataset.train, dataset.scaffold_tree
    assert tree is not None and train.graphs is not None  # noqa: PT018
    scaffolds = np.concatenate([np.asarray(split.scaffolds) for split in (train, dataset.test)])
    of_scaffold = np.zeros(scaffolds.max() + 1, np.int64)
    of_scaffold[scaffolds] = np.concatenate([of_train, of_test])
    sizes, named = np.bincount(scaffolds), sorted(map(int, tree["names"]))
    members = [np.flatnonzero(of_train == domain) for domain in range(of_train.max() + 1)]
    atoms, facts = np.diff(train.graphs.atom_starts), []
    for domain, (rows, (within, between)) in enumerate(zip(members, _similarities(train.inputs, members), strict=True)):
        commonest = max((number for number in named if of_scaffold[number] == domain), key=sizes.__getitem__)
        outcomes, rate = train.y_true[rows], None
        if dataset.target.assays:
            rate = round(float((outcomes == 1).sum() / (outcomes != MISSING).sum()), 6)
        facts.append(
            {
                "train": len(rows),
                "test": int((of_test == domain).sum()),
                "scaffolds": int((of_scaffold[sizes > 0] == domain).sum()),
                "commonest": tree["names"][str(commonest)],
                "atoms": round(float(atoms[rows].mean()), 2),
                "positive_rate": rate,
                "similarity_within": within,
                "similarity_between": between,
            }
        )
    return facts


def _similarities(fingerprints: NDArray[Any], members: list[Indices]) -> list[tuple[float | None, float]]:
    """For each domain, the mean Tanimoto similarity of its molecules to each other, and to other domains'."""
    rng = frozen_rng("similarity")
    drawn = [np.sort(rng.permutation(rows)[: SAMPLED // len(members)]) for rows in members]
    domains = np.repeat(np.arange(len(drawn)), [len(rows) for rows in drawn])
    bits = np.asarray(fingerprints[np.concatenate(drawn)], np.float32)
    shared, set_bits = bits @ bits.T, bits.sum(axis=1)
    tanimoto = shared / np.maximum(set_bits[:, None] + set_bits - shared, 1)
    means = []
    for domain in range(len(drawn)):
        own = domains == domain
        pairs = tanimoto[own][:, own][np.triu_indices(int(own.sum()), 1)]
        within = round(float(pairs.mean(dtype=np.float64)), 4) if len(pairs) else None
        means.append((within, round(float(tanimoto[own][:, ~own].mean(dtype=np.float64)), 4)))
    return means
