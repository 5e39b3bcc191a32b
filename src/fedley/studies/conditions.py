"""A study's conditions, each of which is one arm at one point of the grid, and how tuning picks their settings."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedley.core.config import merge
from fedley.core.errors import Refused, some_of
from fedley.core.stream_settings import FIFTHS
from fedley.records import migrations
from fedley.records.run import SUMMARY, Run
from fedley.records.study import Tuned
from fedley.report.scores import (
    ACCURACY,
    BY_KEY,
    Score,
    automatic_score,
    basic_score,
    score_entries,
    score_named,
    usual_score,
)
from fedley.runs.idle import idle_settings, no_effect
from fedley.runs.request import Request, read_request
from fedley.studies.grid import Grid
from fedley.studies.job import Job
from fedley.studies.settings import ENOUGH_VALIDATION

if TYPE_CHECKING:
    from fedley.studies.planner import Planner


@dataclass(frozen=True)
class Draft:
    """The valid settings of one arm at one point of the grid, with one choice of the tuned values."""

    arm: str
    point: dict[str, Any]
    tuned: dict[str, Any]
    request: Request


@dataclass(frozen=True)
class Candidate:
    """One choice of the tuned values for a condition."""

    #: The tuned values that have an effect on this arm.
    settings: dict[str, Any]
    #: A run on test data for each seed and fold, made only if this candidate is chosen.
    runs: list[Job]
    trials: list[Job]
    #: How far its values are from the defaults, which settles a tie.
    distance: float = 0

    def score(self, key: str) -> float | None:
        """Return the mean score on validation data, or None unless every trial has one."""
        scores: list[Any] = [summary_of(job).get(key) for job in self.trials]
        return None if None in scores else fmean(scores)


@dataclass
class Condition:
    """One arm at one point of the grid, with its jobs. If it is tuned, each set of test rows has a condition."""

    arm: str
    point: dict[str, Any]
    #: One, with no trials, if there is nothing to tune.
    candidates: list[Candidate]
    #: The study's seeds that are to run so far. `seeds = "auto"` adds to them.
    wanted: set[int]
    #: The seeds that it has, if it lacks some of the study's.
    seeds: list[int] | None = None
    #: What it is ranked and tuned on, and why.
    score: Score = ACCURACY
    reason: str = ""

    @property
    def first(self) -> Job:
        """A run that stands for all, where neither the seed nor the tuned values matter."""
        return self.candidates[0].runs[0]

    @property
    def trials(self) -> list[Job]:
        return [job for candidate in self.candidates for job in candidate.trials]

    def runs(self, chosen: Candidate | None = None) -> list[Job]:
        """The runs that are wanted. Until tuning has chosen, the first candidate's stand in."""
        return [job for job in (chosen or self.candidates[0]).runs if job.seed in self.wanted]

    def choose(self) -> tuple[Candidate | None, Tuned | None]:
        """Pick the candidate that scored best, of several the nearest to the defaults, or None if none has a score."""
        if not self.trials:
            return self.candidates[0], None
        scores = [(candidate, candidate.score(self.score.key)) for candidate in self.candidates]
        scored = [(one, round(self.score.sign * score, 12)) for one, score in scores if score is not None]
        best = max(scored, key=lambda pair: (pair[1], -pair[0].distance))[0] if scored else None
        chosen = best.settings if best else {}
        return best, Tuned(
            arm=self.arm,
            point=self.point,
            chosen=chosen,
            trials=[{"settings": candidate.settings, "score": score} for candidate, score in scores],
            seeds=self.seeds,
            fold=self.first.fold,
            at_edge=[key for key in chosen if _is_edge(chosen[key], [one.settings[key] for one in self.candidates])],
        )


def _is_edge(value: Any, tried: Sequence[Any]) -> bool:
    """Whether a better number may lie beyond those tried. None lies below 0."""
    return all(type(each) in (int, float) for each in tried) and value != 0 and value in (min(tried), max(tried))


def _distance(value: Any, default: Any) -> float:
    """Numbers are apart by their ratio, on a scale from 0 to 1. Other values are equal or not."""
    if type(value) in (int, float) and type(default) in (int, float) and value != default:
        # From a default of 0, the smaller number is the nearer.
        return float(abs(value - default) / (abs(value) + (abs(default) or 1)))
    return float(value != default)


