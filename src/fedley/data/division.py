"""Which samples are for training and which for testing."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused, some_of
from fedley.core.randomness import frozen_rng
from fedley.core.text import counted
from fedley.data import limits
from fedley.data.labels import Coded, case_notes, from_indices
from fedley.data.truth import Truth, check_truth, has_both_outcomes
from fedley.streams.groups import parted_groups, renumbered, stratum_of_groups
from fedley.targets import Multilabel, Target

_FIFTH = "held-out fifth"


@dataclass(frozen=True)
class Groups:
    """Rows that share a value in `column`, and so a code, stay together. The codes count from 0."""

    column: str
    codes: NDArray[np.int64]


@dataclass(frozen=True)
class Division:
    #: Each sample's class, which for some targets only decides how it is dealt out.
    labels: Coded
    sites: Coded | None
    is_test: NDArray[np.bool_]
    #: Whether the test samples were chosen here, rather than given.
    held_out: bool
    notes: tuple[str, ...]
    domains: Coded | None
    target: Target
    #: As `Split.targets`.
    targets: NDArray[Any] | None
    groups: Groups | None
    warnings: tuple[str, ...]

    @property
    def rows(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Those for training, and those for testing."""
        return np.flatnonzero(~self.is_test), np.flatnonzero(self.is_test)


def divide(
    truth: Truth | Coded,
    sites: Coded | None = None,
    is_test: NDArray[np.bool_] | None = None,
    domains: Coded | None = None,
    *,
    asked: str = "auto",
    blocks: NDArray[np.int64] | None = None,
    groups: Groups | None = None,
) -> Division:
    """Keep the data's own test split, or else hold out a stratified fifth of each site and domain.

    `asked` is the setting `target`. Without sites or domains, the fifth is taken from each of the `blocks`.
    """
    truth = truth if isinstance(truth, Truth) else Truth.of_classes(truth)
    kind, values = truth.kind, truth.values
    check_truth(truth, asked)
    if is_test is not None and is_test.all():
        raise Refused("No training sample has a label. Check the training data.")
    labels = from_indices(*kind.classes_of(values, truth.outputs, values if is_test is None else values[~is_test]))
    notes = case_notes(labels.names, "Classes") if kind.has_classes else []
    blocks = _blocks(np.zeros_like(labels.codes) if blocks is None or domains else blocks, sites, domains, notes)
    held_out = is_test is None or not is_test.any()
    if is_test is None or held_out:
        needed = [each.codes for each in (labels if kind.has_classes else None, sites, domains) if each]
        is_test = (
            _hold_out_groups(groups, labels.codes, blocks, needed, kind.has_classes)
            if groups
            else _hold_out_fifth(labels.codes, blocks)
        )
    if not is_test.any():
        raise Refused(f"There are too few samples for a training and a test split ({len(is_test):,}). Give more.")
    if domains is not None:
        _require_trained("domains", domains, is_test)
    if sites is not None and (untested := _absent(sites, is_test)):
        notes.append(f"Sites with no test sample, and so no score: {some_of(untested)}.")
    warnings = [*_group_warnings(groups, is_test, sites)] if groups else []
    if kind.has_classes:
        warnings += _new_classes(labels, is_test)
        if untested := _absent(labels, is_test):
            notes.append(f"Classes with no test sample, and so no score: {some_of(untested)}.")
    if kind is Multilabel and (unscored := list(compress(truth.outputs, ~has_both_outcomes(values[is_test])))):
        notes.append(f"Labels without both outcomes among the test samples, and so no score: {some_of(unscored)}.")
    target, targets = kind.fitted(truth.outputs, values[~is_test]), None if kind.has_classes else values
    return Division(labels, sites, is_test, held_out, tuple(notes), domains, target, targets, groups, tuple(warnings))


def _blocks(
    blocks: NDArray[np.int64], sites: Coded | None, domains: Coded | None, notes: list[str]
) -> NDArray[np.int64]:
    """The sets of rows that each give a fifth."""
    if sites is not None:
        if len(sites.names) > limits.MAX_SITES:
            raise Refused(
                f"There are {len(sites.names):,} sites; the limit is {limits.MAX_SITES:,}. Check --client-column."
            )
        notes += case_notes(sites.names, "Sites")
        blocks = sites.codes
    if domains is not None:
        if len(domains.names) > limits.MAX_DOMAINS:
            raise Refused(
                f"There are {len(domains.names):,} domains; the limit is {limits.MAX_DOMAINS:,}. Check "
                "--domain-column, or group its values."
            )
        notes += case_notes(domains.names, "Domains")
        blocks = np.unique(blocks * len(domains.names) + domains.codes, return_inverse=True)[1]
    return blocks


