"""How models' outputs on held-out samples become scores: for everyone, for each client and for each task."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fedley.core.randomness import frozen_rng
from fedley.core.sums import Sums, sum_of
from fedley.streams.strata import Indices, rows_by_class
from fedley.streams.stream import Stream
from fedley.targets.histograms import Ranking

Floats = NDArray[np.float64]
#: What is kept of the evaluation that ends a stage. A checkpoint stores it.
StageResult = dict[str, NDArray[Any]]
#: A user's score, of the labels and the predictions.
Metric = Callable[[NDArray[Any], NDArray[Any]], float]

#: The scores that follow from the main one for every target: of the worst tenth of clients, their mean, and forgetting.
DERIVED = ("b10", "client_mean", "af")

#: Scoring all personal models takes about this many passes over the held-out samples at most.
MOST_PASSES = 20
#: Within a stage, where scores only draw a curve, it takes fewer unless the samples are few anyway.
CURVE_PASSES, FEW_SAMPLES = 4, 2000
#: Of those, the passes that go to the score on everyone's data.
POOLED_PASSES = 2
FEWEST_OWN_SAMPLES = 16


@dataclass(frozen=True, eq=False)
class Holdout:
    """What is known of the samples that a run is scored on, beside their inputs."""

    stream: Stream
    labels: NDArray[Any]
    strata: Indices
    sites: Indices | None
    #: "test" or "validation".
    kind: str
    #: Whether each client answers with a model of its own.
    personal: bool

    @cached_property
    def tasks(self) -> Indices:
        return self.stream.task_of_stratum[self.strata]

    @property
    def is_foreign(self) -> bool:
        """Whether the clients are real sites and none of these samples is theirs, so that no client has a score."""
        return bool(self.stream.sites) and self.sites is None

    @cached_property
    def client_of_row(self) -> Indices:
        """A client for each sample: its site, or one drawn in the shares in which clients hold its stratum."""
        return self.stream.deal(self.strata) if self.sites is None else self.sites


class Assignment(NamedTuple):
    """The held-out samples that one model is to answer on."""

    #: None for the global model.
    client: int | None
    rows: Indices
    #: How many of them, from the first, count toward the scores on everyone's data. All count toward the client's.
    pooled: int


Answer = tuple[Assignment, NDArray[Any]]


@dataclass(frozen=True)
class Evaluation:
    #: For the round's line of rounds.jsonl.
    scores: dict[str, float | None]
    result: StageResult
    #: For the summary, if this evaluation is the last.
    details: dict[str, Any]
    #: The held-out samples that each client's score rests on.
    client_samples: Indices
    #: The samples that count toward the scores on everyone's data, and the outputs on them, unless sites keep those.
    rows: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    outputs: NDArray[Any] = field(default_factory=lambda: np.zeros(0))
    #: What was evaluated, unless sites keep that.
    answers: Sequence[Answer] = ()


class Scored(Protocol):
    """What scoring needs of a target."""

    @property
    def scores(self) -> tuple[str, ...]: ...
    @property
    def lower_is_better(self) -> tuple[str, ...]: ...
    def score_sums(self, labels: NDArray[Any], outputs: NDArray[np.float32]) -> Sums: ...
    def scores_from(self, totals: Sums) -> dict[str, Any]: ...
    def constant(self, training_labels: NDArray[Any]) -> NDArray[np.float32]: ...
    def scoring(self, holdout: Holdout) -> "Scoring": ...


class Scoring:
    """Scores any target, by asking it for each client's sums. The subclasses are faster.

    A stage's result is the main score `by_task`, as task × 1.
    """

    #: The key of the score of forgetting.
    forgetting = "af"

    def __init__(self, holdout: Holdout, target: Scored) -> None:
        self.holdout, self.stream, self.target = holdout, holdout.stream, target

    @property
    def owners(self) -> Indices | None:
        """Each sample's client, if clients are scored on rows of their own."""
        return self.holdout.client_of_row

    @property
    def task_sizes(self) -> Indices:
        return np.bincount(self.holdout.tasks, minlength=len(self.stream.tasks))

    def evaluate(self, answers: Iterable[Answer], stage: int) -> Evaluation:
        kept = list(answers)
        return replace(self._evaluate(kept, stage), answers=kept)

    def _evaluate(self, answers: Sequence[Answer], stage: int) -> Evaluation:
        holdout, stream, target = self.holdout, self.stream, self.target
        rows, outputs = joined(answers)
        labels, owners, tasks = holdout.labels[rows], holdout.client_of_row[rows], holdout.tasks[rows]
        by_client = rows_by_class(owners, stream.clients)
        # Real sites cannot compare their samples with each other's, and nor can different models.
        apart = holdout.sites is not None or holdout.personal

        def sums_of(places: Indices) -> Sums:
            return target.score_sums(labels[places], outputs[places])

        def main_score(chosen: NDArray[np.bool_]) -> float:
            groups = (own[chosen[own]] for own in (by_client if apart else [np.arange(len(rows))]))
            totals = total(sums_of(places) for places in groups if len(places))
            return _number(scores_of(target, totals)[target.scores[0]] if totals else None)

        own = {client: sums_of(places) for client, places in enumerate(by_client) if len(places)}
        totals = total(own.values() if apart else [target.score_sums(labels, outputs)])
        found = self._of_sums(own, totals, np.bincount(owners, minlength=stream.clients), stage)
        if len(stream.tasks) > 1:
            found.result["by_task"] = np.array([[main_score(tasks == task)] for task in range(len(stream.tasks))])
            found.scores["seen_score"] = _or_null(main_score(np.isin(tasks, stream.tasks_reached(stage))))
        return replace(found, rows=rows, outputs=outputs)

    def of_sites(self, sums: Mapping[int, Sums], samples: Indices, stage: int) -> Evaluation:
        """Evaluate from real sites' `score_sums`. Only a target with classes has several tasks there."""
        return self._of_sums(sums, sum_of(sums.values()), samples, stage)

    def _of_sums(self, own: Mapping[int, Sums], totals: Sums, samples: Indices, stage: int) -> Evaluation:
        found, per_client = scores_of(self.target, totals), np.full(self.stream.clients, np.nan)
        main = self.target.scores[0]
        for client in np.flatnonzero(self.stream.counts.any(axis=1) & (samples > 0)).tolist():
            per_client[client] = _number(scores_of(self.target, total([own[client]]))[main])
        result = {"by_task": np.array([[_number(found[main])]])}
        return self._evaluation(found, result, per_client, samples, found[main])

    def _evaluation(
        self, found: dict[str, Any], result: StageResult, per_client: Floats, samples: Indices, seen: float | None
    ) -> Evaluation:
        """Sort the target's scores and details in `found`. `seen` is the main score on the tasks reached."""
        if self.holdout.is_foreign:
            per_client, samples = np.nan * per_client, 0 * samples
        details = {key: value for key, value in found.items() if key not in self.target.scores}
        scores = {key: value for key, value in found.items() if key not in details}
        worst = worst_tenth(self._sign * per_client)
        scores |= {"client_mean": mean_of_defined(per_client), "b10": worst and self._sign * worst, "seen_score": seen}
        return Evaluation(scores, result, details | {"per_client": with_nulls(per_client)}, samples)

    def over_stages(self, stages: Sequence[StageResult]) -> dict[str, Any]:
        """The scores that need every stage, such as forgetting."""
        stream, task_scores = self.stream, np.array([row_means(stage["by_task"]) for stage in stages])
        holds = stream.held @ np.eye(len(stream.tasks))[stream.task_of_stratum] > 0
        by_client = np.where(holds, self._sign * task_scores[:, None], np.nan)
        return {
            self.forgetting: average_forgetting(by_client, stream.orders),
            "task_scores": [*map(with_nulls, task_scores)],
        }

    def constant(self, training_labels: NDArray[Any]) -> Evaluation:
        """The evaluation of a model that gives every sample the one answer that suits the training data best."""
        scoring = self.target.scoring(replace(self.holdout, personal=False))
        outputs = self.target.constant(training_labels)
        (whole,) = scoring.assignments()
        answer = scoring.condensed(np.broadcast_to(outputs, (len(whole.rows), len(outputs))))
        return scoring.evaluate([(whole, answer)], self.stream.stages - 1)

    def client_constants(self, constant: Evaluation, of_sites: Mapping[int, Sums] | None = None) -> Floats:
        """Each client's score with its own best constant answer, from the evaluation of everyone's `constant`.

        Real sites give their sums of that. A score of ranks is the same for every constant.
        """
        return np.array(constant.details["per_client"], float)

    @property
    def _sign(self) -> int:
        return -1 if self.target.scores[0] in self.target.lower_is_better else 1

    def condensed(self, outputs: NDArray[np.float32]) -> NDArray[Any]:
        """The part of a model's outputs that `evaluate` needs."""
        return outputs

    def warnings(self) -> Iterator[str]:
        """What these samples cannot score."""
        return iter(())

    def assignments(self, ends_stage: bool = True) -> Iterator[Assignment]:
        everything = np.arange(len(self.holdout.strata))
        passes = MOST_PASSES if ends_stage or len(everything) <= FEW_SAMPLES else CURVE_PASSES
        clients = np.flatnonzero(self.stream.counts.any(axis=1)).tolist()
        if not self.holdout.personal:
            yield Assignment(None, everything, len(everything))
        elif self.owners is not None:
            own = rows_by_class(self.owners, self.stream.clients)
            yield from (Assignment(client, own[client], len(own[client])) for client in clients if len(own[client]))
        elif len(clients) <= passes:
            yield from (Assignment(client, everything, len(everything)) for client in clients)
        else:
            yield from self._sampled(clients, passes)

    def _sampled(self, clients: list[int], passes: int) -> Iterator[Assignment]:
        """Each client gets its share of everyone's samples, and more of those like its own. All are used in turn."""
        strata, held = self.holdout.strata, self.stream.held
        shuffled = frozen_rng("personal scores").permutation(len(strata))
        by_stratum = [shuffled[places] for places in rows_by_class(strata[shuffled], held.shape[1])]
        sizes, taken = np.array([len(rows) for rows in by_stratum]), np.zeros(held.shape[1], np.int64)
        pooled = math.ceil(POOLED_PASSES * len(strata) / len(clients))
        own = max(FEWEST_OWN_SAMPLES, (passes - POOLED_PASSES) * len(strata) / len(clients))
        for place, client in enumerate(clients):
            rows = [shuffled.take(place * pooled + np.arange(pooled), mode="wrap")]
            wanted = np.minimum(sizes, np.ceil(own * held[client] / held[client].sum())).astype(np.int64)
            for stratum in np.flatnonzero(wanted):
                rows.append(by_stratum[stratum].take(taken[stratum] + np.arange(wanted[stratum]), mode="wrap"))
            taken += wanted
            yield Assignment(client, np.concatenate(rows), pooled)


