"""MOTION (Wan et al., 2025), adapted from the nodes of one graph to whole samples, such as molecules.

A client replays a reservoir of its past. With v_k = m·p_k·Δ_k for m updates, and N a scaling of one client's vector to
[0, 1], the server keeps each client's most telling coordinates on which the others agree:

    b_k = exp(m·N(|v_k|)²)·tanh(v_k·Σ_j v_j)        s_k = N(max(b_k, its 1 − r quantile))
    x ← x + Σ_k s_k·v_k / Σ_k s_k

Departures: the reservoir holds whole samples, where the paper keeps a coarsened graph, since merging atoms would
change a molecule under an unchanged label; and v_k has the factor m, without which steps shrink as clients are added.
"""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedley.methods.shared.memory import ReplayPart, reservoir
from fedley.methods.shared.robust import deltas_of
from fedley.parts.client import Client
from fedley.parts.server import Reply, Server

#: The share of an update's sizes that is clipped at either end.
CLIPPED = 1e-4


class Motion(ReplayPart):
    """Adapts MOTION: replays a reservoir, and merges each update's most telling coordinates."""

    ratio: float = Field(0.1, gt=0, le=1, description="r, the share of each update's coordinates that count.")
    released_scale: bool = Field(False, description="Scale updates as the authors' code does.")

    def end_task(self, client: Client) -> None:
        reservoir(client, client.rng())

    def combine(self, server: Server, replies: Sequence[Reply]) -> tuple[Tensor, None]:
        scale = (1 if self.released_scale else len(replies)) / sum(reply.weight for reply in replies)
        return merge(deltas_of(replies), [scale * reply.weight for reply in replies], self.ratio), None


def merge(deltas: Sequence[Tensor], factors: Sequence[float], ratio: float) -> Tensor:
    """The server's step, for v_k = factor_k·Δ_k."""
    count, width = len(deltas), len(deltas[0])
    total, merged, weights = torch.zeros(3, width, dtype=torch.float64)
    for delta, factor in zip(deltas, factors, strict=True):
        total.add_(delta.cpu(), alpha=factor)
    for delta, factor in zip(deltas, factors, strict=True):
        vector = delta.cpu().double() * factor
        sizes = vector.abs()
        sizes.clamp_(_ranked(sizes, int(width * CLIPPED)), _ranked(sizes, int(width * (1 - CLIPPED) - 1)))
        # exp(m) is factored out, since it would overflow and the scaling removes it anyway.
        merit = (count * (_scaled(sizes).square() - 1)).exp() * (vector * total).tanh()
        weight = _scaled(merit.clamp_(min=_ranked(merit, int(width * (1 - ratio)))))
        merged += weight * vector.sign() * sizes
        weights += weight
    return torch.div(merged, weights.clamp_(min=1e-12)).to(deltas[0])


def _ranked(values: Tensor, place: int) -> float:
    """The value at that place in rising order."""
    place = min(place, len(values) - 1)
    return float(np.partition(values.numpy(), place)[place])


def _scaled(values: Tensor) -> Tensor:
    low, high = values.aminmax()
    return (values - low) / (high - low) if high > low else torch.zeros_like(values)
