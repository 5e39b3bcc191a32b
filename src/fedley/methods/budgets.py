"""How many synthetic samples to make, from class counts alone."""

import math

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]


def skew(counts: Counts) -> float:
    """1 − H: 0 for balanced counts, 1 for a single class. H is the entropy over all classes, as a share of ln C."""
    if len(counts) < 2 or not counts.any():
        return 0.0
    shares = counts[counts > 0] / counts.sum()
    return min(1.0, max(0.0, 1 + float(shares @ np.log(shares)) / math.log(len(counts))))


def fedeas_level(counts: Counts, beta: float) -> int:
    """b = ⌊β·√(N/C)·(1 − H)⌋, the level that each of a client's classes is filled to."""
    # The tiny term keeps a product that is exactly whole from flooring to the number below.
    return math.floor(beta * math.sqrt(counts.sum() / len(counts)) * skew(counts) + 1e-9)


def fill_to(level: int, counts: Counts) -> Counts:
    return np.maximum(0, level - counts)
