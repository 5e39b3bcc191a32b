"""The charts of a run's page, as inline SVG.

Every run writes a page, so it cannot afford to import matplotlib.
"""

import base64
import math
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import numpy as np
from markupsafe import Markup, escape
from numpy.typing import NDArray

from fedley.report.wording import one_line

HALF_WIDTH, FULL_WIDTH = 448, 920

_BLUE, _VERMILION, _GRID, _AXIS = "#0072b2", "#d55e00", "#e4e7eb", "#8a939d"
_LONGEST_LABEL = 22
#: The left, right, upper and lower edges of a curve's or a scatter's area.
_FRAME = (58, HALF_WIDTH - 16, 10, 210)
#: A dot, a triangle and a cross.
_MARKS = (
    f'<circle cx="{{x:.1f}}" cy="{{y:.1f}}" r="3" fill="{_BLUE}" fill-opacity="0.6"/>',
    f'<path d="M{{x:.1f}} {{y:.1f}}m0 -4.5l4.5 8h-9z" fill="{_VERMILION}" fill-opacity="0.8"/>',
    '<path d="M{x:.1f} {y:.1f}m-3.5 -3.5l7 7m0 -7l-7 7" stroke="#000" stroke-width="1.6"/>',
)

# One hue whose lightness falls steadily, so that it reads in grey and with any colour vision.
_RAMP = [(255, 255, 255), (198, 219, 239), (107, 174, 214), (33, 113, 181), (8, 48, 107)]
_DARKEST, _UNDEFINED = 254, 255
_PALETTE = bytes(
    np.column_stack(
        [np.interp(np.linspace(0, 4, _DARKEST + 1), range(5), channel) for channel in zip(*_RAMP, strict=True)]
    ).astype(np.uint8)
) + bytes((222, 222, 222))


def line_chart(
    curve: Sequence[tuple[float, float]],
    y_title: str,
    *,
    stage_ends: Sequence[float] = (),
    top: float | None = None,
    x_title: str = "Round",
    beside: Sequence[tuple[float, float]] = (),
) -> Markup:
    """A value against the round, or against `x_title`, with a dashed curve `beside` it.

    Without a `top`, a lone curve whose values span magnitudes gets a logarithmic axis.
    """
    left, right, upper, lower = _FRAME
    values = [value for _, value in (*curve, *beside)]
    if top is None and not beside and min(values) > 0 and max(values) > 200 * min(values):
        curve = [(x, math.log10(value)) for x, value in curve]
        y_ticks = _ticks(math.log10(min(values)), math.log10(max(values)), whole=True)
        y_labels = [f"1e{tick:g}" for tick in y_ticks]
    else:
        y_ticks = _ticks(min(0, *values), top or max(0, *values))
        y_labels = [f"{tick:.4g}" for tick in y_ticks]
    last, whole = curve[-1][0] or 1, isinstance(curve[-1][0], int)
    to_x, to_y = _scale(0, last, left, right), _scale(y_ticks[0], y_ticks[-1], lower, upper)

    parts = _y_axis([to_y(tick) for tick in y_ticks], y_labels, y_title, left, right)
    parts += _x_axis([tick for tick in _ticks(0, last, whole=whole) if tick <= last], to_x, x_title)
    parts += [_line(to_x(end), upper, to_x(end), lower, _AXIS, dashed=True) for end in stage_ends]
    parts += _curve([(to_x(x), to_y(value)) for x, value in beside], _VERMILION, dashed=True)
    parts += _curve([(to_x(x), to_y(value)) for x, value in curve], _BLUE)
    return _svg(HALF_WIDTH, lower + 42, f"{y_title} by {x_title.lower()}", parts)


def parity_chart(groups: Mapping[str, Sequence[tuple[float, float]]], x_title: str, y_title: str) -> Markup:
    """Points around the line y = x. Up to three named groups differ in shape and colour."""
    left, right, upper, lower = _FRAME
    values = [value for points in groups.values() for point in points for value in point]
    ticks = _ticks(min(0, *values), max(values))
    to_x, to_y = _scale(ticks[0], ticks[-1], left, right), _scale(ticks[0], ticks[-1], lower, upper)
    parts = _y_axis([to_y(tick) for tick in ticks], [f"{tick:.4g}" for tick in ticks], y_title, left, right)
    parts += [*_x_axis(ticks, to_x, x_title), _line(left, lower, right, upper, _AXIS, dashed=True)]
    with_legend, legend_x = any(list(groups.values())[1:]), float(left)
    for (name, points), mark in zip(groups.items(), _MARKS, strict=False):
        parts += [mark.format(x=to_x(x), y=to_y(y)) for x, y in points]
        if with_legend and points:
            parts += [mark.format(x=legend_x + 4, y=lower + 50), _text(legend_x + 14, lower + 54, name, "start")]
            legend_x += _text_width(name) + 26
    return _svg(HALF_WIDTH, lower + (61 if with_legend else 42), f"{y_title} against {x_title.lower()}", parts)


