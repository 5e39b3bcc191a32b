"""Which samples a client takes at each local step. Every way of training follows the same schedule."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedley.core.settings import Settings
from fedley.training.samples import Batch, Indices, Samples


@dataclass(frozen=True)
class Schedule:
    samples: Samples
    #: Positions in `samples`, step after step, and how many each step takes.
    order: Indices
    sizes: list[int]

    def batches(self) -> Iterator[Batch]:
        """Inputs are prepared for many steps at once, which spares a GPU a transfer each step."""
        steps_at_once = max(1, self.samples.source.chunk // self.sizes[0])
        done = 0
        for first in range(0, len(self.sizes), steps_at_once):
            sizes = self.sizes[first : first + steps_at_once]
            chunk = self.samples.batch(self.order[done : done + sum(sizes)])
            done += len(chunk)
            start = 0
            for size in sizes:
                yield chunk[start : start + size]
                start += size


@dataclass(frozen=True)
class LocalPlan:
    """The settings of local training."""

    lr: float
    batch_size: int
    epochs: int = 1
    local_steps: int | None = None
    bfloat16: bool = False

    @classmethod
    def of(cls, settings: Settings) -> "LocalPlan":
        bfloat16 = settings.precision == "bfloat16"
        return cls(settings.lr, settings.batch_size, settings.epochs, settings.local_steps, bfloat16)

    def schedule(self, samples: Samples, rng: np.random.Generator, batch_norm: bool) -> Schedule:
        """Shuffled passes that drop nothing. Under batch norm, a last lone sample joins the batch before it."""
        full, rest = divmod(len(samples), self.batch_size)
        one_pass = [self.batch_size] * full + [rest] * (rest > 0)
        if batch_norm and full and rest == 1:
            one_pass[-2:] = [self.batch_size + 1]
        passes = math.ceil(self.local_steps / len(one_pass)) if self.local_steps else self.epochs
        sizes = (one_pass * passes)[: self.local_steps]
        order = np.concatenate([rng.permutation(len(samples)) for _ in range(passes)])
        return Schedule(samples, order[: sum(sizes)], sizes)

    def workload(self, sizes: Indices) -> Indices:
        """About how many samples clients of these sizes train on in a round."""
        return np.minimum(sizes, self.batch_size) * self.local_steps if self.local_steps else sizes * self.epochs
