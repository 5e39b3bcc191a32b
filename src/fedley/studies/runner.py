"""Where a study's runs train. Each core of this machine takes one run at a time, and runs share its GPUs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

from fedley.core.display import Display
from fedley.core.machine import permitted_cores
from fedley.core.settings import Settings
from fedley.data.dataset import Dataset
from fedley.executors.choice import open_executor
from fedley.executors.pool import Pool, cannot_send, wait_briefly
from fedley.executors.transport import Handle
from fedley.executors.worker import OTHER_CODE, WorkerDied
from fedley.studies.job import Job, JobResult, OtherCode, run_job

#: A place where one run at a time can train, as the function that starts a run there.
Slot = Callable[[Job], Future[JobResult]]
Watch = Callable[[], None]


class Runner:
    """Trains a study's runs. Make it early, so that its workers load PyTorch while this process does."""

    def __init__(self, execution: Settings, most_runs: int, display: Display) -> None:
        self._cores, self._display, self._open = execution.workers or permitted_cores(), display, ExitStack()
        local = execution.engine == "local"
        self._cluster = None if local else self._open.enter_context(open_executor(execution, display))
        size = min(self._cores, most_runs) if local else 1
        # This process takes no run while workers do, so that it can show their progress.
        self._pool = self._open.enter_context(Pool(size + 1 if size > 1 else 1, display.warn))
        self._datasets: dict[int, Handle] = {}

    def run(self, jobs: Sequence[Job], watch: Watch) -> Iterator[tuple[Job, JobResult]]:
        """Train each job, and yield it as it ends. Meanwhile, call `watch` now and then."""
        if any(job.on_gpu for job in jobs):
            self._pool.dismiss_workers()
        # One at a time, so that every core draws, and no two runs draw the same batch.
        yield from self._run_here([job for job in jobs if job.cost.draws], watch, self._cores)
        jobs = [job for job in jobs if not job.cost.draws]
        unsent: list[Job] = []
        with ExitStack() as stack:
            if len(slots := self._slots(jobs, stack)) < 2:
                yield from self._run_here(jobs, watch, self._cores)
                return
            for job, future in _dispatch(jobs, slots, watch):
                if (error := future.exception()) is None or isinstance(error, WorkerDied):
                    yield job, JobResult(str(error)) if error else future.result()
                    continue
                if not unsent:
                    cause = OTHER_CODE if isinstance(error, OtherCode) else cannot_send(error)
                    self._display.warn(f"Some runs go one at a time, because {cause}")
                unsent.append(job)
        yield from self._run_here(unsent, watch, 1)

    def close(self) -> None:
        """End whatever still runs."""
        self._open.close()

    def _slots(self, jobs: Sequence[Job], stack: ExitStack) -> list[Slot]:
        """Make a slot for each run that can go on at once. Where runs are few, they share out the spare cores."""
        gpus = min((job.gpus for job in jobs), key=len, default=())[: min(self._cores, len(jobs))]
        if len(gpus) > 1 and len({frozenset(job.gpus) for job in jobs}) == 1:
            import torch

            torch.cuda.empty_cache()
            # A worker stays with one GPU, since it would leave a context on each that it touched.
            pools = {gpu: stack.enter_context(Pool(gpus.count(gpu) + 1, self._display.warn)) for gpu in set(gpus)}
            return [partial(self._submit, pools[gpu], partial(_run_on_gpu, gpu)) for gpu in gpus]
        count = min(self._pool.size - 1, len(jobs))
        shares = (len(range(place, self._cores, count)) for place in range(count))
        return [partial(self._submit, self._pool, partial(_run_on_cores, cores)) for cores in shares]

    def _submit(self, pool: Pool, function: Callable[[Job, Dataset], JobResult], job: Job) -> Future[JobResult]:
        if id(job.dataset) not in self._datasets:
            self._datasets[id(job.dataset)] = self._pool.share(job.dataset)
        # The data travels apart from the job, since many share it.
        return pool.submit(function, replace(job, dataset=None), self._datasets[id(job.dataset)])  # type: ignore[arg-type]

    def _run_here(self, jobs: Sequence[Job], watch: Watch, cores: int) -> Iterator[tuple[Job, JobResult]]:
        """Train the runs one after another, with their clients on the cluster or on this many cores."""
        for job in jobs:
            with nullcontext(self._cluster) if self._cluster else _pool_for(job, cores) as executor:
                result = run_job(job, executor, self._display, watch)
            yield job, result


def _dispatch(jobs: Iterable[Job], slots: Iterable[Slot], watch: Watch) -> Iterator[tuple[Job, Future[JobResult]]]:
    """Start each job in the next free slot, and yield it as it ends."""
    # The longest first, so that no slot is left with a long run at the end.
    waiting = iter(sorted(jobs, key=lambda job: -job.cost.seconds))
    running = {slot(job): (job, slot) for slot, job in zip(slots, waiting, strict=False)}
    while running:
        for future in wait_briefly(running):
            job, slot = running.pop(future)
            if following := next(waiting, None):
                running[slot(following)] = following, slot
            yield job, future
        watch()


def _pool_for(job: Job, cores: int) -> Pool:
    return Pool(min(cores, job.cost.useful_cores))


def _run_on_cores(cores: int, job: Job, dataset: Dataset) -> JobResult:
    with _pool_for(job, cores) as pool:
        return run_job(replace(job, dataset=dataset), pool)


def _run_on_gpu(gpu: int, job: Job, dataset: Dataset) -> JobResult:
    import torch

    # The setting stays `cuda`, so that the run's config holds on a machine with fewer GPUs.
    torch.cuda.set_device(gpu)
    try:
        return _run_on_cores(1, job, dataset)
    finally:
        torch.cuda.empty_cache()
