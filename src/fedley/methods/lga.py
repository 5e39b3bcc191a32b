"""LGA (Dong et al., TPAMI 2024): local-global anti-forgetting, which extends GLFC.

    h_i = (1 − σ(z_i,y_i))^(e/(e+1))        w_i = clamp(h_i / (the batch's mean h in i's task), ½, 5)
    L = mean_i w_i·Σ_c [ BCE(z_ic, onehot_ic) + BCE(z_ic, q_ic) ]

e counts the other tasks in which the client has had data, and w = 1 while there is none. q is GLFC's, and with no
teacher its term is left out. The proxy server scores the classifier on noisy copies of the prototypes' features,
and passes over a stage's first rounds.

Departures from the authors' code (JiahuaDong/LGA): GLFC's; each task is a group of its own, where that code lets a
group take in all earlier ones; e is the client's own count, not the federation's; the rate follows the run's schedule;
and the noise is Gaussian with a set share of each class's variance, where that code scales it by the squared variance
and a radius from the first task, and redraws what is too long.
"""

import torch
from pydantic import Field
from torch import Tensor

from fedley.methods.shared.losses import gradient_sizes, relative_to_group, sigmoid_loss
from fedley.methods.shared.once import cached_in_fit
from fedley.methods.shared.proxy import ProxyServerPart
from fedley.methods.shared.requirements import classifier
from fedley.methods.shared.teachers import hard_targets, taught_targets
from fedley.parts.client import Client
from fedley.parts.server import Server
from fedley.training.network import Outputs
from fedley.training.samples import Batch

LEAST_WEIGHT, MOST_WEIGHT = 0.5, 5.0
COPIES = 5


def lga_weights(logits: Tensor, labels: Tensor, tasks: Tensor, earlier: int) -> Tensor:
    softened = gradient_sizes(logits, labels) ** (earlier / (earlier + 1))
    return relative_to_group(softened, tasks).clamp_(LEAST_WEIGHT, MOST_WEIGHT)


def lga_loss(logits: Tensor, labels: Tensor, weights: Tensor | None, taught: Tensor | None) -> Tensor:
    hard = hard_targets(labels, logits.shape[1])
    if taught is None:
        return sigmoid_loss(logits, hard, weights)
    # BCE is linear in its target, so one term does for both.
    return 2 * sigmoid_loss(logits, hard.lerp_(taught, 0.5), weights)


class LGA(ProxyServerPart):
    """Extends GLFC by balancing gradients task by task."""

    warm_up: int = Field(6, ge=0, description="The first rounds, which the proxy ignores.")
    noise: float = Field(0.1, ge=0, description="The proxy's noise, relative to a class's variance.")

    # On a client.

    def objective(self, client: Client, batch: Batch, outputs: Outputs) -> Tensor:
        (targets, task_of_class, earlier), weights = cached_in_fit(client, self._targets_and_tasks), None
        if earlier:
            weights = lga_weights(outputs.logits, batch.labels, task_of_class[batch.labels], earlier)
        return lga_loss(outputs.logits, batch.labels, weights, None if targets is None else targets[batch.positions])

    def end_task(self, client: Client) -> None:
        super().end_task(client)
        client.state["tasks"] = self._other_tasks(client) + 1

    def _targets_and_tasks(self, client: Client) -> tuple[Tensor | None, Tensor, int]:
        task_of_class = torch.tensor(client.task_of_class, device=client.device)
        return taught_targets(client), task_of_class, self._other_tasks(client)

    def _other_tasks(self, client: Client) -> int:
        recurs = client.classes[0] in client.old_classes
        return int(client.state.get("tasks", 0)) - recurs

    # On the proxy server.

    def _accuracy(self, server: Server, features: Tensor, logits: Tensor, labels: Tensor) -> float:
        spread = torch.empty_like(features)
        for label in labels.unique():
            spread[labels == label] = features[labels == label].std(0, correction=0)
        # Every model of a stage meets the same draws.
        draws = torch.Generator().manual_seed(server.seed("noise", server.stage))
        noise = torch.randn(COPIES, *features.shape, generator=draws).to(features.device)
        copies = (features + self.noise**0.5 * spread * noise).flatten(0, 1)
        with server.model.aligned():
            logits = server.model.mask(classifier(server.model, self.name)(copies))
        return super()._accuracy(server, copies, logits, labels.repeat(COPIES))

    def _is_candidate(self, round_of_stage: int) -> bool:
        return round_of_stage > self.warm_up
