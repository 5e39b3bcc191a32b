"""The answer in plain words: which method leads in each setting, and whether the seeds can tell."""

import math
from collections import Counter
from collections.abc import Iterable

from fedley.core.text import NOT_COMPARABLE, counted
from fedley.report.comparison import ArmResults, Comparison, Setting
from fedley.report.outcomes import Outcome
from fedley.report.run_facts import PERSONAL_SCORES, constant_words, missing_words
from fedley.report.scores import Score, constant_unbeaten
from fedley.report.statistics import MOST_SEEDS_FORETOLD
from fedley.report.wording import listed, setting_name

#: Of more settings, a table says what the sentences would.
MOST_SENTENCES = 6

_LOSSES = {"diverged": "diverged", "failed": "failed", "missing": "not run yet"}


def extent(comparison: Comparison) -> str:
    """How large the study is."""
    index = comparison.index
    full = len(index.arms) * math.prod(map(len, index.varied.values())) * comparison.seed_count
    factors = [
        counted(len(index.arms), "method"),
        *(f"{counted(len(values), 'value')} of {setting_name(key)}" for key, values in index.varied.items()),
        "up to " * (len(index.runs) < full) + counted(comparison.seed_count, "seed"),
    ]
    return f"{counted(len(index.runs), 'run')}: {' × '.join(factors)}"


def headline(comparison: Comparison) -> str:
    """The whole study in a sentence or two."""
    if only := _only_setting(comparison):
        return _labelled_finding(only)
    contested = comparison.contested
    if not contested:
        return "No setting has two methods to rank." if comparison.summaries else "No run has a score yet."
    leads = Counter(setting.leaders[0] for setting in contested if len(setting.leaders) == 1)
    if not leads:
        return "The best methods tie in every setting."
    total = len(contested)
    settings = "settings" if total == len(comparison.settings) else "ranked settings"

    def share(count: int) -> str:
        if count < total:
            return f"{count:,} of {total:,} {settings}"
        return f"both {settings}" if total == 2 else f"all {total:,} {settings}"

    (best, count), *others = leads.most_common()
    clauses = [f"{best} leads in {share(count)}", *(f"{label} in {count:,}" for label, count in others)]
    if ties := total - leads.total():
        clauses.append(f"{ties:,} {'is a tie' if ties == 1 else 'are ties'}")
    if comparison.seed_count == 1:
        verdict = "One seed cannot tell a lead from chance."
    elif clear := sum(not setting.contenders for setting in contested):
        verdict = f"The seeds tell the leader from all the rest in {share(clear)}."
        if clear <= total / 5:
            verdict += " Chance alone can do that in up to 1 setting in 20."
    else:
        verdict = "In no setting can the seeds tell the leader from all the rest."
    baseline = comparison.index.baseline
    beaten = sum(any(arm.label == baseline for arm in setting.outdone) for setting in contested)
    if beaten > sum(not setting.contenders for setting in contested):
        verdict += f" They tell it from {baseline}, the baseline, in {share(beaten)}."
    return f"{listed(clauses, 5)}. {verdict}"


def findings(comparison: Comparison) -> list[str]:
    """A statement for each setting that the headline leaves out, if there are a few."""
    if len(comparison.settings) > MOST_SENTENCES or not comparison.summaries:
        return []
    only = _only_setting(comparison)
    return [_labelled_finding(setting) for setting in comparison.settings if setting is not only]


def grounds(comparison: Comparison) -> list[str]:
    """Which score decides and why, and on what terms seeds were added."""
    reasons, sentences = comparison.index.score_reasons, []
    for score in dict.fromkeys(setting.score for setting in comparison.scored_settings):
        why = reasons.get(score.key, "that is the usual score for such runs")
        sentences.append(f"Methods are ranked on {score.name}, because {why}.")
    if auto := comparison.index.auto_seeds:
        margins = [*dict.fromkeys(one.score.gap(one.margin) for one in comparison.scored_settings)] or ["the margin"]
        sentences.append(
            f"Methods in contention got more seeds until one was clearly ahead, they were within "
            f"{listed(margins, conjunction='or')} of the leader, or they had {auto.looks[-1]:,} seeds."
        )
    return sentences


