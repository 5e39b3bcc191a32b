"""Each site scores its own test samples and sends a tally. The server pools those, and sees no sample's output."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedley.core.errors import Refused, RunFailed
from fedley.deploy.agreeing import pooled
from fedley.deploy.documents import Count, Document, Member, Moments
from fedley.streams.strata import Indices, rows_by_class
from fedley.targets import Regression, Target
from fedley.targets.scoring import Assignment, Evaluation, Holdout, Scoring, StageResult, over_clients, with_nulls

#: Its square is finite too.
Number = Annotated[float, Field(ge=-1e150, le=1e150)]
Scores = dict[str, Number | None]


class Tally(Document):
    samples: Count = 0
    #: Of the site's model, and of the constant answer.
    scores: Scores = Field({})
    constant: Scores = Field({})
    #: For classes: the true one, the predicted one and the number of such samples.
    confusion: list[tuple[Count, Count, Count]] = Field([])
    #: For a label that is a number. For yes-or-no labels, each one's AP.
    label: Moments | None = None
    per_label: list[Number | None] = Field([])
    #: What the site keeps, and what trains there.
    memory_samples: Number
    memory_bytes: Number
    trainer: str = Field(max_length=40)

    def check(self, member: Member, target: Target) -> None:
        classes, fits = len(member.test), self.samples == sum(member.test)
        if self.samples and target.has_classes:
            true, predicted, counts = np.array(self.confusion).T
            fits &= max(*true, *predicted) < classes and np.bincount(true, counts, classes).tolist() == member.test
        elif self.samples and isinstance(target, Regression):
            fits &= self.label is not None and (self.label.count, len(self.label.mean), len(self.label.variance)) == (
                self.samples,
                1,
                1,
            )
            fits &= all(each.get(key) is not None for each in (self.scores, self.constant) for key in ("rmse", "mae"))
        elif self.samples:
            fits &= len(self.per_label) == len(target.outputs)
        if not (fits and {*self.scores, *self.constant} <= set(target.scores)):
            raise Refused("Its scores are not those of its test samples.")


class SiteScoring(Scoring):
    """An answer is a site's `Tally`, or empty if the site sent none.

    Scores that rank samples, as AUROC and AP do, are the mean of the sites' own, weighted by their test samples.
    All others are those of the samples pooled.
    """

    def __init__(self, holdout: Holdout, target: Target) -> None:
        super().__init__(holdout)
        self._target, self._as_one = target, target.scoring(replace(holdout, personal=False))

    @property
    def owners(self) -> Indices:
        return self.holdout.dealt

    def assignments(self, ends_stage: bool = True) -> Iterator[Assignment]:
        """A site without test samples is asked too, since it saves its model as it is scored."""
        own = rows_by_class(self.owners, self.stream.clients)
        clients = np.flatnonzero(self.stream.counts.any(axis=1)).tolist()
        return (Assignment(client, own[client], len(own[client])) for client in clients)

    def evaluate(self, answers: Iterable[tuple[Assignment, Any]], stage: int) -> Evaluation:
        if not (scored := [(asked, tally) for asked, tally in answers if tally and tally.samples]):
            raise RunFailed("No site that has test samples answered. The same command resumes the run.")
        tallies = {asked.client or 0: tally for asked, tally in scored}
        scores = self.pool(list(tallies.values()))
        if self._target.has_classes:
            found = self._as_one.evaluate([(asked, _predictions(tally)) for asked, tally in scored], stage)
            return replace(found, scores=found.scores | {"auroc": scores["auroc"]})
        main, rows = self._target.scores[0], np.concatenate([asked.rows for asked, _ in scored])
        per_client, samples = np.full(self.stream.clients, np.nan), np.zeros(self.stream.clients, np.int64)
        for client, tally in tallies.items():
            per_client[client], samples[client] = self._own_score(tally, list(tallies.values())), tally.samples
        details: dict[str, Any] = {"per_client": with_nulls(per_client)}
        if not isinstance(self._target, Regression):
            by_label = enumerate(self._target.outputs)
            own = {name: _mean((each.per_label[at], each) for each in tallies.values()) for at, name in by_label}
            details |= {key: scores.pop(key) for key in ("ap_chance", "pooled_ap_chance")}
            defined = sum(value is not None for value in own.values())
            details |= {"per_assay": own, "task_chance": [details["ap_chance"]], "task_assays": [defined]}
        scores |= over_clients(per_client) | {"seen_score": scores[main]}
        return Evaluation(scores, {"score": np.array([scores[main]], float)}, details, samples, rows, np.empty(0))

    def over_stages(self, stages: Sequence[StageResult]) -> dict[str, Any]:
        if self._target.has_classes:
            return self._as_one.over_stages(stages)
        return {"task_scores": [with_nulls(stage["score"]) for stage in stages]}

    def pool(self, tallies: Sequence[Tally], of_constant: bool = False) -> dict[str, float | None]:
        own: list[tuple[Mapping[str, float | None], Tally]] = [
            (each.constant if of_constant else each.scores, each) for each in tallies if each.samples
        ]
        keys = [key for key in self._target.scores if key not in ("af", "ap_forgetting", "b10", "client_mean")]
        scores = {key: _mean((found.get(key), each) for found, each in own) for key in keys}
        if isinstance(self._target, Regression):
            squared, variance = _mean(((found["rmse"] or 0) ** 2, each) for found, each in own) or 0, _variance(tallies)
            scores |= {"rmse": squared**0.5, "r2": 1 - squared / variance if variance else None}
        return scores

    def _own_score(self, tally: Tally, tallies: Sequence[Tally]) -> float | None:
        if not isinstance(self._target, Regression):
            return tally.scores.get(self._target.scores[0])
        variance = _variance(tallies)
        return 1 - (tally.scores["rmse"] or 0) ** 2 / variance if variance else None


def _predictions(tally: Tally) -> Indices:
    """For the server's rows of that site, which are in order of class."""
    _, predicted, counts = np.array(sorted(tally.confusion)).T
    return np.asarray(predicted.repeat(counts))


def _variance(tallies: Iterable[Tally]) -> float:
    return float(pooled([each.label for each in tallies if each.label])[1][0])


def _mean(values: Iterable[tuple[float | None, Tally]]) -> float | None:
    """Of those that are defined, weighted by the test samples."""
    known = [(value, tally.samples) for value, tally in values if value is not None]
    return sum(value * count for value, count in known) / sum(count for _, count in known) if known else None
