"""This process and `size − 1` workers, each taking the next job when it is free: a round's, or a study's run."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from fedley.core.errors import RunFailed
from fedley.executors.transport import Channel, Handle
from fedley.executors.worker import Worker, WorkerDied

Shared = TypeVar("Shared")
Job = TypeVar("Job")
Result = TypeVar("Result")

#: Bounds the results that wait in memory for an earlier one.
JOBS_AHEAD = 4

_conditions = ExitStack()


class _OtherArithmetic(RunFailed):
    pass


class Pool:
    """The local executor. Make it early, so that its workers load PyTorch while this process does."""

    def __init__(self, size: int, warn: Callable[[str], None] = print) -> None:
        self.start(size)
        self._plan_channel = Channel()
        self._channels = [self._plan_channel]
        #: Those of maps that have ended, each with the jobs that were left running, and may still read it.
        self._returned: dict[Channel, list[Future[Any]]] = {}
        self._trains_by = ""
        self._plan: Any = None
        self._plan_handle: Handle | None = None
        self._warn = warn
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def size(self) -> int:
        return len(self._workers) + 1

    def start(self, workers: int) -> None:
        self._workers = [Worker() for _ in range(workers - 1)]
        self._threads = ThreadPoolExecutor(max(1, workers - 1), "fedley-worker")
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def share(self, value: object) -> Handle:
        """Put a value in shared memory until the pool closes. As an argument, the handle arrives as the value."""
        self._channels.append(Channel())
        return self._channels[-1].pack(value)

    def submit(
        self, function: Callable[..., Result], *arguments: Any, sent: Callable[[], None] = lambda: None
    ) -> Future[Result]:
        """Call the function on the next free worker, and once more on another if that one dies."""
        return self._threads.submit(self._run_there, function, arguments, sent)

    def bind(self, plan: Any, warn: Callable[[str], None]) -> None:
        """Hand a run's plan to every worker. A pool may serve one run after another."""
        wait(chain.from_iterable(self._returned.values()))
        self._plan, self._warn = plan, warn
        self._trains_by = plan.warm_up()
        if not self._workers:
            return
        try:
            self._plan_handle = self._plan_channel.pack(plan)
            self._idle = SimpleQueue()
            for future in [self._threads.submit(self._ready, worker) for worker in self._workers]:
                self._idle.put(future.result())
        except _OtherArithmetic as error:
            warn(f"Running on one core. {error}")
            self.dismiss_workers()
        except Exception as error:
            warn(f"Running on one core, because {cannot_send(error)}")
            self.dismiss_workers()

    def map(
        self, function: Callable[[Any, Shared, Job], Result], shared: Shared, jobs: Iterable[Job]
    ) -> Iterator[Result]:
        jobs = iter(jobs)
        first_jobs = list(islice(jobs, 2))
        jobs = chain(first_jobs, jobs)
        if not self._workers or len(first_jobs) < 2:
            yield from (self._run_here(function, shared, job) for job in jobs)
            return

        # A hook may start another map while this one waits, so each has a channel of its own.
        channel, pending = self._take_channel(), dict[Future[Result], Job]()
        try:
            yield from self._distribute(function, shared, channel.pack(shared), jobs, pending)
        finally:
            # An error, or a reader that stops early, leaves jobs behind.
            self._returned[channel] = [future for future in pending if not future.cancel()]

    def _distribute(
        self,
        function: Callable[..., Result],
        shared: Any,
        handle: Handle,
        jobs: Iterator[Job],
        pending: dict[Future[Result], Job],
    ) -> Iterator[Result]:
        """Queue every job for the workers. In place of waiting, take back one that has not started, and run it here."""
        # The first job always goes out, so that even the smallest run tries the workers' path.
        first, sent, ran_here = None, threading.Event(), dict[Future[Result], Result]()
        while True:
            for job in islice(jobs, JOBS_AHEAD * self.size - len(pending)):
                pending[self.submit(function, self._plan_handle, handle, job, sent=sent.set)] = job
            # Once this thread computes, it would keep the other threads from the interpreter for milliseconds.
            sent.wait()
            if (oldest := next(iter(pending), None)) is None:
                break
            first = first or oldest
            queued = (future for future in pending if future is not first and not future.done())
            if not oldest.done() and (mine := next(filter(Future.cancel, queued), None)):
                ran_here[mine] = self._run_here(function, shared, pending[mine])
                continue
            result = ran_here.pop(oldest) if oldest in ran_here else first_ended([oldest]).result()
            del pending[oldest]
            yield result

    def dismiss_workers(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.close()

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.dismiss_workers()
        self._threads.shutdown()
        # A thread may have been replacing a worker just then.
        self.dismiss_workers()
        for channel in self._channels:
            channel.close()

    def _take_channel(self) -> Channel:
        for channel, readers in list(self._returned.items()):
            if all(reader.done() for reader in readers):
                del self._returned[channel]
                return channel
        self._channels.append(Channel())
        return self._channels[-1]

    def _run_here(self, function: Callable[[Any, Shared, Job], Result], shared: Shared, job: Job) -> Result:
        from fedley.training.hardware import own_randomness

        # What the server draws must not depend on which jobs happened to run here.
        with own_randomness():
            return function(self._plan, shared, job)

    def _run_there(
        self, function: Callable[..., Result], arguments: tuple[Any, ...], sent: Callable[[], None]
    ) -> Result:
        worker = self._idle.get()
        try:
            if worker.death:  # on an earlier job, which has failed
                worker = self._replace(worker, worker.death, warn=False)
            try:
                return worker.call(function, *arguments, sent=sent)
            except WorkerDied as death:
                worker = self._replace(worker, death)
            return worker.call(function, *arguments)
        except WorkerDied as death:
            raise WorkerDied(
                f"{death} So did the one before it, on the same job. If memory ran out, lower --workers; the "
                "same command resumes from the last checkpoint."
            ) from None
        finally:
            sent()
            self._idle.put(worker)

    def _ready(self, worker: Worker) -> Worker:
        try:
            self._warm_up(worker)
        except WorkerDied as death:
            return self._replace(worker, death)
        return worker

    def _replace(self, dead: Worker, death: WorkerDied, warn: bool = True) -> Worker:
        if self._closed or dead not in self._workers:
            raise death
        if warn:
            self._warn(f"{death} Another takes over its job.")
        self._workers[self._workers.index(dead)] = worker = Worker()
        dead.close()
        if self._plan_handle:
            self._warm_up(worker)
        return worker

    def _warm_up(self, worker: Worker) -> None:
        if (theirs := worker.call(_warm_up_worker, self._plan_handle)) != self._trains_by:
            raise _OtherArithmetic(
                f"This process has the {self._trains_by} trainer but a worker the {theirs} one, which rounds "
                "differently. Set FEDLEY_NATIVE=0 before starting to use PyTorch in all."
            )


def cannot_send(error: BaseException) -> str:
    """The cause and the remedy for work that could not be sent to a worker."""
    return (
        f"the model or method cannot be sent to other processes ({type(error).__name__}: {error}). Keep open files, "
        "locks and the like out of them and of the variables that they use."
    )


def wait_briefly(futures: Collection[Future[Result]]) -> set[Future[Result]]:
    """Wait a moment for any future, and return those that are done. On Windows, Ctrl-C cannot end a long wait."""
    return wait(futures, 0.2, FIRST_COMPLETED).done


def first_ended(futures: Collection[Future[Result]]) -> Future[Result]:
    """Wait until one of the futures is done, and return it."""
    while not (ended := wait_briefly(futures)):
        pass
    return ended.pop()


def _warm_up_worker(plan: Any) -> Any:
    from fedley.training.hardware import worker_conditions

    _conditions.close()
    _conditions.enter_context(worker_conditions())
    return plan.warm_up()
