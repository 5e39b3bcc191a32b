"""Figures that look across settings. Each function gives none where its figure would say nothing."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fedley.report.comparison import Comparison, Setting, scores_shown
from fedley.report.panels import label_columns, shade_cells
from fedley.report.plotting import Plot, add_legend, page_width, panel_grid, shortened, wrapped
from fedley.report.scores import Score
from fedley.report.setting_plots import drawn_arms, mean_rows
from fedley.report.wording import one_line, setting_name, setting_value, settings_text

_MOST_HEAT_MAPS = 4
_MOST_RANKED_SETTINGS = 40
_MOST_RANKED_ARMS = 30


def sweep(comparison: Comparison) -> Iterator[Plot]:
    """Each score along the one varied setting."""
    swept = _swept(comparison)
    # Joining two data sets or two protocols by a line would invite the comparison that must not be made.
    if len(swept) != 1 or swept == ["data"] or comparison.has_terms or len(comparison.scored_settings) < 2:
        return
    settings, scores = comparison.settings, comparison.scores[:3]
    styles, note = drawn_arms(comparison)
    figure, panels = panel_grid(1, len(scores), height=2.0)
    for panel, score in zip(panels, scores, strict=True):
        for place, (label, style) in enumerate(styles.items()):
            results = [arm.estimate(score.key) if (arm := one.arm(label)) else None for one in settings]
            means = [score.scale * result.mean if result else math.nan for result in results]
            sds = [score.scale * result.sd if result and result.sd is not None else math.nan for result in results]
            nudge = (place - (len(styles) - 1) / 2) * min(0.015 * len(settings), 0.4 / len(styles))
            panel.errorbar(
                np.arange(len(settings)) + nudge,
                means,
                sds if comparison.seed_count > 1 else None,
                **style,
                elinewidth=0.8,
            )
        label_columns(panel, [setting_value(one.point.get(swept[0])) for one in settings], 84 // len(scores))
        panel.set(
            xlabel=one_line(setting_name(swept[0])),
            ylabel=score.axis,
            xlim=(-0.4, len(settings) - 0.6),
        )
    add_legend(figure, styles)
    spread = ": the mean over seeds, and one standard deviation" if comparison.seed_count > 1 else ""
    caption = f"Final scores against {setting_name(swept[0])}{spread}. Where lines cross, the ranking changes."
    yield Plot("sweep", figure, caption + note, mean_rows(settings, styles, scores))


def heat_maps(comparison: Comparison) -> Iterator[Plot]:
    """α × ρ, or two other varied settings. Any further setting gets a figure a value, never an average."""
    swept = [key for key in _swept(comparison) if key != "data"]
    if len(swept) < 2:
        return
    # α and ρ if they are varied, and otherwise the settings with the most values.
    swept.sort(key=lambda key: (key != "alpha", key != "rho", -len(comparison.index.varied[key])))
    down, across = swept[:2]
    slices: dict[str, list[Setting]] = {}
    for setting in comparison.scored_settings:
        rest = {key: value for key, value in setting.point.items() if key not in (down, across)}
        slices.setdefault("; ".join(filter(None, [settings_text(rest), setting.terms])), []).append(setting)
    styles, note = drawn_arms(comparison)
    if len(slices) > _MOST_HEAT_MAPS:
        note += f" The first {_MOST_HEAT_MAPS} of {len(slices)} such figures are drawn."
    for number, (where, settings) in enumerate(list(slices.items())[:_MOST_HEAT_MAPS], 1):
        if labels := [label for label in styles if any(one.arm(label) in one.scored for one in settings)]:
            axes = f"{setting_name(down)} × {setting_name(across)}" + (f" at {where}" if where else "")
            caption = f"Mean final scores over {axes}. A score’s panels share a scale, on which darker is more."
            name = "heat-maps" if len(slices) == 1 else f"heat-maps-{number}"
            figure = _heat_map_panels(comparison, settings, labels, down, across)
            if where:
                figure.suptitle(wrapped(where, 80))
            yield Plot(name, figure, caption + note, mean_rows(settings, labels, scores_shown(settings)[:3]))


def ranking(comparison: Comparison) -> Iterator[Plot]:
    """Each arm's rank in each setting, if the ranks change and no sweep shows it."""
    contested = comparison.contested
    if all(setting.ranks == contested[0].ranks for setting in contested):
        return
    if len(_swept(comparison)) == 1 and len(contested) <= 3:
        return
    settings = contested[:_MOST_RANKED_SETTINGS]
    labels = list(comparison.ranks_by_arm)[:_MOST_RANKED_ARMS]
    ranks = np.array([[setting.ranks.get(label, math.nan) for label in labels] for setting in settings])
    names = [shortened(label, 30) for label in labels]
    figure, (panel,) = panel_grid(1, 1, height=0.17 * len(settings) + 0.04 * max(map(len, names)))
    rows = [shortened(setting.label, 60) for setting in settings]
    margin = 0.3 + 0.06 * max(map(len, rows))
    figure.set_figwidth(min(page_width(), margin + 0.9 * len(labels)))
    shade_cells(panel, ranks, 1 - _shares(ranks), "Blues", 0)
    label_columns(panel, names, int(14 * (figure.get_figwidth() - margin)), longest=30)
    panel.set_yticks(range(len(rows)), rows)
    caption = "Each method’s rank in each setting; darker is better. Ranks that are close may differ by chance."
    if len(settings) < len(contested) or len(labels) < len(comparison.ranks_by_arm):
        caption += f" The first {len(settings)} settings and the best {len(labels)} methods are shown."
    data = [
        {"setting": one.label, "method": label, "rank": one.ranks.get(label)} for one in settings for label in labels
    ]
    yield Plot("ranking", figure, caption, data)


