"""Means, paired differences and intervals that cover both training and the sampling of the test rows.

docs/reports.md names the methods.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: The chance that an interval misses, or that a winner is not the one best arm.
RISK = 0.05
UNBOUNDED = (-math.inf, math.inf)
#: On fewer test units than this, spread between seeds that the rows explain has the blocks' degrees of freedom.
FEW_UNITS = 450

Interval = tuple[float, float]
#: A test set's digest, and its number of groups, or else of rows.
TestSet = tuple[str, int]
#: A run's seed and fold.
RunKey = tuple[int, int | str | None]


@dataclass(frozen=True, eq=False)
class Measured:
    """A number that follows from one or more runs."""

    value: float
    #: For each test set behind it, how the number moves when each block of those rows is left out.
    shifts: Mapping[TestSet, NDArray[np.float64]] = field(default_factory=dict)


def measured(value: float, replicates: Mapping[str, Any], key: str) -> Measured:
    """A run's score, with what its replicates.json has of it. A block without which it is undefined moves nothing."""
    if not (values := replicates.get("scores", {}).get(key)):
        return Measured(value)
    shifts = np.nan_to_num(np.array(values, float) - value)
    return Measured(value, {(replicates["test"], replicates["units"]): shifts})


def weighted(items: Sequence[Measured], weights: Sequence[float]) -> Measured:
    """The weighted sum. Runs on the same test rows are added block by block, which is what pairs them."""
    shifts: dict[TestSet, Any] = defaultdict(float)
    for item, weight in zip(items, weights, strict=True):
        for test, own in item.shifts.items():
            shifts[test] = shifts[test] + weight * own
    return Measured(math.fsum(one.value * weight for one, weight in zip(items, weights, strict=True)), dict(shifts))


def mean_of(items: Sequence[Measured]) -> Measured:
    return replace(weighted(items, [1 / len(items)] * len(items)), value=fmean(item.value for item in items))


def applied(function: Callable[..., float], items: Sequence[Measured]) -> Measured:
    """Any function of several numbers, worked out again without each block."""
    value, shifts = function(*(item.value for item in items)), {}
    for test, like in {test: own for item in items for test, own in item.shifts.items()}.items():
        by_block = np.array([item.value + item.shifts.get(test, 0 * like) for item in items]).T.tolist()
        shifts[test] = np.nan_to_num(np.array([function(*values) for values in by_block]) - value)
    return Measured(value, shifts)


@dataclass(frozen=True)
class Estimate:
    """What `count` seeds, or folds, say of a quantity."""

    count: int
    mean: float
    #: The sample standard deviation; None from one seed.
    sd: float | None
    #: The variance that the sampling of the test rows gives one seed's value, and the part that two seeds share.
    sampling: float = 0.0
    shared: float = 0.0
    #: The degrees of freedom of those.
    degrees: float = math.inf
    #: The least of one seed's variance that is put down to training, and so has only the seeds' degrees of freedom.
    training: float = 0.0
    #: The variance of the mean that no number of seeds removes. It is None until two seeds test on the same rows.
    lasting: float | None = 0.0

    def variance(self, least_sd: float = 0.0) -> float:
        """Of the mean, as Obuchowski and Rockette have it. `least_sd` keeps some where seeds agree by luck."""
        return max(max(self.sd or 0, least_sd) ** 2, self.sampling - self.shared) / self.count + self.shared

    def unexplained(self, least_sd: float = 0.0) -> float:
        """The variance between seeds beyond twice what their test rows explain."""
        return max(self.sd or 0, least_sd) ** 2 - 2 * (self.sampling - self.shared)

    def reach(self, risk: float = RISK, least_sd: float = 0.0, looks: int = 1) -> float:
        """Half the width of the two-sided interval, which is infinite from one seed. The `looks` share the risk.

        With several looks, all spread between seeds has the seeds' degrees of freedom, as Hillis has it.
        """
        if self.sd is None:
            return math.inf
        if not (variance := self.variance(least_sd)):
            return 0.0
        of_seeds = max(self.unexplained(least_sd), self.training) / self.count if looks == 1 else math.inf
        share = min(of_seeds, variance - self.shared) / variance
        degrees = 1 / (share**2 / (self.count - 1) + (1 - share) ** 2 / self.degrees)
        return t_quantile(round(degrees, 2), risk / looks) * math.sqrt(variance)

    def least_reach(self, risk: float) -> float:
        """The `reach` that endless seeds would leave."""
        return t_quantile(round(self.degrees, 2), risk) * math.sqrt(self.lasting or 0)

    def interval(
        self, risk: float = RISK, least_sd: float = 0.0, bounds: Interval = UNBOUNDED, looks: int = 1
    ) -> Interval | None:
        reach = self.reach(risk, least_sd, looks)
        return None if self.sd is None else (max(self.mean - reach, bounds[0]), min(self.mean + reach, bounds[1]))


