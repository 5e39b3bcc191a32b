"""What workers run. A job takes global state and clients' states, returns new ones, and keeps nothing."""

import math
from dataclasses import dataclass, field

import torch

from fedley.parts.client import Update
from fedley.parts.scene import Moment, World
from fedley.parts.state import Values, all_finite, packed, total_size
from fedley.parts.visit import Call, Lane, Visit
from fedley.training.weights import WeightedSum, Weights, is_finite


@dataclass
class Outcome:
    """What came of one client's turn."""

    client: int
    finite: bool
    #: 0 if its upload is not accepted.
    weight: float
    loss: float | None
    steps: int
    samples_trained: int
    synthetic_samples: int
    #: Beside the model's.
    bytes_down: int
    bytes_up: int
    took_model: bool
    notes: dict[str, float]
    #: By part.
    messages: dict[str, Values] = field(default_factory=dict)
    states: dict[str, Values] = field(default_factory=dict)
    #: Only for a method that combines all updates at once.
    update: Weights | None = None


@torch.no_grad()
def train_clients(world: World, moment: Moment, calls: list[Call]) -> tuple[list[Outcome], WeightedSum | None]:
    """Train a lane's clients, and sum their updates unless the method needs each one."""
    lane = Lane(world, moment)
    total = None if world.method.using("combine") else WeightedSum.zero(moment.weights)
    outcomes, waiting = [], []
    for call in calls:
        visit = Visit(lane, call)
        visit.plan_training()
        if visit.can_wait:
            waiting.append(visit)
        else:
            visit.train()
            outcomes.append(_hand_in(visit, total))
    if waiting:
        group = lane.train_together(waiting)
        weights = []
        for visit in waiting:
            outcomes.append(_hand_in(visit, total))
            weights.append(0.0 if visit.holds_network else outcomes[-1].weight)
        if total is not None and any(weights):
            group.add_updates(weights, total.delta)
            total.total += sum(weights)
    return outcomes, total


def _hand_in(visit: Visit, total: WeightedSum | None) -> Outcome:
    """Report, weigh and add one update. One that is still only in its group's factors is added with the group."""
    method = visit.world.method
    if visit.loss is None or not math.isfinite(visit.loss):
        return _outcome(visit, {}, finite=visit.loss is None, weight=0.0)
    weigher, uploads = method.holder("weighting"), visit.hooks("upload")
    if weigher or uploads or method.using("report"):
        visit.seed_globals("report")
    with torch.enable_grad():
        messages = {part.name: packed(part.report(visit.seen_by(part))) for part in method.using("report")}
    start = visit.moment.weights.parameters
    if uploads:
        parameters = visit.model().parameters
        delta = parameters - start
        for upload in uploads:
            delta = upload(delta)
        # The server weighs what it gets.
        torch.add(start, delta, out=parameters)

    weight = float(weigher.weighting(Update(visit, weigher))) if weigher else float(len(visit.samples))
    if weigher and weight < 0:
        raise ValueError(f"{weigher.name} gave client {visit.client} the weight {weight}, but none may be negative.")
    finite = math.isfinite(weight) and all(map(all_finite, messages.values()))
    update = None
    if total is None or visit.holds_network:
        trained = visit.model().weights()
        update = Weights(delta if uploads else trained.parameters - start, trained.buffers.clone(), trained.counters)
        finite = finite and is_finite(update.parameters) and is_finite(update.buffers)

    outcome = _outcome(visit, messages, finite, weight if finite else 0.0)
    if update is not None and outcome.weight:
        if total is None:
            outcome.update = update
        else:
            total.add(update, weight)
    return outcome


def run_hook(world: World, shared: tuple[Moment, str, str], calls: list[Call]) -> list[Outcome]:
    """Run one method of one part on a lane's clients."""
    moment, name, hook = shared
    lane, part = Lane(world, moment), world.method.part(name)
    outcomes = []
    for call in calls:
        visit = Visit(lane, call)
        visit.seed_globals(f"{name}.{hook}")
        with torch.enable_grad():
            message = packed(getattr(part, hook)(visit.seen_by(part)))
        finite = all_finite(message) and math.isfinite(visit.loss or 0)
        outcomes.append(_outcome(visit, {name: message}, finite, float(finite)))
    return outcomes


def _outcome(visit: Visit, messages: dict[str, Values], finite: bool, weight: float) -> Outcome:
    outcome = Outcome(
        client=visit.client,
        finite=finite,
        weight=weight,
        loss=visit.loss,
        steps=visit.steps,
        samples_trained=sum(len(schedule.order) for schedule in visit.schedules),
        synthetic_samples=visit.synthetic_samples,
        bytes_down=visit.downloaded(),
        bytes_up=sum(map(total_size, messages.values())),
        took_model=visit.took_model,
        notes=visit.notes,
    )
    if weight:
        outcome.messages, outcome.states = messages, visit.changed_states()
    visit.close()
    return outcome
