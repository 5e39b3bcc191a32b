"""What hooks run against: the run's fixed world, and the moment that it has come to."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedley.core.randomness import Key, keyed_rng, keyed_seed
from fedley.data.dataset import Dataset
from fedley.parts.method import Method
from fedley.parts.part import Part
from fedley.parts.state import Values
from fedley.streams.stream import RESERVE, Stream, rows_by_class
from fedley.training.blueprint import Blueprint
from fedley.training.compiler import native_library
from fedley.training.native import NativeTrainer, find_layout
from fedley.training.network import Network
from fedley.training.samples import Indices, Samples, Source, Standardiser
from fedley.training.schedule import LocalPlan
from fedley.training.stack import Stack, find_stack
from fedley.training.weights import Weights


@dataclass
class World:
    """All that stays the same throughout a run. Each worker gets it once, and builds its own tools from it."""

    seed: int
    dataset: Dataset
    stream: Stream
    blueprint: Blueprint
    method: Method
    plan: LocalPlan
    device: torch.device
    #: Whether the run is scored on half of the reserve, in place of the test set.
    validating: bool = False
    #: Whether the data is copied to the device.
    resident: bool = False
    #: The real samples that a client may keep.
    memory: int = 0

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return World, tuple(getattr(self, name) for name in self.__dataclass_fields__)

    def warm_up(self) -> None:
        """Build the tools now, so that a worker which cannot is found out before the first round."""
        _ = self.train, self.network, self.native

    @cached_property
    def train(self) -> Source:
        dataset = self.dataset
        standardise = Standardiser(dataset.mean, dataset.std, dataset.input_shape, self.device)
        return Source(dataset.train, standardise, len(dataset.classes), self.resident)

    @cached_property
    def scored(self) -> Samples:
        """What the run is scored on. No hook is given it."""
        if self.validating:
            return self.train.samples(self._reserve_halves[1])
        test = Source(self.dataset.test, self.train.standardise, self.train.classes, self.resident)
        return test.samples(np.arange(len(self.dataset.test)))

    @cached_property
    def proxy(self) -> Samples:
        whole = np.flatnonzero(self.stream.owners == RESERVE)
        return self.train.samples(self._reserve_halves[0] if self.validating else whole)

    @cached_property
    def network(self) -> Network:
        """The one network in which this process trains every client."""
        return Network(self.blueprint, self.device)

    @cached_property
    def stack(self) -> Stack | None:
        """Set if the method and the model allow the fast paths."""
        return find_stack(self.network) if self.method.plain_steps else None

    @cached_property
    def native(self) -> NativeTrainer | None:
        """Set if they also allow the fastest, and it could be compiled."""
        layout = self.stack and find_layout(self.network, self.stack, self.dataset.input_shape, self.plan)
        if layout and (library := native_library()):
            return NativeTrainer(library, self.network, layout, self.train)
        return None

    @cached_property
    def spares(self) -> list[Network]:
        """Idle networks for frozen copies, so that none is built for each client."""
        return []

    @cached_property
    def _reserve_halves(self) -> tuple[Indices, Indices]:
        rows = np.flatnonzero(self.stream.owners == RESERVE)
        by_class = [rows[places] for places in rows_by_class(self.stream.labels[rows], self.train.classes)]
        return np.concatenate([each[1::2] for each in by_class]), np.concatenate([each[::2] for each in by_class])


@dataclass(frozen=True)
class Moment:
    """What every job of one exchange shares."""

    round: int
    stage: int
    reached: Indices
    weights: Weights
    #: By part: what the server offers to clients.
    offers: dict[str, Values] = field(default_factory=dict)
    #: The server's state of the part that holds the role which the jobs call on.
    server_state: Values = field(default_factory=dict)


class Context:
    """What a part's hooks can see on either side."""

    def __init__(self, world: World, part: Part, round: int, stage: int, reached: Indices, who: Key) -> None:
        self._world, self._part, self._who = world, part, who
        #: The round, from 1 and across stages, and the stage, from 0.
        self.round, self.stage = round, stage
        #: The classes that any client has come to.
        self.reached = reached

    @property
    def device(self) -> torch.device:
        return self._world.device

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._world.dataset.input_shape

    @property
    def task_of_class(self) -> Indices:
        """Each class's task. Its length is the number of classes."""
        return self._world.stream.task_of_class

    @property
    def stages(self) -> int:
        """How many stages the run has."""
        return int(self._world.stream.orders.shape[1])

    @property
    def lr(self) -> float:
        return self._world.plan.lr

    @property
    def batch_size(self) -> int:
        return self._world.plan.batch_size

    @property
    def epochs(self) -> int:
        return self._world.plan.epochs

    @property
    def memory(self) -> int:
        """The real samples that a client may keep."""
        return self._world.memory

    def loss_of(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The data's own mean loss."""
        return cross_entropy(logits, labels)

    def rng(self, *purpose: Key) -> np.random.Generator:
        """A generator that follows from the seed, round, side, part and `purpose` alone."""
        return keyed_rng(self._world.seed, self.stage, self.round, self._who, self._part.name, *purpose)

    def seed(self, *purpose: Key) -> int:
        """A seed that is the same in every round and on every side, for what all must draw alike."""
        return keyed_seed(self._world.seed, self._part.name, *purpose)

    def _proxy(self) -> Samples:
        proxy = self._world.proxy
        return proxy if len(self.reached) == len(self.task_of_class) else proxy[np.isin(proxy.labels, self.reached)]
