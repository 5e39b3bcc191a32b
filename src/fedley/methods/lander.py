"""LANDER (Tran et al., CVPR 2024): distillation on synthetic samples, with features held near an anchor for each class.

A linear layer, trained and averaged beside the model, maps features to a, in the space of the anchors t:

    Bound = max(0, MSE(a, t_y) − r), with the MSE over the whole batch
    first stage: CE + 5·Bound
    later:       w_new·(CE(the current task's logits) + 5·Bound) on real samples
                 + w_old·(KD_τ + MSE(a, the teacher's a)) on synthetic ones

    w_new = 0.2·(1 + 1/κ)/δ     w_old = 0.4·κ·δ     κ = log₂(n/2 + 1)     δ = √(o/n)

for the teacher's o classes and the n reached. The server's generator (shared/synthesis.py) takes each sample's anchor
through a layer that is drawn anew for each batch. Its own terms are the mismatch in batch norm and 5·Bound.

Departures: the anchors are random unless the user brings text embeddings, which are then centred and scaled; the linear
layer takes plain SGD steps at the run's rate; updates are weighted by size; the cross-entropy takes in any class that
another part replays; the generator is smaller and makes fewer samples, with no warm-up, augmentation or learnt
normalisation, and its student matches only logits; the teacher's outputs travel with the samples in place of the
teacher; and a stage ends on its last model, not on that of its lowest loss.
"""

import math
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, mse_loss

from fedley.core.errors import Refused
from fedley.core.hub_models import files_digest
from fedley.methods.generators.provenance import require_unchanged
from fedley.methods.shared.anchors import SPREAD, random_anchors, read_anchors
from fedley.methods.shared.inversion import LATENT
from fedley.methods.shared.losses import local_cross_entropy
from fedley.methods.shared.once import downloaded
from fedley.methods.shared.requirements import classifier
from fedley.methods.shared.synthesis import GENERATOR_LR, InversionPart, Latent
from fedley.parts.client import Client
from fedley.parts.server import Reply, Server
from fedley.parts.state import Message
from fedley.training.alignment import aligned
from fedley.training.network import Outputs
from fedley.training.samples import Batch


def task_weights(old: int, reached: int) -> tuple[float, float]:
    """The weights w_new and w_old, before their factors of 0.2 and 0.4."""
    kappa, delta = math.log2(reached / 2 + 1), math.sqrt(old / reached)
    return (1 + 1 / kappa) / delta, kappa * delta


def bound(mapped: Tensor, anchors: Tensor, radius: float) -> Tensor:
    return (mse_loss(mapped, anchors) - radius).relu()


def mapped(features: Tensor, mapping: Tensor) -> Tensor:
    """The features in the anchors' space. The mapping's last column is its bias."""
    return linear(features, mapping[:, :-1], aligned(mapping[:, -1])).float()


