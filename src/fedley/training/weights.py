"""A model's state as three flat vectors, because each kind is aggregated by its own rule."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Weights(NamedTuple):
    #: Trainable parameters, which follow the method.
    parameters: Tensor
    #: Float buffers, which take a convex mean only: anything else could make a variance negative.
    buffers: Tensor
    #: Integer buffers, which take the maximum.
    counters: Tensor

    @property
    def nbytes(self) -> int:
        return sum(vector.nbytes for vector in self)

    def clone(self) -> "Weights":
        return Weights(*(vector.clone() for vector in self))


def is_finite(tensor: Tensor) -> bool:
    # A sum is far faster than isfinite(), and is finite only if every term is.
    return bool(tensor.sum().isfinite()) or bool(tensor.isfinite().all())


@dataclass
class WeightedSum:
    """A running sum of updates, whose memory does not grow with their number."""

    delta: Tensor
    buffers: Tensor
    counters: Tensor
    total: float = 0.0

    @classmethod
    def zero(cls, like: Weights) -> "WeightedSum":
        return cls(
            torch.zeros_like(like.parameters),
            torch.zeros(like.buffers.shape, dtype=torch.float64),
            torch.full_like(like.counters, torch.iinfo(torch.int64).min),
        )

    def add(self, update: Weights, weight: float) -> None:
        """`update.parameters` is the change in the parameters; its buffers are the client's own."""
        self.delta.add_(update.parameters, alpha=weight)
        self.buffers.add_(update.buffers.cpu().double(), alpha=weight)
        torch.maximum(self.counters, update.counters, out=self.counters)
        self.total += weight

    def merge(self, other: "WeightedSum") -> None:
        self.delta.add_(other.delta)
        self.buffers.add_(other.buffers)
        torch.maximum(self.counters, other.counters, out=self.counters)
        self.total += other.total

    def mean(self) -> Weights:
        buffers = (self.buffers / self.total).float().to(self.delta.device)
        return Weights(self.delta / self.total, buffers, self.counters)
