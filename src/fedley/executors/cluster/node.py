"""A worker on a node. Its jobs run on a thread of their own, so that one can stop to ask the driver for a file."""

import contextlib
import importlib
import os
import platform
import secrets
import shutil
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import ray
import torch
from filelock import FileLock

from fedley.core.errors import Refused, RunFailed
from fedley.engine.plan import Plan
from fedley.executors.cluster.code import code_versions
from fedley.executors.cluster.serialising import Serialised, deserialise, serialise
from fedley.executors.worker import Fault
from fedley.methods.generators import remote
from fedley.training.hardware import choose_device, fits_on_device, worker_conditions

_SCRATCH, _LOCK = "fedley-worker-", "alive.lock"
#: A scratch folder that is younger may not have its lock yet.
_SECONDS_TO_LOCK = 60


class Stored(NamedTuple):
    """A value in Ray's object store, with a token by which a worker knows that it has unpacked it already."""

    token: str
    reference: Any

    @classmethod
    def of(cls, value: Any) -> "Stored":
        return cls(secrets.token_hex(8), ray.put(value))


class RemotePlan(NamedTuple):
    """A run's plan, with all that it needs from the driver's disk."""

    content: Stored
    dataset: Stored
    code: Stored
    #: By the location that a generator knows them under.
    files: dict[str, Stored]


class RemoteJob(NamedTuple):
    """One job of a map, with the plan, and with the function and the value that all of the map's jobs share."""

    plan: RemotePlan
    shared: Stored
    job: Serialised


class NodeWorker:
    """A Ray actor that runs one job at a time."""

    def __init__(self, on_gpu: bool, native: str) -> None:
        os.environ["FEDLEY_NATIVE"] = native
        self._on_gpu = on_gpu
        self._device = torch.device("cpu")
        _sweep_scratch()
        self._scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH))
        self._lock = FileLock(self._scratch / _LOCK)
        self._lock.acquire()
        self._held: dict[str, tuple[str, Any]] = {}
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._outbox: SimpleQueue[remote.SampleRequest | Serialised | Fault] = SimpleQueue()
        remote.node = self._files = remote.NodeFiles(self._scratch / "samples", self._ask)
        threading.Thread(target=self._serve, daemon=True).start()

    def identify(self) -> tuple[str, str]:
        """Return the node's name, and the versions of its code."""
        return f"{platform.node()} ({ray.get_runtime_context().get_node_id()[:8]})", code_versions()

    def send(self, message: Any) -> remote.SampleRequest | Serialised | Fault:
        """Take a job, or the answer to its last request, and return its next request, its result or its fault."""
        self._inbox.put(message)
        return self._outbox.get()

    def clean_up(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _serve(self) -> None:
        with worker_conditions():
            while True:
                sent: RemoteJob = self._inbox.get()
                try:
                    self._outbox.put(serialise(self._run(sent)))
                except BaseException as error:
                    self._outbox.put(Fault.of(error))

    def _run(self, sent: RemoteJob) -> Any:
        self._cached("code", sent.plan.code, self._install)
        for location, stored in sent.plan.files.items():
            self._files.places[location] = self._cached(f"files {location}", stored, self._written)
        dataset = self._cached("dataset", sent.plan.dataset, self._load_dataset)
        plan = self._cached("plan", sent.plan.content, lambda content: self._load_plan(content, dataset))
        function, shared = self._cached("shared", sent.shared, lambda content: deserialise(content, self._device))
        return function(plan, shared, deserialise(sent.job, self._device))

    def _ask(self, request: remote.SampleRequest) -> Any:
        self._outbox.put(request)
        return self._inbox.get()

    def _cached(self, kind: str, stored: Stored, make: Callable[[Any], Any]) -> Any:
        """Apply `make` to a stored value, unless that was the last value of its kind."""
        if self._held.get(kind, ("",))[0] != stored.token:
            self._held.pop(kind, None)
            self._held[kind] = stored.token, make(ray.get(stored.reference))
        return self._held[kind][1]

    def _load_dataset(self, content: Serialised) -> Any:
        """Read the data where it lies in the object store, so that a node's workers share one copy."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return deserialise(content, torch.device("cpu"), copy=False)

    def _load_plan(self, content: Serialised, dataset: Any) -> Plan:
        """Unpack a plan, which the driver made for its CPU, and move it to this worker's GPU if it has one."""
        try:
            plan: Plan = deserialise(content, torch.device("cpu"), dataset)
        except (ImportError, OSError) as error:
            raise RunFailed(
                f"A node cannot load the model or method ({type(error).__name__}: {error}). Your own modules are "
                "sent, but the packages that they import, and files that they open, must be on every node."
            ) from None
        if self._on_gpu:
            try:
                self._device = choose_device("cuda")
            except Refused as refusal:
                raise RunFailed(f"A node offers Ray a GPU that it cannot use: {refusal}") from None
            size = dataset.train.inputs.nbytes + dataset.test.inputs.nbytes
            resident = fits_on_device(self._device, size, plan.settings.gpu_share or 1)
            plan = replace(plan, device=self._device, resident=resident)
        plan.warm_up()
        return plan

    def _install(self, sources: Mapping[str, bytes]) -> None:
        sys.path.insert(0, str(self._written(sources)))
        importlib.invalidate_caches()

    def _written(self, files: Mapping[str, bytes]) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder


def _sweep_scratch() -> None:
    """Remove the scratch folders of workers that were killed."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*"):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _SECONDS_TO_LOCK:
                with FileLock(folder / _LOCK, timeout=0):
                    shutil.rmtree(folder)
