"""From settings to jobs. Every run's refusals are made here, before any run trains."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedley.core.display import Display
from fedley.core.errors import Refused
from fedley.core.hub_models import is_pretrained
from fedley.core.settings import Settings
from fedley.core.stream_settings import BY_SITE, StreamSettings
from fedley.core.validation import validated
from fedley.data.split import Fold
from fedley.engine.plan import Plan
from fedley.models import MODELS
from fedley.report.formatting import settings_text
from fedley.runs.checks import check_plan
from fedley.runs.folder import reuse_warnings
from fedley.runs.part_defaults import with_part_defaults
from fedley.runs.planning import draft_plan, make_plan
from fedley.runs.population import Loaders, Population, as_stored, populate, read_data
from fedley.runs.request import IN_MEMORY, Request
from fedley.runs.resolve import model_name, optimizer_and_lr, resolve
from fedley.runs.results import is_complete, metric_digests
from fedley.studies.cost import gpu_places, modelled_cost
from fedley.studies.job import Job
from fedley.studies.run_folders import RunFolders, folder_name, run_digest
from fedley.studies.settings import MOST_RUNS
from fedley.training.hardware import worker_conditions

_COLUMNS = ("seed", "fold", "folder", "recipe", "study", "version", "score", "ranked_on")


class Planner:
    """Makes the jobs of a folder's studies. Runs that are the same become one job, in whichever study they are."""

    def __init__(self, store: Path, display: Display) -> None:
        self._display, self._folders = display, RunFolders(store, self.warn)
        self._jobs: dict[str, tuple[Job, Sequence[type]]] = {}
        self._loaders: Loaders = {}
        self._populations: dict[object, Population] = {}
        self._told: set[str] = set()
        #: The jobs whose folders hold all their results.
        self.finished: set[Job] = set()

    def plan(
        self, request: Request, seeds: Sequence[int], folds: Sequence[Any], label: str, shown: Mapping[str, Any]
    ) -> list[Job]:
        """Make a job for each seed and fold. `label` and `shown` set these runs apart from the study's others."""
        for name in request.metrics.keys() & {*_COLUMNS, *shown}:
            raise Refused(f"results.csv has a column {name} already. Give the metric another name.")
        title = ", ".join(filter(None, [label, settings_text(shown)]))
        request = as_stored(
            with_part_defaults(request).with_values(seed=seeds[0]), self._folders.earlier, self._loaders
        )
        chosen = [{"fold": fold} for fold in folds or self._folds_of(request)] or [{}]
        if len(seeds) * len(chosen) > MOST_RUNS:
            raise Refused(f"{title} has over {MOST_RUNS:,} runs. Name some folds with --fold, or give fewer seeds.")
        firsts: dict[str, tuple[Plan, str | None, tuple[int, ...]]] = {}
        jobs = []
        for own in (request.with_values(seed=seed, **fold) for seed in seeds for fold in chosen):
            population, settings = self._populate(own), own.settings
            fold = "" if settings.fold is None else f", fold {settings.fold}"
            # Seeds that share their test rows need only one full plan.
            key = population.dataset.digest + fold
            try:
                plan = self._reseeded(firsts[key][0], own, population) if key in firsts else make_plan(own, population)
            except Refused as refusal:
                raise Refused(f"{title}{fold}: {refusal}") from refusal.__cause__
            if key not in firsts:
                self._tell_of(plan)
                start = _own_start(own, population, plan)
                with worker_conditions():
                    firsts[key] = plan, start, gpu_places(plan)
            jobs.append(self._job(own, plan, f"{title}{fold}, seed {settings.seed}", shown, *firsts[key][1:]))
        return jobs

    def defaults(self, job: Job, keys: Collection[str]) -> dict[str, Any]:
        """Return the values that a job would have if these settings were not given."""
        given = {key: value for key, value in job.request.given.items() if key not in keys}
        # Some models and targets have a rate and an optimiser of their own.
        with suppress(Refused):
            plain = replace(job.request, settings=validated(Settings, (own := job.dataset.target.defaults) | given))
            model = model_name(plain, job.dataset)
            return job.identity.defaults | own | optimizer_and_lr(plain, job.dataset, model, lambda _: None)
        return job.identity.defaults

    def warn(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._display.warn(text)

    def _folds_of(self, request: Request) -> Sequence[int | str]:
        if (folds := request.settings.folds) != BY_SITE:
            return range(int(folds or 0))
        # Without sites, any name is refused in the right words.
        return read_data(request, loaders=self._loaders).sites or [""]

    def _populate(self, request: Request) -> Population:
        # With domains, an unset `tasks` is not the same as its default. The model may settle how arrays are read.
        decisive = {*StreamSettings.model_fields, "model", "proxy_data"}
        given = request.settings.model_dump_json(include=decisive, exclude_unset=True)
        key = given, Fold.of(request.settings), id(request.data), id(request.test_data), request.reading
        if key not in self._populations:
            self._populations[key] = populate(request, None, self._loaders)
        return self._populations[key]

    def _reseeded(self, first: Plan, request: Request, population: Population) -> Plan:
        """Return the plan of another seed, but with the first one's weights, since building a large model is slow."""
        lacks_classes = len(np.unique(first.scored.labels)) < len(first.dataset.classes)
        if lacks_classes or first.altered_proxy is not None or first.validating:
            # Then the seed decides whether each task has something to be scored on, or what the proxy holds.
            return make_plan(request, population)
        seed, stream = request.settings.seed, population.stream
        identity = replace(
            first.identity,
            settings=first.identity.settings | {"seed": seed},
            digests=first.identity.digests | {"stream_digest": stream.digest},
            # Frozen weights may be drawn from the seed.
            base_digest=None,
        )
        settings = resolve(request, population, first.method, first.spec, first.settings.model)[0]
        plan = replace(first, settings=settings, stream=stream, identity=identity, config=first.config | {"seed": seed})
        if plan.method.using("check"):
            with worker_conditions():
                check_plan(plan)
        return plan

    def _tell_of(self, plan: Plan) -> None:
        if plan.dataset.source_digest not in self._told:
            self._told.add(plan.dataset.source_digest)
            for note in plan.dataset.notes:
                self._display.say(note)
        for warning in plan.warnings:
            self.warn(warning)

    def _job(
        self, request: Request, plan: Plan, title: str, shown: Mapping[str, Any], start: str | None, gpus: Sequence[int]
    ) -> Job:
        identity = plan.identity
        digest, kinds = run_digest(identity, start), [type(part) for part in plan.method.parts]
        if digest in self._jobs:
            twin, twin_kinds = self._jobs[digest]
            if kinds != twin_kinds:
                raise Refused(
                    f"The parts of {title} and of {twin.title} are different classes with one name, code and "
                    "settings, so their runs cannot be told apart. Make what differs a field of the part."
                )
            return twin
        folder = self._folders.find(identity, start, folder_name(plan.method.name, identity, shown, plan.validating))
        # The data set stands for the arrays that it was made from.
        request = request if request.data is None else replace(request, data=IN_MEMORY)
        request = request if request.test_data is None else replace(request, test_data=IN_MEMORY)
        job = Job(
            title,
            request,
            plan.dataset,
            identity,
            plan.config,
            folder,
            modelled_cost(plan),
            plan.device.type != "cpu",
            plan.personal,
            metric_digests(request.metrics),
            gpus,
        )
        if is_complete(folder, plan, request.metrics):
            self.finished.add(job)
        for warning in reuse_warnings(folder, identity):
            self.warn(warning)
        self._jobs[digest] = job, kinds
        return job


def _own_start(request: Request, population: Population, plan: Plan) -> str | None:
    """A digest of the weights that a user's model has at seed 0, since two of one structure may start differently."""
    if plan.settings.model in MODELS or is_pretrained(plan.settings.model):
        return None
    if plan.settings.seed:
        plan = draft_plan(request.with_values(seed=0), population)
    digest = hashlib.sha256()
    module = plan.spec.module
    for tensor in (*module.parameters(), *module.buffers()):
        digest.update(tensor.detach().to_dense().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