class Place(NamedTuple):
    """Where a job stands in its study."""

    condition: Condition
    tuned: Mapping[str, Any]

    def labels(self, job: Job) -> dict[str, Any]:
        fold = {} if job.fold is None else {"fold": job.fold}
        return {"method": self.condition.arm, "seed": job.seed, **fold, **self.condition.point, **self.tuned}


def places_of(conditions: Sequence[Condition]) -> dict[Job, Place]:
    """Map every run and tuning trial to the first place that it has."""
    return {
        job: Place(condition, candidate.settings)
        for condition in reversed(conditions)
        for candidate in condition.candidates
        for job in (*candidate.trials, *candidate.runs)
    }


def summary_of(job: Job) -> dict[str, Any]:
    """Read a run's summary, which is empty unless the run finished."""
    summary = migrations.summary(Run(job.folder).summary) if (job.folder / SUMMARY).is_file() else {}
    return summary if summary.get("status") == "finished" else {}


def draft_conditions(grid: Grid, metrics: Mapping[str, Callable[..., float]] | None = None) -> list[Draft]:
    """Check each condition's settings, as far as that needs neither data nor PyTorch."""
    return [
        Draft(label, point.shown, one.shown, read_request(merge(grid.shared, point.values, one.values, own), metrics))
        for point, (label, own), one in product(grid.varied.choices(), grid.arms.items(), grid.tuned.choices())
    ]


def plan_conditions(drafts: Sequence[Draft], grid: Grid, planner: "Planner") -> list[Condition]:
    """Make a study's jobs, or refuse it."""
    cells = groupby(_narrowed(drafts, grid), lambda draft: (draft.arm, repr(draft.point)))
    conditions = [condition for _, cell in cells for condition in _plan([*cell], grid, planner)]
    # Only varied data makes conditions differ in their score.
    personal = any(one.first.personal for one in conditions)
    continual = any(one.first.identity.settings["tasks"] > 1 for one in conditions)
    for _, (first, *others) in groupby(conditions, lambda condition: condition.point):
        chosen = _score_for(first.first, grid, personal=personal, continual=continual)
        for condition in (first, *others):
            condition.score, condition.reason = chosen
    _check_together(conditions, grid, planner)
    # A list that has no effect would show one result as several.
    for key, lack in idle_settings([draft.request for draft in drafts], conditions[0].first.dataset.target).items():
        if key in grid.varied.given or key in grid.tuned.given:
            raise Refused(f"{no_effect(key, lack)} Give that too, or leave out the list for {key}.")
    return conditions


def _narrowed(drafts: Sequence[Draft], grid: Grid) -> Iterator[Draft]:
    """Keep a part's settings from the arms that lack it, to which its name means nothing or another part."""
    from fedley.runs.recipe import tables_read

    read = [tables_read(draft.request) for draft in drafts]
    by_arm = {(draft.arm, name) for draft, names in zip(drafts, read, strict=True) for name in names}
    for label, values in grid.arms.items():
        for key in values:
            if "." in key and (label, part := key.partition(".")[0]) not in by_arm:
                raise Refused(f"The arm {label} sets {key}, but has no part {part}. Add it to the arm's method.")
    known = {name for _, name in by_arm}
    for draft, names in zip(drafts, read, strict=True):
        tables = {name: table for name, table in draft.request.tables.items() if name in names or name not in known}
        yield replace(draft, request=replace(draft.request, tables=tables))


def _plan(drafts: Sequence[Draft], grid: Grid, planner: "Planner") -> Iterator[Condition]:
    """Make an arm's runs at a point, and their trials. No trial sees the test rows of a run that it chooses for."""
    arm, point = drafts[0].arm, drafts[0].point
    wanted = set(grid.seeds[: grid.auto_seeds.looks[0]] if grid.auto_seeds else grid.seeds)
    planned = [(one, planner.plan(one.request, grid.seeds, grid.folds, arm, point | one.tuned)) for one in drafts]
    _, firsts = planned[0]
    if not (effective := [key for key in grid.tuned.given if _has_effect(key, planned)]):
        yield Condition(arm, point, [Candidate({}, firsts, [])], wanted)
        return
    sharing_test_rows = defaultdict(list)
    for place, job in enumerate(firsts):
        sharing_test_rows[job.identity.digests["data_digest"], job.fold].append(place)
    distinct: dict[Job, tuple[Draft, list[Job]]] = {}
    for draft, runs in planned:
        distinct.setdefault(runs[0], (replace(draft, tuned={key: draft.tuned[key] for key in effective}), runs))
    defaults = planner.defaults(firsts[0], effective)
    for places in sharing_test_rows.values():
        candidates = []
        for draft, runs in distinct.values():
            own = [runs[place] for place in places]
            distance = sum(_distance(value, defaults.get(key)) for key, value in draft.tuned.items())
            candidates.append(Candidate(draft.tuned, own, _trials(draft, own, grid, planner), distance))
        seeds = [firsts[place].seed for place in places]
        yield Condition(arm, point, candidates, wanted, None if seeds == grid.seeds else seeds)


