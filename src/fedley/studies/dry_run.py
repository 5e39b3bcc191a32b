"""A dry run, which lists a study's runs and says which of them are missing."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fedley.core.text import counted
from fedley.report.blocks import Row
from fedley.report.formatting import NO_VALUE, setting_name, setting_value
from fedley.report.table import ReportTable
from fedley.studies.conditions import Condition, Place
from fedley.studies.job import Job

_FIRST, _LAST = ("study", "method", "seed", "fold"), ("purpose", "status")


@dataclass(frozen=True)
class DryRun:
    """A row for each run, whose `status` is `finished`, `missing`, or `repeat` if an earlier row is the same run."""

    rows: list[Row]
    auto_seeds: bool

    def table(self) -> ReportTable:
        keys = list(dict.fromkeys(key for row in self.rows for key in row if key not in _LAST)) + list(_LAST)
        header = [key.title() if key in _FIRST + _LAST else setting_name(key) for key in keys]
        return ReportTable(header, [[setting_value(row.get(key, NO_VALUE)) for key in keys] for row in self.rows])

    def summary(self) -> str:
        missing = sum(row["status"] == "missing" for row in self.rows)
        more = " These are the first seeds, and more follow if the leader is not clear." * self.auto_seeds
        return f"{counted(len(self.rows), 'run')}, {f'{missing:,} to train' if missing else 'all finished'}.{more}"


def list_runs(studies: Mapping[str, Sequence[Condition]], ended: Collection[Job], own: Collection[Job]) -> list[Row]:
    """List those of the studies' runs and tuning trials that are in `own`."""
    rows, seen = [], set()
    for study, conditions in studies.items():
        for condition in filter(Condition.runs, conditions):
            tuned = all(job in ended for job in condition.trials)
            chosen = (condition.choose()[0] if tuned else None) or condition.candidates[0]
            listed = [("tuning", one.settings, job) for one in condition.candidates for job in one.trials]
            listed += [("result", chosen.settings if tuned else {}, job) for job in condition.runs(chosen)]
            for purpose, settings, job in listed:
                finished = job in ended and (tuned or purpose == "tuning")
                status = "finished" if finished else "repeat" if job in seen else "missing"
                seen.add(job)
                if job in own:
                    row = Place(condition, settings).labels(job) | {"purpose": purpose, "status": status}
                    row |= {"validation_fold": job.request.settings.validation_fold} if purpose == "tuning" else {}
                    rows.append({"study": study} | row if study else row)
    return rows
