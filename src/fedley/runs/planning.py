"""From a request to a plan. Every refusal that does not concern the folder is made here, and nothing is written."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from torch import nn

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused
from fedley.core.hub_models import HUB_PREFIX, is_pretrained
from fedley.core.imports import import_object
from fedley.core.settings import FUNCTION_KEYS, Settings
from fedley.data import Dataset, load_dataset
from fedley.data.copies import row_hashes
from fedley.data.load import load_like
from fedley.engine.executor import Executor
from fedley.engine.plan import Plan
from fedley.executors.pool import Pool
from fedley.executors.worker import OTHER_CODE
from fedley.models import GINS, MODELS, ModelFunction, find_model
from fedley.parts.method import Method
from fedley.records.identity import Identity
from fedley.runs.checks import check_fit, check_plan, check_score, plan_warnings
from fedley.runs.code_checks import check_metrics
from fedley.runs.fine_tuning import find_pretrained, pretrained_model
from fedley.runs.fingerprint import code_digest
from fedley.runs.idle import idle_warnings
from fedley.runs.part_defaults import with_part_defaults, with_target_defaults
from fedley.runs.population import Population
from fedley.runs.recipe import build_method
from fedley.runs.request import Request
from fedley.runs.resolve import config_of, model_name, resolve
from fedley.runs.scopes import with_scopes
from fedley.simulation.proxy import altered
from fedley.training.base_weights import free_unused_bases
from fedley.training.hardware import choose_device, fits_on_device, worker_conditions
from fedley.training.model_checks import checked
from fedley.training.model_spec import ModelSpec, build_model, with_repeatable_base
from fedley.training.user_functions import UserFunctions


def make_plan(request: Request, population: Population, outside_study: bool = False) -> Plan:
    """Make a plan and check it. Unused settings get a warning only outside a study, which judges all its runs."""
    plan = draft_plan(request, population)
    with worker_conditions():
        check_plan(plan)
        check_metrics(plan, request.metrics)
        check_score(plan, request.metrics)
        plan.warnings = (
            *plan.warnings,
            *plan_warnings(plan),
            *(idle_warnings([request], plan.dataset.target) if outside_study else ()),
        )
    return plan


def draft_plan(request: Request, population: Population) -> Plan:
    """The plan, before the checks that need all clients' data or the server's."""
    dataset, stream = population.dataset, population.stream
    request = with_target_defaults(with_part_defaults(request), dataset.target)
    method, functions = build_method(request, population), _functions(request)
    # On a cluster the GPUs are the workers', and this machine need have none.
    device = choose_device(request.settings.device if request.settings.engine == "local" else "cpu")
    model, name, known_as = _model(request, dataset)
    check_fit(method, dataset, name, "graphs" if name in GINS else "values")
    free_unused_bases()
    with worker_conditions():
        spec = _built(model, _is_own(name), request.settings.seed, population, method)
        check_fit(method, dataset, name, spec.takes)
        settings, warnings = resolve(request, population, method, spec, name)

        config, other = config_of(settings, stream, method, dataset.target.scores), _proxy_data(settings, dataset)
        code = code_digest(
            method, own_module(settings, spec), model if _is_own(name) else None, functions, dataset.target
        )
        parts = {part.name: type(part) for part in method.parts}
        digests = dataset.digest + (other.digest if other else ""), stream.digest, code
        identity = Identity.of(config | {"model": known_as}, parts, *digests)
        base = spec.base.digest if spec.base else None
        identity = replace(identity, base_digest=base, split=dataset.release, first_digest=dataset.first_digest)
        size = dataset.train.inputs.nbytes + dataset.test.inputs.nbytes
        resident = fits_on_device(device, size, settings.gpu_share or 1)
        told = (*population.warnings, *warnings)
        plan = Plan(settings, dataset, stream, spec, method, device, config, identity, told, resident, None, functions)
        return replace(plan, altered_proxy=altered(settings, dataset, plan.data.proxy_rows, other))


def _model(request: Request, dataset: Dataset) -> tuple[ModelFunction, str, str]:
    """The function that builds the model, its name in the settings, and its name in the run's identity."""
    name, fitted = model_name(request, dataset), dataset.preprocessor
    if not isinstance(request.model, str):
        return request.model, name, name
    if not request.pretrained:
        return find_model(name, request.settings.norm, fitted.vocabulary, fitted.padding), name, name
    source = find_pretrained(request.settings, dataset)
    # Its folder may move, and the hub's newest commit may change.
    pinned = f"{HUB_PREFIX}{'folder' if source.is_local else source.name}@{source.revision}"
    return pretrained_model(source, fitted), name if source.is_local else pinned, pinned


