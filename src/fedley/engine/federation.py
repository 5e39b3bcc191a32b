"""The server and its clients: all of a run's changing state, and the steps that change it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedley.core.errors import Diverged
from fedley.core.text import counted
from fedley.engine import jobs
from fedley.engine.jobs import Outcome
from fedley.engine.lanes import ordered_lanes, training_lanes
from fedley.engine.pool import Executor
from fedley.engine.store import ClientStore
from fedley.engine.traffic import Attendance, Totals
from fedley.parts.part import Part
from fedley.parts.scene import Moment, World
from fedley.parts.server import Offer, Reply, Server
from fedley.parts.state import State, packed
from fedley.parts.visit import Call
from fedley.training.hardware import seed_globals
from fedley.training.network import Network
from fedley.training.weights import RunningMean, Weights, is_finite


class Federation:
    def __init__(self, world: World, attendance: Attendance, executor: Executor, store: ClientStore) -> None:
        self.world, self.attendance, self.executor, self.store = world, attendance, executor, store
        self.model = Network(world.blueprint, world.device)
        self.states = {part.name: State({}, world.device) for part in world.method.parts}
        self.totals = Totals()
        self.round = 0
        self.cohort: list[int] = []
        #: For the next line of rounds.jsonl.
        self.notes: dict[str, object] = {}
        self._heard: list[Outcome] = []
        self.enter_stage(0)

    def enter_stage(self, stage: int) -> None:
        self.stage = stage
        self.reached = self.world.stream.reached(stage)
        self.sizes = self.world.stream.sizes(stage)
        self.sizes.flags.writeable = self.reached.flags.writeable = False
        self.model.reach(self.reached)

    def call(self, hook: str) -> None:
        for part in self.world.method.using(hook):
            getattr(part, hook)(self._server(part, hook))

    def end_stage(self) -> None:
        self.call("end_stage")
        for part in self.world.method.using("end_task"):
            for _ in self.ask(part, "end_task", np.flatnonzero(self.sizes).tolist(), None):
                pass

    def play_round(self) -> dict[str, Any]:
        """Returns the start of the round's record."""
        self.cohort = self.attendance.cohort(self.round, self.sizes)
        self._heard = []
        holder = self.world.method.holder("round")
        shares = None
        if self.cohort:
            self.call("begin_round")
            if holder:
                holder.round(self._server(holder, "round"))
            else:
                shares = self._average()

        rejected = sorted({outcome.client for outcome in self._heard if not outcome.finite})
        accepted = [outcome for outcome in self._heard if outcome.weight]
        returned = sorted({outcome.client for outcome in accepted}.difference(rejected))
        if returned:
            self.call("end_round")
        self._note_clients(accepted, returned)
        losses = [outcome.loss for outcome in accepted if outcome.loss is not None]
        weighted = shares is not None or not (holder or self.world.method.using("combine"))
        selected, self.cohort = self.cohort, []
        return {
            "round": self.round,
            "stage": self.stage,
            "selected": selected,
            "returned": returned,
            "rejected": rejected,
            "weights": [(shares or {})[client] for client in returned] if weighted else None,
            "loss": math.fsum(losses) / len(losses) if losses else None,
        }

    def check_health(self, record: Mapping[str, Any]) -> None:
        if record["rejected"] and not record["returned"]:
            updates = counted(len(record["rejected"]), "update")
            raise Diverged(f"in round {self.round} no update was finite ({updates} came)")
        if not all(map(is_finite, self.model.weights()[:2])):
            raise Diverged(f"after round {self.round} the global model is not finite")

    def moment(self, state_of: Part | None = None) -> Moment:
        # A copy, since a hook may change the model while later jobs have yet to start.
        state = packed(self.states[state_of.name]) if state_of else {}
        return Moment(self.round, self.stage, self.reached, self.model.weights().clone(), server_state=state)

    def ask(self, part: Part, hook: str, clients: list[int], offer: Offer) -> Iterator[Reply]:
        in_round = bool(self.cohort)
        if in_round:
            clients = self.attendance.answering(self.round, clients)
        moment = self.moment()
        moment.offers.update(self._offers() if in_round and self.world.method.holder("round") else {})
        if not callable(offer):
            moment.offers[part.name] = moment.offers.get(part.name, {}) | packed(offer)

        def call(client: int) -> Call:
            personal = {part.name: packed(offer(client))} if callable(offer) else {}
            return replace(self._call(client), offers=personal)

        # Such a part's clients keep weights of their own, and the global ones never travel.
        model_bytes = 0 if part.personal and part.holds("round") else moment.weights.nbytes
        lanes = ([call(client) for client in lane] for lane in ordered_lanes(self.world, clients))
        for outcomes in self.executor.map(jobs.run_hook, (moment, part.name, hook), lanes):
            for outcome in outcomes:
                self._settle(outcome, model_bytes * outcome.took_model, 0)
                if outcome.weight:
                    yield self._reply(outcome, part)
                else:
                    key = f"{part.name}.{hook}.rejected"
                    self.notes[key] = [*self.notes.get(key, []), outcome.client]  # type: ignore[misc]
                if in_round and self.world.method.holder("round"):
                    self._hear(outcome)

    def _average(self) -> dict[int, float] | None:
        """An ordinary round. Returns each accepted client's share of the result, if the method has shares."""
        world, method = self.world, self.world.method
        moment = replace(self.moment(state_of=method.holder("weighting")), offers=self._offers())
        model_bytes = moment.weights.nbytes
        answering = self.attendance.answering(self.round, self.cohort)
        self.totals.count_unanswered(len(self.cohort) - len(answering), model_bytes)

        lanes = ([self._call(client) for client in lane] for lane in training_lanes(world, answering, self.sizes))
        changes = RunningMean()
        receivers = [(part, self._server(part, "receive")) for part in method.using("receive")]
        for outcomes, in_lane in self.executor.map(jobs.train_clients, moment, lanes):
            if in_lane.mean is not None:
                changes.add(in_lane.mean, in_lane.total)
            for outcome in outcomes:
                self._settle(outcome, model_bytes, model_bytes if outcome.steps else 0)
                for part, server in receivers if outcome.weight else ():
                    part.receive(server, self._reply(outcome, part))
                self._hear(outcome)

        accepted = sorted((outcome for outcome in self._heard if outcome.weight), key=lambda each: each.client)
        if not accepted:
            return None
        shares: list[float] | None
        if combiner := method.holder("combine"):
            change, shares = self._combine(combiner, accepted)
        else:
            assert changes.mean is not None
            change, shares = changes.mean, [outcome.weight / changes.total for outcome in accepted]
        step = change.parameters
        if updater := method.holder("update"):
            step = updater.update(self._server(updater, "update"), step)
        self.model.load(change._replace(parameters=self.model.parameters + step.detach()))
        return None if shares is None else dict(zip((each.client for each in accepted), shares, strict=True))

    def _combine(self, part: Part, accepted: list[Outcome]) -> tuple[Weights, list[float] | None]:
        replies = [self._reply(outcome, part) for outcome in accepted]
        delta, weights = part.combine(self._server(part, "combine"), replies)
        shares = None if weights is None else [float(weight) for weight in weights]
        # Buffers need a convex mean, whatever the parameters get.
        convex = shares if shares and min(shares) >= 0 and sum(shares) > 0 else [each.weight for each in accepted]
        buffers = RunningMean()
        for outcome, weight in zip(accepted, convex, strict=True):
            assert outcome.update is not None
            buffers.add(outcome.update._replace(parameters=delta[:0]), weight)
        assert buffers.mean is not None
        return buffers.mean._replace(parameters=delta), shares

    def _server(self, part: Part, hook: str) -> Server:
        seed_globals(self.world.device, self.world.seed, self.stage, self.round, "server", part.name, hook)
        return Server(self, part)

    def _offers(self) -> dict[str, dict[str, Any]]:
        return {part.name: packed(part.send(self._server(part, "send"))) for part in self.world.method.using("send")}

    def _call(self, client: int) -> Call:
        return Call(client, self.store.states(client))

    def _settle(self, outcome: Outcome, model_down: int, model_up: int) -> None:
        self.totals.count(outcome, model_down, model_up)
        for name, values in outcome.states.items():
            self.store.put(outcome.client, name, values)

    def _hear(self, outcome: Outcome) -> None:
        """Keep an outcome for the round's record, without the tensors that would pile up with the cohort."""
        outcome.states = {}
        if outcome.update is None:
            outcome.messages = {}
        self._heard.append(outcome)

    def _reply(self, outcome: Outcome, part: Part) -> Reply:
        message = State(outcome.messages.get(part.name, {}), self.world.device)
        delta = outcome.update.parameters if outcome.update else None
        return Reply(outcome.client, message, int(self.sizes[outcome.client]), outcome.steps, outcome.weight, delta)

    def _note_clients(self, accepted: list[Outcome], returned: list[int]) -> None:
        by_name: dict[str, dict[int, float]] = {}
        for outcome in accepted:
            for name, value in outcome.notes.items():
                if math.isfinite(value):
                    by_name.setdefault(name, {})[outcome.client] = value
        for name, values in by_name.items():
            self.notes[name] = [values.get(client) for client in returned]
