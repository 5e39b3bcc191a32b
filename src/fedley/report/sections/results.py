"""The sections on the final scores: who leads, by how much, and in which settings."""

from collections.abc import Iterator, Sequence

from fedley.core.text import counted
from fedley.report import findings
from fedley.report.blocks import Axis, Block, Bullets, Folded, Paragraph, Plot, Row, Tiles, score_axis
from fedley.report.by_arm import Cells, data_by_arm, joined, table_by_arm
from fedley.report.caveats import caveats, flagged
from fedley.report.comparison import ArmResults, Comparison, Setting
from fedley.report.formatting import NO_VALUE, listed, one_line, percent, setting_name, setting_value, settings_text
from fedley.report.outcomes import Outcome
from fedley.report.scores import POOLED_AP, Score, Summary, defined_scores, is_continual
from fedley.report.statistics import Estimate
from fedley.report.table import ReportTable, Second, Strong

_CONTENDER = "†"
_MOST_FINDINGS_UNFOLDED = 6
#: In the table of differences. More would not fit the page.
_MOST_SCORES = 3
_RUN_INTERVALS = (
    "In brackets are 95% intervals for this model on other data from the same source. Another seed gives another model."
)


def opening(comparison: Comparison) -> Iterator[Block]:
    """A study's findings or a run's scores, with the caveats."""
    if not comparison.single:
        yield Paragraph(findings.headline(comparison), "lead")
        each = Bullets(findings.by_setting(comparison))
        yield each if len(each.items) <= _MOST_FINDINGS_UNFOLDED else Folded("The leader in each setting", each)
        yield Paragraph(" ".join(findings.criteria(comparison)))
    yield from (Paragraph(caveat, "notice") for caveat in caveats(comparison))
    if comparison.single and comparison.summaries:
        (summary,), first = comparison.summaries, comparison.settings[0].score
        shown = [first, *(score for score in defined_scores(summary) if score.key != first.key)]
        shown = [score for score in shown if summary.get(score.key) is not None]
        yield Tiles([_tile(comparison, score, summary) for score in shown])
        if any((summary.get("intervals") or {}).values()):
            yield Paragraph(_RUN_INTERVALS, "caption")
        aware = summary.get("task_aware") or {}
        if told := [f"{one.name} {one.text(aware[one.key])}" for one in shown if aware.get(one.key) is not None]:
            yield Paragraph(f"With task ids: {', '.join(told)}. An easier test: compare these only with their like.")


def scores(comparison: Comparison) -> Iterator[Block]:
    """The main score as methods × settings, which is the shape that papers print, and then every score."""
    if comparison.single:
        return
    settings, labels = [setting for setting in comparison.settings if setting.scored], comparison.index.arms
    if min(len(settings), len(labels)) > 1:
        grid = [["Setting", *labels]]
        for one in settings:
            cells = (_score_cell(one.score, one, arm) if (arm := one.arm(label)) else NO_VALUE for label in labels)
            grid.append([one.label, *cells])
        if len(settings) <= max(5, len(labels)):
            grid = [list(row) for row in zip(*grid, strict=True)]
            grid[0][0] = "Method"
        caption = _caption(comparison, f"Final {ranked_by(settings)}", [one.score for one in settings])
        yield ReportTable(grid[0], grid[1:], caption, range(1, len(grid[0])), name="overview")
    yield scores_table(comparison)
    if rows := [[_run_name(outcome), f"It {flag}."] for outcome, _, flag in flagged(comparison)]:
        caption = "The constant answer is the one that suits the training data best."
        yield Folded("Flagged runs", ReportTable(["Run", "Flag"], rows, caption))


