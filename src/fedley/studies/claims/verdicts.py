"""Conditions on quantities, which the runs can show to hold, show to fail, or leave open."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fedley.report.statistics import RISK, Estimate, Interval, over_seeds
from fedley.studies.claims.quantities import Quantity


class Bound(NamedTuple):
    """That a number lies above `value` if `sign` is 1, and below it if that is -1."""

    sign: int
    value: float = 0.0
    may_equal: bool = False

    def margin(self, number: float) -> float:
        return self.sign * (number - self.value)

    def admits(self, number: float) -> bool:
        return self.margin(number) > 0 or (self.may_equal and number == self.value)


@dataclass(frozen=True)
class Bounded:
    """That a quantity lies within one bound or two."""

    #: The quantity, as the rule writes it.
    text: str
    quantity: Quantity
    bounds: list[Bound]

    @property
    def lost(self) -> int:
        return sum(math.isnan(one.value) for one in self.quantity.by_seed.values())

    @cached_property
    def estimate(self) -> Estimate | None:
        return over_seeds([one for one in self.quantity.by_seed.values() if not math.isnan(one.value)])

    def interval(self, risk: float) -> Interval | None:
        return self.estimate.interval(risk, self.quantity.step, self.quantity.bounds) if self.estimate else None

    def shown(self, holds: bool, risk: float) -> bool:
        # The seeds that are left would flatter a method that fails on the hard ones.
        if self.lost or not (ends := self.interval(risk)):
            return False
        admitted = [sum(map(bound.admits, ends)) for bound in self.bounds]
        return min(admitted) == (len(ends) if holds else 0)

    def margin(self) -> float:
        """How far inside the bounds the mean lies."""
        return min(bound.margin(self.estimate.mean) for bound in self.bounds) if self.estimate else 0.0

    def decisive(self) -> "Bounded":
        return self


@dataclass(frozen=True)
class Joined:
    """That all of several conditions hold, or that any does."""

    conditions: list["Condition"]
    needs_all: bool

    def shown(self, holds: bool, risk: float) -> bool:
        if holds is self.needs_all:
            return all(condition.shown(holds, risk) for condition in self.conditions)
        # One of many is enough here, so they share the risk (Bonferroni).
        return any(condition.shown(holds, risk / len(self.conditions)) for condition in self.conditions)

    def decisive(self) -> Bounded:
        """The weakest of those that must all hold, or the strongest of those of which one must."""

        def strength(condition: Condition) -> tuple[int, float]:
            return condition.shown(True, RISK) - condition.shown(False, RISK), condition.decisive().margin()

        return (min if self.needs_all else max)(self.conditions, key=strength).decisive()


Condition = Bounded | Joined
