"""Ordering scaffolds by their chemistry, so that any number of domains are runs of that order.

The scaffolds are halved again and again, by 2-means on their molecules' mean fingerprints. So finer domains lie within
coarser ones, and one test split serves every number of them.

Outcomes play no part, but test molecules do, so that the unseen scaffolds of a given split have a domain.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fedley.core.randomness import frozen_rng
from fedley.data import limits
from fedley.data.evidence import Floats
from fedley.data.graphs import ScaffoldTree
from fedley.streams.strata import Indices

#: A domain needs a test molecule.
FEWEST_MOLECULES = 5
#: The least share of a half, if some cut allows it. Plain 2-means would split off outliers.
LEAST_SHARE = 0.25
_POWER_STEPS, _MEANS_STEPS = 12, 5
_ROWS_AT_ONCE = 20_000


@dataclass(frozen=True)
class _Group:
    #: The scaffolds, with those of its first half first.
    members: Indices
    #: The scaffolds in its first half, and the molecules in its smaller one.
    first: int = 0
    smaller: int = 0


def arrange(
    scaffolds: Sequence[str], fingerprints: NDArray[np.uint8], is_test: NDArray[np.bool_] | None = None
) -> tuple[Indices, ScaffoldTree]:
    """Each molecule's scaffold, as its place in the order. `fingerprints` have eight bits a byte.

    Given a test split, every domain gets molecules of both splits. Under OGB's, common scaffolds have no test molecule.
    """
    names = sorted(set(scaffolds))
    number_of = {name: number for number, name in enumerate(names)}
    of_row = np.array([number_of[name] for name in scaffolds], np.int64)
    sizes, points = np.bincount(of_row), _mean_directions(of_row, fingerprints)
    splits = [of_row[is_test], of_row[~is_test]] if is_test is not None and is_test.any() else [of_row]
    halved = partial(_halved, points, sizes, np.stack([np.bincount(rows, minlength=len(names)) for rows in splits]))

    groups, cuts = [halved(np.arange(len(names)))], []
    while len(groups) < limits.MAX_SCAFFOLD_DOMAINS:
        # Not the largest group: one that is nearly all benzene would shed crumbs for ever.
        at = max(range(len(groups)), key=lambda at: groups[at].smaller)
        if (group := groups[at]).smaller < FEWEST_MOLECULES:
            break
        cuts.append(sum(len(earlier.members) for earlier in groups[:at]) + group.first)
        groups[at : at + 1] = map(halved, np.split(group.members, [group.first]))

    place = np.argsort(np.concatenate([group.members for group in groups]))
    commonest = [int(group.members[sizes[group.members].argmax()]) for group in groups]
    return place[of_row], {"cuts": cuts, "names": {str(place[number]): names[number] for number in commonest}}


def _mean_directions(of_row: Indices, fingerprints: NDArray[np.uint8]) -> Any:
    """Scaffold × bit, with rows of unit length."""
    blocks = np.split(fingerprints, range(_ROWS_AT_ONCE, len(of_row), _ROWS_AT_ONCE))
    bits = sparse.vstack([sparse.csr_array(np.unpackbits(block, axis=1)) for block in blocks], "csr")
    members = sparse.csr_array((np.ones(len(of_row), np.float32), (of_row, np.arange(len(of_row)))))
    sums = (members @ bits).astype(np.float64)
    sums.sort_indices()
    lengths = np.sqrt(sums.multiply(sums).sum(axis=1))
    sums.data /= np.repeat(lengths, np.diff(sums.indptr))
    return sums


def _halved(points: Any, sizes: Indices, by_split: Indices, members: Indices) -> _Group:
    """`by_split` is split × scaffold."""
    if len(members) < 2:
        return _Group(members)
    points, weights = points[members], sizes[members]

    def along(pull: Floats) -> Floats:
        """Each scaffold's place, from the mean, on the line through the scaffolds weighted by `pull`."""
        places = points @ (points.T @ (weights * pull))
        places -= (weights * places).sum() / weights.sum()
        return np.asarray(places / (np.abs(places).max() or 1))

    # The direction of most variance is the start, so that no seed decides the result.
    places = frozen_rng("scaffolds").standard_normal(len(members))
    for _ in range(_POWER_STEPS):
        places = along(places)
    for _ in range(_MEANS_STEPS):
        order, first, smaller = _best_cut(places, weights, by_split[:, members])
        in_first = np.isin(np.arange(len(members)), order[:first])
        places = along(np.where(in_first, -1 / weights[in_first].sum(), 1 / weights[~in_first].sum()))
    return _Group(members[order], first, smaller)


def _best_cut(places: Floats, weights: Indices, by_split: Indices) -> tuple[Indices, int, int]:
    """The order along the line, the scaffolds before the cut, and the molecules on its smaller side.

    A cut that leaves a side without some split counts as leaving it empty.
    """
    order = np.argsort(places, kind="stable")
    total, before = weights.sum(), np.cumsum(weights[order])[:-1]
    passed = np.cumsum(by_split[:, order], axis=1)
    whole = ((passed > 0) & (passed < passed[:, -1:]))[:, :-1].all(axis=0)
    smaller = np.minimum(before, total - before) * whole
    separation = np.cumsum((weights * places)[order])[:-1] ** 2 / (before * (total - before))
    allowed = smaller >= min(max(LEAST_SHARE * total, FEWEST_MOLECULES), smaller.max())
    cut = int(np.where(allowed, separation, -1).argmax())
    return order, cut + 1, int(smaller[cut])
