"""Which samples a client takes at each local step. Every way of training takes the same batches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedley.core.settings import TrainingSettings
from fedley.training.augmentation import Moves
from fedley.training.samples import Batch, Indices, Samples
from fedley.training.user_functions import BUILT_IN, UserFunctions


@dataclass(frozen=True)
class Minibatches:
    samples: Samples
    #: Positions in `samples`, step after step, and how many each step takes.
    order: Indices
    sizes: list[int]
    #: How each image in `order` is augmented.
    moves: Moves | None = None
    #: The user's own augmentation. It draws from the global generators, which are seeded for each client.
    augment: Callable[..., Any] | None = None

    def __iter__(self) -> Iterator[Batch]:
        """Inputs are prepared for many steps at once, which spares a GPU a transfer each step."""
        source = self.samples.source
        steps_at_once = max(1, source.chunk // self.sizes[0])
        done = 0
        for first in range(0, len(self.sizes), steps_at_once):
            sizes = self.sizes[first : first + steps_at_once]
            span = slice(done, done + sum(sizes))
            order, moves = self.order[span], self.moves
            chunk = self.samples.batch(order) if moves is None else source.moved(self.samples, order, moves[span])
            done, start = span.stop, 0
            for size in sizes:
                yield self._augmented(chunk[start : start + size])
                start += size

    def _augmented(self, batch: Batch) -> Batch:
        if self.augment is None:
            return batch
        if not self.samples.source.target.per_pixel:
            return replace(batch, inputs=self.augment(batch.inputs))
        inputs, masks = self.augment(batch.inputs, batch.labels)
        return replace(batch, inputs=inputs, labels=masks)

    def cut_short(self, share: float) -> "Minibatches":
        """The first steps of these batches: at least one, and if there are several, not all."""
        sizes = self.sizes[: 1 + int(share * (len(self.sizes) - 1))]
        return replace(self, order=self.order[: sum(sizes)], sizes=sizes)


@dataclass(frozen=True)
class LocalConfig:
    """The settings of local training in one round."""

    lr: float
    batch_size: int
    epochs: int = 1
    local_steps: int | None = None
    bfloat16: bool = False
    optimizer: str = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip_norm: float | None = None
    augment: str = "none"
    full_batches: bool = False
    user_functions: UserFunctions = BUILT_IN

    @classmethod
    def for_round(
        cls, settings: TrainingSettings, round: int = 1, functions: UserFunctions = BUILT_IN
    ) -> "LocalConfig":
        done = max(0, round - 1) % settings.rounds
        lr = settings.lr * settings.lr_decay**done
        if settings.lr_schedule == "cosine":
            lr *= (1 + math.cos(math.pi * done / settings.rounds)) / 2
        same = cls.__dataclass_fields__.keys() - {"lr", "bfloat16", "user_functions"}
        shared = {name: getattr(settings, name) for name in same}
        return cls(lr=lr, bfloat16=settings.precision == "bfloat16", user_functions=functions, **shared)

    @property
    def is_adam(self) -> bool:
        return self.optimizer in ("adam", "adamw")

    @property
    def is_bare(self) -> bool:
        """Whether a step is the gradient times the rate, so that a fast path need not store the gradient."""
        return self.optimizer == "sgd" and not (self.momentum or self.weight_decay) and self.clip_norm is None

    def draw(self, samples: Samples, rng: np.random.Generator, batch_norm: bool, once: bool = False) -> Minibatches:
        """Shuffled passes that drop nothing. Under batch norm, a last lone sample joins the batch before it.

        A pass takes several crops of a picture with a mask, unless each sample is to count only `once`.
        """
        epoch = np.arange(len(samples)).repeat(1 if once else samples.source.visits(samples.rows))
        full, rest = divmod(len(epoch), self.batch_size)
        one_pass = [self.batch_size] * full + [rest] * (rest > 0)
        if batch_norm and full and rest == 1:
            one_pass[-2:] = [self.batch_size + 1]
        passes = math.ceil(self.local_steps / len(one_pass)) if self.local_steps else self.epochs
        sizes = (one_pass * passes)[: self.local_steps]
        if self.full_batches and self.local_steps:
            sizes = [self.batch_size] * self.local_steps
            passes = math.ceil(sum(sizes) / len(epoch))
        order = np.concatenate([rng.permutation(epoch) for _ in range(passes)])[: sum(sizes)]
        moves = samples.source.draw_moves(rng, samples.rows[order], self.augment)
        return Minibatches(samples, order, sizes, moves, self.user_functions.augment)

    def workload(self, sizes: Indices) -> Indices:
        """About how many samples clients of these sizes train on in a round."""
        if self.full_batches and self.local_steps:
            return np.full_like(sizes, self.batch_size * self.local_steps)
        return np.minimum(sizes, self.batch_size) * self.local_steps if self.local_steps else sizes * self.epochs
