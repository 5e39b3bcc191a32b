"""What workers run. A job takes global state and clients' states, returns new ones, and keeps nothing."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from fedley.parts.client import Update
from fedley.parts.scene import Moment, Seconds
from fedley.parts.state import Values, all_finite, packed, total_size
from fedley.parts.visit import Call, Lane, Visit
from fedley.parts.world import World
from fedley.training.native import Work
from fedley.training.weights import RunningMean, Weights, is_finite

_NEED_EACH_MODEL = ("prepare", "correction", "report", "upload", "weighting", "rescale", "combine")


@dataclass
class Outcome:
    """What came of one client's turn."""

    client: int
    loss: float | None
    steps: int
    samples_trained: int
    synthetic_samples: int
    bytes_down: int
    bytes_up: int
    #: On the simulated clock.
    duration: float
    notes: dict[str, float]
    seconds: Seconds
    fault: Literal["not finite", "late"] | None = None
    #: 0 if its upload is not accepted.
    weight: float = 0.0
    #: The square of its update's norm.
    squared_change: float = 0.0
    #: By part.
    messages: dict[str, Values] = field(default_factory=dict)
    states: dict[str, Values] = field(default_factory=dict)
    #: Only for a method that combines all updates at once.
    update: Weights | None = None


@torch.no_grad()
def train_clients(world: World, moment: Moment, calls: list[Call]) -> tuple[list[Outcome], RunningMean]:
    """Train a lane's clients, and average their updates unless the method needs each one."""
    lane, trained, outcomes = Lane(world, moment), RunningMean(), []
    if summed := _train_in_one_call(lane, calls):
        return summed
    for call in calls:
        visit = Visit(lane, call)
        visit.train()
        outcomes.append(_hand_in(visit, trained))
        visit.close()
    if trained.mean is not None:
        trained.mean.parameters.sub_(moment.weights.parameters)
    return outcomes, trained


def _train_in_one_call(lane: Lane, calls: list[Call]) -> tuple[list[Outcome], RunningMean] | None:
    """Where nothing looks at a client's own model, compiled code trains and sums the whole lane.

    Python then runs with warm caches, and no model is stored. None if the lane must go client by client after all.
    """
    world, weights = lane.world, lane.moment.weights
    watched = world.settings.deadline or world.conditions.rogue or any(map(world.method.using, _NEED_EACH_MODEL))
    if world.native is None or watched or len(calls) < 2:
        return None
    visits, work = [], []
    try:
        for call in calls:
            visits.append(visit := Visit(lane, call))
            planned = visit.plan_training()
            if planned is None or visit.took_model:
                return None
            work.append(Work(*planned, weight=len(visit.samples)))
        change, total = torch.zeros_like(weights.parameters), sum(each.weight for each in work)
        results = world.native.train_and_sum(weights.parameters, work, lane.plan, change)
        if not all(math.isfinite(loss + squared) for loss, squared in results):
            return None
        outcomes, model_bytes = [], weights.nbytes
        for visit, (loss, squared) in zip(visits, results, strict=True):
            visit.loss = loss
            outcomes.append(outcome := _sent(visit, {}, model_bytes, model_bytes, in_round=True))
            outcome.weight, outcome.squared_change = float(len(visit.samples)), squared
            outcome.states = visit.changed_states()
        return outcomes, RunningMean(Weights(change.div_(total), weights.buffers, weights.counters), total)
    finally:
        for visit in visits:
            visit.close()


def run_hook(world: World, shared: tuple[Moment, str, str, bool], calls: list[Call]) -> list[Outcome]:
    """Run one method of one part on a lane's clients. A deadline applies only within a round."""
    moment, name, hook, in_round = shared
    lane, part = Lane(world, moment), world.method.part(name)
    # Such a part's clients keep weights of their own, and the global ones never travel.
    model_bytes = 0 if part.personal and part.holds("round") else moment.weights.nbytes
    outcomes = []
    for call in calls:
        visit = Visit(lane, call)
        visit.seed_globals(f"{name}.{hook}")
        with torch.enable_grad():
            messages = {name: packed(getattr(part, hook)(visit.seen_by(part)))}
        outcome = _sent(visit, messages, model_bytes * visit.took_model, 0, in_round)
        if outcome.fault is None:
            outcome.weight, outcome.messages, outcome.states = 1.0, messages, visit.changed_states()
        outcomes.append(outcome)
        visit.close()
    return outcomes