def estimate(values: Iterable[float | None]) -> Estimate | None:
    """The estimate from those values that are defined, or None if none is."""
    defined = [value for value in values if value is not None]
    if not defined:
        return None
    count = len(defined)
    mean = math.fsum(defined) / count
    squares = math.fsum((value - mean) ** 2 for value in defined)
    return Estimate(count, mean, math.sqrt(squares / (count - 1)) if count > 1 else None)


def over_runs(runs: Mapping[RunKey, Measured]) -> Estimate | None:
    """The estimate from each seed's mean over its folds. Sites stand in for the seeds, as one seed's folds do."""
    by_site = any(isinstance(fold, str) for _, fold in runs)
    by_fold, grouped = by_site or len({seed for seed, _ in runs}) == 1, defaultdict(list)
    for (seed, fold), one in runs.items():
        grouped[fold if by_fold else seed].append(one)
    found = over_seeds([mean_of(own) for own in grouped.values()])
    # Sites differ for other reasons than their rows, and more seeds bring no new ones.
    return replace(found, training=math.inf, lasting=found.variance()) if found and by_site else found


def over_seeds(seeds: Sequence[Measured]) -> Estimate | None:
    """The estimate from each seed's value, with the jackknife's variances and covariances of those."""
    found, by_test = estimate(seed.value for seed in seeds), defaultdict(list)
    for test, shifts in (entry for seed in seeds for entry in seed.shifts.items()):
        by_test[test].append(shifts)
    if not (found and by_test):
        return found
    # For each test set: its seeds, the sum of their variances, the variance of their sum, and its blocks.
    tests = [(len(own), _variance(own).sum(), _variance(sum(own)), len(own[0])) for own in by_test.values()]
    users, variances, totals, blocks = np.array(tests).T
    count, pairs, covariance = len(seeds), (users * (users - 1)).sum(), max((totals - variances).sum(), 0)
    return replace(
        found,
        sampling=float(variances.sum() / count),
        shared=float(covariance / max(count * (count - 1), 1)),
        degrees=float(totals.sum() ** 2 / (totals**2 / (blocks - 1)).sum() if totals.any() else math.inf),
        training=float(variances.sum() / count * (users @ [units for _, units in by_test] / count) / FEW_UNITS),
        lasting=float(covariance / pairs * (users.sum() / count) ** 2 / len(users)) if pairs else None,
    )


def paired_difference(scores: Mapping[RunKey, Measured], baseline: Mapping[RunKey, Measured]) -> Estimate | None:
    """The estimate of `scores` less `baseline`, within each seed and fold that both have; None if there is none."""
    keys = [key for key in scores if key in baseline]
    if not (found := over_runs({key: weighted([scores[key], baseline[key]], [1, -1]) for key in keys})):
        return None
    # A few differences can agree by luck, where the arms' own scores show that training matters.
    arms = filter(None, (over_runs({key: arm[key] for key in keys}) for arm in (scores, baseline)))
    return replace(found, training=max(found.training, sum(arm.unexplained() for arm in arms)))


