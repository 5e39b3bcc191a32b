"""A study's runs on a Ray cluster. Each is set up here, and trains whole on one worker."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from fedley.core.display import Display
from fedley.core.errors import RunFailed
from fedley.engine.plan import Plan
from fedley.executors.cluster.node import NodeWorker
from fedley.executors.cluster.payloads import Payload, PayloadStore
from fedley.executors.cluster.workers import RayWorkers, RemoteCall
from fedley.executors.pool import Pool
from fedley.runs.folder import locked
from fedley.runs.planning import sent_code
from fedley.runs.results import metric_digests
from fedley.runs.run import train
from fedley.studies.job import Ending, Job, ending_of, plan_job
from fedley.studies.mirror import DriverFolder, Mirror
from fedley.targets.scoring import Metric


class _RemoteRun(RemoteCall, DriverFolder):
    """A run on a node. Its folder here is locked meanwhile."""

    def __init__(self, job: Job, payload: Payload, code: object) -> None:
        RemoteCall.__init__(self, _train, payload, code, job.folder.name)
        DriverFolder.__init__(self, job.folder)
        self.job, self.lock = job, ExitStack()
        self.lock.enter_context(locked(job.folder))

    def ending(self) -> Ending:
        self.lock.close()
        try:
            ending, copy = self.result()
        except Exception as error:
            return Ending(str(error) if isinstance(error, RunFailed) else f"{type(error).__name__}: {error}")
        return Ending(ending.error and ending.error.replace(copy, str(self.job.folder)), ending.warnings)


class RayRunner:
    def __init__(self, workers: RayWorkers) -> None:
        self._workers, self._payloads, self._locks = workers, PayloadStore(), ExitStack()

    def run(self, jobs: Sequence[Job], watch: Callable[[], None]) -> Iterator[tuple[Job, Ending]]:
        self._workers.start(len(jobs))
        # The longest first, so that no worker is left with a long run at the end.
        ordered = sorted(jobs, key=lambda job: -job.cost.seconds)
        unsent: list[tuple[Job, Ending]] = []
        for run in self._workers.map(self._set_up(ordered, unsent), in_order=False):
            yield run.job, run.ending()
        yield from unsent

    def close(self) -> None:
        self._workers.close()
        self._locks.close()

    def _set_up(self, jobs: Sequence[Job], unsent: list[tuple[Job, Ending]]) -> Iterator[_RemoteRun]:
        """One at a time, so that only the models which are in training take memory."""
        ready: list[_RemoteRun] = []

        def set_up(job: Job, _: Display) -> None:
            assert job.dataset is not None
            plan, metrics = plan_job(job, job.dataset), job.request.metrics
            ready.append(_RemoteRun(job, self._payloads.put((plan, metrics), plan), _code(plan, metrics)))
            self._locks.push(ready[-1].lock)

        for job in jobs:
            if (ending := ending_of(job.folder, partial(set_up, job))).error:
                unsent.append((job, ending))
            else:
                yield ready.pop()


def _code(plan: Plan, metrics: Mapping[str, Metric]) -> object:
    return sent_code(plan), metric_digests(metrics)


def _train(worker: NodeWorker, payload: Payload, code: object, name: str) -> tuple[Ending, str]:
    """On a worker: the ending, and the folder that its message may name."""
    folder = worker.scratch / "runs" / name

    def work(display: Display) -> None:
        plan, metrics = worker.receive(payload)
        if _code(plan, metrics) != code:
            raise RunFailed(
                "A module of yours is not the same on the node: its file was edited, or a variable of it was set, "
                "since the import, or a variable depends on the machine. Restart Python, and make what varies a field "
                "of the part."
            )
        plan = worker.on_own_device(plan)
        # A run whose checkpoints are scheduled by hand sends each one.
        after_round = partial(mirror.send_checkpoint, always=bool(plan.settings.checkpoint_every))
        with Pool(1) as pool:
            train(plan, folder, pool, display, lambda _: after_round(), metrics)

    try:
        mirror = Mirror(folder, worker.ask)
        ending = ending_of(folder, work)
        mirror.send()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return ending, str(folder)
