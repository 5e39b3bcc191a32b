"""Scoring the model on the workers. It draws no random numbers and changes no state."""

import numpy as np

from fedley.core.errors import Diverged
from fedley.engine.federation import Federation
from fedley.engine.lanes import evaluation_spans
from fedley.engine.prediction import Question, predict
from fedley.parts.scene import World
from fedley.training.metrics import Tally
from fedley.training.samples import Indices


def own_rows(world: World) -> bool:
    """Whether each client is tested on rows of its own."""
    return world.dataset.test.sites is not None and world.stream.sites is not None and not world.validating


def evaluate(federation: Federation, with_tasks: bool = False) -> Tally:
    world, executor = federation.world, federation.executor
    labels, classes = world.scored.labels, len(world.stream.classes)
    sites = world.dataset.test.sites if own_rows(world) else None
    predictor = world.method.holder("predictor")
    shared = federation.moment(state_of=predictor), with_tasks

    def counted(groups: Indices | int, truth: Indices, count: int) -> Indices:
        return np.bincount(groups * classes + truth, minlength=count * classes).reshape(count, classes)

    def checked(predictions: Indices | None) -> Indices:
        if predictions is None:
            raise Diverged(f"after round {federation.round} the model's outputs are huge or not finite")
        return predictions

    if predictor is None or not predictor.personal:
        spans = executor.map(predict, shared, map(Question, evaluation_spans(world)))
        right = np.concatenate([checked(predictions) for predictions in spans]) == labels
        groups, count = (np.zeros_like(labels), 1) if sites is None else (sites, world.stream.clients)
        return Tally(counted(groups[right], labels[right], count), counted(groups, labels, count))

    tested: dict[int, Indices | slice] = {
        client: slice(None) if sites is None else np.flatnonzero(sites == client)
        for client in np.flatnonzero(world.stream.counts.any(axis=1)).tolist()
        if sites is None or client in sites
    }
    work = (Question(rows, federation.store.get(client, predictor.name)) for client, rows in tested.items())
    hits, totals = np.zeros((2, world.stream.clients, classes), np.int64)
    results = executor.map(predict, shared, work)
    for (client, rows), predictions in zip(tested.items(), results, strict=True):
        truth = labels[rows]
        hits[client], totals[client] = (
            counted(0, truth[checked(predictions) == truth], 1),
            counted(0, truth, 1),
        )
    return Tally(hits, totals)