def joined(answers: Iterable[Answer]) -> tuple[Indices, NDArray[Any]]:
    rows, outputs = zip(*((asked.rows, found) for asked, found in answers), strict=True)
    return np.concatenate(rows), np.concatenate(outputs)


def total(messages: Iterable[Sums]) -> dict[str, Any]:
    """The total of several clients' sums. A lone client's ranking stays exact, and does not become a histogram."""
    if len(messages := list(messages)) != 1:
        return sum_of(messages)
    exact = {name: value for name, value in messages[0].items() if isinstance(value, Ranking)}
    return sum_of([{name: value for name, value in messages[0].items() if name not in exact}]) | exact


def scores_of(target: Scored, totals: Sums) -> dict[str, Any]:
    """The target's scores and details. A score that is not finite, as after a division by zero, is None."""
    with np.errstate(divide="ignore", invalid="ignore"):
        found = target.scores_from(totals)
    return {key: _or_null(_number(value)) if key in target.scores else value for key, value in found.items()}


def _number(score: Any) -> float:
    return math.nan if score is None else float(score)


def _or_null(score: float) -> float | None:
    return score if math.isfinite(score) else None


def worst_tenth(per_client: Floats) -> float | None:
    ranked = np.sort(per_client[~np.isnan(per_client)])
    return float(ranked[: math.ceil(len(ranked) / 10)].mean()) if len(ranked) else None


def average_forgetting(scores: Floats, orders: Indices) -> float | None:
    """Each client's best score on a task since it first met it, less the final one, but for the task that it ends on.

    `scores` is stage × client × task.
    """
    clients = np.arange(len(orders))
    best, met = np.full(scores.shape[1:], np.nan), np.zeros(scores.shape[1:], bool)
    for stage, scored in enumerate(scores[:-1]):
        met[clients, orders[:, stage]] = True
        best = np.where(met, np.fmax(best, scored), np.nan)
    drops = best - scores[-1]
    drops[clients, orders[:, -1]] = np.nan
    scorable = drops[~np.isnan(drops).all(axis=1)]
    return float(np.nanmean(scorable, axis=1).mean()) if len(scorable) else None


def ratio(part: Any, whole: Any) -> Floats:
    """`part` divided by the count `whole`, or NaN where that is 0."""
    return np.where(whole > 0, part / np.maximum(whole, 1), np.nan)


def mean_of_defined(values: Any) -> float | None:
    defined = np.asarray(values)[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else None


def row_means(values: Floats) -> Floats:
    """The mean of each row's values that are not NaN."""
    return ratio(np.nansum(values, axis=1), (~np.isnan(values)).sum(axis=1))


def with_nulls(values: Floats) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]
