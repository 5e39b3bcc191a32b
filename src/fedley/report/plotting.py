"""Drawing a plot as a grid of panels in one style, and saving it as SVG, PNG or PDF."""

import gc
import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fedley.report.blocks import Axis, Plot, Row
from fedley.report.panels import MOST_ROWS_NAMED, draw_heat_map, draw_series, finish_axes, has_maths, shortened
from fedley.report.statistics import evenly_spaced
from fedley.report.style import PAGE_WIDTH, Style, Styles, series_styles

_MOST_PANELS = 12
#: In inches.
_NARROWEST_PANEL = 1.7
# Without a date, the same study gives the same bytes.
_SAVING: dict[str, dict[str, Any]] = {
    "svg": {"metadata": {"Date": None}},
    "png": {"dpi": 200},
    "pdf": {"metadata": {"CreationDate": None}},
}
_STYLE: dict[str, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    # A title at a fixed height spares matplotlib measuring every tick label to place it.
    "axes.titley": 1.0,
    "figure.constrained_layout.hspace": 0.05,
    "grid.color": "#e8eaed",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 4.5,
    "legend.frameon": False,
    # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
    "pdf.fonttype": 42,
    # Text in an SVG stays text, so the browser finds a font for any script.
    "svg.fonttype": "none",
    "axes.xmargin": 0.06,
    "axes.ymargin": 0.08,
    "svg.hashsalt": "fedley",
    # Keeps a curve of very many rounds small, and loses no spike.
    "path.simplify_threshold": 0.3,
}


@contextmanager
def house_style(style: Style | None = None) -> Iterator[None]:
    """Draw and save within this, whatever the user's own matplotlib settings are."""
    style = style or Style()
    asked = {"figure.figsize": (style.width, 1), "text.parse_math": style.maths}
    with matplotlib.style.context(["default", _STYLE, asked]), warnings.catch_warnings():
        # A script that the font lacks shows as boxes; the tables still spell the name.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        # Drawing makes so many objects that the collector would otherwise walk all of PyTorch's again and again.
        thresholds = gc.get_threshold()
        gc.set_threshold(200_000)
        try:
            yield
        finally:
            gc.set_threshold(*thresholds)


def drawn(plot: Plot, methods: Styles) -> tuple[Figure, str]:
    """The figure of those methods that have a style, and a sentence for its caption if it leaves out some panels."""
    rows = [row for row in plot.data if "method" not in row or row["method"] in methods]
    plot = replace(plot, data=rows or plot.data)
    by_panel: dict[str, list[Row]] = {}
    for row in plot.data:
        by_panel.setdefault(str(row.get("panel", row.get("setting", ""))), []).append(row)
    titles = [[*by_panel][at] for at in evenly_spaced(len(by_panel), _MOST_PANELS)]
    figure, panels = _small_multiples(plot, titles)
    if isinstance(plot.mark, Axis):
        for panel, title in zip(panels, titles, strict=True):
            draw_heat_map(panel, plot, by_panel[title], plot.mark)
    else:
        labels = plot.names(Axis(plot.series))
        styles = {x: methods[x] for x in methods if x in labels} if plot.series == "method" else series_styles(labels)
        for panel, title in zip(panels, titles, strict=True):
            draw_series(panel, plot, by_panel[title], styles)
        for panel, title in zip(panels, titles, strict=True):
            finish_axes(panel, plot, by_panel[title])
        if styles and len(methods if plot.series == "method" else styles) > 1 and plot.y.key != plot.series:
            _add_legend(figure, styles, plot.mark != "points")
    return figure, f" {len(titles)} of the {len(by_panel)} panels are shown." * (len(titles) < len(by_panel))


def panel_grid(
    rows: int, columns: int, *, height: float = 1.9, share_x: bool = False, share_y: bool = False
) -> tuple[Figure, list[Axes]]:
    width = _width() if columns > 1 else min(_width(), 0.7 * PAGE_WIDTH)
    figure = Figure(figsize=(width, rows * height + 0.4), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharex=share_x, sharey=share_y, squeeze=False).flat)
    for panel in panels:
        panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], min_n_ticks=3))
        panel.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return figure, panels


def rendered(figure: Figure, formats: Sequence[str] = ("png", "pdf")) -> list[bytes]:
    # Laying out costs more than drawing, so it is done once for all formats.
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
    files = {name: io.BytesIO() for name in formats}
    for name, file in files.items():
        figure.savefig(file, format=name, **_SAVING[name])
    return [file.getvalue() for file in files.values()]


def _width() -> float:
    return float(matplotlib.rcParams["figure.figsize"][0])


def _small_multiples(plot: Plot, titles: Sequence[str]) -> tuple[Figure, list[Axes]]:
    """A titled panel each, up to three abreast."""
    columns = min(2 if len(titles) == 4 else 3, len(titles), int(_width() / _NARROWEST_PANEL))
    titles = [wrapped(title, int(13 * _width() / columns)) for title in titles]
    named = min(len(plot.names(plot.y)), MOST_ROWS_NAMED)
    height = 0.5 + named * (0.14 if isinstance(plot.mark, Axis) else 0.24) if named else 1.9
    # Room for names that are slanted, and for titles of several lines.
    height += 0.04 * min(max(map(len, plot.names(plot.x)), default=0), 16)
    height += 0.13 * max(title.count("\n") for title in titles)
    rows = math.ceil(len(titles) / columns)
    figure, panels = panel_grid(rows, columns, height=height, share_x=plot.x.is_shared, share_y=plot.y.is_shared)
    for spare in panels[len(titles) :]:
        spare.remove()
    for at, (panel, title) in enumerate(zip(panels, titles, strict=False)):
        panel.set_title(title)
        if at % columns == 0:
            panel.set_ylabel(plot.y.title)
        if at + columns >= len(titles):
            panel.set_xlabel(plot.x.title)
            panel.tick_params(labelbottom=True)
    return figure, panels[: len(titles)]


def wrapped(title: str, width: int) -> str:
    """A setting's label broken between its values, since cutting it short could hide the one that differs."""
    lines = [""]
    outside_maths = r"(?=[^$]*(?:\$[^$]*\$[^$]*)*$)" * has_maths(title)
    for piece in re.split(r"(?<=[,;]) " + outside_maths, shortened(title, 4 * width)):
        if lines[-1] and len(lines[-1]) + len(piece) >= width:
            lines.append("")
        lines[-1] = f"{lines[-1]} {shortened(piece, width)}".lstrip()
    return "\n".join(lines)


def _add_legend(figure: Figure, styles: Styles, lines: bool) -> None:
    labels = [shortened(label, 40) for label in styles]
    handles = [Line2D([], [], **(style if lines else style | {"linestyle": "none"})) for style in styles.values()]
    width, height = figure.get_size_inches()
    columns = max(1, min(len(labels), int(width / (0.07 * max(map(len, labels)) + 0.6))))
    figure.set_size_inches(width, height + 0.18 * math.ceil(len(labels) / columns))
    legend = figure.legend(handles, ["-"] * len(labels), loc="outside upper center", ncols=columns, handlelength=2.8)
    # Set afterwards, because some versions of matplotlib drop a label that begins with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
