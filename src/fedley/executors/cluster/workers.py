"""This process's workers on a Ray cluster. Each takes the next job when it is free, and a lost one's is redone."""

import contextlib
import math
import os
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from fedley.core.display import Display
from fedley.core.errors import Refused, RunFailed
from fedley.core.settings import Settings
from fedley.core.text import counted, format_seconds
from fedley.executors.cluster.code import code_versions
from fedley.executors.cluster.node import NodeWorker, RemoteJob
from fedley.executors.cluster.serialising import Serialised, deserialise
from fedley.executors.pool import JOBS_AHEAD
from fedley.executors.worker import Fault
from fedley.methods.generators.remote import SampleRequest

#: A job that has cost this many workers is taken to be the cause.
MOST_LOSSES = 3
SECONDS_BEFORE_WARNING, SECONDS_WITHOUT_WORKERS = 30, 600
_SECONDS_TO_CLEAN_UP = 2
_SAME_CODE = "Install the same Fedley and PyTorch on every node."


@dataclass(eq=False)
class _Call:
    job: RemoteJob
    outcome: Serialised | Fault | None = None
    losses: int = 0


class RayWorkers:
    """The workers have no thread in this process, so their jobs move on only within `map`."""

    def __init__(self, settings: Settings, display: Display) -> None:
        self._display = display
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        wants_gpus = settings.device == "cuda" or settings.gpu_share or any(node.get("GPU") for node in nodes)
        #: What each worker takes of a GPU.
        self.gpu_share = (settings.gpu_share or 1.0) if wants_gpus and settings.device != "cpu" else 0.0
        #: The workers that each usable node can hold.
        self._room = [room for node in nodes if (room := self._room_on(node))]
        # With `workers`, the cluster may be one that grows on demand.
        self._most = settings.workers or sum(self._room)
        if not self._most:
            raise Refused(
                f"No node of the cluster offers {'a GPU. Use --device cpu, or add' if self.gpu_share else 'a CPU. Add'}"
                " one with `ray start --address HOST:6379`. If the cluster grows on demand, give --workers N."
            )
        #: Each actor's node, which is empty until it has started.
        self._nodes: dict[Any, str] = {}
        self._idle: deque[Any] = deque()
        self._waiting: deque[_Call] = deque()
        #: Each reply that is due, with its actor and its call. One without a call tells that the actor is ready.
        self._replies: dict[Any, tuple[Any, _Call | None]] = {}
        self._failed_starts, self._worked_at = 0, time.monotonic()
        self._warned: set[str] = set()

    @property
    def size(self) -> int:
        return max(1, len(self._nodes))

    def start(self, useful: int) -> None:
        """Ask for workers, which start as the cluster has room."""
        if (count := min(useful, self._most)) > len(self._nodes):
            self._worked_at = time.monotonic()
            each = f", each with {self.gpu_share:g} of a GPU" * bool(self.gpu_share)
            verb = "Using" if count <= sum(self._room) else "Asking for"
            nodes = counted(len(self._room), "node")
            self._display.say(f"{verb} {counted(count, 'worker')} on a cluster of {nodes}{each}.")
            for _ in range(count - len(self._nodes)):
                self._start_one()

    def map(self, jobs: Iterator[RemoteJob]) -> Iterator[Any]:
        """Yield each job's result in order, or raise what it raised."""
        calls: deque[_Call] = deque()
        try:
            while True:
                new = [_Call(job) for job in islice(jobs, max(0, JOBS_AHEAD * self.size - len(calls)))]
                calls += new
                self._waiting += new
                if not calls:
                    return
                self._dispatch()
                if calls[0].outcome is None:
                    self._wait()
                elif isinstance(outcome := calls.popleft().outcome, Fault):
                    raise outcome.rebuilt()
                elif outcome:
                    yield deserialise(outcome, torch.device("cpu"))
        finally:
            # An error, or a reader that stops early, leaves jobs behind.
            self._waiting = deque(call for call in self._waiting if call not in calls)

    def close(self) -> None:
        """End every worker, and so free the cluster."""
        with contextlib.suppress(RayError):
            if cleaning := [actor.clean_up.remote() for actor in self._idle]:
                ray.wait(cleaning, num_returns=len(cleaning), timeout=_SECONDS_TO_CLEAN_UP)
            for actor in list(self._nodes):
                self._remove(actor)
        self._idle.clear()
        self._replies.clear()

    def _room_on(self, node: dict[str, float]) -> int:
        cores, gpus = int(node.get("CPU", 0)), int(node.get("GPU", 0))
        return min(cores, gpus * math.floor(1 / self.gpu_share + 1e-9)) if self.gpu_share else cores

    def _start_one(self) -> None:
        kind: Any = ray.remote(num_cpus=1, num_gpus=self.gpu_share)(NodeWorker)
        actor = kind.remote(bool(self.gpu_share), os.environ.get("FEDLEY_NATIVE", "1"))
        self._nodes[actor] = ""
        self._replies[actor.identify.remote()] = actor, None

    def _dispatch(self) -> None:
        while self._waiting and self._idle:
            actor, call = self._idle.popleft(), self._waiting.popleft()
            self._replies[actor.send.remote(call.job)] = actor, call

    def _wait(self) -> None:
        """Wait up to a second for a reply, and handle all that have come."""
        self._check_timeout()
        if ray.wait(list(self._replies), timeout=1)[0]:
            for reply in ray.wait(list(self._replies), num_returns=len(self._replies), timeout=0)[0]:
                self._receive(reply)

    def _receive(self, reference: Any) -> None:
        actor, call = self._replies.pop(reference)
        try:
            reply = ray.get(reference)
        except RayError as error:
            self._replace(actor, call, str(error).strip().splitlines()[-1].strip().rstrip("."))
            return
        if call is None:
            self._admit(actor, *reply)
        elif isinstance(reply, SampleRequest):
            self._replies[actor.send.remote(reply.answer())] = actor, call
        else:
            self._idle.append(actor)
            call.outcome = reply

    def _admit(self, actor: Any, node: str, code: str) -> None:
        if code != code_versions():
            self._warn(f"The node {node} is left out: it has {code}, and this machine {code_versions()}. {_SAME_CODE}")
            self._remove(actor)
            return
        self._nodes[actor] = node
        self._idle.append(actor)

    def _replace(self, actor: Any, call: _Call | None, reason: str) -> None:
        if node := self._remove(actor):
            self._warn(f"Lost a worker on the node {node}. Another takes over its work.")
            # The node may be gone, so its other workers must answer before they are trusted with a call.
            for other in [other for other in self._idle if self._nodes[other] == node]:
                self._idle.remove(other)
                self._replies[other.identify.remote()] = other, None
        else:
            self._failed_starts += 1
            if self._failed_starts > MOST_LOSSES * self.size:
                self._warn(f"A worker could not start, and is not replaced: {reason}. {_SAME_CODE}")
                return
        self._start_one()
        if call:
            call.losses += 1
            if call.losses < MOST_LOSSES:
                self._waiting.appendleft(call)
                return
            cause = f"{MOST_LOSSES} workers were lost on the same job (Ray says: {reason})"
            remedy = "If memory ran out, lower --workers; the same command resumes from the last checkpoint"
            call.outcome = Fault.of(RunFailed(f"{cause}. {remedy}."))

    def _remove(self, actor: Any) -> str:
        ray.kill(actor)
        return self._nodes.pop(actor)

    def _warn(self, text: str) -> None:
        """Show a warning once, since all of a node's workers would give the same."""
        if text not in self._warned:
            self._warned.add(text)
            self._display.warn(text)

    def _check_timeout(self) -> None:
        if any(call for _, call in self._replies.values()):
            self._worked_at = time.monotonic()
        elif not self._nodes or time.monotonic() - self._worked_at > SECONDS_WITHOUT_WORKERS:
            raise RunFailed(
                "The cluster has no worker to give: its nodes are busy, lost or unfit. `ray status` shows them. The "
                "same command resumes from the last checkpoint."
            )
        elif time.monotonic() - self._worked_at > SECONDS_BEFORE_WARNING:
            self._warn(f"Waiting up to {format_seconds(SECONDS_WITHOUT_WORKERS)} for the cluster to have room.")
