"""Logit adjustment (Menon et al., 2021): the cross-entropy of z_c + τ·ln π_c, with π the client's class prior."""

from abc import abstractmethod

import torch
from pydantic import Field
from torch import Tensor

from fedley.parts.client import Client
from fedley.parts.part import Part
from fedley.training.network import Outputs
from fedley.training.samples import Batch


class OffsetLogits(Part):
    """Cross-entropy on logits that are offset by class, in training only."""

    wraps_loss = needs_one_class = True

    def objective(self, client: Client, batch: Batch, outputs: Outputs) -> Tensor:
        if "offsets" not in client.scratch:
            # Synthetic and replayed samples count: they are part of the mix that is trained on.
            counts = torch.tensor(client.trained_on.counts(), dtype=torch.float32, device=client.device)
            client.scratch["offsets"] = self._offsets(counts)
        return client.loss_of(outputs.logits + client.scratch["offsets"], batch.labels)

    @abstractmethod
    def _offsets(self, counts: Tensor) -> Tensor: ...


class LogitAdjust(OffsetLogits):
    """Adds a client's log class prior to the logits in training."""

    tau: float = Field(1.0, ge=0, description="The adjustment's strength; 0 is FedAvg.")
    smoothing: float = Field(1.0, gt=0, description="Added to each class's count.")

    def _offsets(self, counts: Tensor) -> Tensor:
        return self.tau * (counts + self.smoothing).log().log_softmax(0)