def _built(model: ModelFunction, is_own: bool, seed: int, population: Population, method: Method) -> ModelSpec:
    dataset, target = population.dataset, population.dataset.target
    shape = dataset.input_shape, len(target.outputs)
    build = partial(
        build_model,
        model,
        *shape,
        seed,
        target.has_classes,
        dataset.preprocessor.vocabulary,
        per_pixel=target.per_pixel,
    )
    if is_own:
        spec = with_repeatable_base(lambda **options: checked(build(**options), dataset.train.inputs))
    else:
        spec = with_repeatable_base(build)
    for part in method.using("adapt_model"):
        part.adapt_model(spec.module)
    return with_scopes(spec, method)


def check_workers_code(plan: Plan, executor: Executor, warn: Callable[[str], None]) -> None:
    """Check that the workers have this process's version of the user's code, which they import from its files."""
    if plan.identity.digests["code_digest"] is None or (isinstance(executor, Pool) and executor.size == 1):
        return
    if {*executor.map(sent_code, None, range(2))} == {sent_code(plan)}:
        return
    if not isinstance(executor, Pool):
        raise Refused(f"The cluster would train with other values than yours, because {OTHER_CODE}")
    executor.dismiss_workers()
    warn(f"Running on one core, because {OTHER_CODE}")


def sent_code(plan: Plan, *_: object) -> str | None:
    """A digest of the user's code in the plan, as this process has it."""
    return code_digest(plan.method, own_module(plan.settings, plan.spec), None, plan.functions, plan.dataset.target)


def own_module(settings: Settings, spec: ModelSpec) -> nn.Module | None:
    """The model, if it is the user's code."""
    return spec.module if _is_own(settings.model) else None


def _is_own(model: str) -> bool:
    return not (model in MODELS or is_pretrained(model))


def _functions(request: Request) -> UserFunctions:
    named = {key: name for key in FUNCTION_KEYS if ":" in (name := getattr(request.settings, key) or "")}
    given = request.functions
    return UserFunctions(**{key: given[key] if key in given else import_object(name) for key, name in named.items()})


def _proxy_data(settings: Settings, dataset: Dataset) -> Dataset | None:
    """The other data set, less any sample that the run is tested on, or the run that this trial chooses for."""
    if (path := settings.proxy_data) is None:
        return None

    def read_like(own: Dataset) -> Dataset:
        if (kind := own.preprocessor.data.inputs) == "text":
            return load_like(DataSettings(data=path, inputs="text"), own.preprocessor)
        if own.preprocessor.bank:
            return load_like(DataSettings(data=path, inputs=kind, image_size=settings.image_size), own.preprocessor)
        shared = settings.model_dump(include={"image_size", "backbone", "backbone_pixels"})
        shared["inputs"] = kind if kind in ("sequence", "tokens") else settings.inputs
        return load_dataset(DataSettings(data=path, **shared))

    other = read_like(dataset)
    tested = np.isin(row_hashes(other.train.inputs), row_hashes(dataset.test.inputs))
    for each in dataset.related:
        tested |= np.isin(row_hashes(read_like(each).train.inputs), row_hashes(each.test.inputs))
    if tested.all():
        raise Refused("Every sample of proxy_data is in the test split. Give proxy data that is apart from it.")
    return replace(other, train=other.train.take(np.flatnonzero(~tested))) if tested.any() else other