def scores_table(comparison: Comparison, *, brief: bool = False) -> ReportTable:
    """Every score of every arm. The `brief` form has the paired difference in place of the interval."""
    (main, *others), settings, count = comparison.scores, comparison.settings, comparison.seed_count
    uneven = any(len(arm.finished) != count * (len(one.folds) or 1) for one in settings for arm in one.arms)
    repeats = "Runs" if any(one.folds for one in settings) else "Seeds"
    gain = f"{'Change from' if main.lower_is_better else 'Gain on'} {comparison.index.baseline}"

    def cells(setting: Setting, arm: ArmResults) -> Cells:
        is_whole = setting.auto_seeds and len(arm.finished) == len(arm.outcomes)
        return {
            repeats: f"{len(arm.finished)}" + f" of {len(arm.outcomes)}" * (not is_whole) if uneven else "",
            main.axis: _score_cell(main, setting, arm),
            "95% interval": "" if brief else _interval(setting, arm.estimate(main.key), main),
            "Chance (%)": main.number(chance.mean) if (chance := arm.estimate(f"{main.key}_chance")) else "",
            **{score.axis: _score_cell(score, setting, arm) for score in others},
            gain: _difference_cell(setting.score, setting, arm) if brief else "",
        }

    caption = _caption(comparison, "Final scores", comparison.scores)
    if any(summary.get(f"{main.key}_chance") is not None for summary in comparison.summaries):
        caption += " Chance is the positive rate, which is the AP of a constant score."
    if brief and comparison.repeats > 1 and len(comparison.index.arms) > 1:
        caption += f" Differences in {ranked_by(settings)} are paired, with their 95% interval."
    return table_by_arm(comparison, "scores", cells, caption)


def failures(comparison: Comparison) -> Iterator[ReportTable]:
    """The runs that diverged or failed, and why."""
    rows = []
    for outcome in comparison.study.outcomes:
        if outcome.status in ("diverged", "failed") and not outcome.alone:
            folder = f" ({comparison.study.folder_of(outcome)})" * bool(outcome.entry.folder)
            rows.append([_run_name(outcome), outcome.status, (outcome.reason or "No reason was recorded.") + folder])
    yield ReportTable(["Run", "Status", "Why"], rows)


def differences(comparison: Comparison) -> Iterator[Block]:
    """Each method less the baseline, paired by seed and fold."""
    main = comparison.plotted[0].score

    def rows(setting: Setting, arm: ArmResults) -> Iterator[Row]:
        if gap := _difference(main, setting, arm):
            low, high = setting.interval(gap, main, paired=True) or (None, None)
            yield {"mean": gap.mean, "low": low, "high": high}

    def cells(setting: Setting, arm: ArmResults) -> Cells:
        gap, shown = _difference(setting.score, setting, arm), comparison.scores[:_MOST_SCORES]
        gaps = {score.axis.replace("(%)", "(points)"): _difference_cell(score, setting, arm) for score in shown}
        return {f"{comparison.repeat.title()}s": str(gap.count) if gap else "", **gaps}

    caption = f"Each method minus {comparison.index.baseline}, paired by {comparison.repeat}"
    if comparison.repeats > 1:
        caption += ", with 95% intervals that are not widened for the number of comparisons"
        title = f"Difference in {main.name}" + " (points)" * main.percent + " ↓" * main.lower_is_better
        x, y = score_axis(main, title=title), Axis("method", is_shared=True)
        data, zeros = data_by_arm(comparison, rows), {setting.label: [0] for setting in comparison.plotted}
        yield Plot("differences", f"{caption}.", data, x, y, "points", guides=zeros)
    yield table_by_arm(comparison, "differences", cells, f"{caption}.")


def sweep(comparison: Comparison) -> Iterator[Plot]:
    """The main score along the varied setting that has the most values, with a panel for each value of the others."""
    varied = comparison.index.varied
    if not (along := max((key for key in varied if key != "data"), key=lambda key: len(varied[key]), default=None)):
        return
    score = comparison.plotted[0].score

    def others(setting: Setting) -> str:
        # The protocol counts too, since a line between two protocols would invite a comparison that is not fair.
        return joined(settings_text({key: one for key, one in setting.point.items() if key != along}), setting.protocol)

    def rows(setting: Setting, arm: ArmResults) -> Iterator[Row]:
        if result := arm.estimate(score.key):
            value = setting_value(setting.point[along])
            yield {"panel": others(setting), "value": value, "mean": result.mean, "sd": result.sd}

    if len(set(map(others, comparison.plotted))) < len(comparison.plotted):
        name = one_line(setting_name(along))
        spread = f": the mean over {comparison.repeat}s, and one standard deviation"
        caption = f"Final {score.name} against {name}{spread * (comparison.repeats > 1)}."
        yield Plot("sweep", caption, data_by_arm(comparison, rows), Axis("value", name), score_axis(score), "lines")


