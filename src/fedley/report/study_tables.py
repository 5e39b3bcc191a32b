"""A study's tables. One that would say nothing has no rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fedley.core.settings import EXECUTION_KEYS
from fedley.core.text import counted, format_bytes, format_seconds
from fedley.records.study import Tuned
from fedley.report import answer
from fedley.report.comparison import ArmResults, Comparison, Setting
from fedley.report.costs import CLOCK, compresses
from fedley.report.outcomes import Outcome, Study
from fedley.report.run_facts import flags
from fedley.report.scores import Score
from fedley.report.statistics import Estimate, estimate
from fedley.report.stream_facts import StreamFacts
from fedley.report.table import ReportTable, Second, Strong
from fedley.report.wording import (
    NO_VALUE,
    assumption_name,
    decimals,
    flattened,
    listed,
    setting_name,
    setting_value,
    settings_text,
)

_CONTENDER = "†"
_MOST_OVERVIEW_COLUMNS = 8
# These change no result, or are shown elsewhere.
_UNSHOWN_SETTINGS = {"format", "method", "seed", *EXECUTION_KEYS} - {"device"}
_OF_THE_STREAM = ("clients", "alpha", "tasks", "rho")


def scores_table(comparison: Comparison, *, brief: bool = False) -> ReportTable:
    """Every score of every arm. The `brief` form has the paired difference in place of the interval."""
    main, *others = comparison.scores
    baseline = comparison.index.baseline
    extra: list[str] = []
    if brief and len(comparison.index.arms) > 1:
        extra = [f"{'Change from' if main.lower_is_better else 'Gain on'} {baseline}"]
    elif not brief and comparison.seed_count > 1:
        extra = ["95% interval"]
    has_chance = any(summary.get(f"{main.key}_chance") is not None for summary in comparison.summaries)
    uneven = any(len(arm.finished) != comparison.seed_count for one in comparison.settings for arm in one.arms)

    def cells(setting: Setting, arm: ArmResults) -> list[str]:
        whole = setting.auto_seeds and len(arm.finished) == len(arm.outcomes)
        seeds = [f"{len(arm.finished)}" + f" of {len(arm.outcomes)}" * (not whole)] if uneven else []
        first, *rest = (_score_cell(setting, arm, score) for score in comparison.scores)
        if has_chance:
            rest.insert(0, main.number(chance.mean if (chance := arm.estimate(f"{main.key}_chance")) else None))
        if brief:
            return [*seeds, first, *rest, *(_difference_cell(setting, arm, setting.score) for _ in extra)]
        return [*seeds, first, *(_interval(setting, arm.estimate(main.key), main) or NO_VALUE for _ in extra), *rest]

    titles = ["Chance (%)"] * has_chance + [score.axis for score in others]
    header = [main.axis, *titles, *extra] if brief else [main.axis, *extra, *titles]
    caption = _scores_caption(comparison, "Final scores", comparison.scores)
    caption += " Chance is the positive rate, which is the AP of a constant score." * has_chance
    if brief and extra and comparison.seed_count > 1:
        caption += f" Differences in {_ranked_by(comparison.settings)} are paired by seed, with their 95% interval."
    return by_arm(comparison, ["Seeds"] * uneven + header, cells, caption, "scores")


def overview_table(comparison: Comparison) -> ReportTable:
    """The main score as methods × settings, the shape that papers print."""
    settings, labels = comparison.scored_settings, comparison.index.arms
    if not 1 < min(len(settings), len(labels)) <= _MOST_OVERVIEW_COLUMNS:
        return ReportTable((), ())
    grid = [
        [_score_cell(setting, arm, setting.score) if (arm := setting.arm(label)) else NO_VALUE for label in labels]
        for setting in settings
    ]
    caption = _scores_caption(comparison, f"Final {_ranked_by(settings)}", [one.score for one in settings])
    if len(settings) <= 5 or len(labels) > _MOST_OVERVIEW_COLUMNS:
        header = ["Method", *(setting.label for setting in settings)]
        rows = [[label, *column] for label, column in zip(labels, zip(*grid, strict=True), strict=True)]
        return ReportTable(header, rows, caption, range(1, len(header)), name="overview")
    lead = _setting_header(comparison)
    rows = [[*_setting_cells(comparison, setting), *row] for setting, row in zip(settings, grid, strict=True)]
    return ReportTable([*lead, *labels], rows, caption, range(len(lead), len(lead) + len(labels)), name="overview")


def leaders_table(comparison: Comparison) -> ReportTable:
    """The answer, for a study with too many settings for sentences."""
    lead = _setting_header(comparison)
    rows = []
    for setting in comparison.settings:
        if setting.leaders:
            first, second = setting.ranked[:2]
            margin = first.less(second, setting.score.key)
            rivals = [arm.label for arm in setting.contenders if arm.label not in setting.leaders]
            cells = [
                listed(setting.leaders),
                _spread(first.estimate(setting.score.key), setting.score),
                setting.score.number(setting.score.sign * margin.mean if margin else None, signed=True),
                "any other" if len(rivals) == len(setting.ranked) - 1 > 1 else listed(rivals, 3, "or") or NO_VALUE,
                _seeds_cell(setting),
            ]
            rows.append([*_setting_cells(comparison, setting), *cells])
    one = len({setting.score for setting in comparison.contested}) == 1
    header = [
        *lead,
        "Leader",
        comparison.scores[0].axis if one else "Score",
        "Lead over the next",
        "The seeds cannot tell it from",
    ]
    header.append("Seeds that would")
    caption = f"The leader in {_ranked_by(comparison.contested)}, and its lead over the next method."
    return ReportTable(header, rows, caption, (len(lead) + 1, len(lead) + 2), name="leaders")


def differences_table(comparison: Comparison) -> ReportTable:
    # More would not fit the page.
    scores = comparison.scores if len(comparison.scores) <= 4 else comparison.scores[:3]

    def cells(setting: Setting, arm: ArmResults) -> list[str]:
        paired = arm.less(setting.baseline, setting.score.key) if setting.baseline else None
        if paired is None or arm is setting.baseline:
            return []
        return [str(paired.count), *(_difference_cell(setting, arm, score) for score in scores)]

    caption = f"Each method minus {comparison.index.baseline}, paired by seed"
    if comparison.seed_count > 1:
        caption += ", with 95% intervals that are not widened for the number of comparisons"
    header = ["Seeds", *(score.axis.replace("(%)", "(points)") for score in scores)]
    return by_arm(comparison, header, cells, f"{caption}.", "differences")


def ranks_table(comparison: Comparison) -> ReportTable:
    contested = comparison.contested
    # Arms that never meet on equal terms must not be put in one order.
    if len(contested) < 2 or len({setting.terms for setting in contested}) > 1:
        return ReportTable((), ())
    rows = [
        [
            label,
            decimals(sum(ranks) / len(ranks)),
            str(min(ranks)),
            str(max(ranks)),
            f"{ranks.count(1)} of {len(ranks)}",
            str(sum(setting.leaders == [label] and not setting.contenders for setting in contested)),
        ]
        for label, ranks in comparison.ranks_by_arm.items()
    ]
    header = ["Method", "Mean rank", "Best", "Worst", "First in", "Clearly first in"]
    caption = "Ranks over the settings. “Clearly” counts those where the seeds tell it from every other method."
    return ReportTable(header, rows, caption, range(1, 6), name="ranks")


def costs_table(comparison: Comparison) -> ReportTable:
    costs: list[tuple[str, str, Callable[[float], str]]] = [
        ("Upload", "bytes_up", format_bytes),
        ("Download", "bytes_down", format_bytes),
        ("Training time", "train_seconds", format_seconds),
    ]
    if any(summary.get("synthetic_samples") for summary in comparison.summaries):
        costs.insert(2, ("Synthetic samples", "synthetic_samples", "{:,.0f}".format))
        costs.append(("Generation (uncached)", "generation_seconds_uncached", format_seconds))
    if any(summary.get("simulated_seconds") for summary in comparison.summaries):
        costs.append(("Simulated time", "simulated_seconds", _in_seconds))

    def cells(setting: Setting, arm: ArmResults) -> list[str]:
        if not arm.finished:
            return []
        score, target = setting.followed, _target(comparison, setting)
        spent = (spell(mean.mean) if (mean := arm.estimate(key)) else NO_VALUE for _, key, spell in costs)
        return [score.text(target), _spent_to_reach(arm, score, target, "round", decimals), *spent]

    header = ["Target", "Rounds to reach it", *(title for title, _, _ in costs)]
    return by_arm(comparison, header, cells, _target_caption(comparison), "costs")


def to_target_table(comparison: Comparison) -> ReportTable:
    """What each arm had spent when it first reached the target, if the arms differ in more than rounds."""
    has_clock = any(map(CLOCK.of, comparison.summaries))
    if not (has_clock or compresses(comparison)):
        return ReportTable((), ())
    costs: list[tuple[str, str, Callable[[float], str]]] = [
        ("Rounds", "round", decimals),
        ("Upload", "bytes_up", format_bytes),
        ("Download", "bytes_down", format_bytes),
        *[("Simulated time", "simulated_seconds", _in_seconds)] * has_clock,
    ]

    def cells(setting: Setting, arm: ArmResults) -> list[str]:
        if not arm.finished:
            return []
        score, target = setting.followed, _target(comparison, setting)
        return [score.text(target), *(_spent_to_reach(arm, score, target, key, spell) for _, key, spell in costs)]

    caption = f"What it took to reach the target. {_target_caption(comparison)}"
    return by_arm(comparison, ["Target", *(title for title, _, _ in costs)], cells, caption, "to-target")


def assumptions_table(comparison: Comparison) -> ReportTable:
    assumed: dict[str, dict[tuple[str, str], None]] = {}
    for outcome in comparison.study.outcomes:
        if outcome.summary:
            assumed.setdefault(outcome.entry.arm, {}).update(
                dict.fromkeys((outcome.summary.get("assumes") or {}).items())
            )
    alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for label in filter(assumed.__contains__, comparison.index.arms):
        alike.setdefault(tuple(assumed[label]), []).append(label)
    rows: list[list[str]] = []
    breaks = []
    for assumptions, labels in alike.items():
        breaks.append(len(rows))
        needs = [[assumption_name(key), text] for key, text in assumptions] or [["Nothing more", ""]]
        rows += [["" if place else ", ".join(labels), *need] for place, need in enumerate(needs)]
    caption = "What each method needs beyond FedAvg, as its parts declare it."
    return ReportTable(["Method", "Assumes", "In what way"], rows, caption, breaks=breaks[1:], name="assumptions")


def tuning_table(comparison: Comparison) -> ReportTable:
    def spell(tuned: Tuned, value: float | None) -> str:
        return next(one.score for one in comparison.settings if one.point == tuned.point).text(value)

    rows = [
        [
            *(setting_value(tuned.point.get(key)) for key in comparison.varied),
            tuned.arm,
            settings_text(tuned.chosen) or NO_VALUE,
            "; ".join(f"{settings_text(trial['settings'])}: {spell(tuned, trial['score'])}" for trial in tuned.trials),
        ]
        for tuned in comparison.index.tuned
    ]
    header = [*map(setting_name, comparison.varied), "Method", "Chosen", "Validation scores"]
    caption = f"What tuning chose, by {_ranked_by(comparison.settings)} on validation data."
    caption += f" {NO_VALUE} marks a trial that diverged or failed."
    return ReportTable(header, rows, caption, name="tuning")


def settings_table(comparison: Comparison) -> ReportTable:
    """The settings that all runs share, then each arm's own."""
    tuned = {key for choice in comparison.index.tuned for key in choice.chosen}
    unshown = _UNSHOWN_SETTINGS | tuned | set(comparison.varied)
    steady: dict[str, dict[str, Any]] = {}
    recipes = {}
    for outcome in comparison.study.outcomes:
        if outcome.run:
            config = {key: value for key, value in flattened(outcome.run.config).items() if key not in unshown}
            steady[outcome.entry.arm] = _agreed([steady.get(outcome.entry.arm, config), config])
            recipes[outcome.entry.arm] = outcome.summary.get("method", outcome.entry.arm)
    if not steady:
        return ReportTable((), ())
    if any(one.run.config.get("stream") for one in comparison.study.outcomes if one.run):
        # The file decides these, and its own row gives them.
        steady = {label: {key: own[key] for key in own if key not in _OF_THE_STREAM} for label, own in steady.items()}
    shared = _agreed(list(steady.values()))
    rows = [("All runs", settings_text(shared))]
    rows += [
        (f"Varied: {setting_name(key)}", ", ".join(map(setting_value, values)))
        for key, values in comparison.index.varied.items()
    ]
    for label, config in steady.items():
        own = {} if recipes[label] == label else {"method": recipes[label]}
        if own := own | {key: value for key, value in config.items() if key not in shared}:
            rows.append((label, settings_text(own)))
    data = {
        f"{one.get('data')}: {one['train_samples']:,} training and {one['test_samples']:,} test samples, "
        f"digest {one.get('data_digest')}": None
        for one in comparison.summaries
    }
    streams = {
        f"{run.config['stream']}: {StreamFacts(run.stream).origin}": None
        for run in {one.run.config.get("stream"): one.run for one in comparison.study.outcomes if one.run}.values()
        if run.config.get("stream")
    }
    return ReportTable((), [*rows, *(("Stream", line) for line in streams), *(("Data", line) for line in data)])


