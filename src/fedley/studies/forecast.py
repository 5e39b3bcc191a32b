"""A dry run: which runs there are, and the time and disk that the missing ones should take."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from fedley.core.text import counted, format_bytes, format_seconds
from fedley.records.run import Run
from fedley.report.table import ReportTable
from fedley.report.wording import NO_VALUE, setting_name, setting_value
from fedley.studies.cells import Cell
from fedley.studies.grid import Grid
from fedley.studies.job import Job

_FIRST = ("study", "method", "seed")
_LAST = ("purpose", "status", "seconds", "disk_bytes")


@dataclass(frozen=True)
class Forecast:
    #: A row a run. One that is finished or the same as an earlier row takes no seconds and no disk.
    rows: list[dict[str, Any]]
    cores: int
    on_gpu: bool
    draws: bool
    #: The runs that `seeds = "auto"` may add to these.
    further: int

    def table(self) -> ReportTable:
        keys = list(dict.fromkeys(key for row in self.rows for key in row if key not in (*_FIRST, *_LAST)))
        lead = [key for key in _FIRST if key in self.rows[0]]
        rows = [
            [
                *(setting_value(row.get(key, NO_VALUE)) for key in (*lead, *keys)),
                row["status"] + " (tuning)" * (row["purpose"] == "tuning"),
                *([format_seconds(row["seconds"]), format_bytes(row["disk_bytes"])] if row["seconds"] else ["", ""]),
            ]
            for row in self.rows
        ]
        header = [*(key.title() for key in lead), *map(setting_name, keys), "Status", "Core time", "Disk"]
        return ReportTable(header, rows, numeric=(len(header) - 2, len(header) - 1))

    def summary(self) -> str:
        missing = [row for row in self.rows if row["status"] == "missing"]
        runs = counted(len(self.rows), "run")
        further = f" Up to {self.further:,} more may follow, if the seeds cannot tell yet." * bool(self.further)
        if not missing:
            return f"{runs}, all finished.{further}"
        seconds = sum(row["seconds"] for row in missing) / self.cores
        disk = format_bytes(sum(row["disk_bytes"] for row in missing))
        where = "a CPU core (a GPU is not modelled)" if self.on_gpu else counted(self.cores, "core")
        return (
            f"{runs}, {len(missing):,} to train: about {format_seconds(seconds)} on {where}, and {disk}.{further} "
            "Figures are measured where another seed has finished. Otherwise they are modelled for plain FedAvg, "
            "without the work and state that parts add, and can be out by a factor of 3."
        ) + " Drawing pictures is not modelled either, and can take far longer than training." * self.draws


def forecast(
    studies: Mapping[str, Sequence[Cell]],
    grids: Mapping[str, Grid],
    ended: Collection[Job],
    cores: int,
    share: Collection[Job] | None,
) -> Forecast:
    """`share` holds a shard's jobs."""
    rows: list[dict[str, Any]] = []
    seen: set[Job] = set()
    further = 0
    for study, cells in studies.items():
        for cell in cells:
            tuned = all(job in ended for job in cell.trials)
            chosen = (cell.choose()[0] if tuned else None) or cell.candidates[0]
            groups = [("tuning", one.settings, one.trials) for one in cell.candidates]
            groups.append(("result", chosen.settings if tuned else {}, chosen.runs[: grids[study].first_seeds]))
            further += sum(not (tuned and job in ended) for job in chosen.runs[grids[study].first_seeds :])
            for purpose, settings, jobs in groups:
                # Until tuning has chosen, the first candidate only stands in for the cost.
                known = tuned or purpose == "tuning"
                measured = (
                    _measured([job for job in jobs if job in ended]) if not all(job in ended for job in jobs) else None
                )
                for job in (job for job in jobs if share is None or job in share):
                    status = "finished" if known and job in ended else "repeat" if job in seen else "missing"
                    seen.add(job)
                    cost = measured or (job.cost.seconds, job.cost.disk_bytes)
                    rows.append(
                        ({"study": study} if study else {})
                        | {"method": cell.arm, "seed": job.request.settings.seed, **cell.point, **settings}
                        | dict(zip(_LAST, (purpose, status, *(cost if status == "missing" else (0, 0))), strict=True))
                    )
    on_gpu = any(job.on_gpu for job in seen)
    return Forecast(rows, 1 if on_gpu else cores, on_gpu, any(job.cost.draws for job in seen), further)


def _measured(jobs: Sequence[Job]) -> tuple[float, int] | None:
    """The mean seconds and bytes of those runs that went to their end."""
    runs = [run for run in (Run(job.folder) for job in jobs) if run.summary["status"] == "finished"]
    if not runs:
        return None
    seconds = fmean(sum(run.summary[f"{work}_seconds"] for work in ("train", "eval", "generation")) for run in runs)
    sizes = (sum(path.stat().st_size for path in run.folder.rglob("*") if path.is_file()) for run in runs)
    # A drawing run had all its cores.
    seconds *= jobs[0].cost.useful_cores if jobs[0].cost.draws else 1
    return seconds, round(fmean(sizes))
