"""The section on what the runs cost in traffic, time and memory, and what they got for it."""

import math
from collections.abc import Callable, Iterator

from fedley.core.text import format_bytes, format_seconds
from fedley.report.blocks import Axis, Block, Plot, Row, score_axis
from fedley.report.by_arm import Cells, data_by_arm, joined, table_by_arm
from fedley.report.comparison import ArmResults, Comparison, Setting
from fedley.report.formatting import decimals, listed, settings_text
from fedley.report.outcomes import public_rounds
from fedley.report.scores import Summary
from fedley.report.sections.learning import score_curves
from fedley.report.statistics import estimate
from fedley.report.table import ReportTable

Spelling = Callable[[float], str]

_CLOCK = Axis("simulated_seconds", "Simulated time (s)", is_amount=True)
_UPLOAD = Axis("bytes_up", "Upload", is_amount=True)


def costs(comparison: Comparison) -> Iterator[Block]:
    """The totals and what it took to reach the target, with figures for the costs in which methods can differ."""
    yield costs_table(comparison)
    yield score_curves(comparison, "clock", _CLOCK)
    if not comparison.single:
        yield trade_off(comparison, "final-clock", _CLOCK)
        if _compresses(comparison):
            yield score_curves(comparison, "uploads", _UPLOAD)
            yield trade_off(comparison, "final-uploads", _UPLOAD)
        yield trade_off(comparison, "final-synthetic", Axis("synthetic_samples", "Synthetic samples", is_amount=True))
        yield _target_table(comparison)


def costs_table(comparison: Comparison) -> ReportTable:
    generates = any(one.summary.get("synthetic_samples") for one in comparison.study.outcomes)

    def cells(_: Setting, arm: ArmResults) -> Cells:
        def mean(key: str, spell: Spelling) -> str:
            return spell(value.mean) if (value := arm.estimate(key)) else ""

        return {
            "Upload": mean("bytes_up", format_bytes),
            "Download": mean("bytes_down", format_bytes),
            "Memory a client": _memory(arm),
            "Synthetic samples": mean("synthetic_samples", "{:,.0f}".format) if generates else "",
            "Generation (uncached)": mean("generation_seconds_uncached", format_seconds) if generates else "",
            "Simulated time": mean("simulated_seconds", _in_seconds),
            "Training time": mean("train_seconds", format_seconds),
            "Rounds": mean("total_rounds", "{:,.0f}".format) if comparison.single else "",
            "Updates": _updates(public_rounds(arm.runs[0])) if comparison.single else "",
        }

    caption = "Means over the seeds. Training time is wall time, so it depends on what else the machine was doing."
    return table_by_arm(comparison, "costs", cells, "" if comparison.single else caption)


def trade_off(comparison: Comparison, name: str, cost: Axis, note: str = "") -> Plot:
    """The final score against a cost in the summaries, if any run has some."""
    score, key = comparison.plotted[0].score, cost.key

    def rows(setting: Setting, arm: ArmResults) -> Iterator[Row]:
        if result := arm.estimate(score.key):
            # A part's setting, such as `topk.share`, is a choice of method, so its values share a panel.
            point = settings_text({each: value for each, value in setting.point.items() if "." not in each})
            is_unknown = key.startswith("bytes") and _pools(arm.finished[0].summary)
            amount = None if is_unknown or not (spent := arm.estimate(key)) else spent.mean
            diverged = any(outcome.status == "diverged" for outcome in arm.outcomes)
            panel = joined(point, setting.protocol)
            yield {"panel": panel, key: amount, "mean": result.mean, "sd": result.sd, "diverged": diverged}

    data = data_by_arm(comparison, rows) if any(summary.get(key) for summary in comparison.summaries) else []
    # The mean of an arm that diverged on some seed is that of its luckier seeds, so it takes no part.
    rivals = [row for row in data if row[key] is not None and not row["diverged"]]
    for row in data:
        row["unbeaten"] = row in rivals and not any(_beats(other, row, key, score.sign) for other in rivals)
    caption = (
        f"The final score against its cost, with one standard deviation; {'down' if score.lower_is_better else 'up'} "
        "and left is better. A ring marks a mean that no other beats on both axes, which few seeds can get wrong."
    )
    caption += " A method that diverged on some seed gets no ring." * any(row["diverged"] for row in data)
    lacking = "gives no guarantee" if key == "epsilon" else "does not count this cost"
    caption += f" A level line is a method that {lacking}." * any(row[key] is None for row in data)
    return Plot(name, caption + note, data, cost, score_axis(score), "lines")


