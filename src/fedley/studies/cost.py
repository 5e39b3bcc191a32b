"""What a run will take, modelled from its steps and multiplications. Its parts' own work is not counted."""

import math

from fedley.core.machine import permitted_cores
from fedley.engine.plan import Plan
from fedley.methods.generators.cached import CachedGenerator
from fedley.studies.job import Cost

# Fitted to runs of `mlp` and `cnn` on one x86 server core.
MULTIPLICATIONS_A_SECOND = 3.3e10
SECONDS_A_STEP, SECONDS_A_TURN, SECONDS_A_RUN = 1e-4, 4e-4, 0.1
#: A shorter run ends before more workers have started.
SECONDS_WORTH_WORKERS = 6

_REPORT_BYTES = 12_000


def modelled_cost(plan: Plan) -> Cost:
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

    base = plan.spec.base.names if plan.spec.base else ()
    weights = sum(tensor.nbytes for name, tensor in plan.spec.module.state_dict().items() if name not in base)
    records = 3 * len(plan.dataset.train) + 3 * plan.stream.counts.size + rounds * (200 + 50 * cohort)
    alone = seconds < SECONDS_WORTH_WORKERS or plan.device.type != "cpu"
    # The weights are kept as the model and as the checkpoint.
    disk_bytes = 2 * weights + records + _REPORT_BYTES
    draws = isinstance(plan.method.holder("generate"), CachedGenerator)
    if draws and plan.device.type == "cpu":
        return Cost(seconds, disk_bytes, permitted_cores(), draws)
    return Cost(seconds, disk_bytes, 1 if alone else max(2, cohort), draws)
