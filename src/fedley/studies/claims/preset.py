"""Reading a paper's preset."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict

from fedley.core.config import flatten, read_config
from fedley.core.errors import Refused, some_of
from fedley.core.settings import EXECUTION_KEYS
from fedley.core.validation import validated
from fedley.records.study import RUNS, Unit
from fedley.studies.claims.measures import Measure
from fedley.studies.grid import Grid, read_grid
from fedley.studies.parsing import parse_settings

ScaleName = Literal["smoke", "cpu", "full", "paper"]
SCALES: tuple[str, ...] = get_args(ScaleName)

Values = dict[str, Any]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Claim(_Table):
    claim: str
    published: str
    #: Without one, the claim is never tested, and `note` says why.
    rule: str | None = None
    study: str | None = None
    #: Settings, or a named point, that hold wherever the rule does not say otherwise.
    at: Values | str = {}
    #: The scales at which its verdict counts; all that have what it needs if unset.
    scales: list[ScaleName] | None = None
    unit: Unit = ""
    note: str = ""


class Scale(_Table):
    departures: list[str] = []
    settings: Values = {}
    study: dict[str, Values] = {}
    published: list[str] = []
    assumed: list[str] = []


class _Document(_Table):
    title: str
    departures: list[str] = []
    settings: Values = {}
    study: dict[str, Values] = {}
    point: dict[str, Values] = {}
    measure: dict[str, Values] = {}
    claim: list[Values]
    smoke: Values | None = None
    cpu: Values | None = None
    full: Values | None = None
    paper: Values | None = None


class Preset:
    """A preset's file, read and checked as far as it can be without trying out its rules."""

    def __init__(self, path: Path) -> None:
        tables: Values = {}
        for key, value in read_config(path).items():
            table, dot, inner = key.partition(".")
            tables[table] = {**tables.get(table, {}), inner: value} if dot else value
        with blaming(str(path)):
            self._document = document = validated(_Document, tables)
            self.scales = {name: validated(Scale, tables[name], f"{name}.") for name in SCALES if name in tables}
            self.measures = {key: validated(Measure, one, f"measure.{key}.") for key, one in document.measure.items()}
            self.claims = [validated(Claim, table, f"claim {at}: ") for at, table in enumerate(document.claim, 1)]
            #: Those that some scale runs.
            self.studies = {study_name(study) for scale in self.scales.values() for study in scale.study}
            if unused := sorted({study_name(study) for study in document.study} - self.studies):
                raise Refused(f"No scale runs the study {unused[0]}. Add a table such as [cpu.study.{unused[0]}].")
        self.path, self.title = path, document.title
        self.points = {key: flatten(point) for key, point in document.point.items()}
        if "paper" in self.scales:
            grids = self.grids("paper")
            with blaming(str(path)):
                _check_labelled(self.scales["paper"], grids)

    def departures(self, scale: str) -> list[str]:
        return [*self._document.departures, *self.scales[scale].departures]

    def grids(self, scale: str, overrides: Mapping[str, Any] | None = None) -> dict[str, Grid]:
        """The scale's studies. A study's settings win over general ones, and a scale's over the paper's."""
        common = {study_name(name): table for name, table in self._document.study.items()}
        grids: dict[str, Grid] = {}
        for given, own in self.scales[scale].study.items():
            with blaming(f"{self.path}, [{scale}.study.{given}]"):
                name = study_name(given)
                if not re.fullmatch(r"[a-z0-9][a-z0-9-]*", name) or name in (RUNS, "figures", "tables", *grids):
                    raise Refused("A study needs a name of its own in lower-case letters, digits and dashes.")
                tables = (self._document.settings, self.scales[scale].settings, common.get(name, {}), own)
                layers = [parse_settings(flatten(table), self.path.parent) for table in tables]
                grid = read_grid(*layers, overrides or {})
                if grid.auto_seeds:
                    raise Refused("A claim's verdict is for seeds that were fixed beforehand. Give seeds a number.")
                grids[name] = replace(grid, usual_score="score" not in grid.shared)
        return grids


def study_name(text: str) -> str:
    """Dashes and underscores are the same in a config's keys."""
    return text.replace("_", "-")


@contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise Refused(f"{place}: {refusal}") from refusal.__cause__


def _check_labelled(scale: Scale, grids: Mapping[str, Grid]) -> None:
    """A mark is `KEY`, or `STUDY:KEY` for one study, which wins."""
    if both := sorted(set(scale.published) & set(scale.assumed)):
        raise Refused(f"{some_of(both)} is marked as both published and assumed. Keep one.")
    labelled = {*scale.published, *scale.assumed, "method", *EXECUTION_KEYS}
    for name, grid in grids.items():
        keys = {"seeds", *grid.shared, *grid.varied.given, *grid.tuned.given}.union(*grid.arms.values())
        if unlabelled := sorted(key for key in keys if not labelled & {key, f"{name}:{key}"}):
            raise Refused(
                f"The paper scale's study {name} sets {some_of(unlabelled, 20)} without saying whether the paper does. "
                "List each under `published` or `assumed` in [paper]."
            )
