"""The server and its clients: all of a run's changing state, and the steps that change it."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedley.core.errors import Diverged
from fedley.core.machine import permitted_cores, permitted_memory
from fedley.core.randomness import Key, SecretRandom
from fedley.core.sums import add_to
from fedley.core.text import counted
from fedley.engine import jobs
from fedley.engine.executor import Executor
from fedley.engine.generation import DrawsBatches, draw_missing
from fedley.engine.grouping import ordered_groups, training_groups
from fedley.engine.masking import MaskedClients
from fedley.engine.messages import LOCAL_TENSORS, Broadcast, TurnInput, TurnResult
from fedley.engine.plan import Plan
from fedley.engine.round_log import RoundLog
from fedley.engine.secret import first_secret
from fedley.engine.store import ClientStore
from fedley.engine.totals import Totals
from fedley.parts.context import Seconds
from fedley.parts.masking import find_masking
from fedley.parts.mechanism import Mechanism, PrivateServer
from fedley.parts.part import Part
from fedley.parts.server import Offer, Reply, Server, Total
from fedley.parts.state import State, packed
from fedley.records.run import CHECKPOINT
from fedley.simulation.availability import Availability
from fedley.simulation.schedule import choose_schedule
from fedley.training.batches import LocalConfig
from fedley.training.hardware import seed_globals
from fedley.training.network import Network
from fedley.updates.weights import RunningMean, Weights, is_finite


class Federation:
    """The global model, the states of all parts and clients, and the totals. `say` shows progress within a round."""

    #: Whether the clients are real sites, which keep their data and their states to themselves.
    deployed = False

    def __init__(self, plan: Plan, executor: Executor, folder: Path, say: Callable[[str], None] = print) -> None:
        self.plan, self.data, self.executor, self._say = plan, plan.data, executor, say
        # A study may have a run on every core.
        names, room = (part.name for part in plan.method.parts), permitted_memory() // permitted_cores() // 6
        self.store = ClientStore(folder / CHECKPOINT, [LOCAL_TENSORS, *names], clients=plan.stream.clients, room=room)
        self.model = Network(plan.spec, plan.device)
        #: What the model takes on the wire.
        self._model_bytes = self.model.layout.shared_bytes(self.model.weights())
        self.states = {part.name: State({}, plan.device) for part in plan.method.parts}
        self.totals = Totals()
        #: A private run's secret. It stays in this process and in the checkpoint, and jobs get one made from it.
        self.secret = first_secret() if plan.method.private else None
        self.round = 0
        self.cohort: list[int] = []
        self.in_round = False
        #: For the next line of rounds.jsonl.
        self.notes: dict[str, object] = {}
        #: What parts have timed since the round loop last collected it.
        self.seconds: Seconds = {}
        self._availability = Availability(plan.settings, plan.stream.clients)
        self._schedule = choose_schedule(plan.settings)
        # Real sites mask for themselves.
        masking = None if self.deployed else find_masking(plan.method.parts)
        #: Runs the jobs whose results are summed.
        self._summing: Callable[..., Iterator[Any]] = (
            MaskedClients(plan, executor, masking) if masking else executor
        ).map
        self._log = RoundLog()
        self._selecting = False
        #: The clients that were sent a model while the cohort was being chosen, and that model.
        self._polled: dict[int, Weights] = {}
        self.enter_stage(0)

    def enter_stage(self, stage: int) -> None:
        self.stage = stage
        self.reached = self.plan.stream.reached(stage)
        self.sizes = self.plan.stream.sizes(stage)
        if self.plan.method.pools:
            self.sizes = np.array([self.sizes.sum()])
        self.sizes.flags.writeable = self.reached.flags.writeable = False
        self.model.reach(self.reached)

    def call(self, hook: str) -> None:
        for part in self.plan.method.using(hook):
            getattr(part, hook)(self._server(part, hook))

    @contextmanager
    def scored(self) -> Iterator[None]:
        """Within this block `model` is the one to score and save, and not the one that clients train."""
        trained = self.model.weights().clone()
        try:
            self.call("scored_model")
            yield
        finally:
            self.model.load(trained)

    def end_stage(self) -> None:
        self.call("end_stage")
        for part in self.plan.method.using("end_task"):
            for _ in self.ask(part.name, "end_task", np.flatnonzero(self.sizes).tolist(), None):
                pass

    def run_round(self) -> dict[str, Any]:
        """Choose a cohort, train it and step. Returns the start of the round's record."""
        self.in_round = True
        self._choose_cohort()
        method, log = self.plan.method, RoundLog()
        self._log, holder = log, method.holder("round")
        if not (holder or method.using("combine")):
            log.shares = {}
        # Under a privacy mechanism, nothing that the server does may depend on whether anyone took part.
        if self.cohort or method.mechanism:
            self.call("begin_round")
            if holder:
                holder.round(self._server(holder, "round"))
            elif method.mechanism:
                self._step_privately(method.mechanism, self._train_cohort())
            elif mean := self._train_cohort():
                self._step(*mean)
        if log.returned or method.mechanism:
            self.call("end_round")
        self.notes.update(log.client_notes())
        selected, self.cohort, self.in_round, self._polled = self.cohort, [], False, {}
        spent = {"epsilon": guarantee["epsilon"]} if (guarantee := self.guarantee()) else {}
        return {"round": self.round, "stage": self.stage, "selected": selected, **log.record(), **spent}

    def guarantee(self) -> dict[str, Any] | None:
        part = self.plan.method.private
        return part.guarantee(self._server(part, "guarantee")) if part else None

    def secret_rng(self, *purpose: Key) -> SecretRandom:
        """A generator keyed by the secret and the run, so runs that share a secret still draw independently."""
        if self.secret is None:
            raise ValueError("Only a run with a privacy mechanism has a secret. Draw from server.rng().")
        return SecretRandom(self.secret, self.plan.identity.short_digest, self.plan.settings.seed, self.round, *purpose)

    def check_health(self, record: Mapping[str, Any]) -> None:
        if record["rejected"] and not (record["returned"] or self.plan.method.mechanism):
            updates = counted(len(record["rejected"]), "update")
            if find_masking(self.plan.method.parts) and not all(result.fault for result in self._log.results):
                raise Diverged(f"in round {self.round} too few updates were finite for a masked sum")
            raise Diverged(f"in round {self.round} no update was finite ({updates} came)")
        if not all(map(is_finite, self.model.weights()[:2])):
            raise Diverged(f"after round {self.round} the global model is not finite")

    def broadcast(self, states_of: Iterable[Part] = ()) -> Broadcast:
        # A copy, since a hook may change the model while later jobs have yet to start.
        states = {part.name: packed(self.states[part.name]) for part in states_of}
        weights = self.model.weights().clone()
        return Broadcast(self.round, self.stage, self.reached, weights, {}, states, self.clients_secret())

    def clients_secret(self) -> bytes | None:
        if not (self.secret and self.plan.method.local_mechanism) or self.deployed:
            return None
        return SecretRandom(self.secret, self.plan.identity.short_digest, "clients").random(8).tobytes()

    def available(self) -> list[int]:
        return self._availability.connected(self.round, np.flatnonzero(self.sizes).tolist())

    def durations(self) -> NDArray[np.float64]:
        traffic = 2 * self._model_bytes
        samples = LocalConfig.for_round(self.plan.settings).workload(self.sizes).tolist()
        return np.array([self.data.conditions.seconds(client, traffic, own) for client, own in enumerate(samples)])

    def ask(self, name: str, hook: str, clients: list[int], offer: Offer, lossy: bool = False) -> Iterator[Reply]:
        return (self._reply(result, name) for result in self._exchange(name, hook, clients, offer, lossy))

    def total(self, name: str, hook: str, clients: list[int], offer: Offer, quick: bool, lossy: bool) -> Total:
        sums: dict[str, Any] = {}
        heard = [result.client for result in self._exchange(name, hook, clients, offer, lossy, sums, quick)]
        return Total(sums, heard)

    def _exchange(
        self,
        name: str,
        hook: str,
        clients: list[int],
        offer: Offer,
        lossy: bool,
        sums: dict[str, Any] | None = None,
        quick: bool = False,
    ) -> Iterator[TurnResult]:
        """The accepted results of a hook. Given `sums`, their messages are added to that, and not handed on."""
        in_round, asked = self.in_round, len(clients)
        own_round = in_round and not self._selecting and self.plan.method.holder("round") is not None
        if in_round or lossy:
            clients = self._availability.answering(self.round, clients)
        broadcast, holding = self.broadcast(), self._holding_model()
        broadcast.offers.update(self._offers() if own_round else {})
        if not callable(offer):
            broadcast.offers[name] = broadcast.offers.get(name, {}) | packed(offer)

        def given_to(client: int) -> TurnInput:
            personal = {name: packed(offer(client))} if callable(offer) else {}
            return TurnInput(client, self.store.states(client), personal, client in holding)

        def adding(job: tuple[list[TurnResult], dict[str, Any]]) -> list[TurnResult]:
            assert sums is not None
            add_to(sums, job[1])
            return job[0]

        cut = [clients] if quick and clients else ordered_groups(self.plan, clients)
        work = (broadcast, name, hook, in_round), ([*map(given_to, group)] for group in cut)
        run, durations = self.executor.map, []
        for results in run(jobs.run_hook, *work) if sums is None else map(adding, self._summing(jobs.sum_hook, *work)):
            for result in results:
                self._settle(result)
                durations.append(result.duration)
                if self._selecting and result.took_model:
                    self._polled[result.client] = broadcast.weights
                if result.weight:
                    yield result
                elif result.fault == "not finite":
                    key = f"{name}.{hook}.rejected"
                    self.notes[key] = [*self.notes.get(key, []), result.client]  # type: ignore[misc]
                if own_round:
                    self._log.add(result)
        # If no candidate answers, nothing shows whether the poll needs the model, and it is taken to.
        if self._selecting and (not clients or not self._polled.keys().isdisjoint(clients)):
            self.totals.bytes_down += (asked - len(clients)) * self._model_bytes
        self.totals.simulated_seconds += choose_schedule(self.plan.settings, in_round).wait(durations, asked)

    def supply(self, name: str, wanted: str, take: str, clients: list[int]) -> list[int]:
        """Have clients generate their samples. Only what they read of the generator's offer counts as traffic."""
        began, generator = time.perf_counter(), self.plan.method.holder("generate")
        if generator is None:
            raise ValueError(f"{name} calls supply, so its class should set uses_generator = True.")
        if not (clients := self._availability.answering(self.round, clients) if self.in_round else clients):
            return []
        offer = packed(generator.send(self._server(generator, "send")))
        broadcast = replace(self.broadcast(), offers={generator.name: offer})
        groups, spared, supplied = ordered_groups(self.plan, clients), 0.0, []
        if isinstance(generator, DrawsBatches):
            server, shared = self._server(generator, "generate"), (broadcast, name, wanted)
            spared = draw_missing(generator, server, self.executor, shared, self._inputs(groups), self._say)
        for results in self.executor.map(jobs.run_hook, (broadcast, name, take, False), self._inputs(groups)):
            for result in results:
                self._settle(result)
                supplied += [result.client] if result.weight else []
        seconds = time.perf_counter() - began
        self.totals.generation_seconds += seconds
        self.totals.generation_seconds_uncached += seconds + spared
        return supplied

    def _choose_cohort(self) -> None:
        self.cohort = self._schedule.cohort(self.round, self.sizes)
        if self.cohort and (part := self.plan.method.holder("select")):
            self._selecting = True
            self.cohort = sorted(set(map(int, part.select(self._server(part, "select")))))
            self._selecting = False
            if empty := sorted(set(self.cohort).difference(np.flatnonzero(self.sizes).tolist())):
                raise ValueError(f"{part.name} selected client {empty[0]}, which has no data in this stage.")

    def _holding_model(self) -> set[int]:
        """The clients that need no download, since they were polled on the model as it still is."""
        sent, now = {id(weights): weights for weights in self._polled.values()}, self.model.weights()
        current = {key for key, weights in sent.items() if all(map(torch.equal, weights, now))}
        return {client for client, weights in self._polled.items() if id(weights) in current}

    def _train_cohort(self) -> tuple[Weights, float] | None:
        """The mean of the updates that were accepted, if any, and the sum of their weights."""
        plan, method, log = self.plan, self.plan.method, self._log
        broadcast = self.broadcast(states_of=method.using_any("weighting", "rescale"))
        broadcast.offers.update(self._offers())
        answering = self._availability.answering(self.round, self.cohort)
        self.totals.bytes_down += (len(self.cohort) - len(answering)) * self._model_bytes

        groups, changes = self._inputs(training_groups(plan, answering, self.sizes)), RunningMean()
        receivers = self._receivers()
        for results, in_group in self._summing(jobs.train_clients, broadcast, groups):
            if in_group.mean is not None:
                changes.add(in_group.mean, in_group.total)
            for result in results:
                if result.update is not None:
                    changes.add(result.update, result.weight)
                self._receive(result, receivers)
        self.totals.simulated_seconds += self._schedule.wait([each.duration for each in log.results], len(self.cohort))
        return None if changes.mean is None else (changes.mean, changes.total)

    def _step_privately(self, part: Mechanism, mean: tuple[Weights, float] | None) -> None:
        """Step on the noised sum of the updates. The buffers get no noise, so they stay the server's own."""
        model, server = self.model, self._server(part, "noised")
        total = mean[0].parameters * mean[1] if mean else torch.zeros_like(model.parameters)
        if lengths := [result.squared_change**0.5 for result in self._log.accepted]:
            server.note("median_norm", float(np.median(lengths)))
        change = model.padded(part.noised(server, model.shared(total))) / (divisor := part.divisor(server))
        self._step(model.weights()._replace(parameters=change), divisor)

    def _step(self, change: Weights, total: float) -> None:
        method, log, model = self.plan.method, self._log, self.model
        accepted = log.accepted
        if not (method.using("rescale") or method.mechanism or method.asynchronous):
            log.measure_drift(float(change.parameters.dot(change.parameters)))
        shares: list[float] | None = [result.weight / total for result in accepted]
        if combiner := method.holder("combine"):
            change, shares = self._combine(combiner, accepted)
        if shares is not None:
            log.shares = dict(zip((each.client for each in accepted), shares, strict=True))
        step = change.parameters
        if updater := method.holder("update"):
            step = updater.update(self._server(updater, "update"), step)
        # The server's copy of a local tensor is what each client starts from, and never moves.
        model.load(change._replace(parameters=model.parameters + model.padded(model.shared(step.detach()))))

    def _combine(self, part: Part, accepted: list[TurnResult]) -> tuple[Weights, list[float] | None]:
        replies = [self._reply(result, part.name) for result in accepted]
        delta, weights = part.combine(self._server(part, "combine"), replies)
        shares = None if weights is None else [float(weight) for weight in weights]
        # Buffers need a convex mean, whatever the parameters get.
        convex = shares if shares and min(shares) >= 0 and sum(shares) > 0 else [each.weight for each in accepted]
        buffers = RunningMean()
        for result, weight in zip(accepted, convex, strict=True):
            assert result.update is not None
            buffers.add(result.update._replace(parameters=delta[:0]), weight)
        assert buffers.mean is not None
        return buffers.mean._replace(parameters=delta), shares

    def _server(self, part: Part, hook: str) -> Server:
        seed_globals(self.plan.device, self.plan.settings.seed, self.stage, self.round, "server", part.name, hook)
        view = Server if self.plan.method.mechanism in (None, part) else PrivateServer
        return view(self, part, part.name)

    def _offers(self) -> dict[str, dict[str, Any]]:
        return {part.name: packed(part.send(self._server(part, "send"))) for part in self.plan.method.using("send")}

    def _inputs(self, groups: list[list[int]]) -> Iterator[list[TurnInput]]:
        holding = self._holding_model()
        return ([TurnInput(each, self.store.states(each), {}, each in holding) for each in group] for group in groups)

    def _receivers(self) -> list[tuple[Part, Server]]:
        return [(part, self._server(part, "receive")) for part in self.plan.method.using("receive")]

    def _receive(self, result: TurnResult, receivers: list[tuple[Part, Server]]) -> None:
        self._settle(result)
        for part, server in receivers if result.weight else ():
            part.receive(server, self._reply(result, part.name))
        self._log.add(result)

    def _settle(self, result: TurnResult) -> None:
        self.totals.count(result)
        for name, values in result.states.items():
            self.store.put(result.client, name, values)
        for name, seconds in result.seconds.items():
            self.seconds[name] = self.seconds.get(name, 0.0) + seconds

    def _reply(self, result: TurnResult, name: str) -> Reply:
        message = State(result.messages.get(name, {}), self.plan.device)
        delta = result.update.parameters if result.update else result.delta
        prefix = f"{name}."
        notes = {key.removeprefix(prefix): value for key, value in result.notes.items() if key.startswith(prefix)}
        size = int(self.sizes[result.client])
        return Reply(result.client, message, size, result.steps, result.weight, notes, delta, result.duration)
