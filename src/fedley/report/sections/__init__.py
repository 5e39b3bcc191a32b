"""The sections of a page. Each is a function from a `Comparison` to blocks, and is left out if those are all empty."""

from collections.abc import Callable, Iterable

from fedley.report.blocks import Block
from fedley.report.comparison import Comparison
from fedley.report.sections import (
    calibration,
    clients,
    coefficients,
    costs,
    examples,
    folds,
    learning,
    privacy,
    results,
    setup,
    sites,
    weights,
)

#: By heading, in the page's order.
SECTIONS: dict[str, Callable[[Comparison], Iterable[Block]]] = {
    "": results.opening,
    "Coefficients": coefficients.coefficients,
    "Scores": results.scores,
    "Each site left out": folds.left_out,
    "Runs without a score": results.failures,
    "Differences from the baseline": results.differences,
    "Across settings": results.sweep,
    "Sites": sites.sites,
    "Examples": examples.examples,
    "Learning": learning.learning,
    "Tasks": learning.tasks,
    "The spread of the scores": clients.spread,
    "Calibration": calibration.calibration,
    "What each client gains by joining": clients.gains,
    "The clients’ weights": weights.weights,
    "Costs": costs.costs,
    "Privacy": privacy.privacy,
    "Assumptions": setup.assumptions,
    "Data": setup.data,
    "Tuning": setup.tuning,
    "Settings": setup.settings,
}
