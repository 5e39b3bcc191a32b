"""MFCL (Babakniya et al., NeurIPS 2023): clients replay a generator that the server trains without data.

Between stages the server trains the generator further, against the frozen global model (the teacher), with logits z:

    L_generator = CE(z/1000, argmax z) + (1 − H) + 50·BN + 0.001·MSE(image, blurred image)

H is the entropy of the batch's mean prediction over ln(classes), and BN the mean KL(stored ‖ batch statistics).
Clients draw fresh samples at every step, and the teacher labels them. With features f, and the teacher's head h:

    L_client = CE(the current task's logits; real) + a·CE(all logits; real and synthetic, with f detached)
               + b·MSE(h(f), h(the teacher's f)) on both

The first stage uses plain cross-entropy.

Departures: the generator is smaller; updates are weighted by size; only pictures are blurred, with no padding; the
first cross-entropy takes in any class that another part replays; and the teacher's classes are all those reached, even
a client's current ones.
"""

import math

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from fedley.methods.shared.inversion import LATENT, build_generator, require_invertible, statistics_gaps
from fedley.methods.shared.losses import local_cross_entropy
from fedley.methods.shared.once import downloaded
from fedley.methods.shared.requirements import classifier
from fedley.methods.shared.teachers import TeacherPart
from fedley.parts.client import Client
from fedley.parts.context import Context
from fedley.parts.server import Server
from fedley.parts.state import Message
from fedley.training.network import Network, Outputs
from fedley.training.samples import Batch

LABEL_TEMPERATURE, STATISTICS_WEIGHT, BLUR_WEIGHT = 1000, 50, 0.001
GENERATOR_LR = 0.001


def imbalance(logits: Tensor) -> Tensor:
    """1 − H: 0 if the batch's mean prediction is uniform, or if there is one class."""
    if (classes := logits.shape[1]) == 1:
        return logits.new_zeros(())
    log_mean = logits.log_softmax(1).logsumexp(0) - math.log(len(logits))
    return 1 + (log_mean.exp() * log_mean).sum() / math.log(classes)


def divergence(mean: Tensor, variance: Tensor, stored_mean: Tensor, stored_variance: Tensor) -> Tensor:
    """KL(stored ‖ batch) between Gaussians, averaged over channels."""
    variance, stored_variance = variance + 1e-8, stored_variance + 1e-8
    spread = (stored_variance + (stored_mean - mean).square()) / variance
    return ((variance / stored_variance).log() + spread - 1).mean() / 2


def roughness(pictures: Tensor) -> Tensor:
    """The mean squared change that a 5×5 Gaussian blur makes."""

    def blur(side: int) -> Tensor:
        places = torch.arange(side, device=pictures.device)
        apart = (places[:, None] - places).abs()
        weights = (-(apart / 2).square()).exp() * (apart <= 2)
        return weights / weights.sum(1, keepdim=True)

    height, width = pictures.shape[2:]
    return mse_loss(pictures, blur(height) @ pictures @ blur(width).T)


def generator_loss(teacher: Network, classes: Tensor, inputs: Tensor) -> Tensor:
    with statistics_gaps(teacher, divergence) as gaps:
        logits = teacher(inputs).logits[:, classes]
    loss = cross_entropy(logits / LABEL_TEMPERATURE, logits.argmax(1)) + imbalance(logits)
    loss = loss + STATISTICS_WEIGHT * torch.stack(gaps).mean()
    return loss + BLUR_WEIGHT * roughness(inputs) if inputs.dim() == 4 else loss


class MFCL(TeacherPart):
    """Replays a generator that the server inverts from the last stage's model."""

    needs_whole_model = True
    needs_class_tasks = True

    head_weight: float = Field(1, ge=0, description="a, the weight of the head's own loss.")
    feature_weight: float = Field(0.1, ge=0, description="b, the weight of distilling features.")
    batch_size: int = Field(128, ge=2, description="The synthetic samples in a step.")
    steps: int = Field(100, ge=1, description="The generator's steps between stages.")

    def assumptions(self) -> dict[str, str]:
        return {"extra_uploads": "Once a task, each client downloads a generator and the last stage's model."}

    # On a client.

    def prepare(self, client: Client) -> None:
        if "generator" in client.inbox:
            client.scratch.update(
                generator=_generator(client, downloaded(client, "generator")).eval(),
                teacher=client.frozen(downloaded(client, "teacher")),
                classes=torch.as_tensor(downloaded(client, "taught"), device=client.device),
                rng=client.rng("noise"),
                statistics=client.model.weights().buffers.clone(),
            )

    def objective(self, client: Client, batch: Batch, outputs: Outputs) -> Tensor:
        if "generator" not in client.scratch:
            return cross_entropy(outputs.logits, batch.labels)
        teacher, classes, real = client.scratch["teacher"], client.scratch["classes"], len(batch)
        noise = client.scratch["rng"].standard_normal((self.batch_size, LATENT), np.float32)
        with torch.no_grad():
            made = client.scratch["generator"](client.samples.source.on_device(noise))
            inputs = torch.cat([batch.inputs, made])
            taught = teacher(inputs).logits[:, classes]
        labels = torch.cat([batch.labels, classes[taught[real:].argmax(1)]])
        joint = self._together(client, inputs)
        with client.model.aligned(), teacher.aligned():
            head_only = client.model.mask(classifier(client.model, self.name)(joint.features.detach()).float())
            through_old_head = classifier(teacher, self.name)(joint.features)[:, classes].float()
        return (
            local_cross_entropy(client, joint.logits[:real], batch.labels)
            + self.head_weight * cross_entropy(head_only, labels)
            + self.feature_weight * mse_loss(through_old_head, taught)
        )

    def _together(self, client: Client, inputs: Tensor) -> Outputs:
        """Batch norm must see both kinds at once, so the trainer's pass over the real ones alone is undone."""
        statistics = client.model.weights().buffers
        statistics.copy_(client.scratch["statistics"])
        outputs = client.model(inputs)
        client.scratch["statistics"].copy_(statistics)
        return outputs

    def end_task(self, client: Client) -> None:
        client.state.clear()

    # On the server.

    def check(self, server: Server) -> None:
        require_invertible(server, self.name)
        classifier(server.model, self.name)

    def begin_stage(self, server: Server) -> None:
        if "teacher" not in server.state:
            return
        teacher = Network(server.model.spec, server.device)
        teacher.restore(server.state["teacher"])
        classes = torch.tensor(server.state["taught"], device=server.device)
        generator = _generator(server, server.state.get("generator"))
        optimiser = torch.optim.Adam(generator.parameters(), GENERATOR_LR)
        with torch.enable_grad():
            for _ in range(self.steps):
                inputs = generator(torch.randn(self.batch_size, LATENT).to(server.device))
                optimiser.zero_grad()
                generator_loss(teacher, classes, inputs).backward(inputs=list(generator.parameters()))
                optimiser.step()
        server.state["generator"] = torch.cat([tensor.flatten() for tensor in _floats(generator)])

    def send(self, server: Server) -> Message:
        return server.state


def _generator(context: Context, values: Tensor | None) -> nn.Module:
    generator = build_generator(context.input_shape).to(context.device)
    if values is not None:
        tensors = _floats(generator)
        for tensor, piece in zip(tensors, values.split([each.numel() for each in tensors]), strict=True):
            tensor.copy_(piece.view_as(tensor))
    return generator


def _floats(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
