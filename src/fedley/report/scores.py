"""The table of scores: what each means, its range, its direction and how it is shown; and which one `auto` picks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fedley.report.formatting import NO_VALUE, capitalised, decimals
from fedley.report.statistics import UNBOUNDED
from fedley.targets import TARGETS, Target

Summary = Mapping[str, Any]

#: Where one class has this share of the training samples, accuracy says little.
LOPSIDED = 0.8


@dataclass(frozen=True)
class Score:
    #: The field of summary.json.
    key: str
    #: As it is written inside a sentence.
    name: str
    meaning: str
    lower_is_better: bool = False
    bounds: tuple[float, float] = (0, 1)
    percent: bool = True
    #: Whether it has units of its own, so that only its size says how many places it needs and what gap is small.
    has_units: bool = False
    places: int = field(default=1, compare=False)

    @property
    def title(self) -> str:
        return capitalised(self.name)

    @property
    def axis(self) -> str:
        return self.title + " (%)" * self.percent + " ↓" * self.lower_is_better

    @property
    def sign(self) -> int:
        return -1 if self.lower_is_better else 1

    @property
    def scale(self) -> int:
        return 100 if self.percent else 1

    def number(self, value: float | None, *, signed: bool = False) -> str:
        """For a table whose heading has the unit."""
        return decimals(None if value is None else self.scale * value, self.places, signed=signed)

    def text(self, value: float | None) -> str:
        return NO_VALUE if value is None else self.number(value) + "%" * self.percent

    def gap(self, size: float) -> str:
        least = 10**-self.places / self.scale
        return (f"under {self.number(least)}" if 0 < size < least / 2 else self.number(size)) + " points" * self.percent

    def within(self, value: float | None, interval: tuple[float, float] | None) -> "Score":
        """The score with enough places for an estimate to show between its interval's ends."""
        if value is None or interval is None:
            return self
        low, high = (round(end, places) for end, places in self._placed(interval))
        fitting = (one for one in range(self.places, self.places + 3) if low <= round(self.scale * value, one) <= high)
        return replace(self, places=next(fitting, self.places))

    def ends(self, interval: tuple[float, float], *, signed: bool = False) -> str:
        return f"({', '.join(decimals(end, places, signed=signed) for end, places in self._placed(interval))})"

    def _placed(self, interval: tuple[float, float]) -> list[tuple[float, int]]:
        """Each end and its places: more where the ends would look alike, or where one would hide its side of zero."""
        low, high = (self.scale * end for end in interval)
        options = range(self.places, self.places + 3)
        least = next((places for places in options if round(low, places) != round(high, places)), self.places)
        return [(end, next((one for one in options if one >= least and round(end, one)), least)) for end in (low, high)]

    def first_round(self, rounds: Sequence[Summary], target: float) -> int | None:
        """The first evaluated round that is as good as the target."""
        evaluated = (one for one in rounds if one.get(self.key) is not None)
        return next((one["round"] for one in evaluated if self.sign * (one[self.key] - target) >= 0), None)

    def step(self, summary: Summary) -> float:
        """About what one test sample is worth."""
        size = abs(summary.get(self.key) or 1) if self.has_units else 1
        return float(size / (summary.get("test_samples") or 1e9))


def _amount(key: str, name: str, meaning: str) -> Score:
    return Score(key, name, f"{meaning}; lower is better", True, (0, math.inf), percent=False, has_units=True)


ACCURACY = Score("accuracy", "accuracy", "on all held-out samples")
AFA = Score("afa", "AFA", "final accuracy, averaged over tasks")
AF = Score("af", "AF", "average forgetting; lower is better", True, (-1, 1))
AP = Score("ap", "AP", "average precision, averaged over labels and tasks")
AP_FORGETTING = Score("ap_forgetting", "AP forgetting", "lower is better", True, (-1, 1))
POOLED_AP = Score("pooled_ap", "pooled AP", "on all held-out samples at once")
B10 = Score("b10", "B10", "mean score of the worst tenth of clients")
R2 = Score("r2", "R²", "1 is exact, and 0 is as good as the labels’ mean", False, (-math.inf, 1), False, places=3)
RMSE = _amount("rmse", "RMSE", "root mean squared error, in the label’s units")
MAE = _amount("mae", "MAE", "mean absolute error, in the label’s units")
BALANCED = Score("balanced_accuracy", "balanced accuracy", "the mean of the classes’ recalls")
MACRO_F1 = Score("macro_f1", "macro F1", "the mean of the classes’ F1")
AUROC = Score("auroc", "AUROC", "area under the ROC curve; chance is 50%")
BRIER = Score(
    "brier", "Brier score", "squared error of the probabilities; lower is better", True, (0, 2), False, places=3
)
C_INDEX = Score(
    "c_index", "C-index", "the share of pairs whose risks are in order; chance is 0.5", percent=False, places=3
)
DICE = Score(
    "dice",
    "Dice",
    "the overlap of true and predicted pixels, averaged over the classes but the background",
    percent=False,
    places=3,
)
PERPLEXITY = replace(
    _amount("perplexity", "perplexity", "e to the mean loss on the answers’ tokens"), bounds=(1, math.inf), places=3
)
EXACT_MATCH = Score("exact_match", "exact match", "the answers that greedy decoding gives token for token")
CLIENT_MEAN = Score("client_mean", "client mean", "mean over clients of the score on data like their own")

