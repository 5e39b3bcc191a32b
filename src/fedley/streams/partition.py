"""How many samples of each stratum the server and each client get."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused
from fedley.core.randomness import frozen_rng
from fedley.streams.by_site import ranks_within
from fedley.streams.orders import Tasks

Counts = NDArray[np.int64]
#: Each client's samples, from client × stratum counts. Where those count groups, it is not their sum.
Samples = Callable[[Counts], Counts]

#: The least that the reserve has of each class, or in all where it is in proportion, unless that is over a tenth.
FEWEST_RESERVED, FEWEST_IN_PROPORTION = 5, 32
#: The same for groups, so that each half of the reserve gets one.
FEWEST_GROUPS = 2
GROUPS_FOR_A_RESERVE = 10
MOST_DRAWS = 200
MOST_DRAWN_SHARES = 20_000_000


def reserve_counts(sizes: Counts, share: float, classes: int | None = None, of_groups: bool = False) -> Counts:
    """The server's rows or groups of each stratum: equal by class if there are `classes`, or else in proportion."""
    if share == 0:
        return np.zeros_like(sizes)
    total = int(sizes.sum())
    if classes:
        ends = sizes.reshape(-1, classes).cumsum(axis=0)
        of_classes = ends[-1]
        if not of_groups or of_classes[of_classes > 0].min() >= GROUPS_FOR_A_RESERVE:
            level = max(FEWEST_GROUPS if of_groups else FEWEST_RESERVED, math.floor(share * total / classes + 0.5))
            wanted, totals = np.minimum(level, of_classes // 10), np.maximum(of_classes, 1)
            # Domains give in proportion. Each class rounds at another point, so that none always gives the odd samples.
            phases = totals * np.arange(classes) // classes
            return np.asarray(np.diff((ends * wanted + phases) // totals, axis=0, prepend=0)).ravel()
    fewest = FEWEST_GROUPS * (total >= GROUPS_FOR_A_RESERVE) if of_groups else min(FEWEST_IN_PROPORTION, total // 10)
    in_all = max(math.floor(share * total + 0.5), fewest)
    return np.asarray(np.diff((sizes.cumsum() * in_all + total // 2) // total, prepend=0))


def client_counts(
    seed: int, by_domain: Counts, clients: int, alpha: float | str, skew: str, fewest: int, samples: Samples
) -> Counts:
    """Client × stratum counts that give every client `fewest` samples or more. `by_domain` is domain × class."""
    sizes = by_domain.ravel()
    total = int(samples(sizes[None])[0])
    if clients * fewest > total:
        raise Refused(
            f"{clients:,} clients with min_samples = {fewest:,} need {clients * fewest:,} samples, but there "
            f"are {total:,} to deal out. Lower min_samples or clients."
        )
    if isinstance(alpha, str):
        counts = _even_counts(frozen_rng(seed, "seats"), sizes, clients)
        if (least := samples(counts).min()) < fewest:
            raise Refused(f"With whole groups a client gets {least:,} samples. Lower min_samples or clients.")
        return counts
    draws = min(MOST_DRAWS, max(1, MOST_DRAWN_SHARES // (clients * len(sizes))))
    for draw in range(draws):
        if skew == "quantity":
            shares = _dirichlet(frozen_rng(seed, "quantities", draw), alpha, clients)
            totals = largest_remainder(shares, int(sizes.sum()))
            if fewest and not totals.min():  # a cheap test first, since a client with no group has no sample
                continue
            counts = _mixed_alike(sizes, totals)
        elif skew == "domain":
            counts = _domain_counts(frozen_rng(seed, "domain mixes", draw), by_domain, clients, alpha)
        else:
            counts = np.zeros((clients, len(sizes)), np.int64)
            for stratum in np.flatnonzero(sizes).tolist():
                shares = _dirichlet(frozen_rng(seed, "shares", stratum, draw), alpha, clients)
                counts[:, stratum] = largest_remainder(shares, int(sizes[stratum]))
        if samples(counts).min() >= fewest:
            return counts
    raise Refused(
        f"No split at alpha = {alpha:g} gave all {clients:,} clients min_samples = {fewest:,} in {draws} draws. "
        "Raise alpha, or lower min_samples or clients: empty clients just sit out."
    )


def few_class_counts(
    seed: int, sizes: Counts, clients: int, groups: Tasks, each: int, fewest: int, samples: Samples
) -> Counts:
    """Client × stratum counts, where a client has `each` of every group's classes, shared evenly with others."""
    smallest, largest = min(map(len, groups)), max(map(len, groups))
    where = "a task has" if len(groups) > 1 else "there are"
    if each > smallest:
        raise Refused(f"classes_per_client = {each:,}, but {where} only {smallest:,}. Lower it.")
    if clients * each < largest:
        raise Refused(
            f"{clients:,} clients with classes_per_client = {each:,} would leave classes unheld, since {where} "
            f"{largest:,}. Raise either."
        )
    classes = sum(map(len, groups))
    holds = np.zeros((clients, classes), bool)
    for number, group in enumerate(groups):
        hands = _hands(frozen_rng(seed, "hands", number), len(group), clients, each)
        np.put_along_axis(holds, np.array(group)[hands], True, axis=1)
    counts = np.zeros((clients, len(sizes)), np.int64)
    for stratum in np.flatnonzero(sizes).tolist():
        holders = np.flatnonzero(holds[:, stratum % classes])
        counts[holders, stratum] = _even_counts(frozen_rng(seed, "seats", stratum), sizes[[stratum]], len(holders)).T
    if (least := samples(counts).min()) < fewest:
        raise Refused(
            f"With classes_per_client = {each:,} a client gets {least:,} samples, under min_samples = {fewest:,}. "
            "Lower min_samples or clients."
        )
    return counts


def deal_alike(rng: np.random.RandomState, strata: Counts, held: Counts, classes: int) -> Counts:
    """An owner for each row, such that a client's share of a stratum is its share in `held`, to within one row."""
    weights = held.T.copy()
    in_domain = np.repeat(weights.reshape(-1, classes, len(held)).sum(axis=1), classes, axis=0)
    # A stratum that no client holds follows its domain, or failing that all the data.
    for stand_in in (in_domain, held.sum(axis=1)):
        weights = np.where(weights.any(axis=1, keepdims=True), weights, stand_in)
    totals, sizes = weights.sum(axis=1), np.bincount(strata, minlength=len(weights))
    # Evenly spaced picks from a random start. Largest remainders would give few rows to the same clients each time.
    starts = (rng.random_sample(len(weights)) * totals).astype(np.int64)
    ranks = ranks_within(strata, rng.permutation(len(strata)))
    picks = (np.cumsum(totals) - totals)[strata] + (ranks * totals[strata] + starts[strata]) // sizes[strata]
    return np.asarray(np.searchsorted(np.cumsum(weights), picks, side="right") % len(held))


def largest_remainder(shares: NDArray[np.float64], total: int) -> Counts:
    """Round shares to counts that sum to `total`. Ties go to the earlier share."""
    # In integers, so that the last bit of a platform's exp() cannot decide a tie.
    weights = np.rint(shares / shares.max() * 2**30).astype(np.int64)
    counts, remainders = np.divmod(weights * total, weights.sum())
    counts[np.argsort(-remainders, kind="stable")[: total - counts.sum()]] += 1
    return np.asarray(counts)


def _domain_counts(rng: np.random.RandomState, sizes: Counts, clients: int, alpha: float) -> Counts:
    """Clients of equal size each draw a mix of the domains in turn, and take those domains' classes in proportion.

    Sharing each domain out among the clients would leave most of them empty at a low α, since domains are few.
    """
    left = sizes.sum(axis=1)
    quotas, mixes = _even_counts(rng, left.sum(keepdims=True), clients)[:, 0], np.zeros((clients, len(left)), np.int64)
    for client in rng.permutation(np.flatnonzero(quotas)):
        while missing := int(quotas[client] - mixes[client].sum()):  # again if a domain runs out
            stocked = np.flatnonzero(left)
            # Weighted by what is left, or the last clients would get only what the others did not want.
            shares = _dirichlet(rng, alpha, len(stocked)) * left[stocked]
            taken = np.minimum(left[stocked], largest_remainder(shares, missing))
            mixes[client, stocked] += taken
            left[stocked] -= taken
    counts = np.zeros((clients, *sizes.shape), np.int64)
    for domain, of_classes in enumerate(sizes):
        # In one order for all domains, a small client would get the same few classes of each.
        seats = rng.permutation(clients)
        counts[seats, domain] = _mixed_alike(of_classes, mixes[seats, domain])
    return counts.reshape(clients, -1)


def _dirichlet(rng: np.random.RandomState, alpha: float, size: int) -> NDArray[np.float64]:
    """Unnormalised shares, drawn as log(Gamma(α + 1)·U^(1/α)), since Gamma(α) underflows at small α."""
    alpha = min(max(alpha, 1e-100), 1e100)
    logs = np.log(rng.standard_gamma(alpha + 1, size)) + np.log1p(-rng.random_sample(size)) / alpha
    return np.asarray(np.exp(logs - logs.max()))


def _even_counts(rng: np.random.RandomState, sizes: Counts, clients: int) -> Counts:
    """Deal like cards, so that two clients differ by one sample at most, in each stratum and in all."""
    seats = rng.permutation(clients)[:, None]
    dealt = (np.concatenate([[0], np.cumsum(sizes)]) - seats + clients - 1) // clients
    return np.asarray(np.diff(dealt, axis=1))


def _mixed_alike(sizes: Counts, totals: Counts) -> Counts:
    """Spread every stratum evenly along one line, and cut that into the clients' totals."""
    strata = np.repeat(np.arange(len(sizes)), sizes)
    line = strata[np.argsort((ranks_within(strata) + 0.5) / sizes[strata], kind="stable")]
    cells = np.repeat(np.arange(len(totals)), totals) * len(sizes) + line
    return np.bincount(cells, minlength=len(totals) * len(sizes)).reshape(len(totals), -1)


def _hands(rng: np.random.RandomState, classes: int, clients: int, each: int) -> Counts:
    """Client × `each` different classes. The numbers of clients that hold two classes differ by one at most."""
    # A shuffled deck is dealt round and round until it comes out even, and only then shuffled again.
    span = math.lcm(classes, each)
    decks = np.argsort(rng.random_sample((math.ceil(clients * each / span), classes)), axis=1, kind="stable")
    cards = np.arange(clients * each)
    return decks[cards // span, cards % classes].reshape(clients, each)
