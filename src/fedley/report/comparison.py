"""A study's runs, grouped into the settings within which arms may be ranked."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

from fedley.report.outcomes import Outcome, Study
from fedley.report.run_facts import is_continual
from fedley.report.statistics import CONFIDENCE, Estimate, estimate, paired_difference
from fedley.report.wording import (
    ACCURACY,
    AF,
    AFA,
    AP,
    AP_FORGETTING,
    B10,
    POOLED_AP,
    Score,
    setting_value,
    settings_text,
)

# Differences below this are rounding, not leads.
_NEGLIGIBLE = 1e-9
_PROTOCOL_WORDS = {
    ("task_id", False): "no task id",
    ("task_id", True): "with task id",
    ("pretrained", False): "not pretrained",
    ("pretrained", True): "pretrained",
    ("score_on", "test"): "scored on test",
    ("score_on", "validation"): "scored on validation",
}


@dataclass(frozen=True)
class Arm:
    """One arm's runs in one setting."""

    label: str
    outcomes: Sequence[Outcome]

    @cached_property
    def finished(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "finished"]

    def by_seed(self, key: str) -> dict[int, float]:
        values = ((outcome.entry.seed, outcome.summary.get(key)) for outcome in self.finished)
        return {seed: value for seed, value in values if value is not None}

    def estimate(self, key: str) -> Estimate | None:
        return estimate(self.by_seed(key).values())

    def less(self, other: "Arm", key: str) -> Estimate | None:
        return paired_difference(self.by_seed(key), other.by_seed(key))


@dataclass(frozen=True)
class Setting:
    """The runs at one point of the grid that share their protocol and their data."""

    point: Mapping[str, Any]
    #: What sets its protocol or data apart from the study's other runs; empty if nothing does.
    terms: str
    arms: Sequence[Arm]
    baseline: Arm | None
    #: What the arms are ranked by.
    score: Score

    @property
    def label(self) -> str:
        return "; ".join(filter(None, [settings_text(self.point), self.terms]))

    def arm(self, label: str) -> Arm | None:
        return next((arm for arm in self.arms if arm.label == label), None)

    @cached_property
    def scored(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.by_seed(self.score.key)]

    @cached_property
    def ranks(self) -> dict[str, int]:
        """From 1 and best first, by how many arms beat each on the seeds the two share. Ties share a rank.

        With no seed lost this is the order of the means. Otherwise it keeps an arm from gaining by having
        failed on the hard seeds.
        """
        defeats = {arm.label: 0 for arm in self.scored}
        scores = {arm.label: arm.by_seed(self.score.key) for arm in self.scored}
        means = {label: sum(values.values()) / len(values) for label, values in scores.items()}
        for one, other in combinations(defeats, 2):
            paired = paired_difference(scores[one], scores[other])
            lead = paired.mean if paired else means[one] - means[other]
            if abs(lead) > _NEGLIGIBLE:
                defeats[other if lead > 0 else one] += 1
        order = sorted(defeats, key=lambda label: (defeats[label], -round(means[label] / _NEGLIGIBLE)))
        return {label: 1 + sum(count < defeats[label] for count in defeats.values()) for label in order}

    @cached_property
    def ranked(self) -> list[Arm]:
        by_label = {arm.label: arm for arm in self.scored}
        return [by_label[label] for label in self.ranks]

    @property
    def leaders(self) -> list[str]:
        """The first arm, or all that tie for first; none if there is no other to lead."""
        return [label for label, rank in self.ranks.items() if rank == 1 and len(self.ranks) > 1]

    @cached_property
    def contenders(self) -> list[Arm]:
        """The arms that the seeds cannot tell from the first.

        The first is picked after the fact, so the error allowed is shared among its rivals (Bonferroni).
        """
        if len(self.ranked) < 2:
            return []
        first, *rivals = self.ranked
        confidence = 1 - (1 - CONFIDENCE) / len(rivals)
        # Scores move in steps of one test sample, so a few seeds can agree exactly by luck.
        step = 1 / (first.finished[0].summary.get("test_samples") or 1 / _NEGLIGIBLE)

        def is_behind(rival: Arm) -> bool:
            lead = first.less(rival, self.score.key)
            interval = lead.interval_at(confidence, least_sd=step) if lead else None
            return interval is not None and interval[0] > 0

        return [rival for rival in rivals if not is_behind(rival)]

    @property
    def outdone(self) -> list[Arm]:
        """The arms that the seeds tell from the first."""
        return [arm for arm in self.ranked[1:] if not any(arm is other for other in self.contenders)]