def _has_effect(key: str, planned: Sequence[tuple[Draft, Sequence[Job]]]) -> bool:
    """Whether changing this setting alone ever makes another run."""
    runs: dict[str, Job] = {}
    return any(runs.setdefault(repr(draft.tuned | {key: None}), jobs[0]) is not jobs[0] for draft, jobs in planned)


def _trials(draft: Draft, runs: Sequence[Job], grid: Grid, planner: "Planner") -> list[Job]:
    """Make a candidate's trials, each on another fifth of the training rows that `runs` share."""
    rows, folds, given = runs[0].dataset.train, [] if runs[0].fold is None else [runs[0].fold], grid.settings.tune_seeds
    units = len(rows) if rows.groups is None else len(np.unique(rows.groups))
    # Otherwise all have the first seed, so that adding seeds to a study changes no choice.
    seeds = grid.seeds if given and len(runs) == len(grid.seeds) else [runs[0].seed]
    trials = []
    for trial in range(given or min(FIFTHS, math.ceil(ENOUGH_VALIDATION * FIFTHS / units))):
        validating = draft.request.with_values(score_on="validation", validation_fold=trial % FIFTHS)
        trials += planner.plan(validating, [seeds[trial % len(seeds)]], folds, draft.arm, draft.point | draft.tuned)
    return list(dict.fromkeys(trials))


def _score_for(job: Job, grid: Grid, *, personal: bool, continual: bool) -> tuple[Score, str]:
    """Choose the score from the study's methods and this job's training data, and say why."""
    dataset, given = job.dataset, job.request.settings.score
    basic = basic_score(entries := score_entries(dataset.target))
    if given != "auto":
        is_known = given in BY_KEY or given in dataset.target.scores or given.startswith("-")
        turned = f"; higher is taken as better, and score = “-{given}” would turn that round"
        return score_named(given, entries), "you chose it" + turned * (not is_known)
    if grid.usual_score:
        return usual_score(basic, continual), "that is the paper’s kind of score"
    counts, sites = np.bincount(dataset.train.labels, minlength=len(dataset.classes)).tolist(), bool(dataset.sites)
    # Sites that share a test set have no scores of their own.
    personal = personal and not (sites and dataset.test.sites is None)
    score, why = automatic_score(basic, dataset.classes, counts, personal=personal, continual=continual, sites=sites)
    return score_named(score.key, entries), why


def _check_together(conditions: Sequence[Condition], grid: Grid, planner: "Planner") -> None:
    """Make the checks that need all of a study's conditions."""
    used = {key for condition in conditions for one in condition.candidates for key in one.runs[0].identity.settings}
    tuned = {key for condition in conditions for key in condition.candidates[0].settings}
    for key in grid.varied.given:
        if "." in key and key not in used:
            raise Refused(f"{key} is varied, but no arm has the part {key.partition('.')[0]}. Add it to a method.")
    for key in grid.tuned.given.keys() - tuned:
        raise Refused(f"{key} is tuned, but changes no arm: each lacks its part or sets it. Leave it out of --tune.")

    tunable = (one for one in conditions if one.trials or tuned.isdisjoint(one.first.request.unused))
    budgets = {condition.arm: len(condition.candidates) for condition in tunable}
    if len(set(budgets.values())) > 1:
        planner.warn(
            f"Tuning chooses among more candidates for some arms ({some_of(f'{a}: {n}' for a, n in budgets.items())}), "
            "since a tuned setting does not bear on the others. For a fair comparison, tune as many values of theirs."
        )
    streams: dict[str, str | None] = {}
    for condition in conditions:
        job, digest = condition.first, condition.first.identity.digests["stream_digest"]
        # A fit from sums has the reserve's rows too, which is part of its method.
        fits_all = bool(job.request.unused) and not job.request.settings.reserve
        if streams.setdefault(repr([condition.point, job.seed, job.fold, fits_all]), digest) != digest:
            planner.warn(f"{condition.arm} has a stream of its own, so its differences are not from its method alone.")
