"""Training a generator on samples that are in one place: Adam, and a moving average of the weights."""

import copy
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fedley.core.errors import Damaged, Refused
from fedley.core.files import check_format, replacing
from fedley.core.randomness import keyed_rng
from fedley.engine.tensor_files import load_groups, save_groups
from fedley.generator_training.plan import GeneratorPlan
from fedley.methods.generators.diffusion.network import SIZES, build_scheduler, denoising_loss
from fedley.methods.generators.pictures import centred
from fedley.training.hardware import seed_globals

STATE = "state.safetensors"
STATE_FORMAT = 1
LONGEST_GRADIENT = 1.0


class CentralTrainer:
    """The rate is constant after its warm-up, so a longer training passes through each shorter one."""

    stride = 1

    def __init__(self, plan: GeneratorPlan, unet: Any) -> None:
        self._plan, self._size = plan, SIZES[plan.settings.size]
        self._unet = unet.to(plan.device, memory_format=torch.channels_last).train()
        self._average = copy.deepcopy(self._unet).requires_grad_(False).eval()
        self._weights, self._averages = list(self._unet.parameters()), list(self._average.parameters())
        self._scheduler = build_scheduler()
        self._adam = torch.optim.Adam(self._weights, plan.lr, betas=(0.9, 0.99), foreach=plan.device.type != "mps")
        self.steps = 0
        if (plan.folder / STATE).exists():
            self._restore()

    def advance(self) -> float:
        plan, dataset = self._plan, self._plan.population.dataset
        key = plan.settings.seed, "generator", self.steps
        rows = np.sort(keyed_rng(*key, "batch").choice(plan.rows, plan.batch_size))
        seed_globals(plan.device, *key, "noise")
        pictures = centred(torch.tensor(dataset.train.inputs[rows], device=plan.device), dataset.info)
        labels = torch.tensor(dataset.train.labels[rows], device=plan.device)
        with torch.enable_grad(), torch.autocast(plan.device.type, torch.bfloat16, enabled=plan.bfloat16):
            loss = denoising_loss(self._unet, self._scheduler, pictures, labels)
        self._adam.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._weights, LONGEST_GRADIENT, foreach=plan.device.type != "mps")
        self.steps += 1
        self._adam.param_groups[0]["lr"] = plan.lr * min(1, self.steps / self._size.warm_up)
        self._adam.step()
        # Early on the average is short, or it would hold on to the random start.
        decay = min(self._size.decay, self.steps / (self.steps + 9))
        with torch.no_grad():
            torch._foreach_lerp_(self._averages, self._weights, 1 - decay)
        return loss.item()

    def save(self) -> Any:
        groups = {"weights": self._unet.state_dict(), "average": self._average.state_dict()}
        groups |= {f"adam.{at}": state for at, state in self._adam.state_dict()["state"].items()}
        with replacing(self._plan.folder / STATE, durable=True) as scratch:
            save_groups(scratch, groups, {"format": STATE_FORMAT, "steps": self.steps, "checksum": _checksum(groups)})
        return copy.deepcopy(self._average).to("cpu", memory_format=torch.contiguous_format)

    def _restore(self) -> None:
        path = self._plan.folder / STATE
        groups, header = load_groups(path)
        check_format(header.get("format"), STATE_FORMAT, path)
        # Release 0.1.0 kept no checksum.
        if "checksum" in header and header["checksum"] != _checksum(groups):
            raise Damaged(f"{path} has changed since it was saved. Restore it, or choose another --out.")
        try:
            self._unet.load_state_dict(groups["weights"])
            self._average.load_state_dict(groups["average"])
            states = {at: groups[f"adam.{at}"] for at in range(len(self._weights))}
            self._adam.load_state_dict(self._adam.state_dict() | {"state": states})
            self.steps = header["steps"]
        except (KeyError, RuntimeError):
            raise Refused(f"{path} is not this generator's. Restore it, or choose another --out.") from None


def _checksum(groups: Mapping[str, Mapping[str, torch.Tensor]]) -> int:
    value = 0
    for group in sorted(groups):
        for name in sorted(groups[group]):
            value = zlib.crc32(groups[group][name].cpu().contiguous().numpy().data, value)
    return value
