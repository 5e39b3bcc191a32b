"""The executor whose workers are real sites. A client's job goes to that client's site, and the server's half stays."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mode
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from fedley.core.aggregator import IMPLAUSIBLE, OTHER_SHAPES
from fedley.core.errors import Diverged, Refused, RunFailed
from fedley.core.fixed_point import FixedPoint, TooLarge
from fedley.core.sums import add_to, shapes_of
from fedley.deploy.masked_sites import MaskedSites
from fedley.deploy.messages import Agreement, Terms
from fedley.deploy.outliers import Length, is_huge, message_lengths, norm, outliers, update_lengths
from fedley.deploy.plans import ServerPlan
from fedley.deploy.replies import STATE, TurnReply, frozen_size
from fedley.deploy.scores import ScoreReply
from fedley.deploy.site_manager import SiteManager
from fedley.engine import generation, jobs, prediction
from fedley.engine.executor import Executor
from fedley.engine.federation import Federation
from fedley.engine.masking import UPDATE_TOO_LARGE, charge, mean_update
from fedley.engine.messages import LOCAL_TENSORS, Broadcast, TurnInput, TurnResult
from fedley.engine.turn import Turn, TurnGroup
from fedley.parts.mechanism import Mechanism
from fedley.training.batches import LocalConfig
from fedley.training.hardware import training_precision
from fedley.updates.weights import RunningMean, Weights

Read = TypeVar("Read")
#: Called with the round, the site, what it was asked to do, and why that came to nothing.
OnDropout = Callable[[int, str, str, str], None]
_ALL_HUGE = "in round {} every site's update was huge"


class SiteFederation(Federation):
    deployed = True
    executor: "SiteExecutor"
    _noised_round: int | None = None

    def supply(self, name: str, wanted: str, take: str, clients: list[int]) -> list[int]:
        if self.in_round and self._noised_round == self.round:
            raise Refused(
                f"{name} calls supply after the noise, before the round is saved. After a crash the sites would see "
                "that round twice, which the guarantee does not count. Call it in begin_round."
            )
        return super().supply(name, wanted, take, clients)

    def _step_privately(self, part: Mechanism, mean: tuple[Weights, float] | None) -> None:
        self._noised_round = self.round
        super()._step_privately(part, mean)

    def available(self) -> list[int]:
        return [client for client in super().available() if self.executor.is_connected(client)]

    def durations(self) -> NDArray[np.float64]:
        """How long each site's last reply took."""
        return np.array([*map(self.executor.seconds, range(len(self.sizes)))])

    def rehearse(self, result: TurnResult) -> None:
        """Have the parts receive a reply on copies of their states, since only they know what their messages hold."""
        for part in self.plan.method.using("receive"):
            trial = copy.copy(self)
            trial.states, trial.notes, trial.seconds = {part.name: self.states[part.name].copy()}, {}, {}
            weights = self.model.weights().clone()
            try:
                part.receive(trial._server(part, "receive"), self._reply(result, part.name))
            finally:
                self.model.load(weights)