def ranked_bars(scores: Sequence[tuple[str, float]], x_title: str, y_title: str, *, worst: int = 0) -> Markup:
    """Scores from lowest to highest, the `worst` lowest set apart. Of very many, evenly spaced ranks."""
    left, right, upper, lower = 58, HALF_WIDTH - 16, 10, 190
    ranked = sorted(scores, key=lambda entry: entry[1])
    ranks = evenly_spaced(len(ranked), 180)
    step = (right - left) / len(ranks)
    to_y = _scale(0, 100, lower, upper)
    ticks = range(0, 101, 20)
    parts = _y_axis([to_y(tick) for tick in ticks], [str(tick) for tick in ticks], y_title, left, right)
    for place, rank in enumerate(ranks):
        # A score of zero keeps a sliver, so that it shows.
        height = max(lower - to_y(100 * ranked[rank][1]), 1.5)
        gap = step * 0.1 if step > 5 else -0.4
        parts.append(
            _rect(
                left + place * step + gap,
                lower - height,
                step - 2 * gap,
                height,
                _VERMILION if rank < worst else _BLUE,
            )
        )
    if 0 < worst < len(ranked):
        edge = left + step * sum(rank < worst for rank in ranks)
        parts.append(_line(edge, upper, edge, lower, "#000", dashed=True))
    depth = 0.0
    if step >= 13:
        labels, depth = _column_labels([ranked[rank][0] for rank in ranks], left, step, lower)
        parts += labels
    parts.append(_text((left + right) / 2, lower + depth + 18, x_title))
    return _svg(HALF_WIDTH, lower + depth + 25, f"{y_title}: {x_title}", parts)


def heat_map(
    values: NDArray[np.float64],
    rows: Sequence[str],
    columns: Sequence[str],
    *,
    titles: tuple[str, str, str],
    top: float,
    width: int,
    dividers: Sequence[int] = (),
    root: bool = False,
) -> Markup:
    """Whole numbers from 0 to `top`, or NaN; `titles` name the rows, the columns and the values.

    `root` shades by the square root, so that small counts show beside large ones.
    """
    left = 32 + max(_text_width(one_line(row, _LONGEST_LABEL)) for row in rows)
    upper = 4
    cell_width = min((width - left - 12) / len(columns), 64)
    cell_height = min(480 / len(rows), 24)
    across, down = cell_width * len(columns), cell_height * len(rows)
    shares = np.clip(values / (top or 1), 0, 1) ** (0.5 if root else 1)
    shades = np.where(np.isnan(values), _UNDEFINED, np.rint(shares * _DARKEST)).astype(np.uint8)

    numbered = cell_height >= 15 and cell_width >= _text_width(f"{top:.0f}") + 2
    if numbered:
        parts = _numbered_cells(values, shades, left, upper, cell_width, cell_height)
    else:
        parts = [_image(shades, left, upper, across, down)]
    parts.append(_rect(left, upper, across, down, "none", _AXIS))
    parts += [_line(x, upper, x, upper + down, "#000") for x in (left + cell_width * at for at in dividers)]
    parts += [
        _text(left - 6, upper + (index + 0.5) * cell_height + 4, one_line(rows[index], _LONGEST_LABEL), "end")
        for index in range(0, len(rows), _stride(cell_height))
    ]
    labels, depth = _column_labels(columns, left, cell_width, upper + down)
    height = upper + down + depth + 18
    parts += [*labels, _text(left + across / 2, height, titles[1])]
    parts.append(_text(12, upper + down / 2, titles[0], turned=True))
    if not numbered:
        height += 22
        parts += _colour_bar(left, height, f"{top:,.0f} {titles[2]}")
    return _svg(width, height + 8, f"{titles[2]} by {titles[0]} and {titles[1]}", parts)


def evenly_spaced(count: int, limit: int) -> list[int]:
    """At most `limit` indices below `count`, the first and the last among them."""
    if count <= limit:
        return list(range(count))
    return [round(place * (count - 1) / (limit - 1)) for place in range(limit)]


