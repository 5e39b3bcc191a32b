"""The coordinate-wise trimmed mean and median (Yin et al., 2018). Tolerating f bad updates takes more than 2f.

The median of an even number is the mean of the middle two.

Departure: in a round with too few updates, f falls to the most that they allow, and the note `tolerated` gives it.
"""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor

from fedley.methods.shared.robust import blocks, deltas_of, tolerated
from fedley.parts.part import Part
from fedley.parts.server import Reply, Server


class TrimmedMean(Part):
    """Averages each coordinate without its f largest and f smallest values."""

    f: int = Field(1, ge=0, description="The bad updates to tolerate.")

    def combine(self, server: Server, replies: Sequence[Reply]) -> tuple[Tensor, None]:
        return trimmed_mean(replies, tolerated(server, self.f, (len(replies) - 1) // 2)), None


class Median(Part):
    """Takes each coordinate's median over the updates."""

    def combine(self, server: Server, replies: Sequence[Reply]) -> tuple[Tensor, None]:
        return trimmed_mean(replies, (len(replies) - 1) // 2), None


def trimmed_mean(replies: Sequence[Reply], trim: int) -> Tensor:
    """For each coordinate, the mean without the `trim` largest and the `trim` smallest values."""
    deltas, kept = deltas_of(replies), slice(trim, len(replies) - trim)
    # Filled in place, since small results that lay between the freed blocks would keep those from being reused.
    means = torch.empty_like(deltas[0])
    for *block, mean in blocks([*deltas, means]):
        torch.mean(_sorted(torch.stack(block, 1))[:, kept], 1, out=mean)
    return means


def _sorted(rows: Tensor) -> Tensor:
    if rows.device.type != "cpu":
        return rows.sort(1).values
    # NumPy sorts in place, keeps no indices, and is many times as fast.
    rows.numpy().sort(1)
    return rows
