from itertools import combinations, pairwise

import numpy as np

from fedley.models.padding import TOKENS_A_PASS, groups_by_length


def test_no_other_division_of_a_batch_costs_less():
    rng = np.random.default_rng(0)
    for size in range(9):
        lengths = sorted(rng.integers(1, 200, size).tolist())
        cost = lambda runs: sum(TOKENS_A_PASS + (stop - start) * lengths[stop - 1] for start, stop in runs)  # noqa: B023, E731
        groups = groups_by_length(lengths)
        assert [length for group in groups for length in lengths[group]] == lengths
        cuts = (each for count in range(size) for each in combinations(range(1, size), count))
        least = min((cost(pairwise([0, *each, size])) for each in cuts), default=0)
        assert cost((group.start, group.stop) for group in groups) == least
