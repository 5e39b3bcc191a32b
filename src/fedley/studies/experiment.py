"""One study, or several that share a folder and their runs, from the grid to the report."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedley.core.display import Display
from fedley.core.errors import Refused, RunFailed, some_of
from fedley.core.settings import EXECUTION_KEYS, Settings
from fedley.core.text import counted
from fedley.core.validation import validated
from fedley.records.run import IDENTITY, REPORT, SUMMARY
from fedley.records.study import CLAIMS, RESULTS, RUNS, STUDIES, STUDY, StudyIndex, StudyList
from fedley.report.comparison import Comparison
from fedley.report.folders import record_winners
from fedley.report.outcomes import read_study
from fedley.runs.folder import locked
from fedley.runs.idle import idle_warnings
from fedley.studies.conditions import Condition, Draft, Place, draft_conditions, places_of, plan_conditions
from fedley.studies.dry_run import DryRun, list_runs
from fedley.studies.grid import Grid
from fedley.studies.index import edge_warnings, save_index, stored_index
from fedley.studies.job import Job
from fedley.studies.run_folders import delete_other_runs
from fedley.studies.runner import Runner
from fedley.studies.shards import Shard
from fedley.studies.training import OnRound, Stopped, Training

#: Each study's conditions, by its name.
Studies = Mapping[str, Sequence[Condition]]


@dataclass(frozen=True)
class Experiment:
    """The studies of one folder, and how to run them."""

    folder: Path
    #: Each study by its subfolder, or one study called "", which is the folder's own.
    grids: Mapping[str, Grid]
    #: What made a folder of several studies, such as a paper's name.
    name: str = ""
    title: str = ""
    metrics: Mapping[str, Callable[..., float]] | None = None
    on_round: OnRound | None = None
    shard: Shard | None = None
    #: Whether what the folder holds beyond this study's runs is deleted, where otherwise it stays in the report.
    overwrite: bool = False
    drop_checkpoints: bool = False
    #: Called once the runs have ended, before the report is written.
    conclude: Callable[[], object] = lambda: None

    def dry_run(self, display: Display) -> DryRun:
        """List the runs, and write nothing. This refuses whatever `run` would, but joins no cluster."""
        studies, finished = self._plan(self._draft(), display)
        return DryRun(list_runs(studies, finished, self._own_jobs(studies)), self._adds_seeds)

    def run(self, display: Display) -> int:
        """Train what is missing, and write the report. Return how many tuning trials failed."""
        drafts, most_runs = self._draft(), sum(grid.most_runs for grid in self.grids.values())
        with closing(Runner(self._execution(), most_runs, display)) as runner:
            studies, finished = self._plan(drafts, display)
            own = self._own_jobs(studies)
            training = Training(runner, display, own, finished, self.on_round, self.drop_checkpoints)
            # Shards never write to the same run, and any of them writes the same index.
            with nullcontext() if self.shard else locked(self.folder):
                try:
                    self._train(studies, training)
                except Stopped as stop:
                    raise (stop.__cause__ or stop) from None
                except OSError as error:
                    raise RunFailed(
                        f"Cannot write in {self.folder}: {error.strerror}. Mend that; the same command then resumes."
                    ) from error
                runner.close()
                self._report(studies, training)
        return len(training.errors.keys() & {job for condition in _joined(studies) for job in condition.trials})

    @property
    def _adds_seeds(self) -> bool:
        return any(grid.auto_seeds for grid in self.grids.values())

    def _execution(self) -> Settings:
        """Return the settings that say where the studies run."""
        grids = self.grids.values()
        given: dict[str, Any] = {key: one.shared[key] for one in grids for key in EXECUTION_KEYS if key in one.shared}
        given["workers"] = min((grid.workers for grid in grids if grid.workers), default=None)
        return validated(Settings, given)

    def _own_jobs(self, studies: Studies) -> dict[Job, Place]:
        places = places_of(_joined(studies))
        return {job: places[job] for job in self.shard.share(_joined(studies))} if self.shard else places

    def _draft(self) -> dict[str, list[Draft]]:
        """Make the checks that need neither data nor PyTorch."""
        folder, own = self.folder, STUDIES if self.name else STUDY
        names = (IDENTITY, STUDY, STUDIES, CLAIMS, RESULTS, REPORT, *(name for name in self.grids if name))
        # In this order, since another shard may be beginning the study, and writes its index first.
        taken = [name for name in names if (folder / name).exists()]
        if not (folder / own).exists():
            if taken:
                raise Refused(f"{folder} holds other work ({some_of(taken)}). Choose another --out.")
        elif self.name and (other := StudyList.load(folder).name) != self.name:
            raise Refused(f"{folder} holds the studies of {other}. Choose another --out.")
        if self.shard and self._adds_seeds:
            raise Refused("--seeds auto decides from all the runs, which no shard has. Give a number of seeds.")
        return {name: draft_conditions(grid, self.metrics) for name, grid in self.grids.items()}

    def _plan(self, drafts: Mapping[str, list[Draft]], display: Display) -> tuple[Studies, set[Job]]:
        """Check every run, and return the studies' conditions and the jobs that are finished."""
        from fedley.studies.planner import Planner

        planner = Planner(self.folder / RUNS, display)
        studies = {name: plan_conditions(drafts[name], grid, planner) for name, grid in self.grids.items()}
        # Over all of a folder's studies, since a preset gives them settings in common.
        target = next(iter(studies.values()))[0].first.dataset.target
        for warning in idle_warnings([draft.request for study in drafts.values() for draft in study], target):
            planner.warn(warning)
        return studies, planner.finished

    def _train(self, studies: Studies, training: Training) -> None:
        """Train the tuning trials, and then the runs for as long as any condition needs more seeds."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.overwrite:
            delete_other_runs(self.folder / RUNS, {job.folder.name for job in places_of(_joined(studies))})
        if self.name:
            StudyList(name=self.name, title=self.title, studies=list(self.grids)).save(self.folder)
            (self.folder / CLAIMS).unlink(missing_ok=True)
        while studies:
            training.train([job for one in _joined(studies) if one.runs() for job in one.trials], "tuning trial")
            # Saved before training too, so that `fedley report` can show a study that was cut short.
            training.train(self._save_indexes(studies, training), "run")
            if training.errors:
                self._save_indexes(studies, training)
            studies = {name: study for name, study in studies.items() if self._add_seeds(name, study)}
        for name in self.grids:
            for warning in edge_warnings(StudyIndex.load(self.folder / name)):
                training.display.warn(warning)

    def _add_seeds(self, name: str, study: Sequence[Condition]) -> bool:
        """Give more seeds to the conditions that the report's verdict waits for, and return whether any got some."""
        settings = Comparison(read_study(self.folder, name)).settings if self.grids[name].auto_seeds else []
        waiting = (one for one in settings if one.decision.reason == "waiting")
        counts = {(repr(one.point), arm): one.decision.seeds for one in waiting for arm in one.decision.standing}
        growing = [one for one in study if counts.get((repr(one.point), one.arm), 0) > len(one.wanted)]
        for condition in growing:
            condition.wanted = set(range(counts[repr(condition.point), condition.arm]))
        return bool(growing)

    def _save_indexes(self, studies: Studies, training: Training) -> list[Job]:
        """Save each study's index, and return the jobs that they name."""
        joins = not (self.name or self.overwrite)
        return [
            job
            for name, study in studies.items()
            for job in save_index(self.folder / name, self.grids[name], study, training, joins_earlier=joins)
        ]

    def _report(self, studies: Studies, training: Training) -> None:
        from fedley.report.pages import write_study_report

        summaries = [job.folder / SUMMARY for job in places_of(_joined(studies))]
        # Another shard may end meanwhile, and must not have its report replaced by one that lacks its runs.
        while True:
            ended = [path.exists() for path in summaries]
            if self.shard:
                self._save_indexes(studies, training)
            for name in studies:
                record_winners(self.folder / name)
            index = stored_index(self.folder)
            self.conclude()
            write_study_report(self.folder)
            if (ended, index) == ([path.exists() for path in summaries], stored_index(self.folder)):
                break
        if index and index.earlier:
            earlier = counted(len(index.earlier), "earlier study", "earlier studies")
            training.display.say(f"The report also has the runs of {earlier} in this folder. --overwrite deletes them.")


def _joined(studies: Studies) -> list[Condition]:
    return [condition for study in studies.values() for condition in study]