def run_interval(value: float, replicates: Sequence[float | None], units: int, bounds: Interval) -> Interval | None:
    """The interval of one model's score, on a scale that suits its range. None if some block decides it alone."""
    if len(replicates) < 2 or None in replicates:
        return None
    variance, t = float(_variance(replicates)), t_quantile(len(replicates) - 1, RISK)
    if bounds == (0, 1):
        spread = value * (1 - value)
        return wilson(value, spread / variance if min(spread, variance) > 1e-20 else units, t)
    reach, edge = t * math.sqrt(variance), 0 if bounds[0] == 0 else 1 if bounds[1] == 1 else value
    if value == edge:
        return max(value - reach, bounds[0]), min(value + reach, bounds[1])
    # An error is skewed, and its logarithm far less so.
    factor = math.exp(min(reach / abs(value - edge), 50))
    low, high = sorted((edge + (value - edge) / factor, edge + (value - edge) * factor))
    return max(low, bounds[0]), min(high, bounds[1])


def with_rare_classes(
    intervals: Mapping[str, Interval | None], scores: Mapping[str, Any], counts: Mapping[str, Any]
) -> dict[str, Interval | None]:
    """Widen the intervals of means over classes to hold Wilson's 90% interval of each single class.

    The jackknife sees no chance in a rare class whose few samples are all right, or all wrong. At 95% the
    two intervals together would be too wide.
    """
    right, true, predicted = (counts[name] for name in ("right", "true", "predicted"))
    # Each class's score rises with a share: its recall, or for F1 its Jaccard index.
    forms: dict[str, tuple[Any, Callable[[Any], Any]]] = {
        "balanced_accuracy": (true, lambda share: share),
        "macro_f1": (true + predicted - right, lambda share: 2 * share / (1 + share)),
    }
    found = dict(intervals)
    for key, (sizes, score) in forms.items():
        if ends := found.get(key):
            shares = right[sizes > 0] / sizes[sizes > 0]
            limits = np.array(
                [wilson(share, size, 1.645) for share, size in zip(shares, sizes[sizes > 0], strict=True)]
            )
            moved = scores[key] + (score(limits) - score(shares)[:, None]) / len(shares)
            found[key] = min(ends[0], float(moved.min())), max(ends[1], float(moved.max()))
    return found


def wilson(share: float, samples: float, quantile: float = 1.959964) -> Interval:
    """Wilson's score interval of a share."""
    weight = quantile**2 / samples
    reach = math.sqrt(weight * max(share * (1 - share), 0) + weight**2 / 4)
    low, high = ((share + weight / 2 + side * reach) / (1 + weight) for side in (-1, 1))
    return min(max(low, 0), share), max(min(high, 1), share)


def _variance(replicates: Any) -> Any:
    """The jackknife's variance, along the last axis."""
    return np.var(replicates, axis=-1) * (np.shape(replicates)[-1] - 1)


@cache
def t_quantile(degrees: float, risk: float) -> float:
    """The size that Student's t passes with this chance. Loading SciPy for it would slow every small run by a tenth."""
    # With t = √degrees × tan(angle), the density of the angle is a power of its cosine.
    degrees = min(degrees, 10_000)
    angles = np.linspace(0, min(math.pi / 2, 8 / math.sqrt(degrees)), 8001)
    areas = np.append(0, np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1)))
    return math.sqrt(degrees) * math.tan(np.interp(1 - risk, areas / areas[-1], angles))


def evenly_spaced(count: int, limit: int) -> list[int]:
    """At most `limit` indices below `count`, the first and, if there is room, the last among them."""
    shown = min(count, limit)
    return [round(place * (count - 1) / max(shown - 1, 1)) for place in range(shown)]
