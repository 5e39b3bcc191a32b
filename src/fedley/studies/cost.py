"""What a run needs, roughly: its time, the cores that it can use, and its room on a GPU."""

import math

import torch

from fedley.core.machine import permitted_cores
from fedley.engine.plan import Plan
from fedley.methods.generators.cached import CachedGenerator
from fedley.studies.job import Cost
from fedley.training import stacked

# Fitted to runs of `mlp` and `cnn` on one x86 server core.
MULTIPLICATIONS_A_SECOND = 3.3e10
SECONDS_A_STEP, SECONDS_A_TURN, SECONDS_A_RUN = 1e-4, 4e-4, 0.1
#: A shorter run ends before more workers have started.
SECONDS_WORTH_WORKERS = 6
#: Processes take turns on a GPU, so more of them gain only while the others compute on the host.
MOST_RUNS_A_GPU = 4
#: A process's CUDA context, cuDNN's workspace, and a pass of evaluation.
BYTES_A_PROCESS = 2 << 30


def modelled_cost(plan: Plan) -> Cost:
    """Measure a run by its steps and multiplications. Its parts' own work is not counted."""
    settings = plan.settings
    tasks, stages, clients = len(plan.stream.tasks), plan.stream.stages, plan.stream.clients
    cohort = max(1, round(settings.participation * clients))
    rounds = settings.rounds * stages
    turns = rounds * cohort * (1 - settings.dropout)
    if part := plan.method.asynchronous:
        turns = rounds * min(part.buffer_size(), clients)
    held = float(plan.stream.counts.sum()) / clients / tasks
    steps = settings.local_steps or settings.epochs * math.ceil(held / settings.batch_size)
    samples = settings.local_steps * settings.batch_size if settings.local_steps else settings.epochs * held
    scored = stages * math.ceil(settings.rounds / settings.eval_every) * len(plan.scored)
    # A training step is a forward pass and two more for the gradients.
    multiplications = (3 * turns * samples + scored) * plan.spec.cost
    seconds = (
        SECONDS_A_RUN + turns * (SECONDS_A_TURN + steps * SECONDS_A_STEP) + multiplications / MULTIPLICATIONS_A_SECOND
    )
    draws = isinstance(plan.method.holder("generate"), CachedGenerator)
    cores = permitted_cores() if draws else 1 if seconds < SECONDS_WORTH_WORKERS else max(2, cohort)
    return Cost(seconds, cores if plan.device.type == "cpu" else 1, draws)


def gpu_places(plan: Plan) -> tuple[int, ...]:
    """Name a GPU for each such run that fits at once. Without `gpu_share`, each has room for its data and cohort."""
    if plan.device.type != "cuda":
        return ()
    gpus = tuple(range(torch.cuda.device_count())) if plan.device.index is None else (plan.device.index,)
    if plan.settings.gpu_share:
        return gpus * math.floor(1 / plan.settings.gpu_share + 1e-9)
    workload, dataset = plan.runtime.workload, plan.dataset
    # Data stays on a GPU only where three times as much is free.
    data = 3 * (dataset.train.inputs.nbytes + dataset.test.inputs.nbytes)
    needed = BYTES_A_PROCESS + data + 2 * workload.cohort * stacked.bytes_a_client(workload)
    smallest: int = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
    return gpus * max(1, min(MOST_RUNS_A_GPU, smallest // needed))
