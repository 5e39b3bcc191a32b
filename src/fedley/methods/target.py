"""TARGET (Zhang et al., ICCV 2023): distillation on synthetic samples, with no real ones kept.

Between stages the server trains a generator against the frozen global model, and a fresh student against both:

    L_generator = ½·CE(teacher, chosen labels) + 10·(mismatch with batch norm's statistics)
                  − KL(teacher ‖ student) on the samples where the two agree

    L_client = CE(the current task's logits, y) + λ·KD_τ(the teacher's classes, on synthetic samples)

Departures: the generator is smaller, makes fewer samples and is not meta-learnt; nothing is augmented, so the teacher's
logits travel with the samples in place of the teacher; the samples cover all classes reached, even a client's current
ones; and the cross-entropy takes in any class that another part replays.
"""

import torch
from pydantic import Field
from torch import Tensor

from fedley.methods.shared.inversion import LATENT
from fedley.methods.shared.losses import local_cross_entropy
from fedley.methods.shared.synthesis import InversionPart, Latent
from fedley.parts.client import Client
from fedley.parts.server import Server
from fedley.training.network import Outputs
from fedley.training.samples import Batch

STATISTICS_WEIGHT, LATENT_LR = 10.0, 0.01


class TargetPart(InversionPart):
    """Distils the last stage's model on samples inverted from it."""

    name = "target"

    weight: float = Field(25, ge=0, description="λ, the distillation's weight.")

    def assumptions(self) -> dict[str, str]:
        count = self.batches * self.batch_size
        return {"extra_uploads": f"Once a task, each client downloads {count:,} synthetic samples and their logits."}

    # On a client.

    def objective(self, client: Client, batch: Batch, outputs: Outputs) -> Tensor:
        return local_cross_entropy(client, outputs.logits, batch.labels)

    def penalty(self, client: Client, batch: Batch, outputs: Outputs) -> Tensor:
        if "inputs" not in client.inbox:
            return outputs.logits.new_zeros(())
        *_, distilled = self._distil(client)
        return self.weight * distilled

    def end_task(self, client: Client) -> None:
        client.state.clear()

    # On the server.

    def _latent(self, server: Server, labels: Tensor) -> Latent:
        noise = torch.randn(len(labels), LATENT).to(server.device).requires_grad_()
        return Latent(lambda: noise, noise, LATENT_LR)

    def _own_terms(self, server: Server, outputs: Outputs, labels: Tensor, gap: Tensor) -> Tensor:
        return STATISTICS_WEIGHT * gap
