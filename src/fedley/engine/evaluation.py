"""Scoring the model on the workers. It uses none of the run's random numbers and changes no state."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Diverged
from fedley.engine.federation import Federation
from fedley.engine.lanes import evaluation_spans
from fedley.engine.prediction import Question, predict
from fedley.engine.scored import scored_owners, scored_strata, scored_targets, scored_tasks
from fedley.parts.world import World
from fedley.training.metrics import Tally, final_scores
from fedley.training.precision import Ranking, final_precision
from fedley.training.samples import Indices

#: The client whose own model answered, if any; which of the scored samples; and what `predict` gave for them.
Answer = tuple[int | None, Indices | slice, NDArray[Any]]


def own_rows(world: World) -> bool:
    """Whether each client is tested on rows of its own."""
    return scored_owners(world) is not None


def kind_of_tally(world: World) -> type[Tally] | type[Ranking]:
    return Ranking if world.dataset.assays else Tally


def final_scores_of(world: World, stages: Sequence[Any]) -> dict[str, Any]:
    """A run's scores, from what `evaluate` gave as each stage ended."""
    if assays := world.dataset.assays:
        return final_precision(stages, world.stream, assays)
    return final_scores(list(stages), world.stream, own_rows(world))


def evaluate(federation: Federation, with_tasks: bool = False) -> Tally | Ranking:
    world = federation.world
    owners, answers = scored_owners(world), _answers(federation, with_tasks)
    if (targets := scored_targets(world)) is None:
        return _tally(world, owners, answers)
    assert owners is not None
    scores, answered = np.zeros(targets.shape, np.float32), np.zeros(len(targets), bool)
    for _, rows, found in answers:
        scores[rows], answered[rows] = found, True
    tasks = scored_tasks(world)
    return Ranking.of(scores[answered], targets[answered], tasks[answered], owners[answered], world.stream)


def _answers(federation: Federation, with_tasks: bool) -> Iterator[Answer]:
    world, executor = federation.world, federation.executor
    predictor = world.method.holder("predictor")
    shared = federation.moment(state_of=predictor), with_tasks

    def checked(predictions: NDArray[Any] | None) -> NDArray[Any]:
        if predictions is None:
            raise Diverged(f"after round {federation.round} the model's outputs are huge or not finite")
        return predictions

    if predictor is None or not predictor.personal:
        spans = executor.map(predict, shared, map(Question, evaluation_spans(world)))
        yield None, slice(None), np.concatenate([checked(predictions) for predictions in spans])
        return
    owners = scored_owners(world)
    tested: dict[int, Indices | slice] = {
        client: slice(None) if owners is None else np.flatnonzero(owners == client)
        for client in np.flatnonzero(world.stream.counts.any(axis=1)).tolist()
        if owners is None or client in owners
    }
    work = (Question(rows, federation.store.get(client, predictor.name)) for client, rows in tested.items())
    for (client, rows), predictions in zip(tested.items(), executor.map(predict, shared, work), strict=True):
        yield client, rows, checked(predictions)


def _tally(world: World, owners: Indices | None, answers: Iterable[Answer]) -> Tally:
    labels, strata = world.scored.labels, scored_strata(world)
    clients, width = world.stream.held.shape
    shape = clients if owners is not None or world.method.personal else 1, width
    hits, totals = np.zeros((2, *shape), np.int64)
    for client, rows, predictions in answers:
        cells = ((client or 0) if owners is None else owners[rows]) * width + strata[rows]
        np.add.at(totals.reshape(-1), cells, 1)
        np.add.at(hits.reshape(-1), cells[predictions == labels[rows]], 1)
    return Tally(hits, totals)
