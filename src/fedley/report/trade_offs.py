"""The final score against what it cost: traffic, time, synthetic samples and privacy."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from fedley.report.comparison import ArmResults, Comparison, Setting
from fedley.report.costs import CLOCK, EPSILON, SYNTHETIC, TRAFFIC, TRAINING, UPLOAD, Cost, compresses, pools
from fedley.report.panels import amount_axis, plot_seeds
from fedley.report.plotting import GREY, Plot, Styles, add_legend, panel_grid, wrapped
from fedley.report.scores import Summary
from fedley.report.setting_plots import drawn_arms, drawn_settings, marks_note
from fedley.report.wording import settings_text

_MOST_ROWS = 4


@dataclass(frozen=True)
class Trial:
    """An arm in one setting."""

    setting: Setting
    arm: ArmResults
    #: A row a seed, of the cost and the score.
    seeds: NDArray[np.float64]

    @property
    def cost(self) -> float:
        return float(self.seeds[:, 0].mean())

    @property
    def score(self) -> float:
        return float(self.seeds[:, 1].mean())

    @property
    def diverged(self) -> bool:
        return any(outcome.status == "diverged" for outcome in self.arm.outcomes)


def costs(comparison: Comparison) -> Iterator[Plot]:
    shown = [TRAFFIC, *_spent(comparison, SYNTHETIC), TRAINING]
    note = " Time is wall time, so it depends on what else the machine was doing."
    return _figure(comparison, "costs", shown, "what it cost", note)


def network(comparison: Comparison) -> Iterator[Plot]:
    shown = [UPLOAD] * compresses(comparison) + _spent(comparison, CLOCK)
    what = " and ".join({UPLOAD: "the bytes uploaded", CLOCK: "the simulated time"}[cost] for cost in shown)
    return _figure(comparison, "network", shown, what, "")


def privacy(comparison: Comparison) -> Iterator[Plot]:
    note = " A level line is a method with no guarantee." * any(
        EPSILON.of(summary) is None for summary in comparison.summaries
    )
    if len({summary.get("delta") for summary in comparison.summaries if EPSILON.of(summary) is not None}) > 1:
        note += " The runs differ in δ, so an equal ε is not an equal guarantee: see the table."
    return _figure(comparison, "privacy", _spent(comparison, EPSILON), "the privacy spent", note)


def unbeaten(trials: Sequence[Trial]) -> list[Trial]:
    """The Pareto front of the means, cheapest first: no other is as good on both axes and better on one.

    An arm that diverged on some seed takes no part, since its mean is that of its luckier seeds.
    """
    trials = [trial for trial in trials if not trial.diverged]
    points = [(trial.cost, -trial.setting.score.sign * trial.score) for trial in trials]
    front = [
        trial
        for trial, point in zip(trials, points, strict=True)
        if not any(other != point and other[0] <= point[0] and other[1] <= point[1] for other in points)
    ]
    return sorted(front, key=lambda trial: trial.cost)


def _spent(comparison: Comparison, cost: Cost) -> list[Cost]:
    return [cost] * any(map(cost.of, comparison.summaries))


def _figure(comparison: Comparison, name: str, shown: Sequence[Cost], what: str, note: str) -> Iterator[Plot]:
    if not (shown and comparison.scored_settings):
        return
    rows = _alike_but_for_parts(comparison.scored_settings)
    firsts, rows_note = drawn_settings([row[0] for row in rows], _MOST_ROWS)
    rows = [row for row in rows if any(row[0] is first for first in firsts)]
    styles, arms_note = drawn_arms(comparison)
    height = 1.6 if len(rows) * len(shown) > 1 else 2.2
    figure, panels = panel_grid(len(rows), len(shown), height=height, share_x="col", share_y="row")
    data, diverged = [], False
    for column, cost in enumerate(shown):
        amounts: list[float] = []
        for row, panel in zip(rows, panels[column :: len(shown)], strict=True):
            trials = _trials(row, cost.of)
            front = unbeaten(trials)
            diverged |= any(trial.diverged for trial in trials)
            _draw(panel, trials, front, styles)
            if cost is EPSILON:
                for trial in _trials(row, lambda summary: 0 if EPSILON.of(summary) is None else None):
                    if style := styles.get(trial.arm.label):
                        panel.axhline(trial.score * trial.setting.score.scale, **_unmarked(style))
            if column == 0:
                panel.set_ylabel(row[0].score.axis)
                panel.set_title(wrapped(_shared_label(row[0]), 90), loc="left")
            amounts += [trial.cost for trial in trials]
            data += [
                {
                    "setting": trial.setting.label,
                    "method": trial.arm.label,
                    "cost": cost.key,
                    "amount": trial.cost,
                    "score": trial.score,
                    "unbeaten": any(trial is best for best in front),
                }
                for trial in trials
            ]
        last = panels[column - len(shown)]
        amount_axis(last, amounts, cost.unit)
        last.set_xlabel(cost.title)
    add_legend(figure, styles, lines=cost is EPSILON)
    caption = (
        f"The final score against {what}; {'down' if firsts[0].score.lower_is_better else 'up'} and left is better."
        f"{marks_note(comparison)} A ring marks a mean that no other beats on both axes, which few seeds can get wrong."
    )
    caption += " A method that diverged on some seed gets no ring." * diverged
    if any(cost.unit == "B" for cost in shown) and any(map(pools, comparison.summaries)):
        caption += " A method that pools the clients’ data has no bytes to show."
    caption += " A line joins one method’s settings." * any(len(row) > 1 for row in rows)
    yield Plot(name, figure, caption + note + rows_note + arms_note, data)


def _alike_but_for_parts(settings: Sequence[Setting]) -> list[list[Setting]]:
    """A part's setting, such as `topk.share`, is a choice of method, so its values share a panel."""
    rows: dict[str, list[Setting]] = {}
    for setting in settings:
        rows.setdefault(json.dumps([_shared_label(setting), setting.score.key]), []).append(setting)
    return list(rows.values())


