"""Scores that are a mean over samples, such as accuracy, for tasks and for clients. docs/reports.md lists them.

A client's score is Σ n_c·r_c / Σ n_c, for its n_c training samples of class c and the model's score r_c on that class.
Real sites and domains differ in more than labels, so there a client is scored on test rows of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.sums import Sums
from fedley.streams.strata import Indices, rows_by_class
from fedley.streams.stream import Stream
from fedley.targets.scoring import (
    Answer,
    Evaluation,
    Floats,
    Scoring,
    StageResult,
    average_forgetting,
    ratio,
    scores_of,
    total,
    with_nulls,
)


class MeanScoring(Scoring, ABC):
    """A stage's result has the `totals` of samples and the `hits` that they scored, by stratum.

    Both have one row for all, or a row for each client. `pooled_totals` and `pooled_hits` count only the samples
    that stand for everyone's data.
    """

    @abstractmethod
    def hits(self, labels: NDArray[Any], outputs: NDArray[Any]) -> NDArray[Any]:
        """Each sample's score."""

    @abstractmethod
    def site_hits(self, own: Sums, totals: Sums) -> tuple[Floats, Floats]:
        """A real site's hits and samples, by class or as one entry, from its sums and the total of all sites'."""

    @property
    def owners(self) -> Indices | None:
        """Where clients differ in labels alone, scores weighted by their mixes do, with less noise."""
        holdout, stream = self.holdout, self.stream
        in_own_domains = stream.domains and (holdout.kind == "test" or not stream.task_domains)
        return holdout.client_of_row if holdout.sites is not None or in_own_domains else None

    def _evaluate(self, answers: Sequence[Answer], stage: int) -> Evaluation:
        holdout, stream, owners = self.holdout, self.stream, self.owners
        width = stream.held.shape[1]
        cells, hits, pooled = [], [], []
        for (client, rows, count), outputs in answers:
            cells.append(((client or 0) if owners is None else owners[rows]) * width + holdout.strata[rows])
            hits.append(self.hits(holdout.labels[rows], outputs))
            pooled.append((rows[:count], outputs[:count], hits[-1][:count]))
        rows, outputs, pooled_hits = map(np.concatenate, zip(*pooled, strict=True))
        size = width * (stream.clients if owners is not None or holdout.personal else 1)
        result = {
            "hits": np.bincount(np.concatenate(cells), np.concatenate(hits), size).reshape(-1, width),
            "totals": np.bincount(np.concatenate(cells), minlength=size).reshape(-1, width),
            "pooled_hits": np.bincount(holdout.strata[rows], pooled_hits, width),
            "pooled_totals": np.bincount(holdout.strata[rows], minlength=width),
        }
        totals = total([self.target.score_sums(holdout.labels[rows], outputs)])
        return replace(self._of_hits(result, totals, stage), rows=rows, outputs=outputs)

    def _of_sums(self, own: Mapping[int, Sums], totals: Sums, samples: Indices, stage: int) -> Evaluation:
        hits, counts = np.zeros(self.stream.held.shape), np.zeros_like(self.stream.held)
        for client, sums in own.items():
            scored, among = self.site_hits(total([sums]), totals)
            hits[client, : len(among)], counts[client, : len(among)] = scored, among
        result = {"hits": hits, "totals": counts, "pooled_hits": hits.sum(axis=0), "pooled_totals": counts.sum(axis=0)}
        return self._of_hits(result, totals, stage)

    def _of_hits(self, result: StageResult, totals: Sums, stage: int) -> Evaluation:
        stream, own_rows = self.stream, self.owners is not None
        reached = np.flatnonzero(np.isin(stream.task_of_stratum, stream.tasks_reached(stage)))
        samples = (result["totals"] * (1 if own_rows else stream.held > 0)).sum(axis=1)
        (seen,) = with_nulls(_pooled_scores(result, [reached]))
        return self._evaluation(scores_of(self.target, totals), result, self._per_client(result), samples, seen)

    def _per_client(self, result: StageResult) -> Floats:
        return client_scores(result, self.stream, [np.arange(self.stream.held.shape[1])], self.owners is not None)[:, 0]

    def over_stages(self, stages: Sequence[StageResult]) -> dict[str, Any]:
        stream = self.stream
        tasks = rows_by_class(stream.task_of_stratum, len(stream.tasks))
        by_task = np.array([client_scores(result, stream, tasks, self.owners is not None) for result in stages])
        return {
            "af": average_forgetting(by_task, stream.orders),
            "task_scores": [with_nulls(_pooled_scores(result, tasks)) for result in stages],
        }


def client_scores(result: StageResult, stream: Stream, groups: list[Indices], own_rows: bool) -> Floats:
    """Client × group of strata: the strata's scores weighted by the client's mix. NaN where it has none to score."""
    scores = np.empty((stream.clients, len(groups)))
    for column, strata in enumerate(groups):
        totals, held = result["totals"][:, strata], stream.held[:, strata]
        means = result["hits"][:, strata] / np.maximum(totals, 1)
        mix = totals * held.any(axis=1, keepdims=True) if own_rows else held * (totals > 0)
        scores[:, column] = ratio((mix * means).sum(axis=1), mix.sum(axis=1))
    return scores


def _pooled_scores(result: StageResult, groups: list[Indices]) -> Floats:
    hits, totals = result["pooled_hits"], result["pooled_totals"]
    return np.array([ratio(hits[strata].sum(), totals[strata].sum()) for strata in groups])
