"""How many samples of each stratum the server and each client get."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused
from fedley.core.randomness import frozen_rng
from fedley.streams.orders import Tasks

Counts = NDArray[np.int64]
#: Each client's samples, from client × stratum counts. Where those count groups, it is not their sum.
Samples = Callable[[Counts], Counts]

FEWEST_RESERVED = 5
FEWEST_IN_PROPORTION = 32
GROUPS_FOR_A_RESERVE = 10
MOST_DRAWS = 200
MOST_DRAWN_SHARES = 20_000_000


def reserve_counts(class_sizes: Counts, share: float, fewest: int = FEWEST_RESERVED) -> Counts:
    """Equal by class and at least five a class, but at most a tenth of any class."""
    if share == 0:
        return np.zeros_like(class_sizes)
    level = max(fewest, math.floor(share * int(class_sizes.sum()) / len(class_sizes) + 0.5))
    return np.minimum(level, class_sizes // 10)


def reserve_by_stratum(sizes: Counts, classes: int, share: float, fewest: int = FEWEST_RESERVED) -> Counts:
    """Each class's reserve, taken from its domains in proportion to their sizes."""
    ends = sizes.reshape(-1, classes).cumsum(axis=0)
    totals = np.maximum(ends[-1], 1)
    # Each class rounds at another point, so that no domain always gets the odd samples.
    phases = totals * np.arange(classes) // classes
    taken = (ends * reserve_counts(ends[-1], share, fewest) + phases) // totals
    return np.asarray(np.diff(taken, axis=0, prepend=0)).ravel()


def reserve_in_proportion(sizes: Counts, share: float) -> Counts:
    """A sample of the whole, of at least `FEWEST_IN_PROPORTION` if that is no more than a tenth."""
    total = int(sizes.sum())
    wanted = max(math.floor(share * total + 0.5), min(FEWEST_IN_PROPORTION, total // 10)) if share else 0
    return _in_proportion(sizes, wanted)


def reserve_of_groups(sizes: Counts, classes: int | None, share: float) -> Counts:
    """`sizes` count groups. Two of each class if there are `classes`, and two in all, so that each half gets one."""
    total = int(sizes.sum())
    if classes and share:
        of_classes = sizes.reshape(-1, classes).sum(axis=0)
        if of_classes[of_classes > 0].min() >= GROUPS_FOR_A_RESERVE:
            return reserve_by_stratum(sizes, classes, share, 2)
    wanted = max(math.floor(share * total + 0.5), 2 * (total >= GROUPS_FOR_A_RESERVE)) if share else 0
    return _in_proportion(sizes, wanted)


def _in_proportion(sizes: Counts, wanted: int) -> Counts:
    total = int(sizes.sum())
    return np.asarray(np.diff((sizes.cumsum() * wanted + total // 2) // total, prepend=0))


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
    order = np.lexsort((rng.permutation(len(strata)), strata))
    at = strata[order]
    ranks = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[at]
    picks = (np.cumsum(totals) - totals)[at] + (ranks * totals[at] + starts[at]) // sizes[at]
    owners = np.empty_like(strata)
    owners[order] = np.searchsorted(np.cumsum(weights), picks, side="right") % len(held)
    return owners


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
    ranks = np.arange(len(strata)) - (np.cumsum(sizes) - sizes)[strata]
    line = strata[np.argsort((ranks + 0.5) / sizes[strata], kind="stable")]
    cells = np.repeat(np.arange(len(totals)), totals) * len(sizes) + line
    return np.bincount(cells, minlength=len(totals) * len(sizes)).reshape(len(totals), -1)


def _hands(rng: np.random.RandomState, classes: int, clients: int, each: int) -> Counts:
    """Client × `each` different classes. The numbers of clients that hold two classes differ by one at most."""
    # A shuffled deck is dealt round and round until it comes out even, and only then shuffled again.
    span = math.lcm(classes, each)
    decks = np.argsort(rng.random_sample((math.ceil(clients * each / span), classes)), axis=1, kind="stable")
    cards = np.arange(clients * each)
    return decks[cards // span, cards % classes].reshape(clients, each)
