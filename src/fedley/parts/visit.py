"""One client's turn on a worker: its parts' hooks, and its training by the fastest path that suits it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

from torch import Tensor

from fedley.core.randomness import keyed_rng
from fedley.parts.client import Client
from fedley.parts.part import Part
from fedley.parts.scene import Moment, World
from fedley.parts.state import Values, total_size
from fedley.training import fused, lockstep, sgd
from fedley.training.hardware import matmul_precision, seed_globals
from fedley.training.lockstep import Lockstep
from fedley.training.network import Network
from fedley.training.samples import Samples
from fedley.training.schedule import Schedule

Kept = TypeVar("Kept")


@dataclass(frozen=True)
class Call:
    """What the engine hands a job for one client."""

    client: int
    #: By part: the client's stored state, and what is offered to this client alone.
    states: dict[str, Values] = field(default_factory=dict)
    offers: dict[str, Values] = field(default_factory=dict)


class Lane:
    """The clients that one job serves in turn."""

    def __init__(self, world: World, moment: Moment) -> None:
        self.world, self.moment = world, moment
        self._kept: dict[str, Any] = {}
        world.network.reach(moment.reached)

    def once(self, key: str, make: Callable[[], Kept]) -> Kept:
        if key not in self._kept:
            self._kept[key] = make()
        kept: Kept = self._kept[key]
        return kept

    def train_together(self, visits: list["Visit"]) -> Lockstep:
        """Train visits that `can_wait`. The list is sorted into the order of the result's clients."""
        world = self.world
        assert world.stack is not None
        visits.sort(key=lambda visit: -len(visit.schedules[0].sizes))
        schedules, pulls = [visit.schedules[0] for visit in visits], [visit.pull for visit in visits]
        with matmul_precision("medium" if world.plan.bfloat16 else "highest"):
            group = Lockstep(
                world.network, world.stack, self.moment.weights.parameters, schedules, world.plan.lr, pulls
            )
        for place, visit in enumerate(visits):
            visit.loss, visit.group = group.losses[place], (group, place)
        return group


class Visit:
    """A visit that holds the worker's network must end before another one touches it."""

    def __init__(self, lane: Lane, call: Call) -> None:
        self.lane, self.world, self.moment = lane, lane.world, lane.moment
        self.client = call.client
        stream = self.world.stream
        self.samples = self.world.train.samples(stream.rows(self.client, stream.orders[self.client, self.moment.stage]))
        self.schedules: list[Schedule] = []
        self.pull = 0.0
        self.loss: float | None = None
        #: The clients that it trained with, and its place among them.
        self.group: tuple[Lockstep, int] | None = None
        #: Whether its model is the one in the worker's network.
        self.holds_network = False
        self.synthetic_samples = 0
        self.notes: dict[str, float] = {}
        self._call = call
        self._views: dict[str, Client] = {}
        self._borrowed: list[Network] = []

    def seen_by(self, part: Part) -> Client:
        if part.name not in self._views:
            offered = self.moment.offers.get(part.name, {}) | self._call.offers.get(part.name, {})
            self._views[part.name] = Client(self, part, self._call.states.get(part.name, {}), offered)
        return self._views[part.name]

    def hooks(self, hook: str) -> list[Callable[..., Any]]:
        return [partial(getattr(part, hook), self.seen_by(part)) for part in self.world.method.using(hook)]

    def seed_globals(self, phase: str) -> None:
        moment = self.moment
        seed_globals(self.world.device, self.world.seed, moment.stage, moment.round, self.client, phase)

    def plan_training(self) -> None:
        """Run the hooks that come before training. If they leave no samples, there is nothing to train."""
        prepares, choosers, pulls = map(self.hooks, ("prepare", "data", "proximal"))
        if prepares or choosers or pulls:
            self.seed_globals(f"prepare {len(self.schedules)}")
        for prepare in prepares:
            prepare()
        samples = self.samples
        for choose in choosers:
            samples = choose(samples)
        self.pull = sum(pull() for pull in pulls)
        if len(samples):
            moment, world = self.moment, self.world
            rng = keyed_rng(world.seed, moment.stage, moment.round, self.client, "batches", len(self.schedules))
            self.schedules.append(world.plan.schedule(samples, rng, bool(world.network.batch_norms)))

    @property
    def can_wait(self) -> bool:
        """Whether it can train later, together with others."""
        stack = self.world.stack
        if stack is None or stack.trunk is not None or self.holds_network or self._borrowed:
            return False
        return len(self.schedules) == 1 and lockstep.suits(self.schedules[0])

    def train(self) -> None:
        if not self.schedules:
            return
        world, schedule, network = self.world, self.schedules[-1], self.model()
        pull = sgd.Pull(self.pull, self.moment.weights.parameters)
        self.seed_globals(f"train {len(self.schedules)}")
        if world.stack is None:
            objective = next(iter(self.hooks("objective")), None)
            hooks = sgd.StepHooks(objective, *map(self.hooks, ("penalty", "gradients", "after_step")))
            loss = sgd.train(network, schedule, world.plan, pull, hooks)
        else:
            with matmul_precision("medium" if world.plan.bfloat16 else "highest"):
                loss = fused.train(network, world.stack, schedule, world.plan, pull)
        self.loss = float(loss)

    @property
    def steps(self) -> int:
        return sum(len(schedule.sizes) for schedule in self.schedules)

    def model(self) -> Network:
        network = self.world.network
        if not self.holds_network:
            self.holds_network = True
            network.load(self.moment.weights)
            network.module.eval()
            if self.group:
                self.group[0].add_update(self.group[1], network.parameters)
        return network

    def logits(self, samples: Samples) -> Tensor:
        if self.group and not self.holds_network and len(samples) <= samples.source.chunk:
            return self.group[0].logits(self.group[1], samples)
        return self.model().logits(samples)

    @cached_property
    def received(self) -> Network:
        network = self._borrow()
        network.load(self.moment.weights)
        return network

    def frozen(self, snapshot: Tensor) -> Network:
        network = self._borrow()
        network.load(self.moment.weights)
        network.restore(snapshot)
        return network

    def changed_states(self) -> dict[str, Values]:
        return {name: view.state.export() for name, view in self._views.items() if view.state.changed()}

    def downloaded(self) -> int:
        """The bytes that it read from its inboxes."""
        return sum(total_size(view.inbox.downloaded) for view in self._views.values())

    @property
    def took_model(self) -> bool:
        return self.holds_network or "received" in vars(self)

    def close(self) -> None:
        self.world.spares.extend(self._borrowed)
        # Views point back here, and the cycle would keep their tensors until the next collection.
        self._views.clear()

    def _borrow(self) -> Network:
        world = self.world
        network = world.spares.pop() if world.spares else Network(world.blueprint, world.device)
        network.module.requires_grad_(False).eval()
        network.hidden = world.network.hidden
        self._borrowed.append(network)
        return network
