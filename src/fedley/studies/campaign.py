"""Carrying out one study, or several that share a folder and their runs."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedley.core.display import Display
from fedley.core.errors import Refused, RunFailed, some_of
from fedley.core.machine import permitted_cores
from fedley.core.settings import EXECUTION_KEYS, Settings
from fedley.core.text import counted
from fedley.core.validation import validated
from fedley.executors.ray_executor import open_ray
from fedley.records.run import IDENTITY, REPORT
from fedley.records.study import CLAIMS, RESULTS, RUNS, STUDIES, STUDY, StudyIndex, StudyList, StudyRun
from fedley.report.comparison import Comparison
from fedley.report.outcomes import read_study
from fedley.report.scores import score_named
from fedley.runs.folder import locked
from fedley.runs.idle import idle_warnings
from fedley.studies.cells import (
    Cell,
    Draft,
    check_cells,
    draft_cells,
    plan_cell,
    refuse_idle_lists,
    requests_of,
    share_out,
    summary_of,
    with_scores,
)
from fedley.studies.forecast import Forecast, forecast
from fedley.studies.grid import Grid
from fedley.studies.job import Job
from fedley.studies.runner import LocalRunner, Runner

if TYPE_CHECKING:
    from fedley.studies.planner import Planner

_NO_CHOICE = "Tuning had nothing to choose: every trial diverged or failed. Try other values."


@dataclass(frozen=True)
class Campaign:
    folder: Path
    #: Each study by its subfolder, or one study called "", which is the folder's own.
    grids: Mapping[str, Grid]
    #: What made a folder of several studies, such as a paper's name.
    name: str = ""
    title: str = ""
    metrics: Mapping[str, Callable[..., float]] | None = None

    def forecast(self, display: Display) -> Forecast:
        """Makes every refusal that `carry_out` would but a cluster's, and writes nothing."""
        cells, planner = self._plan(self._draft(), display)
        expected = forecast(cells, self.grids, planner.ended, self._workers or permitted_cores())
        if expected.further and all(self._is_decided(name, cells[name], planner.ended) for name in cells):
            return replace(expected, further=0)
        return expected

    def carry_out(self, display: Display, conclude: Callable[[], object] | None = None) -> int:
        """Train what is missing, `conclude`, and write the report. Returns how many tuning trials failed."""
        drafts = self._draft()
        with self._runner(display) as runner:
            cells, planner = self._plan(drafts, display)
            with locked(self.folder):
                try:
                    failed_trials = self._train(cells, _Training(runner, planner.ended, display))
                except OSError as error:
                    raise RunFailed(
                        f"Cannot write in {self.folder}: {error.strerror}. Mend that; the same command then resumes."
                    ) from error
                runner.close()
                if conclude:
                    conclude()

                from fedley.report.study_report import write_study_report

                write_study_report(self.folder)
        return failed_trials

    @contextmanager
    def _runner(self, display: Display) -> Iterator[Runner]:
        grids = self.grids.values()
        given = {key: grid.shared[key] for grid in grids for key in EXECUTION_KEYS if key in grid.shared}
        execution = validated(Settings, given | {"workers": self._workers})
        if execution.engine == "local":
            with closing(LocalRunner(self._workers, sum(grid.most_runs for grid in grids), display)) as local:
                yield local
            return
        with open_ray(execution, display) as executor:
            from fedley.studies.ray_runner import RayRunner

            with closing(RayRunner(executor.workers)) as remote:
                yield remote

    @property
    def _workers(self) -> int | None:
        return min((grid.workers for grid in self.grids.values() if grid.workers), default=None)

    def _draft(self) -> dict[str, list[Draft]]:
        self._check_folder()
        return {name: draft_cells(grid, self.metrics) for name, grid in self.grids.items()}

    def _check_folder(self) -> None:
        folder, own = self.folder, STUDIES if self.name else STUDY
        if not (folder / own).exists():
            names = (IDENTITY, STUDY, STUDIES, CLAIMS, RESULTS, REPORT, *(name for name in self.grids if name))
            if taken := [name for name in names if (folder / name).exists()]:
                raise Refused(f"{folder} holds other work ({some_of(taken)}). Choose another --out.")
        elif self.name and (other := StudyList.load(folder).name) != self.name:
            raise Refused(f"{folder} holds the studies of {other}. Choose another --out.")

    def _plan(self, drafts: Mapping[str, list[Draft]], display: Display) -> tuple[dict[str, list[Cell]], "Planner"]:
        from fedley.studies.planner import Planner

        planner = Planner(self.folder / RUNS, display)
        cells = {}
        for name, grid in self.grids.items():
            cells[name] = [plan_cell(draft, grid, planner) for draft in share_out(drafts[name], grid)]
            cells[name] = with_scores(cells[name], grid)
            check_cells(cells[name], grid, planner)
            refuse_idle_lists(drafts[name], grid)
        # Over all of a folder's studies, since a preset gives them settings in common.
        for warning in idle_warnings(requests_of(draft for study in drafts.values() for draft in study)):
            planner.warn(warning)
        return cells, planner

    def _train(self, cells: Mapping[str, list[Cell]], training: "_Training") -> int:
        training.train(
            {job: cell.score for study in cells.values() for cell in study for job in cell.trials}, "tuning trial"
        )
        failed_trials = len(training.errors)
        if self.name:
            StudyList(name=self.name, title=self.title, studies=list(self.grids)).save(self.folder)
            (self.folder / CLAIMS).unlink(missing_ok=True)
        seeds = {name: [self.grids[name].first_seeds] * len(study) for name, study in cells.items()}
        while seeds:
            # Saved before training too, so that `fedley report` can show a study that was cut short.
            indexed = (self._index(name, cells[name], seeds[name], training.errors) for name in seeds)
            training.train({job: score for jobs in indexed for job, score in jobs.items()}, "run")
            for name in seeds if training.errors else ():
                self._index(name, cells[name], seeds[name], training.errors)
            grown = {name: self._next_seeds(name, cells[name], seeds[name]) for name in seeds}
            seeds = {name: counts for name, counts in grown.items() if counts != seeds[name]}
        return failed_trials

    def _is_decided(self, name: str, cells: Sequence[Cell], ended: set[Job]) -> bool:
        """Whether the folder holds this very study, and its seeds have already told."""
        if not (self.folder / name / STUDY).is_file():
            return False
        study = read_study(self.folder, name)
        firsts = [job for cell in cells for one in cell.candidates for job in one.trials or one.runs[:1]]
        return (
            ended.issuperset(firsts)
            and (study.index.auto_seeds, study.index.arms) == (self.grids[name].auto_seeds, self.grids[name].labels)
            and all(one.decision.reason != "waiting" for one in Comparison(study).settings)
        )

    def _next_seeds(self, name: str, cells: Sequence[Cell], seeds: list[int]) -> list[int]:
        """How many each cell needs now. It is read from the folder, just as the report's verdict is."""
        if not self.grids[name].auto_seeds:
            return seeds
        waiting = (
            one for one in Comparison(read_study(self.folder, name)).settings if one.decision.reason == "waiting"
        )
        wanted = {(repr(one.point), arm): one.decision.seeds for one in waiting for arm in one.decision.standing}
        return [wanted.get((repr(cell.point), cell.arm), count) for cell, count in zip(cells, seeds, strict=True)]

    def _index(self, name: str, cells: Sequence[Cell], seeds: list[int], errors: Mapping[Job, str]) -> dict[Job, str]:
        """Save a study's index, and return the jobs that it names, each with its score's name."""
        grid, folder, keys = self.grids[name], self.folder / name, [cell.score.removeprefix("-") for cell in cells]
        index = StudyIndex(
            arms=grid.labels,
            baseline=grid.baseline,
            varied=grid.varied.shown,
            runs=[],
            target_score=grid.target_score,
            score=keys[0],
            score_reasons={key: cell.reason for key, cell in zip(keys, cells, strict=True)},
            lower_is_better=score_named(cells[0].score, {}).lower_is_better,
            auto_seeds=grid.auto_seeds,
        )
        jobs = {}
        for cell, key, count in zip(cells, keys, seeds, strict=True):
            chosen, tuned = cell.choose()
            index.tuned += filter(None, [tuned])
            for place, seed in enumerate(grid.seeds[:count]):
                entry = StudyRun(arm=cell.arm, seed=seed, point=cell.point, folder="", error=_NO_CHOICE, score=key)
                if chosen:
                    job = chosen.runs[place]
                    jobs[job] = cell.score
                    entry.folder, entry.error = Path(os.path.relpath(job.folder, folder)).as_posix(), errors.get(job)
                index.runs.append(entry)
        folder.mkdir(exist_ok=True)
        index.save(folder)
        return jobs


