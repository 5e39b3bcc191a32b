"""A study's task × stage scores."""

from collections.abc import Iterator

import numpy as np

from fedley.report.comparison import Comparison
from fedley.report.panels import shade_cells
from fedley.report.plotting import Plot, small_multiples
from fedley.report.scores import basic_score, is_continual
from fedley.report.setting_plots import drawn_arms, drawn_settings

_MOST_PANELS = 12
_MOST_NUMBERED = 8


def tasks_by_stage(comparison: Comparison) -> Iterator[Plot]:
    styles, arms_note = drawn_arms(comparison)
    continual = [setting for setting in comparison.scored_settings if is_continual(setting.summary)]
    if not continual:
        return
    settings, note = drawn_settings(continual, max(_MOST_PANELS // len(styles), 1))
    score = basic_score(settings[0].summary)
    found = [
        (setting, arm, np.mean([np.array(matrix, dtype=float) for matrix in matrices], axis=0).T)
        for setting in settings
        for arm in setting.scored
        if arm.label in styles and all(matrices := [one.summary.get("task_scores") for one in arm.finished])
    ]
    if not found:
        return
    titles = ["; ".join(filter(None, [arm.label, setting.label])) for setting, arm, _ in found]
    figure, panels = small_multiples(titles, "After stage", "Task", height=1.6)
    top = max(np.nanmax(means, initial=0) for _, _, means in found) or 1
    for panel, (_, _, means) in zip(panels, found, strict=True):
        places = score.places - 1 if max(means.shape) <= _MOST_NUMBERED else None
        shade_cells(panel, score.scale * means, np.clip(means / top, 0, 1), "Blues", places)
        for axis in (panel.xaxis, panel.yaxis):
            axis.get_major_locator().set_params(nbins=_MOST_NUMBERED, integer=True)  # type: ignore[call-arg]
    data = [
        {"setting": setting.label, "method": arm.label, "task": task, "stage": stage, score.key: float(value)}
        for setting, arm, means in found
        for (task, stage), value in np.ndenumerate(means)
        if not np.isnan(value)
    ]
    caption = f"{score.axis} on each task after each stage, as the mean over seeds. A row that fades is forgotten."
    yield Plot("tasks", figure, caption + note + arms_note, data)
