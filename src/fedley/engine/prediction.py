"""The jobs that predict, and the models that they predict with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedley.engine.messages import Broadcast, TurnInput
from fedley.engine.plan import Plan
from fedley.engine.turn import Turn, TurnGroup
from fedley.parts.part import Part
from fedley.parts.state import State, Values
from fedley.training.network import Network
from fedley.training.samples import Indices, Samples
from fedley.updates.layout import Scope
from fedley.updates.weights import is_finite

#: Logits of this size say that training has blown up, though nothing has overflowed yet.
EXPLODED = 1e6


class Query(NamedTuple):
    broadcast: Broadcast
    #: Whether each sample's task is given.
    with_tasks: bool
    #: Whether all outputs are wanted, however many they are.
    in_full: bool


def predict(plan: Plan, query: Query, job: tuple[Indices, TurnInput | None]) -> NDArray[Any] | None:
    """The outputs of the global model, or of a client's, on some of the scored samples. None if it has blown up."""
    rows, client = job
    predictor, samples = plan.method.holder("predictor"), plan.scored[rows]
    states = client.states if client and predictor and predictor.personal else query.broadcast.server_states
    stored = states.get(predictor.name, {}) if predictor else {}
    with _model_of(plan, query.broadcast, client) as network:
        if predictor is not None and query.with_tasks:
            scores = _task_aware_scores(network, predictor, stored, samples, plan.scoring.holdout.tasks[rows])
        else:
            scores = output_scores(network, predictor, stored, samples)
    best = scores.amax(dim=1)
    if not is_finite(best) or (predictor is None and best.abs().median() > EXPLODED):
        return None
    outputs = scores.float().cpu().numpy()
    return outputs if query.in_full else plan.scoring.condensed(outputs)


def personal_tensors(plan: Plan, broadcast: Broadcast, client: TurnInput) -> dict[str, Tensor]:
    """By name, the tensors in which a client's model may differ from the global one."""
    own = {*Scope} - {Scope.FROZEN} if plan.method.using("before_scoring") else {Scope.LOCAL}
    with _model_of(plan, broadcast, client) as network:
        tensors, scopes = network.module.state_dict(), network.layout.scopes
        return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items() if scopes.get(name) in own}


def output_scores(network: Network, predictor: Part | None, stored: Values, samples: Samples) -> Tensor:
    if predictor is None:
        return network.logits(samples)
    return network.mask(predictor._predict_all(network, State(stored, network.device), samples))


@contextmanager
def _model_of(plan: Plan, broadcast: Broadcast, client: TurnInput | None) -> Iterator[Network]:
    """Give the global model, or a client's. Changes to the client's states are dropped, so no later round differs."""
    group = TurnGroup(plan.runtime, broadcast, scoring=True)
    if client is None:
        plan.runtime.network.load(broadcast.weights)
        yield plan.runtime.network
        return
    with Turn(group, client) as turn:
        for hook in turn.hooks("before_scoring"):
            turn.seed_globals("before scoring")
            with torch.enable_grad():
                hook()
        yield turn.model()


def _task_aware_scores(network: Network, predictor: Part, stored: Values, samples: Samples, tasks: Indices) -> Tensor:
    state = State(stored, network.device)

    def scores_of(task: int) -> Tensor:
        def score(inputs: Tensor) -> Tensor:
            given = torch.full((len(inputs),), task, device=network.device)
            return network.mask(predictor.task_predictor(network, state, inputs, given))

        return network.infer(samples[tasks == task], score)

    by_task = torch.cat([scores_of(task) for task in np.unique(tasks).tolist()])
    return by_task[np.argsort(np.argsort(tasks, kind="stable")).tolist()]