def _heat_map_panels(
    comparison: Comparison, settings: Sequence[Setting], labels: Sequence[str], down: str, across: str
) -> Figure:
    """A row of panels for each arm, a column for each score."""
    rows, columns = (list(map(setting_value, comparison.index.varied[key])) for key in (down, across))
    cells = {(setting_value(one.point.get(down)), setting_value(one.point.get(across))): one for one in settings}
    scores = scores_shown(settings)[:3]
    crowded = len(columns) * len(scores) > 20
    height = 0.3 + 0.19 * min(len(rows), 16)
    figure, panels = panel_grid(len(labels), len(scores), height=height, share_x=True, share_y=True)
    for column, score in enumerate(scores):
        means = np.array(
            [[[_mean(cells.get((row, at)), label, score) for at in columns] for row in rows] for label in labels]
        )
        colours = "Purples" if score.lower_is_better else "Blues"
        for panel, label, values, shades in zip(
            panels[column :: len(scores)], labels, means, _shares(means), strict=True
        ):
            shade_cells(panel, values, shades, colours, max(0, score.places - crowded))
            heading = f"{score.axis}\n" if label == labels[0] else ""
            panel.set_title(heading + shortened(label, 90 // len(scores)), pad=3)
    for panel in panels[-len(scores) :]:
        label_columns(panel, columns, 84 // len(scores))
        panel.set_xlabel(one_line(setting_name(across)))
    for panel in panels[:: len(scores)]:
        panel.set_yticks(range(len(rows)), [shortened(row, 14) for row in rows])
        panel.set_ylabel(one_line(setting_name(down), 14))
    return figure


def _swept(comparison: Comparison) -> list[str]:
    return [key for key, values in comparison.index.varied.items() if len(values) > 1]


def _mean(setting: Setting | None, label: str, score: Score) -> float:
    arm = setting.arm(label) if setting else None
    result = arm.estimate(score.key) if arm else None
    return score.scale * result.mean if result else math.nan


def _shares(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Where each value lies between the least and the greatest, from 0 to 1."""
    if np.isnan(values).all():
        return values
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    return (values - low) / (high - low or 1)