def _shared_label(setting: Setting) -> str:
    point = {key: value for key, value in setting.point.items() if "." not in key}
    return "; ".join(filter(None, [settings_text(point), setting.terms]))


def _trials(settings: Sequence[Setting], read: Callable[[Summary], float | None]) -> list[Trial]:
    trials: dict[tuple[str, ...], Trial] = {}
    for setting in settings:
        for arm in setting.scored:
            pairs = [(read(one.summary), one.summary.get(setting.score.key)) for one in arm.finished]
            if seeds := [pair for pair in pairs if None not in pair]:
                # An arm without the varied part has the same runs in every setting.
                runs = (arm.label, *(one.entry.folder for one in arm.finished))
                trials.setdefault(runs, Trial(setting, arm, np.array(seeds, dtype=float)))
    return list(trials.values())


def _draw(panel: Axes, trials: Sequence[Trial], front: Sequence[Trial], styles: Styles) -> None:
    for label, style in styles.items():
        own = sorted((trial for trial in trials if trial.arm.label == label), key=lambda trial: trial.cost)
        scaled = [trial.seeds * (1, trial.setting.score.scale) for trial in own]
        for seeds in scaled:
            plot_seeds(panel, seeds, style)
        if len(own) > 1:
            panel.plot(*np.transpose([seeds.mean(axis=0) for seeds in scaled]), **_unmarked(style))
    for trial in front:
        if trial.arm.label in styles:
            score = trial.score * trial.setting.score.scale
            panel.plot(trial.cost, score, "o", markersize=11, markerfacecolor="none", markeredgecolor=GREY)
    panel.margins(0.08, 0.14)


def _unmarked(style: Mapping[str, Any]) -> dict[str, Any]:
    return {"linewidth": 0.8, **style, "marker": ""}
