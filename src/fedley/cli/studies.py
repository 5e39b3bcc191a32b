"""`fedley compare`, `reproduce` and `demo`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedley.cli.flags import Assignments, Config, Quiet, with_flags
from fedley.cli.output import point_to, show
from fedley.core.config import looks_like_path, read_assignments
from fedley.core.display import Display
from fedley.core.errors import RunFailed, unknown_name
from fedley.core.settings import Settings
from fedley.core.text import counted
from fedley.reproductions import PRESETS
from fedley.studies.settings import StudySettings

if TYPE_CHECKING:
    from fedley.studies.experiment import Experiment

DryRun = Annotated[bool, typer.Option("--dry-run", help="Check the study and list its runs; train nothing.")]
Share = Annotated[str | None, typer.Option(metavar="I/N", help="Train share I of N, counted from 1.")]
DropCheckpoints = Annotated[
    bool, typer.Option("--drop-checkpoints", help="Delete each finished run's checkpoint, to save disk.")
]

_DEMO_SHARED = {"data": "digits", "model": "mlp", "clients": 10, "batch_size": 16, "lr": 0.1, "seeds": "auto"}
_DEMO = {
    "label-skew": {"method": ["fedavg", "fedlbw", "fedeas"], "alpha": 0.05, "rounds": 12},
    "continual": {"method": ["fedavg", "replay"], "tasks": 5, "rho": [0, 1], "rounds": 4},
}


def _out(default: str) -> Any:
    return typer.Option(metavar="DIR", help=f"For the runs and the report.  [default: {default}]")


@with_flags(Settings)
@with_flags(StudySettings)
def compare(
    config: Config = None,
    out: Annotated[Path | None, _out("runs/study")] = None,
    seeds: Annotated[
        str | None, typer.Option(metavar="N|auto", help="auto adds seeds until the leader is clear.  [default: 3]")
    ] = None,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Compare at each value of any setting. May be repeated.")
    ] = None,
    tune: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Give each arm its best value on validation data. May be repeated."),
    ] = None,
    shard: Share = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Delete the folder's runs that this study lacks.")
    ] = False,
    drop_checkpoints: DropCheckpoints = False,
    dry_run: DryRun = False,
    assignments: Assignments = None,
    quiet: Quiet = False,
    **flags: Any,
) -> None:
    """Compare methods over settings and seeds.

    --method, --model, --alpha and every numeric flag take comma lists. Finished runs are kept.
    """
    from fedley.studies.compare import study

    flags["seeds"] = seeds
    for table, given in (("vary", vary), ("tune", tune)):
        flags |= {f"{table}.{key}": text for key, text in read_assignments(given, f"--{table}").items()}
    experiment = replace(study(config, out, flags, read_assignments(assignments)), overwrite=overwrite)
    _run_studies(experiment, quiet, dry_run, shard, drop_checkpoints)


@with_flags(Settings, "workers", "device", "engine", "address", "gpu_share")
def reproduce(
    name: Annotated[str, typer.Argument(metavar="NAME", help=f"{', '.join(sorted(PRESETS))}, or your own FILE.toml.")],
    scale: Annotated[
        str,
        typer.Option(
            metavar="smoke|cpu|full|paper",
            help="smoke takes a minute, cpu a few hours, full longer on whole data sets, and paper a GPU.",
        ),
    ] = "smoke",
    out: Annotated[Path | None, _out("runs/NAME-SCALE")] = None,
    shard: Share = None,
    drop_checkpoints: DropCheckpoints = False,
    dry_run: DryRun = False,
    quiet: Quiet = False,
    **execution: Any,
) -> None:
    """Run a paper's studies, and judge its claims."""
    from fedley.studies.claims.reproduce import reproduction

    path = PRESETS.get(name, Path(name).expanduser())
    if not (looks_like_path(name) or path.is_file()):
        raise unknown_name("paper", name, PRESETS)
    _run_studies(reproduction(path, scale, out, execution), quiet, dry_run, shard, drop_checkpoints)


@with_flags(Settings, "workers")
def demo(out: Annotated[Path | None, _out("runs/demo")] = None, quiet: Quiet = False, **flags: Any) -> None:
    """Compare methods on built-in data, under label skew and over a sequence of tasks."""
    from fedley.studies.experiment import Experiment
    from fedley.studies.grid import read_grid
    from fedley.studies.parsing import parse_settings

    grids = {name: read_grid(parse_settings(_DEMO_SHARED | own | flags)) for name, own in _DEMO.items()}
    _run_studies(Experiment((out or Path("runs/demo")).expanduser(), grids, "demo"), quiet)


def _run_studies(
    experiment: "Experiment", quiet: bool, dry_run: bool = False, shard: str | None = None, drop: bool = False
) -> None:
    from fedley.records.run import REPORT
    from fedley.report.results import study_rows
    from fedley.report.terminal import study_view, table_view
    from fedley.studies.shards import Shard

    experiment = replace(experiment, shard=Shard.parse(shard), drop_checkpoints=drop)
    if dry_run:
        expected = experiment.dry_run(Display(quiet))
        if expected.rows:
            show(table_view(expected.table()))
        print(f"\n{expected.summary()}")
        return
    failed_trials = experiment.run(Display(quiet))
    show(study_view(experiment.folder))
    point_to("Report", experiment.folder / REPORT)
    statuses = [row["status"] for row in study_rows(experiment.folder)]
    losses = [
        f"{counted(count, 'run')} {status}" for status in ("failed", "diverged") if (count := statuses.count(status))
    ]
    losses += [f"{counted(failed_trials, 'tuning trial')} failed"] if failed_trials else []
    if losses:
        again = " The same command tries the failed ones again." if failed_trials or "failed" in statuses else ""
        raise RunFailed(f"{' and '.join(losses)}.{again}")