class Comparison:
    def __init__(self, study: Study) -> None:
        self.study = study
        self.index = study.index
        self.summaries = [outcome.summary for outcome in study.outcomes if outcome.status == "finished"]
        self.scores = _scores_shown(self.summaries)
        self._telling_terms = self._find_telling_terms()
        by_point: dict[str, list[Outcome]] = {}
        for outcome in sorted(study.outcomes, key=self._place):
            by_point.setdefault(json.dumps(outcome.entry.point, sort_keys=True), []).append(outcome)
        self.settings = [setting for outcomes in by_point.values() for setting in self._settings_at(outcomes)]

    @property
    def scored_settings(self) -> list[Setting]:
        return [setting for setting in self.settings if setting.scored]

    @property
    def contested(self) -> list[Setting]:
        """The settings with two or more arms to rank."""
        return [setting for setting in self.settings if setting.leaders]

    @property
    def varied(self) -> list[str]:
        return list(self.index.varied)

    @property
    def has_terms(self) -> bool:
        """Whether the runs differ in protocol or data, beyond what the varied settings say."""
        return bool(self._telling_terms)

    @property
    def seed_count(self) -> int:
        return len({outcome.entry.seed for outcome in self.study.outcomes})

    @cached_property
    def ranks_by_arm(self) -> dict[str, list[int]]:
        """Each arm's ranks in the settings where it has a rival, the best arm first."""
        ranks: dict[str, list[int]] = {}
        for setting in self.contested:
            for label, rank in setting.ranks.items():
                ranks.setdefault(label, []).append(rank)
        return dict(sorted(ranks.items(), key=lambda entry: sum(entry[1]) / len(entry[1])))

    def _place(self, outcome: Outcome) -> tuple[int, ...]:
        """Sorts runs by the order in which the user gave values and arms."""
        entry = outcome.entry
        given = [(values, entry.point.get(key)) for key, values in self.index.varied.items()]
        given.append((self.index.arms, entry.arm))
        return (
            *(values.index(value) if value in values else len(values) for values, value in given),
            entry.seed,
        )

    def _find_telling_terms(self) -> list[str]:
        terms = [_terms_of(summary) for summary in self.summaries]
        keys = dict.fromkeys(key for one in terms for key in one)
        telling = [key for key in keys if any(one.get(key) != terms[0].get(key) for one in terms)]
        digests = {
            (setting_value(outcome.entry.point.get("data")), outcome.summary.get("data_digest"))
            for outcome in self.study.outcomes
            if outcome.status == "finished"
        }
        # Where the data is itself varied, its name already says it all, unless one name has two contents.
        if len(digests) == len({name for name, _ in digests}):
            return [key for key in telling if key != "data"]
        return telling

    def _settings_at(self, outcomes: Sequence[Outcome]) -> list[Setting]:
        groups: dict[str, dict[str, list[Outcome]]] = {}
        wordings: dict[str, str] = {}
        for outcome in outcomes:
            if outcome.status == "finished":
                terms = _terms_of(outcome.summary)
                key = json.dumps([outcome.summary.get("protocol"), outcome.summary.get("data_digest")], sort_keys=True)
                wordings[key] = ", ".join(_term_words(name, terms.get(name)) for name in self._telling_terms)
                groups.setdefault(key, {}).setdefault(outcome.entry.arm, []).append(outcome)
        groups = groups or {"": {}}
        # A run with no score stands beside its arm's other seeds.
        for outcome in outcomes:
            if outcome.status != "finished":
                label = outcome.entry.arm
                home = next((arms for arms in groups.values() if label in arms), next(iter(groups.values())))
                home.setdefault(label, []).append(outcome)
        labels = list(dict.fromkeys(outcome.entry.arm for outcome in outcomes))
        settings = []
        for key, by_label in groups.items():
            arms = [Arm(label, by_label[label]) for label in labels if label in by_label]
            baseline = next((arm for arm in arms if arm.label == self.index.baseline), None)
            ranked_by = (score for score in self.scores if score in (AP, AFA, ACCURACY))
            score = next((score for score in ranked_by if any(arm.by_seed(score.key) for arm in arms)), self.scores[0])
            settings.append(Setting(outcomes[0].entry.point, wordings.get(key, ""), arms, baseline, score))
        return settings


def _scores_shown(summaries: Sequence[Mapping[str, Any]]) -> list[Score]:
    """The main score first. Accuracy and AFA say nearly the same, so one stands for both where it can."""
    spare: tuple[Score, ...] = () if any(map(is_continual, summaries)) else (AFA, POOLED_AP)
    if not spare and all(summary.get(AFA.key) is not None for summary in summaries):
        spare = (ACCURACY,)
    return [
        score
        for score in (AP, AP_FORGETTING, POOLED_AP, AFA, ACCURACY, AF, B10)
        if score not in spare and any(summary.get(score.key) is not None for summary in summaries)
    ] or [ACCURACY]


def _terms_of(summary: Mapping[str, Any]) -> dict[str, Any]:
    return {**(summary.get("protocol") or {}), "data": str(summary.get("data_digest"))[:8]}


def _term_words(name: str, value: Any) -> str:
    if isinstance(value, bool | str) and (name, value) in _PROTOCOL_WORDS:
        return _PROTOCOL_WORDS[name, value]
    return f"{name.replace('_', ' ')} {setting_value(value)}"
