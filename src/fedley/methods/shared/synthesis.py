"""Samples that the server inverts from the global model between stages, for clients to distil it on.

A generator is trained against the frozen model, and a fresh student against both:

    L_generator = ½·CE(teacher, chosen labels) − KL(teacher ‖ student) on the samples where the two agree
                  + the method's own terms
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedley.methods.shared.inversion import build_generator, require_invertible, statistics_gaps
from fedley.methods.shared.losses import distillation
from fedley.methods.shared.once import downloaded
from fedley.parts.client import Client
from fedley.parts.part import Part
from fedley.parts.server import Server
from fedley.parts.state import Message
from fedley.training.network import Network, Outputs
from fedley.training.optimiser import descend

LABEL_WEIGHT, GENERATOR_LR = 0.5, 0.002


class Latent(NamedTuple):
    """The generator's input for one batch."""

    make: Callable[[], Tensor]
    #: What `make` depends on, which is trained with the generator, and its rate.
    trained: Tensor
    lr: float


class InversionPart(Part):
    """A part that keeps no samples, and gives each client synthetic ones with the teacher's logits once a task."""

    against_forgetting = True
    needs_whole_model = True
    needs_one_class = True

    temperature: float = Field(2, gt=0, description="τ, the distillation's temperature.")
    batches: int = Field(16, ge=1, description="Synthetic batches made between stages.")
    batch_size: int = Field(64, ge=2, description="The synthetic samples in a batch.")
    steps: int = Field(10, ge=1, description="The generator's and student's steps for each batch.")

    def check(self, server: Server) -> None:
        require_invertible(server, self.name)

    def begin_stage(self, server: Server) -> None:
        if "classes" in server.state:
            with torch.enable_grad():
                server.state["inputs"], server.state["logits"] = self._synthesise(server)

    def send(self, server: Server) -> Message:
        return server.state

    def end_stage(self, server: Server) -> None:
        server.state.pop("inputs", None)
        server.state.pop("logits", None)
        server.state["classes"] = server.reached

    def prepare(self, client: Client) -> None:
        client.scratch["rng"] = client.rng("batches")

    def _distil(self, client: Client) -> tuple[Tensor, Outputs, Tensor]:
        """The places of a batch of synthetic samples, the client's outputs on it, and KD_τ."""
        inputs, logits, classes = (downloaded(client, key) for key in ("inputs", "logits", "classes"))
        on_device = client.samples.source.on_device
        chosen = on_device(client.scratch["rng"].integers(len(inputs), size=max(2, client.batch_size)))
        outputs = client.model(inputs[chosen])
        return chosen, outputs, distillation(outputs.logits[:, on_device(classes)], logits[chosen], self.temperature)

    def _latent(self, server: Server, labels: Tensor) -> Latent:
        raise NotImplementedError

    def _own_terms(self, server: Server, outputs: Outputs, labels: Tensor, gap: Tensor) -> Tensor:
        """The method's terms of the generator's loss, from the teacher's outputs and the `gap` in batch norms."""
        raise NotImplementedError

    def _synthesise(self, server: Server) -> tuple[Tensor, Tensor]:
        classes, rng = torch.tensor(server.state["classes"], device=server.device), server.rng()
        generator = build_generator(server.input_shape).to(server.device)
        student = Network(server.model.spec, server.device)
        made: list[tuple[Tensor, Tensor]] = []
        for number in range(self.batches):
            places = torch.tensor((np.arange(self.batch_size) + number * self.batch_size) % len(classes))
            made.append(self._invert(server, generator, student, classes, places.to(server.device)))
            student.module.train()
            for inputs, logits in (made[place] for place in rng.integers(len(made), size=self.steps)):
                loss = distillation(student(inputs).logits[:, classes], logits, self.temperature)
                gradients = torch.autograd.grad(loss, student.trainable, materialize_grads=True)
                with torch.no_grad():
                    descend(student.trainable, gradients, server.lr * self.temperature**2)
            student.module.eval()
        return torch.cat([inputs for inputs, _ in made]), torch.cat([logits for _, logits in made])

    def _invert(
        self, server: Server, generator: nn.Module, student: Network, classes: Tensor, places: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The best batch that the generator finds for these places among `classes`, and the teacher's logits of it."""
        losses, tried, labels = [], [], classes[places]
        latent = self._latent(server, labels)
        optimiser = torch.optim.Adam(generator.parameters(), GENERATOR_LR, betas=(0.5, 0.999))
        optimiser.add_param_group({"params": [latent.trained], "lr": latent.lr})
        for _ in range(self.steps):
            inputs = generator(latent.make())
            with statistics_gaps(server.model) as gaps:
                outputs = server.model(inputs)
            taught, learnt = outputs.logits[:, classes], student(inputs).logits[:, classes]
            agreed = (learnt.argmax(1) == taught.argmax(1)).float()
            loss = LABEL_WEIGHT * cross_entropy(taught, places)
            loss = loss + self._own_terms(server, outputs, labels, torch.stack(gaps).sum())
            loss = loss - distillation(learnt, taught, 1, agreed)
            losses.append(loss.detach())
            tried.append((inputs.detach(), taught.detach()))
            optimiser.zero_grad()
            loss.backward(inputs=[latent.trained, *generator.parameters()])
            optimiser.step()
        return tried[int(torch.stack(losses).nan_to_num(torch.inf).argmin())]
