"""A number for each seed, and arithmetic within seeds and blocks of test rows, which pairs a rule's differences."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import StatisticsError

from fedley.report.statistics import UNBOUNDED, Measured, applied


class NotTested(Exception):
    """The rule asks for something that this scale does not have."""


@dataclass(frozen=True)
class Quantity:
    #: NaN where a run has no score, or the arithmetic is undefined.
    by_seed: dict[int, Measured]
    #: The protocols of the scores in it.
    protocols: frozenset[str] = frozenset()
    #: One test sample's worth if it is made of scores alone, and otherwise 0.
    step: float = 0.0
    #: A score's range, which arithmetic does not keep.
    bounds: tuple[float, float] = UNBOUNDED


Number = Quantity | float


def within_seeds(function: Callable[..., float], *numbers: Number) -> Number:
    quantities = [number for number in numbers if isinstance(number, Quantity)]

    def at(seed: int) -> Measured:
        return applied(safely, [one.by_seed[seed] if isinstance(one, Quantity) else Measured(one) for one in numbers])

    def safely(*values: float) -> float:
        try:
            result = math.nan if any(map(math.isnan, values)) else float(function(*values))
        except (ArithmeticError, StatisticsError):
            return math.nan
        return result if math.isfinite(result) else math.nan

    if not quantities:
        return at(0).value
    seeds = sorted(set.intersection(*(set(quantity.by_seed) for quantity in quantities)))
    if not seeds:
        raise NotTested("Its parts share no seed.")
    protocols = frozenset().union(*(quantity.protocols for quantity in quantities))
    return Quantity({seed: at(seed) for seed in seeds}, protocols, min(quantity.step for quantity in quantities))


def difference(left: Number, right: Number) -> Number:
    protocols = {number.protocols for number in (left, right) if isinstance(number, Quantity) and number.protocols}
    if len(protocols) > 1:
        raise NotTested("It sets scores under different protocols against each other.")
    return within_seeds(lambda a, b: a - b, left, right)