def _curve(places: list[tuple[float, float]], colour: str, *, dashed: bool = False) -> list[str]:
    if not places:
        return []
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in _outline(places))
    stroke = f'stroke="{colour}" stroke-width="1.8" stroke-linejoin="round"' + ' stroke-dasharray="4 3"' * dashed
    dots = [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{colour}"/>' for x, y in places if len(places) <= 40]
    return [f'<polyline points="{path}" fill="none" {stroke}/>', *dots]


def _outline(places: list[tuple[float, float]], spans: int = 400) -> list[tuple[float, float]]:
    """Thin a long curve to each span's lowest and highest point, so that no spike is lost."""
    if len(places) <= 2 * spans:
        return places
    kept = {places[0], places[-1]}
    for start, stop in pairwise(evenly_spaced(len(places) + 1, spans + 1)):
        kept |= {pick(places[start:stop], key=lambda place: place[1]) for pick in (min, max)}
    return sorted(kept)


def _ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """Round values that cover `low` to `high` in about five steps."""
    if high - low < 1e-300:
        high = low + 1
    rough = max((high - low) / 5, 1 if whole else 0)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _stride(spacing: float) -> int:
    """Label every how many cells, so that labels do not collide."""
    return next((stride for stride in (1, 2, 5, 10, 20, 50) if stride * spacing >= 13), math.ceil(13 / spacing))


def _text_width(text: str) -> float:
    """Enough pixels for a label in any common font, since only the browser knows which it has."""
    return sum(12 if letter in "MWmw@%…" or letter > "\u1100" else 9 if letter.isupper() else 7.4 for letter in text)


def _y_axis(heights: list[float], labels: list[str], title: str, left: float, right: float) -> list[str]:
    parts = [_line(left, y, right, y, _GRID if index else _AXIS) for index, y in enumerate(heights)]
    parts += [_text(left - 6, y + 4, label, "end") for y, label in zip(heights, labels, strict=True)]
    return [*parts, _text(12, (heights[0] + heights[-1]) / 2, title, turned=True)]


def _x_axis(ticks: Sequence[float], to_x: Callable[[float], float], title: str) -> list[str]:
    left, right, _, lower = _FRAME
    labels = [_text(to_x(tick), lower + 17, f"{tick:,.10g}") for tick in ticks]
    return [*labels, _text((left + right) / 2, lower + 35, title)]


def _column_labels(names: Sequence[str], left: float, step: float, y: float) -> tuple[list[str], float]:
    """Labels under the columns, turned if they must be, and the depth they take."""
    stride = _stride(step)
    shown = [(left + (at + 0.5) * step, one_line(names[at], _LONGEST_LABEL)) for at in range(0, len(names), stride)]
    longest = max(_text_width(name) for _, name in shown)
    if longest + 2 <= step * stride:
        return [_text(x, y + 16, name) for x, name in shown], 18
    return [_text(x + 4, y + 6, name, "end", turned=True) for x, name in shown], longest + 6


def _numbered_cells(
    values: NDArray[np.float64],
    shades: NDArray[np.uint8],
    left: float,
    upper: float,
    width: float,
    height: float,
) -> list[str]:
    parts = ['<g class="cells">']
    for row, (row_values, row_shades) in enumerate(zip(values.tolist(), shades.tolist(), strict=True)):
        for column, (value, shade) in enumerate(zip(row_values, row_shades, strict=True)):
            x, y = left + column * width, upper + row * height
            parts.append(_rect(x, y, width, height, "#" + _PALETTE[3 * shade : 3 * shade + 3].hex(), "#fff"))
            if shade != _UNDEFINED:
                ink = ' class="light"' if shade > 0.62 * _DARKEST else ""
                parts.append(f'<text x="{x + width / 2:.1f}" y="{y + height / 2 + 4:.1f}"{ink}>{value:.0f}</text>')
    return [*parts, "</g>"]


def _colour_bar(left: float, baseline: float, top_label: str) -> list[str]:
    box = (left + 12, baseline - 10, 120, 11)
    return [
        _text(left, baseline, "0", "start"),
        _image(np.arange(_DARKEST + 1, dtype=np.uint8)[None], *box),
        _rect(*box, "none", _AXIS),
        _text(left + 138, baseline, top_label, "start"),
    ]


def _image(shades: NDArray[np.uint8], x: float, y: float, width: float, height: float) -> str:
    """A PNG with a pixel a cell, stretched over the given box."""

    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    # Each row of a PNG starts with its filter type, here none.
    scanlines = np.pad(shades, ((0, 0), (1, 0))).tobytes()
    png = (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", shades.shape[1], shades.shape[0], 8, 3, 0, 0, 0))
        + chunk(b"PLTE", _PALETTE)
        + chunk(b"IDAT", zlib.compress(scanlines, 3))
        + chunk(b"IEND", b"")
    )
    return (
        f'<image x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" '
        f'preserveAspectRatio="none" href="data:image/png;base64,{base64.b64encode(png).decode()}"/>'
    )


def _rect(x: float, y: float, width: float, height: float, fill: str, stroke: str = "none") -> str:
    size = f'width="{width:.1f}" height="{height:.1f}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{fill}" stroke="{stroke}"/>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, *, dashed: bool = False) -> str:
    dashes = ' stroke-dasharray="3 3"' if dashed else ""
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{colour}"{dashes}/>'


def _text(x: float, y: float, text: str, anchor: str = "middle", *, turned: bool = False) -> str:
    turn = f' transform="rotate(-90 {x:.1f} {y:.1f})"' if turned else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{turn}>{escape(text)}</text>'


def _svg(width: float, height: float, description: str, parts: list[str]) -> Markup:
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    return Markup(f'<svg {size} role="img" aria-label="{escape(description)}">{"".join(parts)}</svg>')
