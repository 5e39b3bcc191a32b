"""Krum (Blanchard et al., 2017): take the update that is closest to its m − f − 2 nearest others.

Tolerating f bad updates takes m ≥ 2f + 3. Fewer than three have no neighbours to be judged by, and are averaged.
"""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor

from fedley.methods.shared.robust import deltas_of, tolerated
from fedley.parts.part import Part
from fedley.parts.server import Reply, Server


class Krum(Part):
    """Picks the update that lies closest to its neighbours."""

    name = "krum"

    f: int = Field(1, ge=0, description="The bad updates to tolerate in a round.")
    keep: int = Field(1, ge=1, description="The best updates to average; above 1 this is Multi-Krum.")

    def combine(self, server: Server, replies: Sequence[Reply]) -> tuple[Tensor, list[float]]:
        deltas, count = torch.stack(deltas_of(replies)), len(replies)
        neighbours = count - tolerated(server, self.f, (count - 3) // 2) - 2
        chosen = list(range(count))
        if neighbours > 0:
            distances = torch.cdist(deltas, deltas, compute_mode="donot_use_mm_for_euclid_dist").square()
            # Each row's smallest distance is to itself.
            scores = distances.sort(1).values[:, 1 : neighbours + 1].sum(1)
            chosen = scores.argsort(stable=True)[: self.keep].tolist()
        return deltas[chosen].mean(0), [(place in chosen) / len(chosen) for place in range(count)]
