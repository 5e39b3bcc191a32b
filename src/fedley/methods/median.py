"""The coordinate-wise median (Yin et al., 2018). Of an even number, it is the mean of the middle two."""

from collections.abc import Sequence

from torch import Tensor

from fedley.methods.shared.robust import trimmed_mean
from fedley.parts.part import Part
from fedley.parts.server import Reply, Server


class Median(Part):
    """Takes each coordinate's median over the updates."""

    name = "median"

    def combine(self, server: Server, replies: Sequence[Reply]) -> tuple[Tensor, None]:
        return trimmed_mean(replies, (len(replies) - 1) // 2), None
