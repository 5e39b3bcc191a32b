"""Which rows are for testing. A site's split depends on that site's rows and name alone."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedley.core.errors import Refused, unknown_name
from fedley.core.randomness import frozen_rng, keyed_seed
from fedley.core.settings import Settings
from fedley.core.stream_settings import BY_SITE, FIFTHS
from fedley.core.text import counted
from fedley.data.copies import first_copies
from fedley.data.evidence import Floats, Mask
from fedley.data.labels import Categorical
from fedley.data.rows import Rows
from fedley.streams.by_site import ranks_within, site_draws
from fedley.streams.groups import renumbered, stratum_of_groups
from fedley.streams.strata import Indices

_FIFTH = "held-out fifth"


@dataclass(frozen=True)
class Fold:
    """Which rows a run is scored on. The fields are the settings of the same names."""

    #: None for the fifths among which the seed picks.
    folds: int | str | None = None
    fold: int | str = 0
    #: If set, the test rows are left out, and this fifth of the training rows is scored in their place.
    validation_fold: int | None = None

    @classmethod
    def of(cls, settings: Settings) -> "Fold":
        if settings.folds and settings.fold is None:
            example = "NAME" if settings.folds == BY_SITE else 0
            raise Refused(f"One run tests on one fold. Add --fold {example}, or run them all with `fedley compare`.")
        seed = settings.seed if settings.stream_seed is None else settings.stream_seed
        inner = settings.validation_fold if settings.score_on == "validation" else None
        return cls(settings.folds, seed % FIFTHS if settings.fold is None else settings.fold, inner)

    @property
    def count(self) -> int:
        return self.folds if isinstance(self.folds, int) else FIFTHS


FIRST_FIFTH = Fold()


def hold_out(rows: Rows, fold: Fold = FIRST_FIFTH) -> Rows:
    """Keep the data's own test split, or else hold out a fold of each site. Each row is in one fold at most."""
    if fold.folds:
        _check_folds(rows, fold)
    if fold.folds == BY_SITE:
        return _without_copies_of_training(_without_site(rows, str(fold.fold)))
    if rows.is_test.any():
        return rows
    if rows.times is not None:
        return _without_copies_of_training(_by_time(rows, rows.times))
    if rows.groups:
        is_test = _groups_by_name(rows, fold) if rows.sites else pooled_fold(rows, fold)
        return _without_copies_of_training(held(rows, is_test, fold))
    first = first_copies(rows)
    originals = np.flatnonzero(first == np.arange(len(rows)))
    distinct = rows.only(originals)
    is_test = (_site_fold if rows.sites else pooled_fold)(distinct, fold)[originals.searchsorted(first)]
    note = f"Samples that repeat another's inputs, and stay on its side of the split: {len(rows) - len(originals):,}."
    rows = held(rows, is_test, fold).noting(*[note] * (len(originals) < len(rows)))
    return _without_copies_of_training(rows) if rows.sites else rows


def _check_folds(rows: Rows, fold: Fold) -> None:
    if fold.folds == BY_SITE and not (rows.sites and len(rows.sites.names) > 1):
        raise Refused(
            f"--folds site needs two sites or more, and {rows.name} has fewer. Give --sites true or --client-column."
        )
    if rows.shared_test if fold.folds == BY_SITE else rows.is_test.any():
        raise Refused(
            f"{rows.name} has a test set, which --folds would train on. Leave --folds out, or give the data without "
            "its test set."
        )
    if rows.times is not None:
        raise Refused("--folds would train on later rows than it tests on. Leave it out, or give --time-column none.")


def _without_site(rows: Rows, name: str) -> Rows:
    """All of a site's rows are the test set, and it is no client."""
    assert rows.sites is not None
    if name not in rows.sites.names:
        raise unknown_name("site", name, rows.sites.names)
    is_test = rows.sites.codes == rows.sites.names.index(name)
    others, codes = rows.sites.take(~is_test), np.zeros(len(rows), np.int64)
    codes[~is_test] = others.codes
    sites, how = Categorical(codes, others.names), f"all of the site {name}"
    return replace(rows, is_test=is_test, sites=sites, shared_test=True, held_out=how)


