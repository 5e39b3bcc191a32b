"""The section on a study that leaves each site out in turn."""

from collections.abc import Iterator
from itertools import product

from fedley.report.blocks import Axis, Block, Plot, Row, score_axis
from fedley.report.by_arm import data_by_arm
from fedley.report.comparison import ArmResults, Comparison, Setting
from fedley.report.outcomes import Outcome
from fedley.report.statistics import Interval, over_seeds
from fedley.report.table import ReportTable


def left_out(comparison: Comparison) -> Iterator[Block]:
    """How each method scores at a site that took no part in training."""

    def rows(setting: Setting, arm: ArmResults) -> Iterator[Row]:
        for site in comparison.sites:
            if found := _at_site(setting, arm, site):
                low, high = found[1] or (None, None)
                yield {"site": site, "mean": found[0], "low": low, "high": high, "constant": _constant(setting, site)}

    if comparison.sites:
        yield from site_table(comparison)
        score = comparison.plotted[0].score
        caption = f"{score.title} at each site when it is left out of training, with 95% intervals."
        caption += " A grey bar marks its best constant answer."
        data = data_by_arm(comparison, rows)
        yield Plot("left-out", caption, data, score_axis(score), Axis("site", is_shared=True), "points")


def site_table(comparison: Comparison) -> Iterator[ReportTable]:
    """A row for each site that was left out, and a column for each method."""
    if not comparison.sites:
        return
    labels, rows, several = comparison.index.arms, [], len(comparison.plotted) > 1
    for setting, site in product(comparison.plotted, comparison.sites):
        if runs := [run for arm in setting.arms for run in _runs(setting, arm, site)]:
            score, cells = setting.score, [setting.label] * several
            cells += [site, f"{runs[0].summary['test_samples']:,}", score.number(_constant(setting, site))]
            for arm in map(setting.arm, labels):
                mean, ends = (arm and _at_site(setting, arm, site)) or (None, None)
                cells.append(score.within(mean, ends).number(mean) + (f" {score.ends(ends)}" if ends else ""))
            rows.append(cells)
    header = [*["Setting"] * several, "Site left out", "Samples", "Best constant", *labels]
    caption = (
        f"{comparison.plotted[0].score.axis} on all the samples of a site that took no part in training, with 95% "
        "intervals. Best constant is what that site would score with one answer for everyone."
    )
    yield ReportTable(header, rows, caption, range(several + 1, len(header)), name="left-out").grouped(several)


def _constant(setting: Setting, site: str) -> float | None:
    runs = (run for arm in setting.arms for run in _runs(setting, arm, site))
    return next(((run.summary.get("best_constant_scores") or {}).get(setting.score.key) for run in runs), None)


def _runs(setting: Setting, arm: ArmResults, site: str) -> list[Outcome]:
    return [run for run in arm.finished if run.entry.fold == site and run.summary.get(setting.score.key) is not None]


def _at_site(setting: Setting, arm: ArmResults, site: str) -> tuple[float, Interval | None] | None:
    """The mean over the seeds and its interval, which from one seed is that run's own."""
    runs, key = _runs(setting, arm, site), setting.score.key
    if not (found := over_seeds([run.measured(key) for run in runs])):
        return None
    return found.mean, setting.interval(found, setting.score) or (runs[0].summary.get("intervals") or {}).get(key)
