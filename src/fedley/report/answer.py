"""The answer in plain words: which method leads in each setting, and whether the seeds can tell."""

from collections import Counter
from collections.abc import Iterable

from fedley.core.text import counted
from fedley.records.study import Claims
from fedley.report.comparison import Arm, Comparison, Setting
from fedley.report.outcomes import Outcome
from fedley.report.wording import listed, percent, points, setting_name

#: Of more settings, a table says what the sentences would.
MOST_SENTENCES = 6

_LOSSES = {"diverged": "diverged", "failed": "failed", "missing": "not run yet"}


def extent(comparison: Comparison) -> str:
    """How large the study is."""
    index = comparison.index
    factors = [
        counted(len(index.arms), "method"),
        *(f"{counted(len(values), 'value')} of {setting_name(key)}" for key, values in index.varied.items()),
        counted(comparison.seed_count, "seed"),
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


def cautions(comparison: Comparison) -> list[str]:
    """What a reader must know before trusting the answer."""
    outcomes = comparison.study.outcomes
    notes = []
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
    leaks: dict[str, dict[str, None]] = {}
    for outcome in outcomes:
        if leak := (outcome.summary.get("assumes") or {}).get("leak"):
            leaks.setdefault(leak, {})[outcome.entry.arm] = None
    notes += [f"Leak in {listed(list(arms))}: {leak}" for leak, arms in leaks.items()]
    if personal := [outcome.entry.arm for outcome in outcomes if outcome.summary.get("personal")]:
        notes.append(f"Each client was scored with a model of its own in {listed(list(dict.fromkeys(personal)))}.")
    return notes


def claims_headline(claims: Claims) -> str:
    counts = Counter(claim.verdict for claim in claims.claims)
    verdicts = [
        f"{counts[verdict]} {verdict}" for verdict in ("held", "not held", "unclear", "not tested") if counts[verdict]
    ]
    tally = f": {listed(verdicts)}" if verdicts else ""
    return f"{counted(len(claims.claims), 'claim')} at the {claims.scale} scale{tally}."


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
    scores = first.by_seed(setting.score.key)
    result = f"{percent(sum(scores.values()) / len(scores))} {setting.score.name}"
    if len(setting.ranked) == 1:
        sentences = [f"{first.label} reaches {result}, with no other method to rank it against."]
    elif len(setting.leaders) > 1:
        sentences = [f"{listed(setting.leaders)} tie for first; {first.label} has {result}."]
    else:
        margin = _margin(first, setting.ranked[1], setting.score.key)
        sentences = [f"{first.label} leads with {result}, {margin}.", _verdict(setting, first)]
    # The losses that bear on the answer: the leader's own, and those that leave an arm out of it.
    for arm in [first, *(arm for arm in setting.arms if arm.label not in setting.ranks)][:4]:
        if lost := _losses(arm.outcomes):
            scored = f"a score on only {len(arm.finished)} of {len(arm.outcomes)} seeds" if arm.finished else "no score"
            sentences.append(f"{arm.label} has {scored} ({lost}).")
    return " ".join(sentences)


def _margin(first: Arm, second: Arm, key: str) -> str:
    lead = first.less(second, key)
    if lead is None:
        return f"but shares no seed with {second.label}"
    size = "under 0.1" if 0 < lead.mean < 0.0005 else points(lead.mean)
    uneven = first.by_seed(key).keys() != second.by_seed(key).keys()
    return f"{size} points ahead of {second.label}" + (" where both have a score" if uneven else "")


def _verdict(setting: Setting, first: Arm) -> str:
    rivals = setting.contenders or setting.ranked[1:]
    names = listed([rival.label for rival in rivals], conjunction="or")
    leads = [first.less(rival, setting.score.key) for rival in rivals]
    shared = {lead.count if lead else 0 for lead in leads}
    if shared == {1} and len(rivals) == len(setting.ranked) - 1:
        return "One seed cannot tell a lead from chance."
    seeds = f"{min(shared)} seeds" if len(shared) == 1 and min(shared) > 1 else "The seeds they share"
    if not setting.contenders:
        return f"{seeds} are enough to tell it from {names if len(rivals) == 1 else 'every other method'}."
    # Explains why a 95% interval in the tables can lie above zero although the lead is not called clear.
    seems_ahead = any(lead and lead.interval and lead.interval[0] > 0 for lead in leads)
    if seems_ahead and len(setting.ranked) > 2:
        names += f", given that it was picked as the best of {len(setting.ranked)}"
    outdone = listed([arm.label for arm in setting.outdone])
    return f"{seeds} cannot tell it from {names}." + (f" It is clearly ahead of {outdone}." if outdone else "")


def _losses(outcomes: Iterable[Outcome]) -> str:
    counts: Counter[str] = Counter(outcome.status for outcome in outcomes)
    return ", ".join(f"{counts[status]:,} {words}" for status, words in _LOSSES.items() if counts[status])
