"""What workers run. A job takes global state and clients' states, returns new ones, and keeps nothing."""

import math
from dataclasses import dataclass, field

import torch

from fedley.parts.client import Update
from fedley.parts.scene import Moment, World
from fedley.parts.state import Values, all_finite, packed, total_size
from fedley.parts.visit import Call, Lane, Visit
from fedley.training.weights import RunningMean, Weights, is_finite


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
def train_clients(world: World, moment: Moment, calls: list[Call]) -> tuple[list[Outcome], RunningMean]:
    """Train a lane's clients, and average their updates unless the method needs each one."""
    lane, trained, outcomes = Lane(world, moment), RunningMean(), []
    for call in calls:
        visit = Visit(lane, call)
        visit.train()
        outcomes.append(_hand_in(visit, trained))
    if trained.mean is not None:
        trained.mean.parameters.sub_(moment.weights.parameters)
    return outcomes, trained


def _hand_in(visit: Visit, mean: RunningMean) -> Outcome:
    """Report and weigh one trained model, and add it to the mean."""
    method, start = visit.world.method, visit.moment.weights.parameters
    if visit.loss is None or not math.isfinite(visit.loss):
        return _outcome(visit, {}, finite=visit.loss is None, weight=0.0)
    weigher, reporters, uploads = method.holder("weighting"), method.using("report"), visit.hooks("upload")
    if weigher or reporters or uploads:
        visit.seed_globals("report")
    messages = {}
    for part in reporters:
        with torch.enable_grad():
            messages[part.name] = packed(part.report(visit.seen_by(part)))
    trained, delta = visit.model().weights(), None
    for upload in uploads:
        delta = upload(trained.parameters - start if delta is None else delta)
    if delta is not None:
        # The server weighs what it gets.
        torch.add(start, delta, out=trained.parameters)

    weight = float(weigher.weighting(Update(visit, weigher))) if weigher else float(len(visit.samples))
    if weigher and weight < 0:
        raise ValueError(f"{weigher.name} gave client {visit.client} the weight {weight}, but none may be negative.")
    finite = (
        math.isfinite(weight)
        and is_finite(trained.parameters)
        and is_finite(trained.buffers)
        and all(map(all_finite, messages.values()))
    )
    outcome = _outcome(visit, messages, finite, weight if finite else 0.0)
    if not method.using("combine"):
        mean.add(trained, outcome.weight)
    elif outcome.weight:
        change = trained.parameters - start if delta is None else delta.clone()
        outcome.update = Weights(change, trained.buffers.clone(), trained.counters)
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