def ranked_by(settings: Sequence[Setting]) -> str:
    return " or ".join(dict.fromkeys(setting.score.name for setting in settings))


def _difference(score: Score, setting: Setting, arm: ArmResults) -> Estimate | None:
    return arm.less(setting.baseline, score.key) if setting.baseline and arm is not setting.baseline else None


def _tile(comparison: Comparison, score: Score, summary: Summary) -> tuple[str, str, str, str]:
    interval = score.ends(ends) if (ends := (summary.get("intervals") or {}).get(score.key)) else ""
    value = summary[score.key]
    return score.title, score.within(value, ends).text(value), interval, _meaning(comparison, score, summary)


def _meaning(comparison: Comparison, score: Score, summary: Summary) -> str:
    """An AP says little without its chance level and the number of labels behind it."""
    if (chance := summary.get(f"{score.key}_chance")) is None or not comparison.stream:
        return score.meaning
    labels, by_task = summary["per_assay"], [count for count in summary["task_assays"] if count]
    of_all = f"of {counted(len(labels), comparison.stream.output)}"
    if score is POOLED_AP:
        over = f"{score.meaning}, over {sum(value is not None for value in labels.values()):,} {of_all}"
    else:
        counts = " to ".join(f"{count:,}" for count in sorted({min(by_task), max(by_task)}))
        over = f"average precision over {counts} {of_all}" + " a task" * is_continual(summary)
    return f"{over}; chance is {percent(chance)}"


def _run_name(outcome: Outcome) -> str:
    entry, (seed, fold) = outcome.entry, outcome.key
    tested = "" if fold is None else f"{fold} left out" if isinstance(fold, str) else f"fold {fold}"
    return ", ".join(filter(None, [entry.arm, settings_text(entry.point), f"seed {seed}", tested]))


def _caption(comparison: Comparison, subject: str, scores: Sequence[Score]) -> str:
    subject += " (%)" * all(score.percent for score in scores)
    seeds = counted(comparison.repeats, comparison.repeat)
    seeds = "each method’s seeds" if comparison.index.auto_seeds and comparison.repeat == "seed" else seeds
    seeds = "each setting’s seeds, folds or sites" if comparison.repeat == "repeat" else seeds
    if comparison.repeats == 1:
        caption = f"{subject} from one seed, so with no spread or interval."
    else:
        caption = f"{subject}: mean ± standard deviation over {seeds}."
    if comparison.ranked_settings:
        caption += " Bold: the leader."
    if references := [*dict.fromkeys(arm.label for one in comparison.settings for arm in one.references)]:
        caption += f" Not ranked, since the data is pooled: {listed(references)}."
    if comparison.repeats > 1 and any(setting.contenders for setting in comparison.settings):
        caption += f" {_CONTENDER}: not clearly behind the leader."
    return caption


def _score_cell(score: Score, setting: Setting, arm: ArmResults) -> str:
    text = NO_VALUE
    if (own := setting.own(score)) and (value := arm.estimate(score.key)):
        text = own.number(value.mean) + ("" if value.sd is None else f" ± {own.number(value.sd)}")
    if score != setting.score and (setting.summary or score.key != setting.score.key):
        return text
    if not arm.finished:
        return "/".join(dict.fromkeys(outcome.status for outcome in arm.outcomes))
    if arm.label in setting.leaders:
        return Strong(text)
    is_contender = len(arm.outcomes) > 1 and any(arm is contender for contender in setting.contenders)
    text = _CONTENDER * is_contender + text
    # Of two, the second best is only the worst.
    return Second(text) if setting.ranks.get(arm.label) == 2 and len(setting.ranks) > 2 else text


def _difference_cell(score: Score, setting: Setting, arm: ArmResults) -> str:
    if not ((difference := _difference(score, setting, arm)) and (own := setting.own(score))):
        return ""
    ends = setting.interval(difference, own, paired=True)
    mean = own.within(difference.mean, ends).number(difference.mean, signed=True)
    return f"{mean} {own.ends(ends, signed=True)}" if ends else mean


def _interval(setting: Setting, value: Estimate | None, score: Score) -> str:
    interval = setting.interval(value, score)
    return own.ends(interval) if interval and (own := setting.own(score)) else ""
