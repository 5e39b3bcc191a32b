"""FedAvgM (Hsu, Qi and Brown, 2019): momentum on the server.

v ← b·v + Δ        x ← x + η·v, or with Nesterov x ← x + η·(b·v + Δ)
"""

from pydantic import Field
from torch import Tensor

from fedley.parts.part import Part
from fedley.parts.server import Server


class FedAvgM(Part):
    """Applies the mean update with momentum on the server."""

    name = "fedavgm"

    momentum: float = Field(0.9, ge=0, lt=1, description="The server's momentum; 0 is FedAvg.")
    lr: float = Field(1.0, gt=0, description="The server's learning rate.")
    nesterov: bool = Field(False, description="Look a step ahead.")

    def update(self, server: Server, delta: Tensor) -> Tensor:
        velocity: Tensor = self.momentum * server.state.get("velocity", 0) + delta
        server.state["velocity"] = velocity
        return self.lr * (self.momentum * velocity + delta if self.nesterov else velocity)