def _hand_in(visit: Visit, mean: RunningMean) -> Outcome:
    """Send, check and weigh one trained model, and add it to the mean."""
    method, start = visit.world.method, visit.moment.weights.parameters
    model_bytes = 0 if method.pools else visit.moment.weights.nbytes
    if visit.loss is None or not math.isfinite(visit.loss):
        return _sent(visit, {}, model_bytes, model_bytes if visit.steps else 0, in_round=True)
    weigher, reporters, rescalers = method.holder("weighting"), method.using("report"), method.using("rescale")
    if weigher or reporters or rescalers or method.using("upload"):
        visit.seed_globals("report")
    messages = {}
    for part in reporters:
        with torch.enable_grad():
            messages[part.name] = packed(part.report(visit.seen_by(part)))
    trained = visit.model().weights()
    _alter_upload(visit, trained.parameters)
    outcome = _sent(visit, messages, model_bytes, model_bytes, in_round=True)
    if outcome.fault:
        return outcome

    outcome.squared_change = visit.squared_change()
    # A finite distance spares a pass over the parameters.
    finite = (math.isfinite(outcome.squared_change) or is_finite(trained.parameters)) and is_finite(trained.buffers)
    weight = float(weigher.weighting(Update(visit, weigher))) if weigher and finite else float(len(visit.samples))
    if weigher and weight < 0:
        raise ValueError(f"{weigher.name} gave client {visit.client} the weight {weight}, but none may be negative.")
    factor = math.prod(part.rescale(Update(visit, part)) for part in rescalers)
    if not (finite and math.isfinite(weight * factor)):
        outcome.fault = "not finite"
    elif weight:
        outcome.weight, outcome.messages, outcome.states = weight, messages, visit.changed_states()
        if rescalers:
            trained.parameters.lerp_(start, 1 - factor)
        if method.using("combine"):
            outcome.update = Weights(trained.parameters - start, trained.buffers.clone(), trained.counters)
        else:
            mean.add(trained, weight)
    return outcome


def _alter_upload(visit: Visit, parameters: Tensor) -> None:
    """The server sees only what is sent, so that takes the place of what was trained."""
    uploads, conditions = visit.hooks("upload"), visit.world.conditions
    if uploads or visit.client in conditions.rogue:
        start = visit.moment.weights.parameters
        delta = parameters - start
        for upload in uploads:
            delta = upload(delta)
        if visit.client in conditions.rogue:
            delta = conditions.noise_for(visit.moment.round, visit.client, delta)
        torch.add(start, delta, out=parameters)


def _sent(visit: Visit, messages: dict[str, Values], model_down: int, model_up: int, in_round: bool) -> Outcome:
    """The outcome as it arrives, before it is accepted."""
    down, up = model_down + visit.downloaded(), model_up + sum(map(total_size, messages.values()))
    outcome = Outcome(
        client=visit.client,
        loss=visit.loss,
        steps=visit.steps,
        samples_trained=visit.samples_trained,
        synthetic_samples=visit.synthetic_samples,
        bytes_down=down,
        bytes_up=up,
        duration=visit.world.conditions.seconds(visit.client, down + up, visit.samples_trained),
        notes=visit.notes,
        seconds=visit.seconds,
    )
    deadline = visit.world.settings.deadline
    if in_round and deadline and outcome.duration > deadline:
        outcome.fault = "late"
    elif not (math.isfinite(visit.loss or 0) and all(map(all_finite, messages.values()))):
        outcome.fault = "not finite"
    return outcome