class _Training:
    def __init__(self, runner: Runner, ended: set[Job], display: Display) -> None:
        self._runner, self._ended, self._display = runner, ended, display
        self.errors: dict[Job, str] = {}
        self._asked: set[Job] = set()

    def train(self, jobs: Mapping[Job, str], unit: str) -> None:
        """Each job comes with the name of the score to show as it ends."""
        wanted = [job for job in jobs if job not in self._asked]
        self._asked.update(wanted)
        missing = [job for job in wanted if job not in self._ended]
        if kept := len(wanted) - len(missing):
            self._display.say(f"Keeping {counted(kept, f'finished {unit}')}; {len(missing):,} to train.")
        if not missing:
            return
        with self._display.progress(unit, 0, len(missing), sum(job.cost.seconds for job in missing)) as advance:
            for job, ending in self._runner.run(missing):
                if ending.error is None:
                    self._ended.add(job)
                    score = score_named(jobs[job], summary := summary_of(job))
                    outcome = f"{score.name} {score.text(summary.get(score.key))}" if summary else "diverged"
                else:
                    self.errors[job], outcome = ending.error, "failed"
                    self._display.warn(f"{job.title} failed: {ending.error}")
                if ending.warnings:
                    more = f" ({len(ending.warnings) - 1:,} more warnings)" if len(ending.warnings) > 1 else ""
                    self._display.warn(f"{job.title}: {ending.warnings[0]}{more}")
                advance(f"{job.title}: {outcome}", job.cost.seconds)
