"""How many samples of each class the server and each client get."""

import math

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused
from fedley.core.randomness import frozen_rng

Counts = NDArray[np.int64]

FEWEST_RESERVED = 5
MOST_DRAWS = 200
MOST_DRAWN_SHARES = 20_000_000


def reserve_counts(class_sizes: Counts, share: float) -> Counts:
    """Equal by class and at least five a class, but at most a tenth of any class."""
    if share == 0:
        return np.zeros_like(class_sizes)
    level = max(FEWEST_RESERVED, math.floor(share * int(class_sizes.sum()) / len(class_sizes) + 0.5))
    return np.minimum(level, class_sizes // 10)


def client_counts(seed: int, class_sizes: Counts, clients: int, alpha: float | str, fewest: int) -> Counts:
    """Client × class counts that give every client `fewest` samples or more."""
    total = int(class_sizes.sum())
    if clients * fewest > total:
        raise Refused(
            f"{clients:,} clients with min_samples = {fewest:,} need {clients * fewest:,} samples, but there "
            f"are {total:,} to deal out. Lower min_samples or clients."
        )
    if isinstance(alpha, str):
        return _even_counts(seed, class_sizes, clients)
    draws = min(MOST_DRAWS, max(1, MOST_DRAWN_SHARES // (clients * len(class_sizes))))
    for draw in range(draws):
        counts = np.empty((clients, len(class_sizes)), np.int64)
        for label, size in enumerate(class_sizes):
            shares = _dirichlet(frozen_rng(seed, "shares", label, draw), alpha, clients)
            counts[:, label] = largest_remainder(shares, int(size))
        if counts.sum(axis=1).min() >= fewest:
            return counts
    raise Refused(
        f"No split at alpha = {alpha:g} gave all {clients:,} clients min_samples = {fewest:,} in {draws} draws. "
        "Raise alpha, or lower min_samples or clients: empty clients just sit out."
    )


def largest_remainder(shares: NDArray[np.float64], total: int) -> Counts:
    """Round shares to counts that sum to `total`. Ties go to the earlier share."""
    # In integers, so that the last bit of a platform's exp() cannot decide a tie.
    weights = np.rint(shares / shares.max() * 2**30).astype(np.int64)
    counts, remainders = np.divmod(weights * total, weights.sum())
    counts[np.argsort(-remainders, kind="stable")[: total - counts.sum()]] += 1
    return np.asarray(counts)


def _dirichlet(rng: np.random.RandomState, alpha: float, clients: int) -> NDArray[np.float64]:
    """Unnormalised shares, drawn as log(Gamma(α + 1)·U^(1/α)), since Gamma(α) underflows at small α."""
    alpha = min(max(alpha, 1e-100), 1e100)
    logs = np.log(rng.standard_gamma(alpha + 1, clients)) + np.log1p(-rng.random_sample(clients)) / alpha
    return np.asarray(np.exp(logs - logs.max()))


def _even_counts(seed: int, class_sizes: Counts, clients: int) -> Counts:
    """Deal like cards, so that two clients differ by one sample at most, in each class and in all."""
    seats = frozen_rng(seed, "seats").permutation(clients)[:, None]
    dealt = (np.concatenate([[0], np.cumsum(class_sizes)]) - seats + clients - 1) // clients
    return np.asarray(np.diff(dealt, axis=1))
