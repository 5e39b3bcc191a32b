"""Krum (Blanchard et al., 2017): take the update that is closest to its m − f − 2 nearest others.

Tolerating f bad updates takes m ≥ 2f + 3. Fewer than three have no neighbours to be judged by, and are averaged.

Departure: in a round with too few updates, f falls to the most that they allow, and the note `tolerated` gives it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedley.methods.shared.robust import VALUES_AT_ONCE, blocks, deltas_of, tolerated
from fedley.parts.part import Part
from fedley.parts.server import Reply, Server


class Krum(Part):
    """Picks the update that lies closest to its neighbours."""

    f: int = Field(1, ge=0, description="The bad updates to tolerate.")
    keep: int = Field(1, ge=1, description="The best updates to average; above 1 this is Multi-Krum.")

    def combine(self, server: Server, replies: Sequence[Reply]) -> tuple[Tensor, list[float]]:
        deltas, count = deltas_of(replies), len(replies)
        neighbours = count - tolerated(server, self.f, (count - 3) // 2) - 2
        chosen = list(range(count))
        if neighbours > 0:
            chosen = krum_scores(deltas, neighbours).argsort(stable=True)[: self.keep].tolist()
        mean = torch.cat([torch.stack(block).mean(0) for block in blocks([deltas[place] for place in chosen])])
        return mean, (np.bincount(chosen, minlength=count) / len(chosen)).tolist()


def krum_scores(deltas: Sequence[Tensor], neighbours: int) -> Tensor:
    """Each update's summed squared distance from its nearest others, by ‖a − b‖² = a·a + b·b − 2a·b.

    In float64, since that difference would lose most of float32's digits. Not every GPU has it.
    """
    products = torch.zeros(len(deltas), len(deltas), dtype=torch.float64)
    for block in blocks(deltas):
        values = torch.stack(block).cpu().double()
        products.addmm_(values, values.T)
    squares, scores, height = products.diagonal(), [], max(1, VALUES_AT_ONCE // len(deltas))
    for own, rows, columns in zip(squares.split(height), products.split(height), products.T.split(height), strict=True):
        # Both a·b and b·a, so that two updates which are each other's nearest tie exactly.
        distances = (own[:, None] + squares).sub_(rows + columns).clamp_(min=0)
        # Each row's smallest distance is to itself.
        scores.append(distances.sort(1).values[:, 1 : neighbours + 1].sum(1))
    return torch.cat(scores)
