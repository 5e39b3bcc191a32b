"""A study's index, from its conditions and from the studies that its folder held before."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fedley.core.errors import Refused, some_of
from fedley.core.files import read_if_whole
from fedley.core.settings import FUNCTION_KEYS
from fedley.records.run import IDENTITY, RUN_FORMAT, SUMMARY, Run
from fedley.records.study import StudyIndex, StudyRun
from fedley.studies.conditions import Condition, Place, places_of
from fedley.studies.grid import Grid
from fedley.studies.job import Job
from fedley.studies.training import Training

_NO_CHOICE = "Tuning had nothing to choose: every trial diverged or failed. Try other values."
#: The settings that can name the user's code.
_CODE_KEYS = ("method", "generator", "model", "target", *FUNCTION_KEYS)


def save_index(
    folder: Path, grid: Grid, conditions: Sequence[Condition], training: Training, *, joins_earlier: bool
) -> list[Job]:
    """Save a study's index with the seeds that are wanted so far, and return the jobs that it names."""
    stored, runs, jobs, choices = stored_index(folder), [], [], []
    of_other_shards = {entry.folder: entry.error for entry in stored.runs} if stored else {}
    for condition in filter(Condition.runs, conditions):
        chosen, tuned = condition.choose()
        # Another shard may still be at its trials. One that failed has no summary, so that shard's record tells.
        tried = all(job in training.own or (job.folder / SUMMARY).exists() for job in condition.trials)
        tried = tried or (stored is not None and tuned in stored.tuned)
        choices += [tuned] if tried and tuned else []
        for job in condition.runs(chosen):
            entry = StudyRun(arm=condition.arm, seed=job.seed, fold=job.fold, point=condition.point, folder="")
            entry.score = condition.score.key
            if tried and chosen:
                entry.folder = _relative(job, folder)
                entry.error = training.errors.get(job) if job in training.own else of_other_shards.get(entry.folder)
                jobs.append(job)
            elif tried:
                entry.error = _NO_CHOICE
            runs.append(entry)
    # A tuned arm has a condition for each set of test rows, and its runs are listed by seed all the same.
    cells = {repr([one.arm, one.point]): at for at, one in enumerate(conditions)}
    turns = {seed: at for at, seed in enumerate(grid.seeds)}
    folder.mkdir(exist_ok=True)
    StudyIndex(
        arms=list(grid.arms),
        baseline=str(grid.settings.baseline),
        varied=grid.varied.shown,
        runs=sorted(runs, key=lambda entry: (cells[repr([entry.arm, entry.point])], turns[entry.seed])),
        tuned=choices,
        target_score=grid.settings.target_score,
        score=conditions[0].score.key,
        score_reasons={condition.score.key: condition.reason for condition in conditions},
        lower_is_better=conditions[0].score.lower_is_better,
        auto_seeds=grid.auto_seeds,
        earlier=_earlier_studies(folder, stored, places_of(conditions)) if stored and joins_earlier else [],
    ).save(folder)
    return jobs


def edge_warnings(index: StudyIndex) -> Iterator[str]:
    """Name each value that tuning chose at the edge of its grid, with the arms that got it."""
    arms: dict[str, dict[str, None]] = defaultdict(dict)
    for tuned in index.tuned:
        for key in tuned.at_edge:
            arms[f"{key} = {tuned.chosen[key]}"][tuned.arm] = None
    for choice, names in arms.items():
        yield f"Tuning chose {choice} for {some_of(names)}, which is at the edge of its grid. Try values beyond it."


def stored_index(folder: Path) -> StudyIndex | None:
    """Load a folder's index. A damaged one counts as none, since the study's command rebuilds it."""
    with suppress(Refused):
        return StudyIndex.load(folder)
    return None


def _earlier_studies(folder: Path, stored: StudyIndex, jobs: Mapping[Job, Place]) -> list[StudyIndex]:
    """List the folder's studies that have results which `jobs` lack, the latest first.

    Each is cut to its ended runs, less those of an arm whose code has been edited since.
    """
    own = {_relative(job, folder) for job in jobs}
    covered, kept = set(own), []
    by_arm = defaultdict(list)
    for job, place in jobs.items():
        by_arm[place.condition.arm].append(job)
    for index in (stored, *stored.earlier):
        runs = [entry for entry in index.runs if entry.folder and (folder / entry.folder / SUMMARY).exists()]
        runs = [one for one in runs if one.folder in own or not _is_outdated(folder / one.folder, by_arm[one.arm])]
        if not covered.issuperset(folders := [entry.folder for entry in runs]):
            covered.update(folders)
            kept.append(index.model_copy(update={"runs": runs, "earlier": []}))
    return kept


def _is_outdated(run: Path, jobs: Sequence[Job]) -> bool:
    """Whether the jobs name the same parts, model and functions as a stored run, and that code has changed."""
    identity = read_if_whole(run / IDENTITY, RUN_FORMAT)
    if not identity.get("code_digest") or any(
        job.identity.digests["code_digest"] == identity["code_digest"] for job in jobs
    ):
        return False
    try:
        config = Run(run).config
    except Refused:
        return False
    # The digest of one's own model covers its shape, which follows from the data.
    any_data = identity.get("settings", {}).get("model") != "own"
    source = identity.get("first_digest", identity.get("data_digest"))
    return any(
        all(config.get(key) == job.config.get(key) for key in _CODE_KEYS)
        and (any_data or source == (job.identity.first_digest or job.identity.digests["data_digest"]))
        for job in jobs
    )


def _relative(job: Job, folder: Path) -> str:
    return Path(os.path.relpath(job.folder, folder)).as_posix()
