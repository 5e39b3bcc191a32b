"""The executor for a Ray cluster. The server and all state stay in this process, and every job goes out."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from fedley.core.errors import Refused
from fedley.engine.executor import Executor, Job, Result, Shared
from fedley.engine.plan import Plan
from fedley.executors.cluster.code import own_sources
from fedley.executors.cluster.node import RemoteJob, RemotePlan, Stored
from fedley.executors.cluster.serialising import serialise
from fedley.executors.cluster.workers import RayWorkers
from fedley.executors.pool import cannot_send
from fedley.methods.generators.remote import ReadsFiles
from fedley.training.choice import choose_trainer


class RayExecutor(Executor):
    """Serves one run after another. Runs that share their data or a generator's files send them once."""

    def __init__(self, workers: RayWorkers) -> None:
        self._workers = workers
        #: Each data set is kept, so that no other gets its id.
        self._datasets: dict[int, tuple[object, Stored]] = {}
        self._files: dict[str, Stored] = {}
        self._code: Stored | None = None

    @property
    def size(self) -> int:
        return self._workers.size

    def bind(self, plan: Plan, warn: Callable[[str], None]) -> None:
        try:
            content = Stored.of(serialise(plan, apart=plan.dataset))
        except Exception as error:
            raise Refused(f"The run cannot go to the cluster, because {cannot_send(error)}") from None
        if id(plan.dataset) not in self._datasets:
            self._datasets[id(plan.dataset)] = plan.dataset, Stored.of(serialise(plan.dataset))
        files = dict(self._files_of(part) for part in plan.method.parts if isinstance(part, ReadsFiles))
        self._code = self._code or Stored.of(own_sources())
        self._plan = RemotePlan(content, self._datasets[id(plan.dataset)][1], self._code, files)
        # Started sooner, they would hold the cluster's cores during the planning. Evaluation can always use two.
        self._workers.start(max(2, plan.runtime.workload.cohort))
        if self._workers.gpu_share:
            # Groups are cut, and the summary is written, for the workers' trainer and not for this CPU's.
            plan.runtime.choice = choose_trainer(plan.settings.trainer, replace(plan.runtime.workload, for_gpus=True))
        # A cluster that cannot take the run says so before anything is written.
        list(self.map(lambda *_: None, None, [None]))

    def map(
        self, function: Callable[[Any, Shared, Job], Result], shared: Shared, jobs: Iterable[Job]
    ) -> Iterator[Result]:
        stored = Stored.of(serialise((function, shared)))
        return self._workers.map(RemoteJob(self._plan, stored, serialise(job)) for job in jobs)

    def _files_of(self, part: ReadsFiles) -> tuple[str, Stored]:
        location, paths = part.files_read()
        if location not in self._files:
            self._files[location] = Stored.of({name: path.read_bytes() for name, path in paths.items()})
        return location, self._files[location]
