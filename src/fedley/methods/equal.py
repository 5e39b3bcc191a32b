"""The unweighted mean: the control that shows whether a weighting gains by more than ignoring sizes."""

from fedley.parts.client import Update
from fedley.parts.part import Part


class Equal(Part):
    """Gives every update the same weight."""

    takes_means = True

    def weighting(self, update: Update) -> float:
        return 1.0
