"""Which samples are for training and which for testing."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused, some_of
from fedley.core.randomness import frozen_rng
from fedley.data import limits
from fedley.data.labels import Coded, case_notes, check_classes


@dataclass(frozen=True)
class Division:
    labels: Coded
    sites: Coded | None
    is_test: NDArray[np.bool_]
    #: Whether the test samples were chosen here, rather than given.
    held_out: bool
    notes: tuple[str, ...]
    domains: Coded | None = None


def divide(
    labels: Coded, sites: Coded | None = None, is_test: NDArray[np.bool_] | None = None, domains: Coded | None = None
) -> Division:
    """Keep the data's own test split, or else hold out a stratified fifth of each site and domain."""
    check_classes(labels)
    notes = case_notes(labels.names, "Classes")
    is_test, held_out = divide_groups(labels, sites, is_test, domains, notes)
    _require_trained("classes", labels, is_test)
    if untested := _absent(labels, is_test):
        notes.append(f"Classes with no test sample, and so no score: {some_of(untested)}.")
    return Division(labels, sites, is_test, held_out, tuple(notes), domains)


def divide_groups(
    labels: Coded,
    sites: Coded | None,
    is_test: NDArray[np.bool_] | None,
    domains: Coded | None,
    notes: list[str],
    otherwise: NDArray[np.int64] | None = None,
) -> tuple[NDArray[np.bool_], bool]:
    """The test rows, and whether they were chosen here. Without sites or domains, `otherwise` gives the groups."""
    groups = np.zeros_like(labels.codes) if otherwise is None or domains else otherwise
    if sites is not None:
        if len(sites.names) > limits.MAX_SITES:
            raise Refused(
                f"There are {len(sites.names):,} sites; the limit is {limits.MAX_SITES:,}. Check --client-column."
            )
        notes += case_notes(sites.names, "Sites")
        groups = sites.codes
    if domains is not None:
        if len(domains.names) > limits.MAX_DOMAINS:
            raise Refused(
                f"There are {len(domains.names):,} domains; the limit is {limits.MAX_DOMAINS:,}. Check "
                "--domain-column, or group its values."
            )
        notes += case_notes(domains.names, "Domains")
        groups = np.unique(groups * len(domains.names) + domains.codes, return_inverse=True)[1]
    held_out = is_test is None or not is_test.any()
    if is_test is None or held_out:
        is_test = _hold_out_fifth(labels.codes, groups)
    if domains is not None:
        _require_trained("domains", domains, is_test)
    if sites is not None and (untested := _absent(sites, is_test)):
        notes.append(f"Sites with no test sample, and so no score: {some_of(untested)}.")
    return is_test, held_out


def _require_trained(kind: str, coded: Coded, is_test: NDArray[np.bool_]) -> None:
    if untrained := _absent(coded, ~is_test):
        raise Refused(
            f"The test split has {kind} that the training split lacks: {some_of(untrained)}. "
            "Spell them alike in both, or remove them from the test split."
        )


def _absent(coded: Coded, among: NDArray[np.bool_]) -> list[str]:
    counts = np.bincount(coded.codes[among], minlength=len(coded.names))
    return [coded.names[index] for index in np.flatnonzero(counts == 0)]


def _hold_out_fifth(labels: NDArray[np.int64], sites: NDArray[np.int64]) -> NDArray[np.bool_]:
    # Taking every fifth row of a site, in class order, stays a fifth even when each class has few rows there.
    rng = frozen_rng("held-out fifth")
    order = np.lexsort((rng.permutation(len(labels)), labels, sites))
    sizes = np.bincount(sites)
    quotas = np.where(sizes > 1, np.maximum(1, (sizes + 2) // 5), 0)
    phases = (rng.random_sample(len(sizes)) * sizes).astype(np.int64)
    site = sites[order]
    rank = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[site]
    is_test = np.empty(len(labels), bool)
    is_test[order] = (rank * quotas[site] + phases[site]) % sizes[site] < quotas[site]

    # Every class needs a training row, and gets a test row if it has two. Large sites best bear the change.
    totals = np.bincount(labels)
    tested = np.bincount(labels[is_test], minlength=len(totals))
    for label in np.flatnonzero((tested == totals) | ((tested == 0) & (totals > 1))):
        rows = order[labels[order] == label]
        is_test[rows[np.argmax(sizes[sites[rows]])]] ^= True
    return is_test
