"""Training those of a study's runs that are missing, and telling the user how each ended."""

import json
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedley.core.display import Display
from fedley.core.text import counted
from fedley.records.run import CHECKPOINT, ROUNDS
from fedley.report.scores import score_named
from fedley.studies.conditions import Place, summary_of
from fedley.studies.job import Job, JobResult
from fedley.studies.runner import Runner, Watch

OnRound = Callable[[dict[str, Any]], object]


class Stopped(BaseException):
    """Carries an exception of `on_round` past the handlers that would take it for one run's failure."""


@dataclass
class Training:
    """Trains each job at most once, in however many calls it is asked for."""

    runner: Runner
    display: Display
    #: The jobs that this process is to train, which are all of them unless it is a shard.
    own: Mapping[Job, Place]
    #: The jobs whose folders held all their results from the start.
    finished: Collection[Job]
    on_round: OnRound | None
    drop_checkpoints: bool
    errors: dict[Job, str] = field(default_factory=dict)
    _asked: set[Job] = field(default_factory=set)

    def train(self, jobs: Iterable[Job], unit: str) -> None:
        """Train the jobs that are missing. `unit` is "run" or "tuning trial"."""
        wanted = [job for job in dict.fromkeys(jobs) if job in self.own and job not in self._asked]
        self._asked.update(wanted)
        if kept := [job for job in wanted if job in self.finished]:
            self.display.say(f"Keeping {counted(len(kept), f'finished {unit}')}; {len(wanted) - len(kept):,} to train.")
        for job in kept:
            self._tidy(job)
        if not (missing := [job for job in wanted if job not in self.finished]):
            return
        labels = {job: self.own[job].labels(job) | {"tuning": unit != "run"} for job in missing}
        watch = _watcher(labels, self.on_round) if self.on_round else lambda: None
        with self.display.progress(unit, 0, len(missing), sum(job.cost.seconds for job in missing)) as advance:
            for job, result in self.runner.run(missing, watch):
                watch()
                outcome = self._record(job, result)
                if result.warnings:
                    more = f" ({len(result.warnings) - 1:,} more warnings)" if len(result.warnings) > 1 else ""
                    self.display.warn(f"{job.title}: {result.warnings[0]}{more}")
                advance(f"{job.title}: {outcome}", job.cost.seconds)

    def _record(self, job: Job, result: JobResult) -> str:
        """Note how a run ended, and return that in a word or two."""
        if result.error is not None:
            self.errors[job] = result.error
            self.display.warn(f"{job.title} failed: {result.error}")
            return "failed"
        self._tidy(job)
        score = score_named(self.own[job].condition.score.key, summary := summary_of(job))
        return f"{score.name} {score.text(summary.get(score.key))}" if summary else "diverged"

    def _tidy(self, job: Job) -> None:
        if self.drop_checkpoints:
            shutil.rmtree(job.folder / CHECKPOINT, ignore_errors=True)


def _watcher(labels: Mapping[Job, Mapping[str, Any]], on_round: OnRound) -> Watch:
    """Make a function that passes new rounds to `on_round`. Runs train in other processes, so it reads their logs."""
    sizes, shown = dict.fromkeys(labels, 0), {job: len(_lines(job)) for job in labels}

    def watch() -> None:
        for job, known in sizes.items():
            path = job.folder / ROUNDS
            if path.exists() and (size := path.stat().st_size) != known:
                sizes[job] = size
                for line in _lines(job)[shown[job] :]:
                    shown[job] += 1
                    try:
                        on_round({**labels[job], **json.loads(line)})
                    except Exception as error:
                        raise Stopped from error

    return watch


def _lines(job: Job) -> list[bytes]:
    path = job.folder / ROUNDS
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []
