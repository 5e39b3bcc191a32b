"""The jobs that take clients through their turns. Each takes states, returns new ones, and keeps nothing."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from fedley.core.sums import add_to
from fedley.engine import upload
from fedley.engine.messages import Broadcast, TurnInput, TurnResult
from fedley.engine.plan import Plan
from fedley.engine.turn import Turn, TurnGroup
from fedley.parts.client import Update
from fedley.parts.part import STEP_HOOKS, Part
from fedley.parts.state import Message, Values, all_finite, packed, total_size
from fedley.simulation.schedule import choose_schedule
from fedley.training.hardware import training_precision
from fedley.updates.weights import RunningMean, Weights, is_finite

#: A group's results, and the mean of its accepted updates.
Trained = tuple[list[TurnResult], RunningMean]
#: What is sent, a part's name, the name of its method to run, and whether that is within a round.
HookCall = tuple[Broadcast, str, str, bool]

#: The hooks that look at a client's own model.
_NEED_EACH_MODEL = ("prepare", "local_passes", "local_tensors", "report", "weighting", "rescale", "combine")


@torch.no_grad()
def train_clients(plan: Plan, broadcast: Broadcast, inputs: list[TurnInput]) -> Trained:
    """Train a group of clients, and average their updates unless the method needs each one."""
    group, trained, results = TurnGroup(plan.runtime, broadcast), RunningMean(), []
    with training_precision(plan.device, plan.settings.precision):
        if summed := _train_together(group, inputs):
            return summed
        for turn in (_stacked_turns if plan.runtime.trainer.stack_size else _turns)(group, inputs):
            results.append(receive_update(turn, *send_update(turn), trained))
    return results, as_change(plan, broadcast, trained)


def as_change(plan: Plan, broadcast: Broadcast, trained: RunningMean) -> RunningMean:
    """Turn the mean of the clients' parameters, which `receive_update` has made, into their mean change."""
    if trained.mean is not None and not plan.method.mechanism:
        trained.mean.parameters.sub_(broadcast.weights.parameters)
    return trained


def train_on_version(plan: Plan, _: None, job: tuple[Broadcast, list[TurnInput]]) -> Trained:
    """Train a group of clients that brings its own model, since an asynchronous round has several."""
    return train_clients(plan, *job)


@torch.no_grad()
def time_clients(plan: Plan, broadcast: Broadcast, inputs: list[TurnInput]) -> dict[int, float]:
    """How long each turn will take on the simulated clock. Nothing else of it is kept."""
    if timing_trains(plan):
        return {result.client: result.duration for result in train_clients(plan, broadcast, inputs)[0]}
    group, durations = TurnGroup(plan.runtime, broadcast), {}
    with training_precision(plan.device, plan.settings.precision):
        for given in inputs:
            with Turn(group, given) as turn:
                model_up = 0 if turn.prepare() is None else group.model_bytes
                durations[turn.client] = _arrival(turn, {}, group.model_bytes, model_up, in_round=True).duration
    return durations


def timing_trains(plan: Plan) -> bool:
    """Whether a turn's traffic or work can be known only by taking it to its end."""
    method = plan.method
    reads_late = method.uploaders or method.using_any(*STEP_HOOKS)
    unknown_bytes = method.codecs or (method.using("send") and reads_late)
    return bool(method.using_any("report", "local_passes") or (plan.settings.link_speed and unknown_bytes))


def run_hook(plan: Plan, shared: HookCall, inputs: list[TurnInput]) -> list[TurnResult]:
    """Run one method of one part on a group of clients. A deadline applies only within a round."""
    return list(_hook_results(plan, shared, inputs, packed))


def sum_hook(plan: Plan, shared: HookCall, inputs: list[TurnInput]) -> tuple[list[TurnResult], Values]:
    """Run one method of one part on a group of clients, and keep only the sum of the messages that arrive."""
    results, totals = [], Values()
    for result in _hook_results(plan, shared, inputs, _summable):
        add_to(totals, result.messages.pop(shared[1], {}))
        results.append(result)
    return results, totals


def _summable(message: Message | None) -> Values:
    """A message is added at once, so it needs no copy."""
    values = (message or {}).items()
    return {key: value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value) for key, value in values}


def _hook_results(
    plan: Plan, shared: HookCall, inputs: list[TurnInput], pack: Callable[[Message], Values]
) -> Iterator[TurnResult]:
    broadcast, name, hook, in_round = shared
    group, part = TurnGroup(plan.runtime, broadcast), plan.method.part(name)
    # Such a part's clients keep weights of their own, and the global ones never travel.
    model_bytes = 0 if part.personal and part.holds("round") else group.model_bytes
    precision = plan.settings.precision if in_round and part.fits else "float32"
    for given in inputs:
        with Turn(group, given) as turn:
            turn.seed_globals(f"{name}.{hook}")
            with torch.enable_grad(), training_precision(plan.device, precision):
                messages = {name: pack(getattr(part, hook)(turn.seen_by(part)))}
            result = _arrival(turn, messages, model_bytes * turn.took_model, 0, in_round)
            if result.fault is None:
                result.weight, result.messages, result.states = 1.0, messages, turn.changed_states()
        yield result


def _turns(group: TurnGroup, inputs: list[TurnInput]) -> Iterator[Turn]:
    """Train the clients one by one, and yield each turn while the network holds its trained model."""
    for given in inputs:
        with Turn(group, given) as turn:
            turn.fit()
            yield turn


def _stacked_turns(group: TurnGroup, inputs: list[TurnInput]) -> Iterator[Turn]:
    """Prepare every client, train all at once, and yield each turn while the network holds its model."""
    runtime, method, waiting = group.runtime, group.runtime.method, []
    unaltered = not (method.alters_updates or method.using("report") or runtime.network.layout.has_local)
    with ExitStack() as stack:
        for given in inputs:
            turn = stack.enter_context(Turn(group, given))
            # A part that has held the model may have changed more of it than its weights, which a stack would miss.
            if (work := turn.prepare()) is None or turn.holds_network:
                turn.loss = None if work is None else turn.train(work)
                yield turn
                turn.close()
            else:
                waiting.append((turn, work))
        losses = runtime.trainer.train_each([work for _, work in waiting]) if waiting else ()
        for loss, (turn, _) in zip(losses, waiting, strict=True):
            turn.loss, turn.holds_network = loss, True
            if unaltered and turn.client not in runtime.data.conditions.rogue:
                turn.proxy_logits = runtime.trainer.logits_as_trained
            yield turn
            turn.close()


def _train_together(group: TurnGroup, inputs: list[TurnInput]) -> Trained | None:
    """Where nothing looks at a client's own model, a trainer may train and sum the whole group in one call.

    Python then runs with warm caches, and no model is stored. None if the clients must go one by one after all.
    """
    runtime, method, data = group.runtime, group.runtime.method, group.runtime.data
    watched = (
        method.alters_updates or method.receives_deltas or method.private or any(map(method.using, _NEED_EACH_MODEL))
    )
    if watched or data.settings.deadline or data.conditions.rogue or not runtime.trainer.sums_groups or len(inputs) < 2:
        return None
    with ExitStack() as stack:
        turns, work = [], []
        for given in inputs:
            turns.append(turn := stack.enter_context(Turn(group, given)))
            if (prepared := turn.prepare()) is None or turn.took_model:
                return None
            work.append(prepared)
        sizes = [_plain_weight(turn) for turn in turns]
        mean, losses, squares = runtime.trainer.train_group(work, sizes)
        if not all(map(math.isfinite, (*losses, *squares))):
            return None
        results = []
        for turn, size, loss, squared in zip(turns, sizes, losses, squares, strict=True):
            turn.loss = loss
            results.append(result := _arrival(turn, {}, group.model_bytes, group.model_bytes, in_round=True))
            result.weight, result.squared_change, result.states = float(size), squared, turn.changed_states()
        return results, RunningMean(mean, sum(sizes))