def problems_table(study: Study) -> ReportTable:
    """The runs that diverged or failed."""
    rows = [
        [
            _run_name(outcome),
            outcome.status,
            (outcome.reason or "No reason was recorded.")
            + f" ({study.folder_of(outcome)})" * bool(outcome.entry.folder),
        ]
        for outcome in study.outcomes
        if outcome.status in ("diverged", "failed")
    ]
    return ReportTable(["Run", "Status", "Why"], rows)


def flags_table(comparison: Comparison) -> ReportTable:
    runs = ((one.score, outcome) for one in comparison.settings for arm in one.arms for outcome in arm.finished)
    rows = [[_run_name(outcome), f"It {flag}."] for score, outcome in runs for flag in flags(score, outcome.summary)]
    return ReportTable(["Run", "Flag"], rows, "The constant answer is the one that suits the training data best.")


def by_arm(
    comparison: Comparison,
    header: Sequence[str],
    cells: Callable[[Setting, ArmResults], list[str]],
    caption: str,
    name: str,
) -> ReportTable:
    """A row for each arm that has `cells`, in a group for each setting."""
    lead = [*_setting_header(comparison), "Method"]
    rows: list[list[str]] = []
    breaks = []
    for setting in comparison.settings:
        group = [[arm.label, *values] for arm in setting.arms if (values := cells(setting, arm))]
        if rows and group:
            breaks.append(len(rows))
        names = _setting_cells(comparison, setting)
        rows += [[*([""] * len(names) if place else names), *row] for place, row in enumerate(group)]
    return ReportTable([*lead, *header], rows, caption, range(len(lead), len(lead) + len(header)), breaks, name)


