"""Dividing a batch of texts so that little work goes to padding."""

from collections.abc import Sequence

#: What one more pass through a transformer costs on a CPU, in tokens: its calls, and reading every weight again.
TOKENS_A_PASS = 64


def groups_by_length(lengths: Sequence[int], on_cpu: bool = True) -> list[slice]:
    """The runs of ascending `lengths` that cost least, if each is padded to its longest."""
    if lengths and not on_cpu:  # there a pass costs more than any padding
        return [slice(0, len(lengths))]
    stops = [stop for stop in range(1, len(lengths) + 1) if stop == len(lengths) or lengths[stop] > lengths[stop - 1]]
    best: dict[int, tuple[int, list[slice]]] = {0: (0, [])}
    for stop in stops:
        costs = {start: cost + TOKENS_A_PASS + (stop - start) * lengths[stop - 1] for start, (cost, _) in best.items()}
        start = min(costs, key=costs.__getitem__)
        best[stop] = costs[start], [*best[start][1], slice(start, stop)]
    return best[len(lengths)][1]
