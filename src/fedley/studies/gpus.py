"""Sharing this machine's GPUs between a study's runs."""

import math
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from fedley.core.display import Display
from fedley.data.dataset import Dataset
from fedley.executors.pool import Pool, first_ended
from fedley.executors.transport import Handle
from fedley.studies.job import Ending, GpuUse, Job, perform

if TYPE_CHECKING:
    from fedley.engine.plan import Plan

#: Processes take turns on a GPU, so more of them gain only while the others compute on the host.
MOST_RUNS_A_GPU = 4
#: A process's CUDA context, cuDNN's workspace, and a pass of evaluation.
BYTES_A_PROCESS = 2 << 30


def gpu_use(plan: "Plan") -> GpuUse | None:
    """Without `gpu_share`, a run gets room for its data and its whole cohort, and so trains as it would alone."""
    import torch

    from fedley.training.stacked import bytes_a_client

    if plan.device.type != "cuda":
        return None
    gpus = tuple(range(torch.cuda.device_count())) if plan.device.index is None else (plan.device.index,)
    if plan.settings.gpu_share:
        return GpuUse(gpus, math.floor(1 / plan.settings.gpu_share + 1e-9))
    workload, dataset = plan.runtime.workload, plan.dataset
    # Data stays on a GPU only where three times as much is free.
    data = 3 * (dataset.train.inputs.nbytes + dataset.test.inputs.nbytes)
    needed = BYTES_A_PROCESS + data + 2 * workload.cohort * bytes_a_client(workload)
    smallest = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
    return GpuUse(gpus, max(1, min(MOST_RUNS_A_GPU, smallest // needed)))


def places_for(jobs: Sequence[Job], cores: int) -> list[int]:
    """A GPU for each run that can go on at once. It is empty unless all runs may take the same GPUs."""
    uses = [job.gpu_use for job in jobs if job.gpu_use]
    if len(uses) < len(jobs) or len({use.gpus for use in uses}) != 1:
        return []
    return (list(uses[0].gpus) * min(use.runs_at_once for use in uses))[: min(cores, len(jobs))]


def run_on_gpus(
    jobs: Sequence[Job], places: list[int], display: Display
) -> Generator[tuple[Job, Future[Ending]], None, None]:
    """Each job as it ends. A worker stays with one GPU, since it would leave a context on each that it touched."""
    import torch

    torch.cuda.empty_cache()
    waiting, free = list(jobs), list(places)
    running: dict[Future[Ending], tuple[Job, int]] = {}
    shared: dict[int, Handle] = {}
    with ExitStack() as stack:
        pools = {gpu: stack.enter_context(Pool(places.count(gpu) + 1, display.warn)) for gpu in set(places)}
        while waiting or running:
            while waiting and free:
                job, gpu = waiting.pop(0), free.pop(0)
                if id(job.dataset) not in shared:
                    shared[id(job.dataset)] = pools[gpu].share(job.dataset)
                future = pools[gpu].submit(_perform_on, gpu, replace(job, dataset=None), shared[id(job.dataset)])
                running[future] = job, gpu
            job, gpu = running.pop(future := first_ended(running))
            free.append(gpu)
            yield job, future


def _perform_on(gpu: int, job: Job, dataset: Dataset) -> Ending:
    """The setting stays `cuda`, so that the run's config holds on a machine with fewer GPUs."""
    import torch

    torch.cuda.set_device(gpu)
    try:
        return perform(job, dataset, 1)
    finally:
        torch.cuda.empty_cache()
