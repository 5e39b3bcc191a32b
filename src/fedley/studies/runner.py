"""Where a study's runs train. `LocalRunner` gives each core of this machine one run at a time, and shares its GPUs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Protocol

from fedley.core.display import Display
from fedley.core.machine import permitted_cores
from fedley.executors.pool import Pool
from fedley.executors.transport import Handle
from fedley.executors.worker import OTHER_CODE, WorkerDied
from fedley.studies.gpus import places_for, run_on_gpus
from fedley.studies.job import Ending, Job, OtherCode, perform

_SECONDS_BETWEEN_LOOKS = 0.5


class Runner(Protocol):
    """All that a study asks of wherever its runs train."""

    def run(self, jobs: Sequence[Job], watch: Callable[[], None]) -> Iterator[tuple[Job, Ending]]:
        """`perform` each job, and yield it as it ends, with its files in `job.folder`. It may `watch` meanwhile."""

    def close(self) -> None:
        """End whatever still runs."""


class LocalRunner:
    """Make it early: its workers load PyTorch while this process does."""

    def __init__(self, cores: int | None, most_runs: int, display: Display) -> None:
        self._cores, self._display = cores or permitted_cores(), display
        size = min(self._cores, most_runs)
        # This process takes no run while workers do, so that it can show their progress.
        self._pool = Pool(size + 1 if size > 1 else 1, display.warn)
        self._datasets: dict[int, Handle] = {}

    def run(self, jobs: Sequence[Job], watch: Callable[[], None]) -> Iterator[tuple[Job, Ending]]:
        if any(job.on_gpu for job in jobs):
            self._pool.dismiss_workers()
        # One at a time, so that every core draws, and no two runs draw the same batch.
        yield from self._run_here([job for job in jobs if job.cost.draws], watch)
        jobs = [job for job in jobs if not job.cost.draws]
        # The longest first, so that no core is left with a long run at the end.
        ordered = sorted(jobs, key=lambda job: -job.cost.seconds)
        if len(places := places_for(jobs, self._cores)) > 1:
            with closing(run_on_gpus(ordered, places, self._display)) as ended:
                yield from self._collect(ended, watch)
        elif self._pool.size == 1 or len(jobs) < 2:
            yield from self._run_here(jobs, watch)
        else:
            share, spare = divmod(max(self._cores, len(jobs)), len(jobs))
            futures = {self._submit(job, share + (place < spare)): job for place, job in enumerate(ordered)}
            yield from self._collect(_as_they_end(futures, watch), watch)

    def _collect(
        self, ended: Iterable[tuple[Job, Future[Ending]]], watch: Callable[[], None]
    ) -> Iterator[tuple[Job, Ending]]:
        """Runs that a worker could not take go here afterwards."""
        unsent: list[Job] = []
        for job, future in ended:
            if (error := future.exception()) is None or isinstance(error, WorkerDied):
                yield job, Ending(str(error)) if error else future.result()
                continue
            if not unsent and isinstance(error, OtherCode):
                self._display.warn(f"Some runs go one at a time, because {OTHER_CODE}")
            elif not unsent:
                self._display.warn(
                    f"Some runs go one at a time, because their model or method cannot be sent to other processes "
                    f"({type(error).__name__}: {error}). To use every core, keep open files, locks and the like "
                    "out of them and of the variables that they use."
                )
            unsent.append(job)
        yield from self._run_here(unsent, watch, cores=1)

    def close(self) -> None:
        self._pool.close()

    def _run_here(
        self, jobs: Sequence[Job], watch: Callable[[], None], cores: int | None = None
    ) -> Iterator[tuple[Job, Ending]]:
        for job in jobs:
            assert job.dataset is not None
            yield job, perform(job, job.dataset, min(cores or self._cores, job.cost.useful_cores), self._display, watch)

    def _submit(self, job: Job, cores: int) -> Future[Ending]:
        if id(job.dataset) not in self._datasets:
            self._datasets[id(job.dataset)] = self._pool.share(job.dataset)
        dataset = self._datasets[id(job.dataset)]
        return self._pool.submit(perform, replace(job, dataset=None), dataset, min(cores, job.cost.useful_cores))


def _as_they_end(futures: dict[Future[Ending], Job], watch: Callable[[], None]) -> Iterator[tuple[Job, Future[Ending]]]:
    ended: SimpleQueue[Future[Ending]] = SimpleQueue()
    for future in futures:
        future.add_done_callback(ended.put)
    while futures:
        try:
            future = ended.get(timeout=_SECONDS_BETWEEN_LOOKS)
        except Empty:
            watch()
        else:
            yield futures.pop(future), future
