"""SCAFFOLD (Karimireddy et al., 2020), option II.

    local step   y ← y − η(g − c_k + c)
    afterwards   c_k⁺ = c_k − c + (x − y)/(τη)
    server       c ← c + Σ P_k (c_k⁺ − c_k)

Departures: updates and variates are weighted by size (P_k is a share of the whole population) where the paper
takes plain means, and variates restart at each stage, since the objective has changed. Under momentum or FedProx,
τ is FedNova's a, so that c_k⁺ is still a mean of gradients: under momentum, the steps alone would diverge.
"""

import torch
from torch import Tensor

from fedley.methods.fednova import gradient_total
from fedley.parts.client import Client
from fedley.parts.part import Part
from fedley.parts.server import Reply, Server
from fedley.parts.state import Message


class Scaffold(Part):
    """Corrects each local gradient for the client's drift, by control variates."""

    takes_means = needs_sgd = True

    def assumptions(self) -> dict[str, str]:
        return {"extra_uploads": "A control variate the size of the model travels each way in every round."}

    def begin_stage(self, server: Server) -> None:
        server.state["variate"] = torch.zeros_like(server.model.shared(server.model.parameters))

    def send(self, server: Server) -> Message:
        return server.state

    def correction(self, client: Client) -> Tensor:
        return torch.sub(client.inbox["variate"], client.state.get("variate", 0))

    def report(self, client: Client) -> Message:
        scale = client.lr * gradient_total(client.steps, client.momentum, client.lr * client.pull)
        mean_step = client.model.shared(client.received.parameters - client.model.parameters).div_(scale)
        change = mean_step.sub_(client.inbox["variate"])
        client.state["variate"] = client.state["variate"].add_(change) if "variate" in client.state else change
        return {"change": change}

    def receive(self, server: Server, reply: Reply) -> None:
        # Viewed, so that a real site's message of another size fails and is not broadcast.
        variate = server.state["variate"]
        variate.add_(reply.message["change"].view_as(variate), alpha=reply.size / server.sizes.sum())

    def end_task(self, client: Client) -> None:
        client.state.clear()