def _without_copies_of_training(rows: Rows) -> Rows:
    """Only test rows go, so that no site's training rows depend on another's."""
    first = first_copies(replace(rows, sites=None))
    if not (copied := rows.is_test & np.isin(first, first[~rows.is_test])).any():
        return rows
    if (copied == rows.is_test).all():
        raise Refused("Every test row would be a copy of a training row. Remove the copies, or give a test split.")
    note = f"Test samples that are copies of training samples, and are left out: {copied.sum():,}."
    return rows.only(np.flatnonzero(~copied)).noting(note)


def _by_time(rows: Rows, times: Floats) -> Rows:
    """A group stays whole, and counts from its first row."""
    if rows.groups:
        firsts = np.full(len(rows.groups.names), np.inf)
        np.minimum.at(firsts, rows.groups.codes, times)
        times = firsts[rows.groups.codes]
    if not (is_test := latest_fifth(times, rows.site_codes)).any():
        what = f"values of {rows.group_column} start" if rows.groups else "rows are"
        raise Refused(
            f"Nearly all {what} at one time, so none can be held out. Check --time-column and --group-column."
        )
    return replace(rows, is_test=is_test, held_out="the latest fifth" + " of each site" * bool(rows.sites))


def held(rows: Rows, is_test: Mask, fold: Fold = FIRST_FIFTH) -> Rows:
    """The rows with this fold held out."""
    within = " and ".join(kind for kind, coded in (("site", rows.sites), ("domain", rows.domains)) if coded)
    within = within or "group of scaffolds" * bool(rows.graphs)
    share = f"fold in {fold.folds}" if fold.folds else "fifth"
    how = f"a stratified {share} of each {within}" if within else f"a stratified {share}"
    return replace(
        rows, is_test=is_test, held_out=f"a {share} of the values of {rows.group_column}" if rows.groups else how
    )


def pooled_fold(rows: Rows, fold: Fold = FIRST_FIFTH) -> Mask:
    """A stratified fold of rows that are drawn together, which gives every class a training row."""
    target, blocks = rows.target, rows.site_codes
    classes = rows.classes.codes
    if rows.domains:
        blocks = renumbered(blocks * len(rows.domains.names) + rows.domains.codes)
    elif rows.scaffold_tree and rows.scaffolds is not None and not rows.sites:
        blocks = np.searchsorted(sorted(rows.scaffold_tree["cuts"]), rows.scaffolds, side="right")
    units = rows.groups.codes if rows.groups else np.arange(len(rows))
    sizes = np.bincount(units)
    # A group with most of the rows would leave too few to train on.
    free = 2 * sizes <= len(units) if rows.groups else np.ones(len(rows), bool)
    strata = [classes, blocks]
    if rows.groups:
        strata = [renumbered(stratum_of_groups(units, each)[free]) for each in strata]
    is_test = np.zeros(len(sizes), bool)

    def keep_trained() -> None:
        for values in [classes] * target.has_classes + [each.codes for each in (rows.sites, rows.domains) if each]:
            trained = np.bincount(values[~is_test[units]], minlength=values.max() + 1) > 0
            is_test[units[np.unique(values, return_index=True)[1][~trained]]] = False

    if free.any():
        rng = frozen_rng(_FIFTH)
        ranks = ranks_within(strata[1], strata[0], rng.permutation(free.sum()))
        phases = rng.random_sample(strata[1].max() + 1)
        first = _first_fold(strata[1], ranks, phases, fold.count)
        # A group from each range of a number could be half of them all.
        is_test[free] = _with_every_class(first, ranks, *strata) if target.has_classes or not rows.groups else first
        if rows.groups:
            keep_trained()
        if fold.fold:
            is_test[free] = _later_fold(is_test[free], strata[1], ranks, phases, fold)
            keep_trained()
    if rows.groups and not (is_test.any() or fold.fold):
        raise Refused(
            f"With {counted(len(sizes), 'value')} of {rows.group_column}, none can be held out for testing while every "
            "class and domain is still trained on. Give a test split, another --group-column, or --group-column none."
        )
    return is_test[units]