def _beats(one: Row, other: Row, key: str, sign: int) -> bool:
    """Whether a row is as good as another of its panel in both cost and score, and better in one."""
    saving, lead = other[key] - one[key], sign * (one["mean"] - other["mean"])
    return bool(one["panel"] == other["panel"] and min(saving, lead) >= 0 < max(saving, lead))


def _compresses(comparison: Comparison) -> bool:
    """Whether some run uploads far less than it downloads, or a clearly smaller share of it than another run."""
    shares = [one["bytes_up"] / one["bytes_down"] for one in comparison.summaries if one["bytes_down"]]
    return any(0 < share < 0.6 * min(1, max(*shares, 0.5)) for share in shares)


def _pools(summary: Summary) -> bool:
    """Whether a run takes more than a model from the clients, yet counts no byte, as `central` does."""
    return not summary.get("bytes_up") and "extra_uploads" in (summary.get("assumes") or {})


def _memory(arm: ArmResults) -> str:
    if not ((size := arm.estimate("memory_bytes")) and size.mean and (kept := arm.estimate("memory_samples"))):
        return ""
    samples = f"{kept.mean:,.1f}".removesuffix(".0") if kept.mean else "no"
    return f"{format_bytes(size.mean)}, with {samples} real sample{'s' * (samples != '1')}"


def _updates(rounds: list[Row]) -> str:
    asked, accepted, late = (sum(len(one.get(key, ())) for one in rounds) for key in ("selected", "returned", "late"))
    missed = f"; {late:,} missed the deadline" if late else ""
    return f"{accepted:,} accepted of {asked:,} asked for{missed}" if rounds else ""


def _in_seconds(seconds: float) -> str:
    """Whole minutes would hide the differences that a study on a clock is about."""
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def _target_table(comparison: Comparison) -> ReportTable:
    def cells(setting: Setting, arm: ArmResults) -> Cells:
        score, target = setting.followed, _target(comparison, setting)

        def spent(key: str, spell: Spelling) -> str:
            """The mean of a round's `key`, in the round in which each seed first reaches the target."""
            runs = [rounds for run in arm.runs if (rounds := run.rounds if key == "round" else public_rounds(run))]
            if target is None or not any(rounds[-1].get(key) for rounds in runs):
                return ""
            firsts = [rounds[first - 1] for rounds in runs if (first := score.first_round(rounds, target))]
            some = f" ({len(firsts)} of {len(runs)} seeds)" if len(firsts) < len(runs) and key == "round" else ""
            return spell(value.mean) + some if (value := estimate(one.get(key) for one in firsts)) else "never"

        return {
            "Target": score.text(target) if arm.finished else "",
            "Rounds to reach it": spent("round", decimals),
            "Upload until then": spent("bytes_up", format_bytes),
            "Simulated time until then": spent("simulated_seconds", _in_seconds),
        }

    names = listed([*dict.fromkeys(one.followed.name for one in comparison.settings if one.scored)], conjunction="or")
    caption = f"What it took until the first evaluated round with the target’s {names}, over the seeds that got there."
    if comparison.index.target_score is None:
        caption += f" The target is about 5% worse than the baseline’s mean final {names}."
    return table_by_arm(comparison, "to-target", cells, caption)


def _target(comparison: Comparison, setting: Setting) -> float | None:
    if comparison.index.target_score is not None:
        return comparison.index.target_score
    # Where the baseline has no score, the first arm that has one stands in.
    score, arms = setting.followed, filter(None, [setting.baseline, *setting.arms])
    if (final := next(filter(None, (arm.estimate(score.key) for arm in arms)), None)) is None:
        return None
    target = final.mean - score.sign * 0.05 * abs(final.mean)
    return target if score.has_units else math.floor(round(100 * target, 6)) / 100
