"""Training a generator by FedAvg over a stream's clients, as the engine trains any other model.

Each client that is asked takes `local_steps` with a fresh Adam, and `steps` counts those of all rounds. There is no
moving average.
"""

import copy
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fedley.core.display import Display
from fedley.engine.checkpoint import Checkpoints
from fedley.engine.federation import Federation
from fedley.executors.pool import Pool
from fedley.generator_training.plan import GeneratorPlan
from fedley.methods.generators.diffusion.network import build_scheduler, denoising_loss
from fedley.methods.generators.pictures import centred
from fedley.parts.client import Client
from fedley.parts.part import Part
from fedley.records.run import CHECKPOINT
from fedley.runs.planning import make_plan
from fedley.runs.request import read_request
from fedley.training.network import Outputs
from fedley.training.samples import Batch


class Carrier(nn.Module):
    """A U-Net in the guise of a classifier, which is what the engine carries. Its logits mean nothing."""

    def __init__(self, unet: Any, classes: int) -> None:
        super().__init__()
        self.unet, self.scheduler, self.classes = unet, build_scheduler(), classes

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = inputs.new_zeros(len(inputs), self.classes) * self.unet.conv_out.bias[0]
        return logits


class Denoising(Part):
    def objective(self, client: Client, batch: Batch, outputs: Outputs) -> Tensor:
        carrier, raw = client.model.module, client.standardise.undo(batch.inputs, client.samples.source.dtype)
        return denoising_loss(carrier.unet, carrier.scheduler, centred(raw, client.info), batch.labels)


class FederatedTrainer:
    def __init__(self, plan: GeneratorPlan, unet: Any, pool: Pool, display: Display) -> None:
        settings = plan.settings
        values = {
            "model": lambda input_shape, outputs: Carrier(unet, outputs),
            "method": Denoising(),
            "optimizer": "adam",
            "lr": plan.lr,
            "batch_size": plan.batch_size,
            "precision": "bfloat16" if plan.bfloat16 else "float32",
            **settings.model_dump(include={"seed", "local_steps", "participation", "device"}),
        }
        request = read_request(values)
        run = make_plan(request, replace(plan.population, settings=request.settings))
        self._federation = Federation(run, pool, plan.folder)
        self._checkpoints = Checkpoints(plan.folder / CHECKPOINT)
        self._history = self._checkpoints.restore(self._federation)
        self._checkpoints.sweep()
        pool.bind(run, display.warn)
        self.stride = settings.local_steps
        self.steps = self._federation.round * self.stride

    def advance(self) -> float:
        self._federation.round += 1
        self.steps += self.stride
        loss = self._federation.play_round()["loss"]
        return math.nan if loss is None else float(loss)

    def save(self) -> Any:
        self._checkpoints.save(self._federation, self._history)
        unet: Any = copy.deepcopy(self._federation.model.module.unet)
        # The engine's weights are views of one vector, which safetensors would refuse.
        for weight in unet.parameters():
            weight.data = weight.data.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return unet