def send_update(turn: Turn) -> tuple[TurnResult, upload.Upload | None]:
    """The client sends its trained model, if it has one. The result holds all that is kept if that is accepted."""
    method, model_bytes = turn.method, turn.group.model_bytes
    if not turn.steps or not math.isfinite(turn.loss or 0):
        return _arrival(turn, {}, model_bytes, model_bytes if turn.steps else 0, in_round=True), None
    if method.alters_updates or any(map(method.using, ("report", "weighting", "rescale"))):
        turn.seed_globals("report")
    messages = {}
    for part in method.using("report"):
        with torch.enable_grad():
            messages[part.name] = packed(part.report(turn.seen_by(part)))
    local = turn.local_tensors()
    sent = upload.send(turn)
    result = _arrival(turn, messages, model_bytes, sent.nbytes, in_round=True)
    if result.fault is None and not all(map(all_finite, local.values())):
        result.fault = "not finite"
    result.messages, result.states = messages, turn.changed_states() | local
    return result, sent


def receive_update(turn: Turn, result: TurnResult, sent: upload.Upload | None, mean: RunningMean) -> TurnResult:
    """The server decodes, checks and weighs an update, and adds it to the mean."""
    if sent is not None and result.fault is None:
        upload.receive(turn, sent)
        _weigh(turn, result, mean)
    if not result.weight:
        result.messages, result.states = {}, {}
    return result


def _weigh(turn: Turn, result: TurnResult, mean: RunningMean) -> None:
    """Check and weigh the model that the server received, and add it to the mean."""
    method, start, received = turn.method, turn.broadcast.weights.parameters, turn.model().weights()
    weigher, rescalers = method.holder("weighting"), method.using("rescale")

    def seen_by(part: Part) -> Update:
        return Update(turn, part.name, turn.broadcast.server_states[part.name])

    result.squared_change = turn.runtime.trainer.squared_change(start)
    # A finite distance spares a pass over the parameters.
    finite = (math.isfinite(result.squared_change) or is_finite(received.parameters)) and is_finite(received.buffers)
    weight = float(weigher.weighting(seen_by(weigher))) if weigher and finite else float(_plain_weight(turn))
    if weigher and weight < 0:
        raise ValueError(f"{weigher.name} gave client {turn.client} the weight {weight}, but none may be negative.")
    factor = math.prod(part.rescale(seen_by(part)) for part in rescalers)
    if not (finite and math.isfinite(weight * factor)):
        result.fault = "not finite"
    elif method.mechanism:
        # After decoding, so that no codec, hook or rogue client can exceed the bound. The mean is of changes here,
        # since the rounding of a mean of models would not shrink with the bound.
        clip, change, result.weight = method.mechanism.clip, received.parameters.sub_(start), 1.0
        # PyTorch sums pairwise. Its norms, like the trainers', do not, and can be off by 0.3% on a large model.
        change.mul_(clip / max(clip, math.sqrt(change.square().sum())))
        mean.add(received, 1.0)
    elif weight:
        result.weight = weight
        if rescalers:
            received.parameters.lerp_(start, 1 - factor)
        if method.using("combine"):
            result.update = Weights(received.parameters - start, received.buffers.clone(), received.counters)
        else:
            result.delta = received.parameters - start if method.receives_deltas else None
            mean.add(received, weight)


def _plain_weight(turn: Turn) -> int:
    return 1 if turn.method.counts_updates_equally else turn.size


def _arrival(turn: Turn, messages: dict[str, Values], model_down: int, model_up: int, in_round: bool) -> TurnResult:
    """The result as it arrives, before it is accepted. All of a turn's traffic is counted here."""
    down = (0 if turn.has_model else model_down) + turn.downloaded()
    up = model_up + sum(map(total_size, messages.values()))
    result = TurnResult(
        client=turn.client,
        loss=turn.loss,
        steps=turn.steps,
        samples_trained=turn.samples_trained,
        synthetic_samples=turn.synthetic_samples,
        bytes_down=down,
        bytes_up=up,
        duration=turn.data.conditions.seconds(turn.client, down + up, turn.samples_trained + turn.other_work),
        notes=turn.notes,
        seconds=turn.seconds,
        took_model=model_down > 0,
    )
    if not choose_schedule(turn.runtime.settings, in_round).in_time(result.duration):
        result.fault = "late"
    elif not (math.isfinite(turn.loss or 0) and all(map(all_finite, messages.values()))):
        result.fault = "not finite"
    return result
