"""Scoring the model on the workers. It uses none of the run's random numbers and changes no state."""

import numpy as np

from fedley.core.errors import Diverged
from fedley.engine.federation import Federation
from fedley.engine.lanes import evaluation_spans
from fedley.engine.prediction import Question, predict
from fedley.engine.scored import scored_owners, scored_strata
from fedley.parts.world import World
from fedley.training.metrics import Tally
from fedley.training.samples import Indices


def own_rows(world: World) -> bool:
    """Whether each client is tested on rows of its own."""
    return scored_owners(world) is not None


def evaluate(federation: Federation, with_tasks: bool = False) -> Tally:
    world, executor = federation.world, federation.executor
    labels, strata, owners = world.scored.labels, scored_strata(world), scored_owners(world)
    clients, width = world.stream.held.shape
    predictor = world.method.holder("predictor")
    shared = federation.moment(state_of=predictor), with_tasks

    def counted(groups: Indices | int, columns: Indices, count: int) -> Indices:
        return np.bincount(groups * width + columns, minlength=count * width).reshape(count, width)

    def checked(predictions: Indices | None) -> Indices:
        if predictions is None:
            raise Diverged(f"after round {federation.round} the model's outputs are huge or not finite")
        return predictions

    if predictor is None or not predictor.personal:
        spans = executor.map(predict, shared, map(Question, evaluation_spans(world)))
        right = np.concatenate([checked(predictions) for predictions in spans]) == labels
        groups, count = (np.zeros_like(labels), 1) if owners is None else (owners, clients)
        return Tally(counted(groups[right], strata[right], count), counted(groups, strata, count))

    tested: dict[int, Indices | slice] = {
        client: slice(None) if owners is None else np.flatnonzero(owners == client)
        for client in np.flatnonzero(world.stream.counts.any(axis=1)).tolist()
        if owners is None or client in owners
    }
    work = (Question(rows, federation.store.get(client, predictor.name)) for client, rows in tested.items())
    hits, totals = np.zeros((2, clients, width), np.int64)
    results = executor.map(predict, shared, work)
    for (client, rows), predictions in zip(tested.items(), results, strict=True):
        right = checked(predictions) == labels[rows]
        hits[client], totals[client] = counted(0, strata[rows][right], 1), counted(0, strata[rows], 1)
    return Tally(hits, totals)
