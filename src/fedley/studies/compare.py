"""`fedley.compare`, which runs a study from Python."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

from fedley.core.config import flatten, read_config
from fedley.core.display import Display
from fedley.core.keywords import StudyKeywords, with_settings
from fedley.core.text import counted
from fedley.records.run import REPORT
from fedley.report.results import study_rows
from fedley.studies.experiment import Experiment
from fedley.studies.grid import read_grid
from fedley.studies.parsing import parse_settings
from fedley.studies.shards import Shard

DEFAULT_FOLDER = Path("runs", "study")


class Results(list[dict[str, Any]]):
    """A dict for each run, as in results.csv. `pandas.DataFrame` takes it as it is."""

    def __init__(self, rows: Iterable[dict[str, Any]], folder: Path) -> None:
        super().__init__(rows)
        #: The study's folder, which each row's `folder` is relative to.
        self.folder = folder

    @property
    def report(self) -> Path:
        return self.folder / REPORT

    def _repr_html_(self) -> str | None:
        from fedley.report.pages import study_html

        # A dry run's rows have no scores.
        return study_html(self.folder) if self and "folder" in self[0] else None


@with_settings
def compare(
    config: str | Path | None = None,
    *,
    out: str | Path | None = None,
    seeds: int | Sequence[int] | Literal["auto"] | None = None,
    arms: Sequence[Mapping[str, Any]] | None = None,
    points: Sequence[Mapping[str, Any]] | None = None,
    vary: Mapping[str, Any] | None = None,
    tune: Mapping[str, Any] | None = None,
    metrics: Mapping[str, Callable[..., float]] | None = None,
    on_round: Callable[[dict[str, Any]], object] | None = None,
    shard: str | None = None,
    overwrite: bool = False,
    drop_checkpoints: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    **settings: Unpack[StudyKeywords],
) -> Results:
    """Run methods × settings × seeds on every core, write the report, and return a row a run.

    Runs that `out` already holds are kept, and stay in its report. One that fails or diverges raises nothing:
    its row's `status` says so.

    Args:
        config: A TOML file of settings and `[[arm]]` tables. Keyword arguments win over it.
        out: The study's folder; `runs/study` by default.
        seeds: How many, from 0 (3 by default), or the seeds themselves, or `"auto"` to add them until
            the leader is clear.
        arms: Methods with settings of their own, such as `{"label": "strong", "method": "fedprox",
            "fedprox": {"mu": 1}}`.
        points: Named settings to compare at, such as `{"label": "Easy", "alpha": 100, "rho": 0}`.
        vary: Setting → its values, for one that cannot be given as a list, such as several sets of arrays.
        tune: Setting → its candidates, of which each arm gets the best on validation data.
        metrics: Name → `function(labels, outputs)`, a score of each final model to add to the rows.
        on_round: Called in this process with each round's line of rounds.jsonl, and the run's `method`, `seed`,
            varied settings and `tuning`.
        shard: Such as `"2/8"`: train only that share of the runs. Shards may share `out`.
        overwrite: Delete the runs in `out` that this study lacks.
        drop_checkpoints: Delete each finished run's checkpoint, which only resuming and rescoring need.
        dry_run: Train and write nothing; each row's `status` says whether its run is `finished` or `missing`.
        quiet: Show warnings only.
        **settings: `baseline`, `target_score`, `tune_seeds`, `max_seeds`, `margin`, and any setting of `fedley.run`,
            where a list varies it. `score` is what the study ranks and tunes on. `method` lists the methods to
            compare, each a name, a part, or a list of those to join.

    Raises:
        Refused: The input is wrong for some run. Nothing was trained or changed.
    """
    tables = {key: value for key, value in (("arm", arms), ("point", points)) if value is not None}
    experiment = replace(
        study(config, out, flatten({**settings, "seeds": seeds, "vary": vary, "tune": tune, **tables})),
        metrics=metrics,
        on_round=on_round,
        shard=Shard.parse(shard),
        overwrite=overwrite,
        drop_checkpoints=drop_checkpoints,
    )
    display = Display(quiet)
    if dry_run:
        expected = experiment.dry_run(display)
        display.say(expected.summary())
        return Results(expected.rows, experiment.folder)
    experiment.run(display)
    results = Results(study_rows(experiment.folder), experiment.folder)
    if lost := sum(row["status"] in ("failed", "diverged") for row in results):
        display.warn(f"{counted(lost, 'run')} of {len(results):,} failed or diverged: see `status` and `reason`.")
    display.say(f"Report: {results.report}")
    return results


def study(config: str | Path | None, out: str | Path | None, *overrides: Mapping[str, Any]) -> Experiment:
    """Read one study from its file and from flat `overrides`, of which later ones win."""
    sources = [] if config is None else [parse_settings(read_config(config), Path(config).parent)]
    return Experiment(
        Path(out or DEFAULT_FOLDER).expanduser(), {"": read_grid(*sources, *map(parse_settings, overrides))}
    )
