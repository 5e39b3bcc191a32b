"""What the robust aggregators share. All of them ignore the clients' sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedley.parts.server import Reply, Server

#: Bounds the memory of sorting.
COORDINATES_AT_ONCE = 1 << 16


def deltas_of(replies: Sequence[Reply]) -> list[Tensor]:
    return [reply.delta for reply in replies if reply.delta is not None]


def trimmed_mean(replies: Sequence[Reply], trim: int) -> Tensor:
    """For each coordinate, the mean without the `trim` largest and the `trim` smallest values."""
    blocks = zip(*(delta.split(COORDINATES_AT_ONCE) for delta in deltas_of(replies)), strict=True)
    return torch.cat([torch.stack(block, 1).sort(1).values[:, trim : len(replies) - trim].mean(1) for block in blocks])


def tolerated(server: Server, wanted: int, possible: int) -> int:
    """A round with too few updates tolerates fewer bad ones, and its record says so."""
    if possible < wanted:
        server.note("tolerated", max(0, possible))
    return max(0, min(wanted, possible))