def _new_classes(labels: Coded, is_test: NDArray[np.bool_]) -> list[str]:
    trained = np.bincount(labels.codes[~is_test], minlength=len(labels.names)) > 0
    new = ~trained[labels.codes[is_test]]
    if new.all() or trained.sum() < 2:  # nothing could be learnt, or scored
        _require_trained("classes", labels, is_test)
    if not new.any():
        return []
    return [
        f"Classes that only the test split has: {some_of(compress(labels.names, ~trained))}. They cannot be learnt, "
        f"so their {counted(int(new.sum()), 'sample')} will count as errors. If that is a slip, spell them as in "
        "training."
    ]


def _group_warnings(groups: Groups, is_test: NDArray[np.bool_], sites: Coded | None) -> Iterator[str]:
    if shared := parted_groups(groups.codes, is_test.astype(np.int64)):
        yield (
            f"The given test split shares {counted(shared, 'value')} of {groups.column} with training. It is kept as "
            "it is, so the scores may be higher than on new ones."
        )
    if sites and (shared := parted_groups(groups.codes, sites.codes)):
        yield (
            f"{counted(shared, 'value')} of {groups.column} occur{'s' * (shared == 1)} at several sites. Those rows "
            "stay at their sites, but are held out or reserved together."
        )


def _require_trained(kind: str, coded: Coded, is_test: NDArray[np.bool_]) -> None:
    if untrained := _absent(coded, ~is_test):
        raise Refused(
            f"The test split has {kind} that the training split lacks: {some_of(untrained)}. "
            "Spell them alike in both, or remove them from the test split."
        )


def _absent(coded: Coded, among: NDArray[np.bool_]) -> list[str]:
    counts = np.bincount(coded.codes[among], minlength=len(coded.names))
    return [coded.names[index] for index in np.flatnonzero(counts == 0)]


def counted_fifth(labels: NDArray[np.int64], sites: NDArray[np.int64]) -> NDArray[np.bool_]:
    """The rows that `divide` holds out, in the order in which it counts them. Only the classes' sizes bear on that."""
    return _hold_out_fifth(labels, sites)[_every_fifth(labels, sites)[1]]


def counting_order(labels: NDArray[np.int64], start: int, total: int) -> NDArray[np.int64]:
    """That order, for one site whose rows begin at `start` among the `total` of all sites."""
    return np.lexsort((frozen_rng(_FIFTH).permutation(total)[start : start + len(labels)], labels))


def _every_fifth(labels: NDArray[np.int64], sites: NDArray[np.int64]) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """The rows chosen, and the order in which they were counted."""
    # Taking every fifth row of a site, in class order, stays a fifth even when each class has few rows there.
    rng = frozen_rng(_FIFTH)
    order = np.lexsort((rng.permutation(len(labels)), labels, sites))
    sizes = np.bincount(sites)
    quotas = np.where(sizes > 1, np.maximum(1, (sizes + 2) // 5), 0)
    phases = (rng.random_sample(len(sizes)) * sizes).astype(np.int64)
    site = sites[order]
    rank = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[site]
    is_test = np.empty(len(labels), bool)
    is_test[order] = (rank * quotas[site] + phases[site]) % sizes[site] < quotas[site]
    return is_test, order


def _hold_out_fifth(labels: NDArray[np.int64], sites: NDArray[np.int64]) -> NDArray[np.bool_]:
    (is_test, order), sizes = _every_fifth(labels, sites), np.bincount(sites)
    # Every class needs a training row, and gets a test row if it has two. Large sites best bear the change.
    totals = np.bincount(labels)
    tested = np.bincount(labels[is_test], minlength=len(totals))
    for label in np.flatnonzero((tested == totals) | ((tested == 0) & (totals > 1))):
        rows = order[labels[order] == label]
        is_test[rows[np.argmax(sizes[sites[rows]])]] ^= True
    return is_test


def _hold_out_groups(
    groups: Groups,
    labels: NDArray[np.int64],
    blocks: NDArray[np.int64],
    needed: list[NDArray[np.int64]],
    by_class: bool,
) -> NDArray[np.bool_]:
    """A stratified fifth of the groups. Every value in each of `needed`, such as the sites, keeps a training row."""
    codes, sizes = groups.codes, np.bincount(groups.codes)
    is_test = np.zeros(len(sizes), bool)
    # A group with most of the rows would leave too few to train on.
    free = 2 * sizes <= len(codes)
    if free.any():
        strata = [renumbered(stratum_of_groups(codes, each)[free]) for each in (labels, blocks)]
        # A group from each range of a number could be half of them all.
        is_test[free] = _hold_out_fifth(*strata) if by_class else _every_fifth(*strata)[0]
    for values in needed:
        trained = np.bincount(values[~is_test[codes]], minlength=values.max() + 1) > 0
        is_test[codes[np.unique(values, return_index=True)[1][~trained]]] = False
    if not is_test.any():
        raise Refused(
            f"With {counted(len(sizes), 'value')} of {groups.column}, none can be held out for testing while every "
            "class, site and domain is still trained on. Give a test split, another --group-column, or "
            "--group-column none."
        )
    return is_test[codes]
