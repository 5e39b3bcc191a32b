"""Reading what became of each run, from the folder of a run, a study or several studies."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from fedley.core.errors import Refused
from fedley.records import migrations
from fedley.records.run import CONFIG, STREAM, Run
from fedley.records.study import CLAIMS, STUDIES, STUDY, StudyIndex, StudyList, StudyRun
from fedley.report.merging import merged
from fedley.report.scores import Score, automatic_score, basic_score, is_continual, score_named, usual_score
from fedley.report.statistics import Measured, RunKey, measured
from fedley.report.stream_summary import StreamSummary

Status = Literal["finished", "diverged", "failed", "missing"]

_RUNNING_TOTALS: tuple[str, ...] = ("bytes_up", "bytes_down", "synthetic_samples")


@dataclass(frozen=True)
class Outcome:
    entry: StudyRun
    status: Status
    reason: str | None = None
    #: None unless the run finished or diverged, or is `alone`.
    run: Run | None = None
    summary: Mapping[str, Any] = field(default_factory=dict)
    #: Whether the report is of this run alone, which then shows its curves and costs even if it has no score.
    alone: bool = False

    @property
    def key(self) -> RunKey:
        """What pairs it with another arm's run."""
        return self.entry.seed, self.entry.fold

    def measured(self, key: str) -> Measured:
        """An entry of the summary, with how it depends on the test rows."""
        return measured(self.summary[key], self.run.replicates if self.run else {}, key)

    @property
    def version(self) -> str | None:
        """Of the Fedley that made the summary."""
        version: str | None = (self.summary.get("versions") or {}).get("fedley")
        return version


@dataclass(frozen=True)
class Study:
    #: Its subfolder; empty if it is the folder itself.
    name: str
    index: StudyIndex
    outcomes: list[Outcome]

    def ranked_on(self, outcome: Outcome) -> Score:
        summary = outcome.summary
        key = outcome.entry.score or self.index.score or usual_score(basic_score(summary), self.is_continual).key
        return score_named("-" * self.index.lower_is_better + key, summary)

    @cached_property
    def is_continual(self) -> bool:
        return any(is_continual(outcome.summary) for outcome in self.outcomes)

    def folder_of(self, outcome: Outcome) -> str:
        """A run's folder, relative to the one reported on."""
        return outcome.entry.folder and posixpath.normpath(posixpath.join(self.name, outcome.entry.folder))


def is_study_folder(folder: str | Path) -> bool:
    """Whether the folder holds a study, studies in subfolders, or claims."""
    return bool(_study_names(Path(folder))) or any(Path(folder, name).is_file() for name in (CLAIMS, STUDIES))


def read_studies(folder: Path, *, with_earlier: bool = True) -> list[Study]:
    """The folder's own study, or else those of its subfolders: as it lists them, or one-task studies first."""
    if not is_study_folder(folder):
        raise Refused(
            f"{folder} is not a study's folder: it has no {STUDY}. Name the --out folder of compare, reproduce or demo."
        )
    studies = [read_study(folder, name, with_earlier=with_earlier) for name in _study_names(folder)]
    return studies if (folder / STUDIES).is_file() else sorted(studies, key=lambda study: study.is_continual)


def read_study(folder: Path, name: str, *, with_earlier: bool = False) -> Study:
    index = StudyIndex.load(folder / name)
    if with_earlier and index.earlier:
        index = merged(folder / name, [index, *index.earlier])
    return Study(name, index, [_outcome(folder / name, entry) for entry in index.runs])


def read_run(run: Run, score: str | None = None) -> Study:
    """A run as a study of one, ranked on `score` or else on what its own setting picks."""
    last, score = [{}, *public_rounds(run)][-1], score or run.config.get("score", "auto")
    so_far = {key: last[key] for key in _RUNNING_TOTALS if key in last}
    summary = migrations.summary(run.summary) if run.ended else so_far
    if stream := read_stream(run):
        summary = {"target": stream.target, "own_scores": run.stream.get("own_scores", ()), **summary}
        if score == "auto":
            counts = [sum(column) for column in zip(*stream.counts, run.stream["reserve"], strict=True)]
            personal = bool(summary.get("personal")) and summary.get("client_mean") is not None
            kind = {"personal": personal, "continual": len(stream.tasks) > 1, "sites": bool(stream.sites)}
            score = automatic_score(basic_score(summary), stream.classes, counts, **kind)[0].key
    arm = str(summary.get("method") or run.config.get("method", "A run"))
    entry = StudyRun(arm=arm, seed=run.config.get("seed", 0), point={}, folder="")
    index = StudyIndex(arms=[arm], baseline=arm, varied={}, runs=[entry], score=None if score == "auto" else score)
    outcome = Outcome(entry, summary.get("status", "missing"), summary.get("reason"), run, summary, alone=True)
    return Study("", index, [outcome])


def read_stream(run: Run) -> StreamSummary | None:
    """None for a run that was killed as it began."""
    return StreamSummary(run.stream) if (run.folder / STREAM).is_file() else None


def public_rounds(run: Run) -> list[dict[str, Any]]:
    """The rounds whose cohorts a report may describe. A private run has none: its guarantee needs them kept secret."""
    return [record for record in run.rounds if "epsilon" not in record]


def _study_names(folder: Path) -> list[str]:
    if (folder / STUDY).is_file():
        return [""]
    if listed := StudyList.find(folder):
        return [name for name in listed.studies if (folder / name / STUDY).is_file()]
    return sorted(path.parent.name for path in folder.glob(f"*/{STUDY}"))


def _outcome(folder: Path, entry: StudyRun) -> Outcome:
    run = Run(folder / entry.folder) if (folder / entry.folder / CONFIG).is_file() else None
    if run is None or not run.ended:
        return Outcome(entry, "missing" if entry.error is None else "failed", entry.error)
    try:
        summary, _, _, _ = migrations.summary(run.summary), run.config, run.rounds, run.replicates
    except Refused as damage:
        # One damaged run must not cost the report of all the others.
        return Outcome(entry, "failed", str(damage))
    return Outcome(entry, summary["status"], summary.get("reason"), run, summary)
