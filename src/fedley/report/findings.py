"""A study's result in plain words: which method leads in each setting, and whether that would hold on other data."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from fedley.core.text import counted
from fedley.report.comparison import ArmResults, Comparison, Setting
from fedley.report.formatting import listed, setting_name
from fedley.report.outcomes import Outcome
from fedley.report.scores import Score
from fedley.report.statistics import RISK, Estimate

_UNSCORED = {"diverged": "diverged", "failed": "failed", "missing": "not run yet"}


def title(comparisons: Sequence[Comparison], *, has_claims: bool = False) -> str:
    outcomes = [outcome for comparison in comparisons for outcome in comparison.study.outcomes]
    data = dict.fromkeys(str(one.summary.get("data") or one.run.config.get("data")) for one in outcomes if one.run)
    subject = "A paper’s claims, tested" if has_claims else "Federated methods compared"
    subject = outcomes[0].entry.arm if outcomes and outcomes[0].alone else subject
    return f"{subject} on {listed([*data])}" if data else subject


def extent(comparison: Comparison) -> str:
    """How large the study is."""
    index = comparison.index
    full = len(index.arms) * math.prod(map(len, index.varied.values())) * comparison.seed_count
    folds = max((len(setting.folds) for setting in comparison.settings), default=0)
    full *= folds or 1
    factors = [
        counted(len(index.arms), "method"),
        *(f"{counted(len(values), 'value')} of {setting_name(key)}" for key, values in index.varied.items()),
        "up to " * (len(index.runs) < full) + counted(comparison.seed_count, "seed"),
        *[counted(folds, "site" if comparison.repeat == "site" else "fold")] * bool(folds),
    ]
    return f"{counted(len(index.runs), 'run')}: {' × '.join(factors)}"


def headline(comparison: Comparison) -> str:
    """The whole study in a sentence or two."""
    if only := _only_setting(comparison):
        return _labelled_finding(only)
    ranked = comparison.ranked_settings
    if not ranked:
        return "No setting has two methods to rank." if comparison.summaries else "No run has a score yet."
    leads = Counter(setting.leaders[0] for setting in ranked if len(setting.leaders) == 1)
    if not leads:
        return "The best methods tie in every setting."
    total = len(ranked)
    settings = "settings" if total == len(comparison.settings) else "ranked settings"

    def share(count: int) -> str:
        if count < total:
            return f"{count:,} of {total:,} {settings}"
        return f"both {settings}" if total == 2 else f"all {total:,} {settings}"

    (best, count), *others = leads.most_common()
    clauses = [f"{best} leads in {share(count)}", *(f"{label} in {count:,}" for label, count in others)]
    if ties := total - leads.total():
        clauses.append(f"{ties:,} {'is a tie' if ties == 1 else 'are ties'}")
    if comparison.repeats == 1:
        verdict = "One seed cannot tell a lead from chance."
    elif clear := sum(not setting.contenders for setting in ranked):
        verdict = f"The leader is clearly ahead of all the rest in {share(clear)}."
        if clear <= total / 5:
            verdict += " Chance alone can do that in up to 1 setting in 20."
    else:
        verdict = "In no setting is the leader clearly ahead of all the rest."
    baseline = comparison.index.baseline
    beaten = sum(any(arm.label == baseline for arm in setting.beaten) for setting in ranked)
    if beaten > sum(not setting.contenders for setting in ranked):
        verdict += f" It is clearly ahead of {baseline}, the baseline, in {share(beaten)}."
    return f"{listed(clauses, 5)}. {verdict}"


def by_setting(comparison: Comparison) -> list[str]:
    """A statement for each setting that the headline leaves out."""
    only = _only_setting(comparison)
    settings = [one for one in comparison.settings if one is not only and comparison.summaries]
    return [_labelled_finding(one) for one in settings]


def criteria(comparison: Comparison) -> list[str]:
    """Which score decides and why, and by what rule seeds were added."""
    scored = [setting for setting in comparison.settings if setting.scored]
    reasons, sentences = comparison.index.score_reasons, []
    for score in dict.fromkeys(setting.score for setting in scored):
        why = reasons.get(score.key, "that is the usual score for such runs")
        sentences.append(f"Methods are ranked on {score.name}, because {why}.")
    if scored and comparison.repeats > 1:
        sentences.append(_coverage(comparison))
    if auto := comparison.index.auto_seeds:
        margins = [*dict.fromkeys(one.score.gap(one.margin) for one in scored)] or ["the margin"]
        sentences.append(
            f"Methods in contention got more seeds until one was clearly ahead, they were within "
            f"{listed(margins, conjunction='or')} of the leader, only more data could decide, or they had "
            f"{auto.looks[-1]:,} seeds."
        )
    return sentences


def _coverage(comparison: Comparison) -> str:
    """The sources of chance that the intervals cover."""
    runs = (run for one in comparison.settings for arm in one.scored for run in arm.by_run(one.score.key).values())
    if comparison.repeat == "site":
        return "Each site was left out in turn and counts once, so intervals and verdicts speak of a new site."
    if all(run.shifts for run in runs):
        return "Intervals and verdicts cover both the chance in training and the sampling of the test data."
    return (
        "Intervals and verdicts cover the seeds alone, and not the sampling of the test data, which is unknown for "
        "costs, for forgetting and for runs of earlier releases."
    )


def _only_setting(comparison: Comparison) -> Setting | None:
    """The setting that is the whole result, if one is."""
    settings = comparison.ranked_settings or comparison.settings
    return settings[0] if len(settings) == 1 else None


def _labelled_finding(setting: Setting) -> str:
    return ": ".join(filter(None, [setting.label, _finding(setting)]))


def _finding(setting: Setting) -> str:
    if not setting.ranked:
        return "No run has a score."
    first = setting.ranked[0]
    result = _result(first, setting.score)
    if len(setting.ranked) == 1:
        sentences = [f"{first.label} reaches {result}, with no other method to rank it against."]
    elif len(setting.leaders) > 1:
        sentences = [f"{listed(setting.leaders)} tie for first; {first.label} has {result}."]
        sentences += [_verdict(setting, first)] if len(first.finished) > 1 else []
    else:
        margin = _margin(first, setting.ranked[1], setting.score)
        sentences = [f"{first.label} leads with {result}, {margin}.", _verdict(setting, first)]
    for arm in setting.references:
        sentences.append(f"{arm.label} pools the data and is not ranked; it has {_result(arm, setting.score)}.")
    # The runs without a score that bear on the result: the leader's own, and those that leave an arm out of it.
    for arm in [first, *(arm for arm in setting.arms if arm.label not in setting.ranks)][:4]:
        if lost := unscored(arm.outcomes):
            scored = f"a score in only {len(arm.finished)} of {len(arm.outcomes)} runs" if arm.finished else "no score"
            sentences.append(f"{arm.label} has {scored} ({lost}).")
    return " ".join(sentences)


def _result(arm: ArmResults, score: Score) -> str:
    result = arm.estimate(score.key)
    return f"{score.text(result.mean if result else None)} {score.name}"


def _margin(first: ArmResults, second: ArmResults, score: Score) -> str:
    lead = first.less(second, score.key)
    if lead is None:
        return f"but shares no seed with {second.label}"
    uneven = first.by_run(score.key).keys() != second.by_run(score.key).keys()
    return f"{score.gap(score.sign * lead.mean)} ahead of {second.label}" + " where both have a score" * uneven


def _verdict(setting: Setting, first: ArmResults) -> str:
    score, decision, repeat = setting.score, setting.decision, setting.repeat
    if decision.reason == "waiting":
        return f"The study is not finished, and needs {decision.seeds} seeds next: repeat its command."
    rivals = setting.contenders or setting.ranked[1:]
    names = listed([rival.label for rival in rivals], conjunction="or")
    leads = [first.less(rival, score.key) for rival in rivals]
    shared = {lead.count if lead else 0 for lead in leads}
    if shared == {1} and len(rivals) == len(setting.ranked) - 1:
        return "One seed cannot tell a lead from chance."
    seeds = f"{min(shared)} {repeat}s" if len(shared) == 1 and min(shared) > 1 else f"The {repeat}s they share"
    if not setting.contenders:
        seeds = f"{decision.seeds} seeds" if setting.auto_seeds and repeat == "seed" else seeds
        return f"{seeds} are enough to tell it from {names if len(rivals) == 1 else 'every other method'}."
    beaten = listed([arm.label for arm in setting.beaten])
    ahead = f" It is clearly ahead of {beaten}." if beaten else ""
    if decision.reason == "margin":
        names = listed([rival.label for rival in rivals])
        return f"{seeds} show it to be within {score.gap(setting.margin)} of {names}.{ahead}"
    # Explains why a 95% interval in the tables can leave out zero although the lead is not called clear.
    intervals = filter(None, (setting.interval(lead, score, paired=True) for lead in leads))
    if any(low * high > 0 for low, high in intervals) and len(setting.ranked) > 2:
        names += f", given that it was picked as the best of {len(setting.ranked)}"
    if setting.auto_seeds and decision.reason == "cap" and repeat == "seed":
        seeds = f"Even {decision.seeds} seeds, the most allowed,"
    return f"{seeds} cannot tell it from {names}.{_resolution(setting, leads[0])}{ahead}"


def _resolution(setting: Setting, lead: Estimate | None) -> str:
    """How large a lead over the nearest rival could have shown, and what would let a smaller one show."""
    if lead is None or lead.sd is None:
        return ""
    score, looks = setting.score, len(setting.looks)
    reach, least = lead.reach(RISK, score.step(setting.summary), looks), lead.least_reach(RISK / looks)
    if setting.repeat == "site":
        remedy = "A smaller one takes more sites, not more seeds."
    elif lead.sampling and not lead.lasting:
        remedy = "More seeds can lower that only so far, and the rest takes more data."
    elif not lead.lasting:
        remedy = "More seeds would lower that."
    elif setting.decision.reason == "data":
        remedy = "More seeds would not settle this; only more data can."
    else:
        remedy = f"More seeds could lower that to {score.gap(min(least, reach))} at best, and the rest takes more data."
    return f" Only a lead of more than {score.gap(reach)} could have shown. {remedy}"


def unscored(outcomes: Iterable[Outcome]) -> str:
    """How many of these runs have no score, by cause."""
    counts: Counter[str] = Counter(outcome.status for outcome in outcomes)
    return ", ".join(f"{counts[status]:,} {words}" for status, words in _UNSCORED.items() if counts[status])
