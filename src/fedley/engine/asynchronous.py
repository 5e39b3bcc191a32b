"""Asynchronous rounds. A round is one step of the server, on the updates that arrive first.

A client is trained only once its update is due, from the model that it downloaded. So the server holds the models
in flight and no update but those of the round. A client whose update is in the buffer rests until the step, so its
state cannot change in between, and a round's cohort is known from its start.

Dropout and outages are drawn for the round in which a client is asked, so an outage's length counts steps. The client
also takes that round's learning rate. The order of arrival must be known beforehand, so on a clock some turns are
computed twice, once only to time them (`jobs.timing_trains`).
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedley.engine import jobs
from fedley.engine.executor import Executor
from fedley.engine.federation import Federation
from fedley.engine.grouping import training_groups
from fedley.engine.messages import SENT_MODEL, Broadcast, TurnInput
from fedley.engine.plan import Plan
from fedley.parts.asynchronous import Asynchronous
from fedley.parts.state import Values, packed
from fedley.simulation.in_flight import Dispatch, InFlight
from fedley.updates.weights import RunningMean, Weights


class AsynchronousFederation(Federation):
    def __init__(self, plan: Plan, executor: Executor, folder: Path, say: Callable[[str], None] = print) -> None:
        super().__init__(plan, executor, folder, say)
        assert plan.method.asynchronous is not None
        self._part: Asynchronous = plan.method.asynchronous
        self.in_flight = InFlight()

    def run_round(self) -> dict[str, Any]:
        self._staleness: dict[int, int] = {}
        record, flying = super().run_round(), self.in_flight
        flying.rejected = [] if record["returned"] else sorted({*flying.rejected, *record["rejected"]})
        return record | {"staleness": [self._staleness[client] for client in record["returned"]]}

    def check_health(self, record: Mapping[str, Any]) -> None:
        """End the run only once a cohort's worth of updates is not finite, since a round may hold just one."""
        enough = len(self.in_flight.rejected) >= self._schedule.cohort_size(self.sizes)
        super().check_health({**record, "rejected": self.in_flight.rejected if enough else []})

    def end_stage(self) -> None:
        """Work in flight is given up, since it is on a task that is over."""
        for round in {each.round for each in self.in_flight.heap}:
            self.store.put(round, SENT_MODEL, {})
        self.in_flight = InFlight()
        super().end_stage()

    def _choose_cohort(self) -> None:
        """Ask one idle client for each free place, and one for each arrival before the step."""
        working = {each.client for each in self.in_flight.heap}
        idle = [client for client in self._schedule.order(self.round, self.sizes) if client not in working]
        wanted = self._schedule.cohort_size(self.sizes) - len(working) + self._part.buffer_size() - 1
        self._answering = set(self._availability.answering(self.round, idle))
        # Without a deadline the server knows at once who will not answer, and asks the next.
        takes_a_place = [client in self._answering or self._schedule.wait([], 1) > 0 for client in idle]
        asked = int(np.searchsorted(np.cumsum(takes_a_place), wanted)) + 1
        self._queue = [client for client, takes in zip(idle[:asked], takes_a_place, strict=False) if takes]
        self.cohort = sorted(idle[:asked])

    def _train_cohort(self) -> tuple[Weights, float] | None:
        flying, totals, method = self.in_flight, self.totals, self.plan.method
        states = {part.name: packed(self.states[part.name]) for part in method.using_any("weighting", "rescale")}
        latest = Broadcast(self.round, self.stage, self.reached, self.model.weights(), self._offers(), states)
        latest = replace(latest, secret=self.clients_secret())
        self.store.put(self.round, SENT_MODEL, _flat(latest))
        totals.bytes_down += len(self.cohort) * self._model_bytes

        busy, size = self._schedule.cohort_size(self.sizes), self._part.buffer_size()
        totals.simulated_seconds, ended = flying.advance(totals.simulated_seconds, self._timed(latest), busy, size)
        changes = self._train({each.client: each for each in ended if each.duration is not None}, latest)
        for round in {self.round, *(each.round for each in ended)} - {each.round for each in flying.heap}:
            self.store.put(round, SENT_MODEL, {})
        if changes.mean is None:
            return None
        flying.version += 1
        return changes.mean, changes.total

    def _timed(self, latest: Broadcast) -> Iterator[Dispatch]:
        """The round's clients in the order in which they are asked."""
        answering = [client for client in self._queue if client in self._answering]
        durations = dict.fromkeys(answering, 0.0)
        if self.data.conditions.has_clock:
            # In groups even where nothing is trained, since a job holds all its clients' states.
            groups = training_groups(self.plan, answering, self.sizes)
            for timed in self.executor.map(jobs.time_clients, self._stored(self.round, latest), self._inputs(groups)):
                durations |= timed
        for client in self._queue:
            duration = durations.get(client)
            wait = self._schedule.wait([] if duration is None else [duration], 1)
            in_time = duration is not None and self._schedule.in_time(duration)
            yield Dispatch(wait, self.round, client, self.in_flight.version, duration, in_time)

    def _train(self, arrivals: dict[int, Dispatch], latest: Broadcast) -> RunningMean:
        """Clients that downloaded the same model are grouped as in a synchronous round."""
        by_round: dict[int, list[int]] = {}
        for client, sent in sorted(arrivals.items()):
            by_round.setdefault(sent.round, []).append(client)
            self._staleness[client] = self.in_flight.version - sent.version

        def work() -> Iterator[tuple[Broadcast, list[TurnInput]]]:
            for round, clients in sorted(by_round.items()):
                broadcast = self._stored(round, latest)
                for group in self._inputs(training_groups(self.plan, clients, self.sizes)):
                    yield broadcast, group

        changes, receivers = RunningMean(), self._receivers()
        for results, in_group in self.executor.map(jobs.train_on_version, None, work()):
            if in_group.mean is not None:
                changes.add(self._discounted(in_group.mean, arrivals[results[0].client], latest), in_group.total)
            for result in results:
                # The model was counted when it was sent.
                result.bytes_down -= self._model_bytes
                self._receive(result, receivers)
        return changes

    def _discounted(self, mean: Weights, sent: Dispatch, latest: Broadcast) -> Weights:
        """Scale a change by its staleness. Buffers move toward the client's, so that variances stay positive."""
        now, change = latest.weights, mean.parameters
        factor = float(self._part.discount(self.in_flight.version - sent.version))
        if not factor >= 0:
            raise ValueError(f"{self._part.name} gave the discount {factor}, which should be 0 or more.")
        if self._part.mixes_models:
            change = change + (self._stored(sent.round, latest).weights.parameters - now.parameters)
        buffers = now.buffers.lerp(mean.buffers, min(1, factor))
        return Weights(change * factor, buffers, torch.maximum(now.counters, mean.counters))

    def _stored(self, round: int, latest: Broadcast) -> Broadcast:
        """What was sent in a round. Updates are weighed by the server as it is now."""
        values = self.store.get(round, SENT_MODEL)
        offers: dict[str, Values] = {}
        for name, value in values.items():
            part, slash, key = name.partition("/")
            if slash:
                offers.setdefault(part, {})[key] = value
        weights = Weights(*(values[vector].to(self.plan.device) for vector in Weights._fields))
        return replace(latest, round=round, weights=weights, offers=offers)


def _flat(broadcast: Broadcast) -> Values:
    offers = {f"{part}/{key}": value for part, offer in broadcast.offers.items() for key, value in offer.items()}
    return broadcast.weights._asdict() | offers


def make_federation(plan: Plan, executor: Executor, folder: Path, say: Callable[[str], None] = print) -> Federation:
    return (AsynchronousFederation if plan.method.asynchronous else Federation)(plan, executor, folder, say)
