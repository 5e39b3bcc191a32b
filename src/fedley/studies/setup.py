"""A run that is ready to train. Every refusal that does not concern its folder is made here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedley.core.errors import Refused, some_of
from fedley.core.settings import Settings
from fedley.engine.federation import Federation
from fedley.engine.pool import Executor, Pool
from fedley.engine.store import ClientStore
from fedley.engine.traffic import Attendance
from fedley.models import MODELS, find_model
from fedley.parts.scene import World
from fedley.records.run import CHECKPOINT
from fedley.studies.fingerprint import code_digest
from fedley.studies.identity import Identity
from fedley.studies.population import Population
from fedley.studies.recipe import build_method, settings_of
from fedley.studies.request import Request
from fedley.training.blueprint import draw_up
from fedley.training.hardware import choose_device, fits_on_device, speeds_up_bfloat16, worker_conditions
from fedley.training.schedule import LocalPlan
from fedley.training.weights import is_finite


@dataclass(frozen=True)
class Setup:
    settings: Settings
    world: World
    #: The content of config.toml, less its format.
    config: dict[str, Any]
    identity: Identity
    warnings: tuple[str, ...]

    def federation(self, executor: Executor, folder: Path) -> Federation:
        settings = self.settings
        store = ClientStore(folder / CHECKPOINT, [part.name for part in self.world.method.parts])
        attendance = Attendance(settings.seed, settings.participation, settings.dropout)
        return Federation(self.world, attendance, executor, store)


def set_up(request: Request, population: Population) -> Setup:
    settings, dataset = population.settings, population.dataset
    method, device = build_method(request), choose_device(settings.device)
    model = find_model(request.model, settings.norm) if isinstance(request.model, str) else request.model
    with worker_conditions():
        blueprint = draw_up(
            model, dataset.input_shape, len(dataset.classes), settings.seed, population.stream.task_of_class
        )
        world = World(
            seed=settings.seed,
            dataset=dataset,
            stream=population.stream,
            blueprint=blueprint,
            method=method,
            plan=LocalPlan.of(settings),
            device=device,
            memory=settings.memory,
            validating=settings.score_on == "validation",
            resident=fits_on_device(device, dataset.train.inputs.nbytes + dataset.test.inputs.nbytes),
        )
        _check_scorable(world)
        config = _config(settings, world)
        code = code_digest(method, None if settings.model in MODELS else blueprint.module)
        identity = Identity.of(config, method.parts, dataset.digest, population.stream.digest, code)
        setup = Setup(settings, world, config, identity, population.warnings + _warnings(settings, device))
        with Pool(1) as pool:
            pool.bind(world, print)
            federation = setup.federation(pool, Path())
            if not all(map(is_finite, federation.model.weights()[:2])):
                raise Refused(
                    "The model starts with a parameter or buffer that is not finite. Register a mask that "
                    "holds infinities with persistent=False."
                )
            federation.call("check")
    return setup


def _config(settings: Settings, world: World) -> dict[str, Any]:
    unused = {"epochs"} if settings.local_steps else set()
    if world.stream.settings["alpha"] is None:
        unused |= {"alpha", "min_samples"}
    tables = {part.name: settings_of(part) for part in world.method.parts}
    values = settings.model_dump(exclude=unused, exclude_none=True)
    return values | {name: table for name, table in tables.items() if table}


def _check_scorable(world: World) -> None:
    stream = world.stream
    if not stream.counts.any():
        raise Refused("No client has any samples. Lower reserve, or give more data.")
    scored = np.bincount(stream.task_of_class[world.scored.labels], minlength=len(stream.tasks))
    for task in np.flatnonzero(scored == 0).tolist():
        classes = some_of(stream.classes[label] for label in stream.tasks[task])
        if world.validating:
            raise Refused(
                f"Task {task} ({classes}) has no validation samples, which are half of the reserve. Raise "
                "reserve, such as to 0.1; a class needs 10 training samples to spare one."
            )
        raise Refused(f"Task {task} ({classes}) has no test samples, so no score. Lower tasks, or add some.")


def _warnings(settings: Settings, device: torch.device) -> tuple[str, ...]:
    if settings.precision == "bfloat16" and not speeds_up_bfloat16(device):
        return ("This processor has no bfloat16 instructions, so float32 is likely faster as well as exact.",)
    return ()
