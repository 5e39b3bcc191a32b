"""What a part's hooks can see on either side."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from fedley.core.randomness import Key, keyed_rng, keyed_seed
from fedley.simulation.training_data import TrainingData
from fedley.training.batches import LocalConfig
from fedley.training.samples import Indices, Standardiser

#: By PART.NAME, what parts have timed.
Seconds = dict[str, float]


class Context:
    """What a part's hooks can see on either side."""

    def __init__(
        self, data: TrainingData, name: str, round: int, stage: int, reached: Indices, who: Key, seconds: Seconds
    ) -> None:
        self._data, self._settings, self._name, self._who, self._seconds = data, data.settings, name, who, seconds
        #: The round, from 1 and across stages, and the stage, from 0.
        self.round, self.stage = round, stage
        #: The classes that any client has come to.
        self.reached = reached
        self.info, self.device, self.run_seed = data.info, data.device, data.settings.seed
        self.optimizer, self.momentum = data.settings.optimizer, data.settings.momentum
        self.batch_size, self.epochs = data.settings.batch_size, data.settings.epochs

    @property
    def standardise(self) -> Standardiser:
        return self._data.train.standardise

    @property
    def takes(self) -> str:
        """What the model is called on: values, tokens or graphs."""
        return self._data.takes

    @property
    def target(self) -> str:
        """The name of the run's target, such as multiclass."""
        return self.info.target.name

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.info.preprocessor.input_shape

    @property
    def task_of_class(self) -> Indices:
        """Each class's task, or 0 where tasks are domains. Its length is the number of classes."""
        return self._data.stream.task_of_class

    @property
    def sites(self) -> tuple[str, ...] | None:
        """The clients' names, if they are real sites and were not dealt their samples."""
        return self._data.stream.sites

    @property
    def stages(self) -> int:
        """How many stages the run has."""
        return self._data.stream.stages

    @property
    def lr(self) -> float:
        """This round's local learning rate."""
        return LocalConfig.for_round(self._settings, self.round).lr

    @property
    def local_steps(self) -> int | None:
        """The steps that a client takes in a round, or None if it goes by `epochs`."""
        return self._settings.local_steps

    @property
    def augments(self) -> bool:
        """Whether a step's inputs are augmented, and so differ from the stored samples."""
        return self._settings.augment != "none" or self._data.functions.augment is not None

    @property
    def memory(self) -> int:
        """The real samples that a client may keep."""
        return self._settings.memory

    def loss_of(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The run's own mean loss, given `batch.labels` or `samples.targets()`."""
        return self._data.loss(logits, labels)

    def rng(self, *purpose: Key) -> np.random.Generator:
        """A generator that follows from the seed, round, side, part and `purpose` alone."""
        return keyed_rng(self.run_seed, self.stage, self.round, self._who, self._name, *purpose)

    def seed(self, *purpose: Key) -> int:
        """A seed that is the same in every round and on every side, for what all must draw alike."""
        return keyed_seed(self.run_seed, self._name, *purpose)

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Add the time that a block takes to the summary's `part_seconds`."""
        began = time.perf_counter()
        yield
        key = f"{self._name}.{name}"
        self._seconds[key] = self._seconds.get(key, 0.0) + time.perf_counter() - began
