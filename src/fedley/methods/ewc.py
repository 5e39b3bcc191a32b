"""Elastic weight consolidation (Kirkpatrick et al., 2017), on each client.

    L = loss + (λ/2)·Σ_i F_i·(θ_i − θ*_i)²

θ* is the global model as the client's last task ended, and F the mean of its samples' squared gradients there.

Departures: F takes the true labels and a limited number of samples, and is capped; and a client keeps one F, the
mean of its tasks' weighted by their classes, where the paper keeps a penalty for each task.
"""

from pydantic import Field
from torch import Tensor

from fedley.methods.shared.gradient_norms import summed_squared_gradients
from fedley.parts.client import Client
from fedley.parts.part import Part


class EWC(Part):
    """Holds back the weights that mattered to earlier tasks."""

    against_forgetting = True
    needs_sample_losses = True

    weight: float = Field(1000, ge=0, description="λ, the penalty's weight; 0 is FedAvg.")
    cap: float = Field(1e-4, gt=0, description="The largest Fisher value, for stability.")
    samples: int = Field(200, ge=1, description="The most samples that estimate those values.")

    def gradients(self, client: Client, gradient: Tensor) -> None:
        state = client.state
        if "fisher" in state:
            gradient.addcmul_(state["fisher"], client.model.parameters - state["anchor"], value=self.weight)

    def end_task(self, client: Client) -> None:
        state = client.state
        state["classes"] = state.get("classes", 0) + len(client.classes)
        share = len(client.classes) / state["classes"]
        state["fisher"] = share * self._fisher(client) + (1 - share) * state.get("fisher", 0)
        state["anchor"] = client.model.parameters

    def _fisher(self, client: Client) -> Tensor:
        model, samples = client.model, client.samples[client.rng().permutation(len(client.samples))[: self.samples]]
        # Of single samples: the square of a batch's mean gradient would shrink with the batch.
        return summed_squared_gradients(model, samples, client.loss_of).div_(len(samples)).clamp_(max=self.cap)
