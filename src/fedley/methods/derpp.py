"""DER++ (Buzzega et al., 2020): replay of stored logits as well as labels.

    L = loss + a·MSE(z₁, stored logits) + b·loss(z₂, y₂)

z₁ and z₂ are the logits of two separate batches from the client's reservoir.

Departures: each sample is offered to the reservoir once, as its task ends, and with the global model's logits then,
where the paper stores them during training; and the MSE takes only the classes that had been reached by then.
"""

import torch
from pydantic import Field
from torch import Tensor

from fedley.methods.shared.memory import MemoryPart, remembered, reservoir
from fedley.parts.client import Client
from fedley.training.network import MASKED, Outputs
from fedley.training.samples import Batch


def logit_error(logits: Tensor, stored: Tensor) -> Tensor:
    known = stored != MASKED
    return torch.where(known, logits - stored, 0).square().sum() / known.sum()


class DERPP(MemoryPart):
    """Replays a reservoir of samples, with their labels and old logits."""

    needs_logits = True

    a: float = Field(0.1, ge=0, description="The weight of stored logits.")
    b: float = Field(0.5, ge=0, description="The weight of stored labels.")

    def prepare(self, client: Client) -> None:
        client.scratch.update(memory=remembered(client), rng=client.rng("batches"))

    def penalty(self, client: Client, batch: Batch, outputs: Outputs) -> Tensor:
        memory, size = client.scratch["memory"], client.batch_size
        if not len(memory):
            return outputs.logits.new_zeros(())
        past = memory.batch(client.scratch["rng"].integers(len(memory), size=2 * size))
        first, second = client.model(past.inputs).logits.split(size)
        error = logit_error(first, client.state["logits"][past.positions[:size]])
        return self.a * error + self.b * client.loss_of(second, past.labels[size:])

    def end_task(self, client: Client) -> None:
        staying, admitted = reservoir(client, client.rng("tickets"))
        state, logits = client.state, client.model.logits(admitted)
        state["logits"] = torch.cat([state["logits"][staying.tolist()], logits]) if "logits" in state else logits
