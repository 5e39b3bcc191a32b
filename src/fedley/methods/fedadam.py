"""FedAdam and FedYogi (Reddi et al., 2021): the server treats the mean update as a gradient, with no bias correction.

    u ← b₁·u + (1 − b₁)·Δ        v ← b₂·v + (1 − b₂)·Δ²        x ← x + η·u / (√v + ε)

FedYogi has v ← v − (1 − b₂)·Δ²·sign(v − Δ²), so that v changes gradually.

Departure: v starts at 0, as in the authors' code, where the paper starts it at ε² or more.
"""

import torch
from pydantic import Field
from torch import Tensor

from fedley.parts.part import Part
from fedley.parts.server import Server


class FedAdam(Part):
    """Applies the mean update with Adam on the server."""

    name = "fedadam"

    lr: float = Field(0.01, gt=0, description="The server's learning rate, which needs tuning.")
    beta1: float = Field(0.9, ge=0, lt=1, description="The first moment's decay.")
    beta2: float = Field(0.99, ge=0, lt=1, description="The second moment's decay.")
    epsilon: float = Field(1e-3, gt=0, description="Added to the second moment's root.")

    def update(self, server: Server, delta: Tensor) -> Tensor:
        first, second = (server.state.get(key, torch.zeros_like(delta)) for key in ("first", "second"))
        first, second = torch.lerp(first, delta, 1 - self.beta1), self._second_moment(second, delta.square())
        server.state.update(first=first, second=second)
        return torch.div(self.lr * first, second.sqrt() + self.epsilon)

    def _second_moment(self, before: Tensor, square: Tensor) -> Tensor:
        return before.lerp(square, 1 - self.beta2)


class FedYogi(FedAdam):
    """Applies the mean update with Yogi on the server."""

    name = "fedyogi"

    def _second_moment(self, before: Tensor, square: Tensor) -> Tensor:
        return before - (1 - self.beta2) * square * (before - square).sign()