def _in_seconds(seconds: float) -> str:
    """Whole minutes would hide the differences that a study on a clock is about."""
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def _setting_header(comparison: Comparison) -> list[str]:
    return [*map(setting_name, comparison.varied), *["Terms"] * comparison.has_terms]


def _setting_cells(comparison: Comparison, setting: Setting) -> list[str]:
    values = [setting_value(setting.point.get(key)) for key in comparison.varied]
    return [*values, *[setting.terms] * comparison.has_terms]


def _ranked_by(settings: Sequence[Setting]) -> str:
    return " or ".join(dict.fromkeys(setting.score.name for setting in settings))


def _run_name(outcome: Outcome) -> str:
    return ", ".join(
        filter(None, [outcome.entry.arm, settings_text(outcome.entry.point), f"seed {outcome.entry.seed}"])
    )


def _seeds_cell(setting: Setting) -> str:
    if setting.decision.reason == "margin":
        return f"within {setting.score.gap(setting.margin)}"
    needed = answer.seeds_that_would_tell(setting) if len(setting.ranked[0].finished) > 1 else {}
    return next(reversed(needed), NO_VALUE)


def _scores_caption(comparison: Comparison, subject: str, scores: Sequence[Score]) -> str:
    subject += " (%)" * all(score.percent for score in scores)
    seeds = "each method’s seeds" if comparison.index.auto_seeds else counted(comparison.seed_count, "seed")
    if comparison.seed_count == 1:
        caption = f"{subject} from one seed, so with no spread or interval."
    else:
        caption = f"{subject}: mean ± standard deviation over {seeds}."
    if comparison.contested:
        caption += " Bold: the leader."
    if references := [*dict.fromkeys(arm.label for one in comparison.settings for arm in one.references)]:
        caption += f" Not ranked, since the data is pooled: {listed(references)}."
    if comparison.seed_count > 1 and any(setting.contenders for setting in comparison.settings):
        caption += f" {_CONTENDER}: the seeds cannot tell it from the leader."
    return caption