def cautions(comparison: Comparison) -> list[str]:
    """What a reader must know before trusting the answer."""
    outcomes = comparison.study.outcomes
    data_notes = (note for summary in comparison.summaries for note in summary.get("data_notes") or ())
    notes = [*comparison.index.notes, *dict.fromkeys(note for note in data_notes if note.endswith(NOT_COMPARABLE))]
    if lost := _losses(outcomes):
        notes.append(f"Of {counted(len(outcomes), 'run')}: {lost}.")
        if any(0 < len(arm.finished) < len(arm.outcomes) for one in comparison.settings for arm in one.arms):
            notes[-1] += (
                " Means leave these out, which flatters a method that fails on hard seeds; "
                "ranks and differences use the seeds that two methods share."
            )
    if comparison.has_terms:
        notes.append("The runs differ in protocol or data. Only those that agree in both are ranked together.")
    if any((summary.get("protocol") or {}).get("score_on") == "validation" for summary in comparison.summaries):
        notes.append("Scores on validation data are shown here; they are not test scores.")
    if len(versions := sorted({str(outcome.version) for outcome in outcomes if outcome.version})) > 1:
        notes.append(f"The study mixes runs of Fedley {listed(versions)}; results.csv has each run's version.")
    leaks: dict[str, dict[str, None]] = {}
    for outcome in outcomes:
        if leak := (outcome.summary.get("assumes") or {}).get("leak"):
            leaks.setdefault(leak, {})[outcome.entry.arm] = None
    notes += [f"Leak in {listed(list(arms))}: {leak}" for leak, arms in leaks.items()]
    if personal := [outcome.entry.arm for outcome in outcomes if outcome.summary.get("personal")]:
        names = listed(list(dict.fromkeys(personal)), 6)
        notes.append(f"Each client was scored with a model of its own in {names}. {PERSONAL_SCORES}")
    for score in dict.fromkeys(setting.score for setting in comparison.settings):
        arms = (arm for setting in comparison.settings if setting.score == score for arm in setting.arms)
        if lacking := sum(len(arm.finished) - len(arm.by_seed(score.key)) for arm in arms):
            notes.append(f"The {score.name} is undefined or was not recorded in {counted(lacking, 'finished run')}.")
    return notes + _flag_notes(comparison)


def _flag_notes(comparison: Comparison) -> list[str]:
    """A sentence for each arm and each kind of flag."""
    notes = []
    for label in comparison.index.arms:
        arms = ((one.score, arm) for one in comparison.settings if (arm := one.arm(label)))
        runs = [(score, outcome.summary) for score, arm in arms for outcome in arm.finished]
        missed = [names for _, summary in runs if (names := tuple(summary.get("never_predicted") or ()))]
        unbeaten = [constant for score, summary in runs if (constant := constant_unbeaten(score, summary))]
        of_its = f"of its {counted(len(runs), 'run')}, {label}"
        if len(set(missed)) > 1:
            often = [f"“{name}”" for name, _ in Counter(name for names in missed for name in names).most_common(3)]
            notes.append(
                f"In {len(missed):,} {of_its} never predicts some outcome, most often {listed(often, 3, 'or')}."
            )
        elif missed:
            notes.append(f"In {len(missed):,} {of_its} {missing_words(missed[0])}.")
        if unbeaten:
            notes.append(f"In {len(unbeaten):,} {of_its} {constant_words(unbeaten)}.")
    return notes[:MOST_SENTENCES] + ["The report’s table of flagged runs lists the rest."] * (
        len(notes) > MOST_SENTENCES
    )


def _only_setting(comparison: Comparison) -> Setting | None:
    """The setting that is the whole answer, if one is."""
    settings = comparison.contested or comparison.settings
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
        sentences += [_verdict(setting, first)] if setting.auto_seeds else []
    else:
        margin = _margin(first, setting.ranked[1], setting.score)
        sentences = [f"{first.label} leads with {result}, {margin}.", _verdict(setting, first)]
    for arm in setting.references:
        sentences.append(f"{arm.label} pools the data and is not ranked; it has {_result(arm, setting.score)}.")
    # The losses that bear on the answer: the leader's own, and those that leave an arm out of it.
    for arm in [first, *(arm for arm in setting.arms if arm.label not in setting.ranks)][:4]:
        if lost := _losses(arm.outcomes):
            scored = f"a score on only {len(arm.finished)} of {len(arm.outcomes)} seeds" if arm.finished else "no score"
            sentences.append(f"{arm.label} has {scored} ({lost}).")
    return " ".join(sentences)


