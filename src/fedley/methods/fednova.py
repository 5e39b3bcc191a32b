"""FedNova (Wang et al., 2020): a client that takes more steps gets no more say for it.

    x ← x + τ_eff · Σ p_k·Δ_k / a_k        τ_eff = Σ p_k·a_k

a_k is the sum of the coefficients of client k's gradients: its steps, for plain SGD. With FedProx, τ_eff leaves
the proximal term out of a_k, as the authors do.

Departure: momentum and the proximal term together follow one exact recursion, unlike the authors' code.
"""

import math

from torch import Tensor

from fedley.parts.client import Update
from fedley.parts.part import Part
from fedley.parts.server import Reply, Server


def gradient_total(steps: int, momentum: float, shrink: float = 0.0) -> float:
    """The sum of the coefficients of all gradients in the update, in units of lr. `shrink` is lr × μ.

    An update divided by the round's rate times this total is a mean gradient. Weight decay, clipping and augmentation
    count as part of that gradient. Adam's update is no such sum of gradients.
    """
    total = velocity = 0.0
    for _ in range(steps):
        velocity = momentum * velocity + 1 - shrink * total
        total += velocity
    return total


class FedNova(Part):
    """Normalises each update by its local steps."""

    name = "fednova"
    takes_means = needs_sgd = True

    def rescale(self, update: Update) -> float:
        total = gradient_total(update.steps, update.momentum, update.lr * update.pull)
        # A pull strong enough to overshoot makes the coefficients cancel, and such training has diverged.
        return 1 / total if total > 0 else math.nan

    def receive(self, server: Server, reply: Reply) -> None:
        state = server.state
        state["steps"] = state.get("steps", 0) + reply.weight * gradient_total(reply.steps, server.momentum)
        state["weight"] = state.get("weight", 0) + reply.weight

    def update(self, server: Server, delta: Tensor) -> Tensor:
        return delta * float(server.state.pop("steps") / server.state.pop("weight"))