class SiteExecutor(Executor):
    """A site that gives no good reply yields no result, which the engine takes for a dropout."""

    #: What the sites were sent for the last evaluation.
    last_scored: Broadcast

    def __init__(
        self,
        plan: ServerPlan,
        folder: Path,
        manager: SiteManager,
        agreement: Agreement,
        on_dropout: OnDropout,
        masks: MaskedSites | None,
    ) -> None:
        self._plan, self._manager, self._agreement = plan, manager, agreement
        self._on_dropout, self._frozen, self._masks = on_dropout, frozen_size(plan), masks
        self.federation = SiteFederation(plan, self, folder)
        self._untrained = norm(self.federation.model.weights())
        #: By client, its reply to the last evaluation.
        self.scores: dict[int, ScoreReply] = {}

    @property
    def size(self) -> int:
        return len(self._agreement.members)

    def is_connected(self, client: int) -> bool:
        return self._manager.is_connected(self._agreement.members[client].name)

    def seconds(self, client: int) -> float:
        members = self._agreement.members
        return self._manager.seconds.get(members[client].name, 0.0) if client < len(members) else 0.0

    def map(self, function: Callable[..., Any], shared: Any, work: Iterable[Any]) -> Iterator[Any]:
        if function in (generation.wanted_orders, generation.draw_batch):
            # Sites share no cache to fill, so each draws as it takes its samples.
            return iter(())
        known: dict[object, Callable[[Any, list[Any]], Iterator[Any]]] = {
            jobs.train_clients: self._train,
            jobs.run_hook: self._run_hook,
            jobs.sum_hook: self._sum_hook,
            prediction.predict: self._score,
        }
        if function not in known:
            raise RunFailed(f"The job {function.__name__} cannot be run at real sites.")
        return known[function](shared, list(work))

    def _train(self, broadcast: Broadcast, groups: list[list[TurnInput]]) -> Iterator[jobs.Trained]:
        plan, inputs = self._plan, [given for group in groups for given in group]
        turns, lengths = TurnGroup(plan.runtime, broadcast), dict[int, dict[str, Length]]()
        config, model = LocalConfig.for_round(plan.settings, broadcast.round), self.federation.model
        start, shape = broadcast.weights, model.shared(model.parameters).shape
        # By client, whether its update came masked, or was kept back as huge.
        came, sums = dict[int, bool](), dict[str, Any]()

        @torch.no_grad()
        def read(client: int, document: dict[str, Any]) -> jobs.Trained:
            reply, mean = TurnReply.model_validate(document), RunningMean()
            result, size = reply.result(client, self.seconds(client)), sum(self._agreement.members[client].train)
            steps = config.local_steps or config.epochs * math.ceil(size / config.batch_size)
            # Before any part works through that many steps. Some parts add samples or passes of their own,
            # and only a site knows how many crops its pictures make.
            has_more = plan.spec.per_pixel or plan.method.using_any("data", "prepare", "local_passes")
            if reply.steps > steps * (10_000 if has_more else 10):
                raise Refused(f"It claims {reply.steps:,} steps, and its samples make {steps:,}.")
            if self._masks:
                equal = plan.method.counts_updates_equally or plan.method.using("weighting")
                result.weight = reply.masked * (1.0 if equal else float(plan.stream.size(client, broadcast.stage)))
                came.update({client: reply.masked} if reply.masked or reply.huge else {})
                return [result if reply.masked else replace(result, messages={}, states={})], mean
            with training_precision(plan.device, plan.settings.precision), Turn(turns, TurnInput(client)) as turn:
                turn.notes, turn.seconds = result.notes, result.seconds
                turn.seed_globals("report")
                sent = reply.upload(turn)
                result.bytes_up += sent.nbytes if sent else 0
                jobs.receive_update(turn, result, sent, mean)
                if sent:
                    arrived = turn.model().weights()
                    lengths[client] = update_lengths(result, start, arrived, shape, steps, config.lr)
                    lengths[client] |= message_lengths(result, size)
                    if plan.method.local_mechanism:  # a smaller site's update has more noise
                        lengths[client]["update"] = replace(lengths[client]["update"], grows=False)
            if result.weight:
                self.federation.rehearse(result)
            return [result], jobs.as_change(plan, broadcast, mean)

        if self._masks:
            try:
                found = self._ask("train", {"step": "train"}, broadcast, inputs, read, {}, sums)
            except TooLarge:
                raise Diverged(UPDATE_TOO_LARGE.format(broadcast.round)) from None
            self._take_masked(broadcast, found, came, sums)
        else:
            # The states of parts that weigh updates are the server's own.
            found = self._ask("train", {"step": "train"}, replace(broadcast, server_states={}), inputs, read, lengths)
        good, fewest = [client for client, ((result,), _) in found.items() if not result.fault], self._manager.fewest
        # Under a privacy mechanism, no site's update may decide whether the others' count.
        if plan.method.mechanism or len(good) >= min(fewest, len(inputs)) or (found and not good and not came):
            return iter(found.values())
        for client, ((result,), _) in found.items():
            few = f"Fewer sites gave a good reply than min-replies, {fewest}."
            self._drop(broadcast, client, "train", "Its update is not finite." if result.fault else few)
        if broadcast.round == plan.settings.rounds * plan.stream.stages and norm(broadcast.weights) == self._untrained:
            raise RunFailed(
                "No round had enough good updates, so the model is untrained. Mend the sites that were left out, or "
                "lower min-replies or lr, and start a new run."
            )
        return iter(())

    def _take_masked(
        self, broadcast: Broadcast, found: dict[int, jobs.Trained], came: dict[int, bool], sums: dict[str, Any]
    ) -> None:
        """Give one of the replies the mean of all, or take them all out if their sum is implausible."""
        plan, start = self._plan, broadcast.weights
        if len(came) >= 2 and not any(came.values()):
            raise Diverged(_ALL_HUGE.format(broadcast.round))
        causes = {client: "Its update is huge, so it kept it back." for client in found if came.get(client) is False}
        if results := [result for (result,), _ in found.values() if result.weight]:
            self._charge(results, sums, len(came))
            mean, lr = mean_update(plan, start, results, sums), LocalConfig.for_round(plan.settings, broadcast.round).lr
            assert mean.mean is not None
            found[results[0].client] = results[:1], mean
            reach, weight = lr * max(result.steps for result in results), sum(result.weight for result in results)
            if mean.total != weight or is_huge(start, mean.mean, reach):
                causes |= {result.client: IMPLAUSIBLE for result in results}
        for client, cause in causes.items():
            del found[client]
            self._drop(broadcast, client, "train", cause)

    def _charge(self, results: list[TurnResult], sums: dict[str, Any], peers: int) -> None:
        for result in filter(lambda result: result.weight, results):
            charge(self._plan, result, FixedPoint(shapes_of(sums)), peers)

    def _run_hook(
        self, shared: jobs.HookCall, groups: list[list[TurnInput]], sums: dict[str, Any] | None = None
    ) -> Iterator[list[TurnResult]]:
        """Given `sums`, the messages come masked, and their total is put there."""
        (broadcast, name, hook, _), lengths = shared, dict[int, dict[str, Length]]()

        def read(client: int, document: dict[str, Any]) -> TurnResult:
            reply = TurnReply.model_validate(document)
            result = reply.result(client, self.seconds(client))
            if result.fault:
                return replace(result, messages={}, states={})
            if sums is not None:
                if not reply.masked:
                    raise Refused("Its sums are not masked.")
                return replace(result, weight=1.0, messages={})
            lengths[client] = message_lengths(result, sum(self._agreement.members[client].train))
            return replace(result, weight=1.0, messages={name: result.messages[name]})

        inputs, request = [given for group in groups for given in group], {"step": "hook", "hook": shared[1:]}
        yield [*self._ask(f"{name}.{hook}", request, broadcast, inputs, read, lengths, sums).values()]

    def _sum_hook(
        self, shared: jobs.HookCall, groups: list[list[TurnInput]]
    ) -> Iterator[tuple[list[TurnResult], dict[str, Any]]]:
        (broadcast, name, hook, _), totals = shared, dict[str, Any]()
        (results,) = self._run_hook(shared, groups, totals if self._masks else None)
        if self._masks:
            self._charge(results, totals, sum(map(len, groups)))
        sent = {result.client: result.messages.pop(name) for result in results if result.messages}
        shapes = {client: shapes_of(own) for client, own in sent.items() if str not in map(type, own.values())}
        usual = mode(shapes.values() or [()])
        for client, message in sent.items():
            if shapes.get(client) == usual:
                add_to(totals, message)
            else:
                results = [result for result in results if result.client != client]
                self._drop(broadcast, client, f"{name}.{hook}", OTHER_SHAPES)
        yield results, totals

    def _score(
        self, query: prediction.Query, work: list[tuple[Any, TurnInput]]
    ) -> Iterator[ScoreReply | tuple[()] | None]:
        """Each site's scores, or None for all if the model has diverged, which one site's word does not decide."""

        def read(client: int, document: dict[str, Any]) -> ScoreReply | None:
            if document.get("diverged"):
                return None
            reply = ScoreReply.model_validate(document)
            self._plan.scoring.check(client, reply)
            return reply

        inputs, request = [given for _, given in work], {"step": "score", "with_tasks": query.with_tasks}
        request["constant"] = self._plan.scoring.constant_outputs
        found = self._ask("score", request, query.broadcast, inputs, read, {})
        scored = {client: reply for client, reply in found.items() if reply}
        if len(scored) < len(found) and not any(reply.samples for reply in scored.values()):
            return iter([None] * len(inputs))
        for client in found.keys() - scored.keys():
            self._drop(query.broadcast, client, "score", "The model's outputs on its samples are huge or not finite.")
        if not query.with_tasks:
            self.scores, self.last_scored = scored, query.broadcast
        return (scored.get(given.client, ()) for given in inputs)

    def _ask(
        self,
        task: str,
        request: dict[str, Any],
        broadcast: Broadcast,
        inputs: list[TurnInput],
        read: Callable[[int, dict[str, Any]], Read],
        lengths: dict[int, dict[str, Length]],
        sums: dict[str, Any] | None = None,
    ) -> dict[int, Read]:
        """The good replies, in the order of `inputs`. `read` fills `lengths`, by which huge ones are left out.

        Given `sums`, the exchange is a masked one, and its total is put there.
        """
        agreement = self._agreement
        common = {"run": agreement.run, "places": agreement.places, "format": agreement.format}
        trained, requests, client_of = self._plan.stream.is_trained.tolist(), dict[str, Any](), dict[str, int]()
        for given in inputs:
            member = agreement.members[given.client]
            client_of[member.name] = given.client
            requests[member.name] = request | {
                "terms": Terms(**common, client=given.client, member=member, trained=trained),
                "broadcast": vars(broadcast),
                "given": vars(given) | {"states": {}},
                "state": given.states.get(LOCAL_TENSORS, {}).get(STATE),
                "frozen": self._frozen,
            }
        exchange: Callable[..., tuple[dict[str, Read], dict[str, str]]] = self._manager.exchange
        if self._masks and sums is not None:
            exchange = partial(self._masks.exchange, sums=sums)
        found, causes = exchange(requests, lambda name, document: read(client_of[name], document))
        # A privacy mechanism clips each update by itself, and no site's may decide whether another's counts.
        judged = [] if self._plan.method.mechanism else [client_of[name] for name in found if name not in causes]
        sizes = {client: sum(agreement.members[client].train) for client in judged}
        huge = outliers({client: lengths[client] for client in judged if client in lengths}, sizes)
        if task == "train" and len(huge) == len(lengths) and len(judged) >= min(2, self.size) and huge:
            raise Diverged(_ALL_HUGE.format(broadcast.round))
        causes |= {agreement.members[client].name: cause for client, cause in huge.items()}
        for name, cause in sorted(causes.items()):
            self._drop(broadcast, client_of[name], task, cause)
        return {client: found[name] for name, client in client_of.items() if name in found and name not in causes}

    def _drop(self, broadcast: Broadcast, client: int, task: str, cause: str) -> None:
        self._on_dropout(broadcast.round, self._agreement.members[client].name, task, cause)
