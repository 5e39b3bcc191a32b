"""Fedley's own recipe. docs/medley.md says how it was chosen, and `fedley reproduce medley` tests it."""

from typing import ClassVar

from fedley.parts.recipe import Ingredients, Recipe

_ALWAYS: Ingredients = {"fedeas": {"classes": "reached"}, "fedacg": {}, "ema": {"window": 0.2}}


class Medley(Recipe):
    """Fedley's recipe: fedeas, fedacg and ema, with replay on several tasks, or refit on one with enough data."""

    # On less data, the layer that refit solves overfits.
    static: ClassVar[Ingredients] = _ALWAYS | {"refit": {"samples_per_feature": 10}}
    continual: ClassVar[Ingredients] = _ALWAYS | {"replay": {}}