def _first_fold(blocks: Indices, ranks: Indices, phases: Floats, count: int) -> Mask:
    """Counting through a block in order of class keeps the fold's share even when each class has few rows there."""
    sizes = np.bincount(blocks, minlength=len(phases))
    quotas = np.where(sizes > 1, np.maximum(1, (sizes + count // 2) // count), 0)
    starts = (phases * sizes).astype(np.int64)
    return np.asarray((ranks * quotas[blocks] + starts[blocks]) % sizes[blocks] < quotas[blocks])


def _later_fold(first: Mask, blocks: Indices, ranks: Indices, phases: Floats, fold: Fold) -> Mask:
    """What the first fold leaves of a block is dealt to the other folds in turn."""
    others = fold.count - 1
    turns = ranks_within(blocks, first, ranks) + (phases * others).astype(np.int64)[blocks]
    return np.asarray(~first & (1 + turns % others == fold.fold))


def _with_every_class(is_test: Mask, ranks: Indices, classes: Indices, blocks: Indices) -> Mask:
    sizes, totals = np.bincount(blocks), np.bincount(classes)
    tested = np.bincount(classes[is_test], minlength=len(totals))
    # Every class needs a training row, and gets a test row if it has two. Large blocks best bear the change.
    for label in np.flatnonzero((tested == totals) | ((tested == 0) & (totals > 1))):
        own = np.flatnonzero(classes == label)
        is_test[own[np.lexsort((ranks[own], blocks[own], -sizes[blocks[own]]))[0]]] ^= True
    return is_test


def _site_fold(rows: Rows, fold: Fold) -> Mask:
    assert rows.sites is not None
    sites = rows.sites.codes
    phases, draws = site_draws(rows.sites.names, sites, _FIFTH)
    # Other targets' classes are cut from all sites' labels, so a site cannot stratify by them.
    strata: list[Any] = [rows.domains.codes] if rows.domains else []
    strata += [rows.labels] * rows.target.has_classes
    first = _first_fold(sites, ranks := ranks_within(sites, *strata, draws), phases, fold.count)
    # A site's only row always trains.
    return _later_fold(first, sites, ranks, phases, fold) & (np.bincount(sites)[sites] > 1) if fold.fold else first


def _groups_by_name(rows: Rows, fold: Fold) -> Mask:
    """A group's name decides its fold, so that a patient of two sites is on the same side at both."""
    assert rows.groups is not None and rows.sites is not None  # noqa: PT018
    sites, groups = rows.sites.codes, rows.groups.codes
    draws = np.array([keyed_seed(_FIFTH, name) / 2**63 if name else np.nan for name in rows.groups.names])[groups]
    draws = np.where(np.isnan(draws), site_draws(rows.sites.names, sites, _FIFTH)[1], draws)
    lowest, highest = np.ones(len(rows.sites.names)), np.zeros(len(rows.sites.names))
    np.minimum.at(lowest, sites, draws)
    np.maximum.at(highest, sites, draws)
    # A site with two groups or more has one in the first fold and one outside it. A site's only group always trains.
    numbers = np.where(draws == lowest[sites], 0, np.maximum(np.floor(draws * fold.count), draws == highest[sites]))
    return np.asarray((numbers == fold.fold) & (lowest < highest)[sites])


def latest_fifth(times: Floats, sites: Indices) -> Mask:
    """Rows of one time stay on one side."""
    sizes, ranks = np.bincount(sites), ranks_within(sites, times)
    cuts, starts = np.full(len(sizes), np.inf), np.full(len(sizes), np.inf)
    at_cut = ranks == (sizes - np.maximum(1, (sizes + 2) // 5))[sites]
    cuts[sites[at_cut]], starts[sites[ranks == 0]] = times[at_cut], times[ranks == 0]
    return np.asarray((times >= cuts[sites]) & (times > starts[sites]))