SCORES = (
    *(ACCURACY, AFA, AF, AP, AP_FORGETTING, POOLED_AP, R2, RMSE, MAE, C_INDEX, DICE, PERPLEXITY, EXACT_MATCH),
    *(BALANCED, MACRO_F1, AUROC, BRIER, CLIENT_MEAN, B10),
)
#: A study may rank on these too.
COSTS = (
    _amount("bytes_up", "bytes up", "all that clients sent"),
    _amount("bytes_down", "bytes down", "all that clients received"),
    _amount("train_seconds", "training seconds", "wall time of the rounds"),
    _amount("simulated_seconds", "simulated seconds", "the simulated clock at the end"),
    _amount("generation_seconds", "generation seconds", "wall time of generating samples"),
    _amount("generation_seconds_uncached", "uncached generation seconds", "that time without the cache"),
    _amount("synthetic_samples", "synthetic samples", "all that clients generated"),
    _amount("samples_trained", "samples trained", "the samples in all local steps"),
    _amount("memory_samples", "samples kept", "the real samples that a client keeps"),
    _amount("memory_bytes", "bytes kept", "all that a client keeps"),
    _amount("drift", "drift", "the updates’ distance from their mean"),
)
BY_KEY = {score.key: score for score in (*SCORES, *COSTS)}

#: Each target's first score. Every round has it, and the scores of clients and tasks are of its kind.
BASIC = {name: BY_KEY[kind.scores[0]] for name, kind in TARGETS.items()}


def score_entries(target: Target) -> Summary:
    """The entries of a summary that say which scores it has, for use before there is one."""
    return {"target": target.name, "own_scores": target.own_scores()}


def basic_score(record: Summary) -> Score:
    """Of a summary, or of an evaluated round. For a user's target, a round needs the summary's `own_scores` too."""
    if own := record.get("own_scores"):
        return _plain_score(own[0], record)
    found = (score for score in BASIC.values() if record.get(score.key) is not None)
    return BASIC.get(record.get("target", "")) or next(found, ACCURACY)


def score_named(name: str, summary: Summary) -> Score:
    """As it is in this run. A name that the table lacks is the user's, with a `-` before it if lower is better."""
    score, basic = _plain_score(name, summary), basic_score(summary)
    if score not in (AF, CLIENT_MEAN, B10) or basic.percent:
        return score
    alike = replace(basic, key=score.key, name=f"{score.name} ({basic.name})", meaning=score.meaning)
    return replace(alike, lower_is_better=True, bounds=UNBOUNDED) if score is AF else alike


def _plain_score(name: str, summary: Summary) -> Score:
    key, of_target = name.removeprefix("-"), {each.removeprefix("-"): each for each in summary.get("own_scores", ())}
    lower = of_target.get(key, name) != key
    meaning = "a score of your target" + "; lower is better" * lower if key in of_target else "a metric of your own"
    score = BY_KEY.get(key) or Score(key, key, meaning, lower, UNBOUNDED, percent=False, has_units=True)
    if score.has_units:
        return replace(score, places=max(0, 3 - math.floor(math.log10(abs(summary.get(key) or 1)))))
    return score


def defined_scores(summary: Summary) -> list[Score]:
    """With one task, AFA only repeats the accuracy, and pooled AP the AP."""
    known = [score.key for score in SCORES if score not in (AFA, POOLED_AP) or is_continual(summary)]
    own = [name.removeprefix("-") for name in summary.get("own_scores", ())]
    keys = dict.fromkeys([*own, *known, *summary.get("metrics", ())])
    return [score_named(key, summary) for key in keys if summary.get(key) is not None]


def followed_score(score: Score, record: Summary, basic: Score) -> Score:
    """What stands for a score round by round: itself, if evaluated rounds such as this one have it."""
    return score if score.key in record and score.key not in (one.key for one in COSTS) else basic


def is_continual(summary: Summary) -> bool:
    return len(summary.get("task_scores") or ()) > 1


def usual_score(basic: Score, continual: bool) -> Score:
    return AFA if continual and basic is ACCURACY else basic


def automatic_score(
    basic: Score, classes: Sequence[str], counts: Sequence[int], *, personal: bool, continual: bool, sites: bool = False
) -> tuple[Score, str]:
    """What `score = "auto"` means, and why. `counts` are the training samples of each class."""
    # The R² of a site with few rows can be any size, and would swamp the mean. Each site answers for its own in `r2`.
    if personal and not (sites and basic is R2):
        return CLIENT_MEAN, "personal models are meant for data like their own client’s"
    most, commonest = max(zip(counts, classes, strict=True))
    if basic is ACCURACY and (share := most / sum(counts)) >= LOPSIDED:
        return BALANCED, f"always answering “{commonest}” would be right for {share:.0%} of the training samples"
    score = usual_score(basic, continual)
    return score, {
        ACCURACY: f"no model is personal and no class has {LOPSIDED:.0%} of the training samples",
        AFA: "the clients learn several tasks in turn",
        AP: "a sample has several yes-or-no labels",
        R2: "the label is a number",
        C_INDEX: "the label is a time until an event",
        DICE: "the label is a mask",
        PERPLEXITY: "the label is a text",
    }.get(score, "it is the target’s first score")


def constant_unbeaten(score: Score, summary: Summary) -> str:
    """What the constant answer scores, if the run does no better. A constant never forgets, and costs nothing."""
    constants = summary.get("constant_scores") or {}
    if constants.get(score.key) is None or score.key in (AF.key, AP_FORGETTING.key):
        score = basic_score(summary)
    value, constant = summary.get(score.key), constants.get(score.key)
    if value is None or constant is None or score.sign * (value - constant) > 1e-3 * score.step(summary):
        return ""
    return f"{score.text(constant)} {score.name}"