def _result(arm: ArmResults, score: Score) -> str:
    scores = arm.by_seed(score.key)
    return f"{score.text(sum(scores.values()) / len(scores))} {score.name}"


def _margin(first: ArmResults, second: ArmResults, score: Score) -> str:
    lead = first.less(second, score.key)
    if lead is None:
        return f"but shares no seed with {second.label}"
    uneven = first.by_seed(score.key).keys() != second.by_seed(score.key).keys()
    return f"{score.gap(score.sign * lead.mean)} ahead of {second.label}" + " where both have a score" * uneven


def _verdict(setting: Setting, first: ArmResults) -> str:
    score, decision = setting.score, setting.decision
    if decision.reason == "waiting":
        return f"The study is not finished, and needs {decision.seeds} seeds next: repeat its command."
    rivals = setting.contenders or setting.ranked[1:]
    names = listed([rival.label for rival in rivals], conjunction="or")
    leads = [first.less(rival, score.key) for rival in rivals]
    shared = {lead.count if lead else 0 for lead in leads}
    if shared == {1} and len(rivals) == len(setting.ranked) - 1:
        return "One seed cannot tell a lead from chance."
    seeds = f"{min(shared)} seeds" if len(shared) == 1 and min(shared) > 1 else "The seeds they share"
    if not setting.contenders:
        seeds = f"{decision.seeds} seeds" if setting.auto_seeds else seeds
        return f"{seeds} are enough to tell it from {names if len(rivals) == 1 else 'every other method'}."
    outdone = listed([arm.label for arm in setting.outdone])
    ahead = f" It is clearly ahead of {outdone}." if outdone else ""
    if decision.reason == "margin":
        names = listed([rival.label for rival in rivals])
        return f"{seeds} show it to be within {score.gap(setting.margin)} of {names}.{ahead}"
    # Explains why a 95% interval in the tables can leave out zero although the lead is not called clear.
    intervals = filter(None, (setting.interval(lead, score, paired=True) for lead in leads))
    if any(low * high > 0 for low, high in intervals) and len(setting.ranked) > 2:
        names += f", given that it was picked as the best of {len(setting.ranked)}"
    needed = seeds_that_would_tell(setting)
    advice = f" {_advice(needed, len(rivals))}" if needed and min(shared) > 1 else ""
    seeds = f"Even {decision.seeds} seeds, the most allowed," if setting.auto_seeds else seeds
    return f"{seeds} cannot tell it from {names}.{advice}{ahead}"


def _advice(needed: dict[str, list[str]], rivals: int) -> str:
    first, *others = needed
    if len(needed[first]) == rivals:
        return f"If the lead holds, {first} seeds would tell."
    clauses = [f"{first} seeds would tell it from {listed(needed[first], 3)}"]
    clauses += [f"{count} from {listed(needed[count], 3)}" for count in others[-2:]]
    return f"If the leads hold, {listed(clauses)}."


def seeds_that_would_tell(setting: Setting) -> dict[str, list[str]]:
    """A number in words → the contenders that it would do for, the fewest first. A tie has no lead to tell."""
    rivals = [rival for rival in setting.contenders if rival.label not in setting.leaders]
    needed = {rival.label: setting.seeds_needed(rival) or math.inf for rival in rivals}
    found: dict[str, list[str]] = {}
    for label, count in sorted(needed.items(), key=lambda entry: entry[1]):
        # It rests on few seeds, so more digits would claim too much.
        words = f"over {MOST_SEEDS_FORETOLD:,}" if count == math.inf else f"about {float(f'{count:.2g}'):,.0f}"
        found.setdefault(words, []).append(label)
    return found


def _losses(outcomes: Iterable[Outcome]) -> str:
    counts: Counter[str] = Counter(outcome.status for outcome in outcomes)
    return ", ".join(f"{counts[status]:,} {words}" for status, words in _LOSSES.items() if counts[status])