def _score_cell(setting: Setting, arm: ArmResults, score: Score) -> str:
    own = setting.own(score)
    text = _spread(arm.estimate(score.key), own) if own else NO_VALUE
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


def _difference_cell(setting: Setting, arm: ArmResults, score: Score) -> str:
    if arm is setting.baseline:
        return ""
    difference = arm.less(setting.baseline, score.key) if setting.baseline else None
    if difference is None or not (own := setting.own(score)):
        return NO_VALUE
    return f"{own.number(difference.mean, signed=True)} {_interval(setting, difference, own, paired=True)}".strip()


def _spread(value: Estimate | None, score: Score) -> str:
    if value is None:
        return NO_VALUE
    return score.number(value.mean) + ("" if value.sd is None else f" ± {score.number(value.sd)}")


def _interval(setting: Setting, value: Estimate | None, score: Score, *, paired: bool = False) -> str:
    interval = setting.interval(value, score, paired=paired)
    return own.ends(interval, signed=paired) if interval and (own := setting.own(score)) else ""


def _target(comparison: Comparison, setting: Setting) -> float | None:
    if comparison.index.target_score is not None:
        return comparison.index.target_score
    # Where the baseline has no score, the first arm that has one stands in.
    score = setting.followed
    final = next(
        filter(None, (arm.estimate(score.key) for arm in filter(None, [setting.baseline, *setting.arms]))), None
    )
    if final is None:
        return None
    target = final.mean - score.sign * 0.05 * abs(final.mean)
    return target if score.has_units else math.floor(round(100 * target, 6)) / 100


def _target_caption(comparison: Comparison) -> str:
    tracked = listed([*dict.fromkeys(one.followed.name for one in comparison.scored_settings)], conjunction="or")
    caption = f"Means over the seeds. A run reaches the target in the first evaluated round with that {tracked}."
    if comparison.index.target_score is None:
        caption += f" The target is about 5% worse than the baseline’s mean final {tracked}."
    return caption


def _spent_to_reach(
    arm: ArmResults, score: Score, target: float | None, key: str, spell: Callable[[float], str]
) -> str:
    """The mean of a round's `key`, in the round in which each seed first reaches the target."""
    if target is None:
        return NO_VALUE
    runs = [outcome.run.rounds for outcome in arm.finished if outcome.run]
    firsts = [rounds[first - 1] for rounds in runs if (first := score.first_round(rounds, target))]
    if not firsts:
        return "never"
    if (spent := estimate(record.get(key) for record in firsts)) is None:
        return NO_VALUE
    return spell(spent.mean) + f" ({len(firsts)} of {len(runs)} seeds)" * (len(firsts) < len(runs))


def _agreed(configs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in configs[0].items() if all(key in one and one[key] == value for one in configs)}
