"""The blocks that a report is made of. A page, a notebook and the terminal each show them in their own way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fedley.report.scores import Score
from fedley.report.statistics import UNBOUNDED
from fedley.report.table import ReportTable

Row = dict[str, Any]


@dataclass(frozen=True)
class Paragraph:
    text: str
    #: A `lead` is the main finding, and a `notice` is what the reader must not miss.
    style: Literal["", "lead", "notice", "caption"] = ""


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]
    style: Literal["", "columns"] = ""


@dataclass(frozen=True)
class Tiles:
    """Headline numbers, each as (name, value, interval, meaning)."""

    items: Sequence[tuple[str, str, str, str]]


@dataclass(frozen=True)
class Picture:
    #: A PNG file, in base 64.
    png: str
    caption: str


@dataclass(frozen=True)
class Folded:
    """A block that stays closed on screen until it is asked for."""

    title: str
    block: "Block"


@dataclass(frozen=True)
class Axis:
    """A column of a plot's data. If it holds text, each name has a place, in the order of their first rows."""

    key: str
    title: str = ""
    scale: int = 1
    bounds: tuple[float, float] = UNBOUNDED
    #: Whether it counts something, so that zero should show, and small values beside large ones.
    is_amount: bool = False
    #: Of the numbers in a heat map's cells.
    places: int = 0
    #: Whether all panels have the same range.
    is_shared: bool = False
    #: Whether it is a ratio, so that a half and a double lie equally far from 1.
    is_ratio: bool = False
    #: The characters to which a name is shortened.
    longest_name: int = 24


def score_axis(score: Score, key: str = "mean", title: str = "") -> Axis:
    places = max(score.places - 1, 0)
    return Axis(key, title or score.axis, score.scale, score.bounds, places=places, is_shared=not score.has_units)


@dataclass(frozen=True)
class Plot:
    """What a figure shows. `plotting` draws it, so a page without figures never loads matplotlib."""

    #: The stem of its files under `figures/`.
    name: str
    caption: str
    #: Its CSV, with scores as fractions. There is a panel for each `panel`, or else each `setting`. A row may have
    #: an `sd` of y and a `low`, `high` and `constant` of x. It gets a ring if it is `unbeaten`, and a level line
    #: if x is None.
    data: Sequence[Row]
    x: Axis
    y: Axis
    #: `curves` have a band of spread, and `lines` have error bars. An axis gives the shades of a heat map.
    mark: Literal["curves", "lines", "points", "bars"] | Axis = "curves"
    #: The column whose values have a style each.
    series: str = "method"
    #: By setting, the values of x that get a dotted line.
    guides: Mapping[str, Sequence[float]] = field(default_factory=dict)
    has_diagonal: bool = False

    def names(self, axis: Axis) -> list[str]:
        return [*dict.fromkeys(row[axis.key] for row in self.data if isinstance(row[axis.key], str))]


Block = Paragraph | Bullets | Tiles | Picture | Folded | ReportTable | Plot


def has_content(block: Block) -> bool:
    if isinstance(block, Bullets | Tiles):
        return bool(block.items)
    if isinstance(block, Paragraph | Plot):
        return bool(block.text if isinstance(block, Paragraph) else block.data)
    return isinstance(block, Picture | Folded) or bool(block.rows)