class LANDER(InversionPart):
    """Holds features near class anchors, and distils on samples made from those."""

    needs_class_tasks = True

    anchors: str = Field("", description="A JSON file of embeddings by class name; random if unset.")
    digest: str = Field("", description="The file's digest, filled in so that a run notices a change.")
    radius: float = Field(0.015, ge=0, description="r, the mean squared distance that costs nothing.")
    bound_weight: float = Field(5, ge=0, description="The weight of the distance beyond that.")
    new_weight: float = Field(0.2, ge=0, description="Scales the current task's weight.")
    old_weight: float = Field(0.4, ge=0, description="Scales the distillation's weight.")
    steps: int = Field(40, ge=1, description="The generator's and student's steps for each batch.")

    @model_validator(mode="before")
    @classmethod
    def _pin(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and values.get("anchors")):
            return values
        path = Path(str(values["anchors"])).expanduser().absolute()
        try:
            digest = files_digest([path])
        except OSError as error:
            raise Refused(f"Cannot read {path}: {error.strerror}. Check lander.anchors.") from None
        require_unchanged(values, digest, f"{path} has", "lander")
        return values | {"anchors": str(path), "digest": digest}

    def assumptions(self) -> dict[str, str]:
        sent = (
            "A linear layer travels with the model. Each client downloads the classes' anchors once, and "
            f"{self.batches * self.batch_size:,} synthetic samples with the teacher's outputs once a task."
        )
        if not self.anchors:
            return {"extra_uploads": f"{sent} The anchors are random vectors, in place of the paper's text embeddings."}
        return {"extra_uploads": sent, "pretrained": f"The anchors are the embeddings in {Path(self.anchors).name}."}

    # On a client.

    def prepare(self, client: Client) -> None:
        super().prepare(client)
        client.scratch["mapping"] = client.inbox["mapping"]

    def objective(self, client: Client, batch: Batch, outputs: Outputs) -> Tensor:
        mapping = client.scratch["mapping"].detach().requires_grad_()
        anchors = downloaded(client, "anchors")[batch.labels]
        anchored = self.bound_weight * bound(mapped(outputs.features, mapping), anchors, self.radius)
        if "inputs" in client.inbox:
            chosen, synthetic, distilled = self._distil(client)
            new, old = task_weights(len(client.state["classes"]), len(client.reached))
            new, old = self.new_weight * new, self.old_weight * old
            matched = mse_loss(mapped(synthetic.features, mapping), downloaded(client, "mapped")[chosen])
            anchored = new * anchored + old * matched
            loss = new * local_cross_entropy(client, outputs.logits, batch.labels) + old * distilled
        else:
            loss = cross_entropy(outputs.logits, batch.labels)
        # The trainer moves only the model's own parameters.
        (gradient,) = torch.autograd.grad(anchored, mapping, retain_graph=True)
        client.scratch["mapping"] = mapping.detach() - client.lr * gradient
        return loss + anchored

    def report(self, client: Client) -> Message:
        return {"mapping": client.scratch["mapping"]}

    def end_task(self, client: Client) -> None:
        for key in client.state.keys() - {"anchors"}:
            del client.state[key]

    # On the server.

    def check(self, server: Server) -> None:
        super().check(server)
        classifier(server.model, self.name)
        self._anchors(server)

    def begin_stage(self, server: Server) -> None:
        state = server.state
        if "anchors" not in state:
            state["anchors"], features = self._anchors(server), classifier(server.model, self.name).in_features
            # As nn.Linear starts.
            state["mapping"] = (2 * torch.rand(state["anchors"].shape[1], features + 1) - 1) / math.sqrt(features)
        super().begin_stage(server)
        if "inputs" in state:
            found = [server.model(inputs).features for inputs in state["inputs"].split(self.batch_size)]
            state["mapped"] = mapped(torch.cat(found), state["mapping"])

    def receive(self, server: Server, reply: Reply) -> None:
        mapping = reply.message["mapping"].view_as(own := server.state["mapping"]).to(own)
        server.state["sum"] = server.state.get("sum", 0) + reply.weight * mapping
        server.state["weight"] = server.state.get("weight", 0) + reply.weight

    def end_round(self, server: Server) -> None:
        server.state["mapping"] = server.state.pop("sum") / server.state.pop("weight")

    def _anchors(self, server: Server) -> Tensor:
        if self.anchors:
            return torch.from_numpy(read_anchors(Path(self.anchors), server.info.classes))
        return torch.from_numpy(random_anchors(len(server.info.classes), server.seed("anchors")))

    def _latent(self, server: Server, labels: Tensor) -> Latent:
        # The labels go round the classes. Each turn has a layer of its own, or a class's samples would be equal.
        anchors = server.state["anchors"][labels[: len(server.state["classes"])]] / SPREAD
        layers = torch.randn(math.ceil(len(labels) / len(anchors)), anchors.shape[1], LATENT)
        layers = layers.to(server.device).requires_grad_()
        return Latent(lambda: (anchors @ layers).flatten(0, 1)[: len(labels)], layers, GENERATOR_LR)

    def _own_terms(self, server: Server, outputs: Outputs, labels: Tensor, gap: Tensor) -> Tensor:
        found = mapped(outputs.features, server.state["mapping"])
        return gap + self.bound_weight * bound(found, server.state["anchors"][labels], self.radius)
