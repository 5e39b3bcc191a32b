"""What is refused or warned of once the data, the method and the model are all known."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

from fedley.core.errors import Refused, some_of, unknown_name
from fedley.core.machine import permitted_memory
from fedley.core.settings import CROPS, Settings
from fedley.core.stream_settings import BY_SITE
from fedley.core.text import counted
from fedley.data import Dataset
from fedley.data.backbones.tokenizer import TEXT_ENCODER
from fedley.engine.federation import Federation
from fedley.engine.masking import check_cohorts
from fedley.engine.plan import Plan
from fedley.executors.pool import Pool
from fedley.methods.shared.proxy import ProxyServerPart
from fedley.parts.masking import find_masking
from fedley.parts.method import Method
from fedley.parts.part import Part
from fedley.report.scores import BY_KEY, SCORES
from fedley.runs.code_checks import check_functions, check_other_sizes, check_own_target
from fedley.runs.results import COHORT_COSTS, constant_scores
from fedley.simulation.conditions import count_of
from fedley.targets.scoring import Metric
from fedley.training.choice import foreseen_obstacle
from fedley.training.compiler import IN_BFLOAT16, NO_COMPILER
from fedley.training.hardware import has_tf32, speeds_up_bfloat16
from fedley.training.network import Network
from fedley.updates.weights import is_finite

#: The share of the memory that a round's updates may take. The rest is for the data and the models.
_UPDATES_SHARE = 0.8


def check_fit(method: Method, dataset: Dataset, model: str, takes: str) -> None:
    if takes == "graphs" and dataset.train.graphs is None:
        raise Refused(
            f"The model {model} takes molecules' graphs, and {dataset.name} has none. Give a table with a column "
            "smiles, or use another model, such as mlp."
        )
    for part in method.parts if takes != "values" and dataset.target.has_classes else ():
        if part.uses_generator and dataset.preprocessor.length:
            raise Refused(
                f"{part.name} makes up inputs, and a text's token ids cannot be blended. Work on the features of a "
                f"text encoder: give --backbone {TEXT_ENCODER}, and --model linear or mlp."
            )
        if part.uses_generator:
            inputs = "token ids" if takes == "tokens" else takes
            raise Refused(f"{part.name} makes up inputs, and {inputs} cannot be blended. Use replay or logit-adjust.")
    for part in () if dataset.target.has_classes else method.parts:
        if part.needs_one_class or part.needs_class_tasks or part.uses_generator:
            raise Refused(
                f"{part.name} needs one class a sample, but the target of {dataset.name} is {dataset.target.name}: a "
                f"sample has {dataset.target.sample_has}. Use a method such as fedprox, scaffold, replay or ewc."
            )


def _check_target(plan: Plan) -> None:
    target = plan.dataset.target
    if target.own_scores():
        check_own_target(plan.dataset)
    for key in ("loss", "augment", "noisy_clients") if target.outputs_are_sums else ():
        if getattr(plan.settings, key) != Settings.model_fields[key].default:
            raise Refused(f"{key} does not apply to {target.name}, whose answers are among its inputs. Leave it out.")
    for part in (part for part in plan.method.parts if part.needs_logits and target.outputs_are_sums):
        raise Refused(f"{part.name} compares logits, which {target.name} does not keep. Use replay or ewc.")


def check_plan(plan: Plan) -> None:
    _check_target(plan)
    _check_conditions(plan)
    _check_scorable(plan)
    _check_memory(plan)
    if masking := find_masking(plan.method.parts):
        check_cohorts(plan, masking.fewest)
    check_other_sizes(plan)
    check_functions(plan)
    if plan.dataset.preprocessor.length and plan.spec.takes == "values":
        raise Refused(
            f"The model {plan.settings.model} takes no token ids, and the data is text. Use lstm, cnn1d or a model "
            f"with an embedding, or turn the texts into features with --backbone {TEXT_ENCODER}."
        )
    plan.spec.check_token_ids(plan.dataset.test.inputs, "The test split")
    if plan.altered_proxy is not None and len(plan.altered_proxy):
        plan.spec.check_token_ids(plan.altered_proxy.inputs, "The proxy_data")
    with Pool(1) as pool:
        pool.bind(plan, print)
        federation = Federation(plan, pool, Path())
        _check_finite(federation.model)
        federation.call("check")
        if mechanism := plan.method.mechanism:
            if moving := _moving(plan):
                raise Refused(
                    f"The model changes {some_of(moving)} without gradients as it trains. {mechanism.name} clips and "
                    "noises only trained parameters, so those changes may not be sent. Use a model without them; for "
                    "a moving average of the weights, add the part ema, and for spectral_norm, take weight_norm."
                )
            # A round without clients shows, before anything is written, a part that looks at them.
            federation.round, federation.sizes = 1, np.zeros_like(federation.sizes)
            federation.call("begin_stage")
            federation.run_round()


def _check_finite(network: Network) -> None:
    tensors, spans = network.module.state_dict(), network.layout.spans
    if names := [name for name, tensor in tensors.items() if spans.get(name) and not is_finite(tensor)]:
        raise Refused(
            f"The model changes {some_of(names)} as it trains, from values that are not finite, so the clients' "
            "changes cannot be averaged. Start from finite values: for a running minimum or an observer, pass a batch "
            "through the model in the function that builds it."
        )


def check_score(plan: Plan, metrics: Mapping[str, Metric]) -> None:
    name, own = plan.settings.score, plan.dataset.target.scores if plan.dataset.target.own_scores() else ()
    if name in ("auto", *own) or name.removeprefix("-") in metrics:
        return
    if name not in BY_KEY:
        raise unknown_name("score", name, ["auto", *own, *BY_KEY, *metrics])
    if plan.method.mechanism and name in COHORT_COSTS:
        raise Refused(f"A private run states no {name}, which would tell whom it asked. Choose another score.")
    if name == "simulated_seconds" and not plan.data.conditions.has_clock:
        raise Refused("The score simulated_seconds needs a clock. Give link_speed or compute_speed too.")
    if BY_KEY[name] in SCORES and name not in (defined := _defined_scores(plan)):
        raise Refused(
            f"The score {name} is undefined for {plan.dataset.name}, which has a {plan.dataset.target.name} target and "
            f"{counted(len(plan.stream.tasks), 'task')}. Choose auto or one of {some_of(defined, 20)}."
        )


def _defined_scores(plan: Plan) -> list[str]:
    """What the constant answer cannot be scored on, no model can."""
    if (target := plan.dataset.target).outputs_are_sums:  # it has no constant answer
        return [key for key in target.scores if key != plan.scoring.forgetting or plan.stream.stages > 1]
    return [key for key, value in constant_scores(plan).items() if value is not None and key in BY_KEY]


def plan_warnings(plan: Plan) -> Iterator[str]:
    method, network = plan.method, plan.runtime.network
    trainer_reason = (
        foreseen_obstacle(plan.runtime.workload) if plan.settings.trainer == "auto" else plan.runtime.choice[1]
    )
    yield from plan.scoring.warnings()
    for part in method.parts if plan.stream.stages == 1 else ():
        if part.against_forgetting:
            yield (
                f"{part.name} guards against forgetting earlier tasks, but this run has one stage, so there are none. "
                "Give tasks of 2 or more, or leave it out."
            )
    for part in method.parts:
        if isinstance(part, ProxyServerPart):
            yield from part.slowness(plan.stream.clients, plan.dataset.input_shape)
    if network.layout.has_local and not network.names("shared") and not method.exchanges and method.name != "local":
        yield (
            f"With {method.name}, every tensor of this model stays on the client. Nothing is sent, so clients train "
            "alone, and a part that acts on updates has no effect."
        )
    yield from _schedule_warnings(plan)
    if plan.spec.vocabulary and plan.spec.takes == "values":
        yield (
            f"The model {plan.settings.model} takes no token ids, so they are standardised like measurements. Use "
            "lstm, cnn1d or a model with an embedding; if they are measurements, give --inputs features."
        )
    if (mechanism := method.mechanism) and mechanism.delta * plan.stream.clients >= 1:
        yield (
            f"{mechanism.name}.delta is {mechanism.delta:g}, which with {plan.stream.clients:,} clients would allow "
            f"one client's data to be published whole. Give a value well under {1 / plan.stream.clients:.1g}."
        )
    if (local := method.local_mechanism) and local.delta * (rows := plan.stream.counts.sum(axis=1).max()) >= 1:
        yield (
            f"{local.name}.delta is {local.delta:g}, which with {rows:,} rows at a client would allow one of them to "
            f"be published whole. Give a value well under {1 / rows:.1g}."
        )
    for part in _sparing_buffers(plan):
        yield _buffers_travel(part)
    uncompiled = trainer_reason == NO_COMPILER and method.fits
    if uncompiled and "FEDLEY_NATIVE" not in os.environ and plan.settings.precision != "bfloat16":
        yield "With working compilers (cc and g++), this model would train faster. FEDLEY_NATIVE=0 silences this."
    if plan.settings.gpu_share and plan.settings.engine == "local" and plan.device.type != "cuda":
        yield f"gpu_share has no effect on {plan.device}. For a cluster's GPUs, add --engine ray."
    if plan.settings.precision == "tf32" and plan.settings.engine == "local" and not has_tf32(plan.device):
        yield f"TF32 needs an NVIDIA GPU from Ampere on, so this run on {plan.device} computes in float32."
    if plan.settings.precision == "bfloat16" and not speeds_up_bfloat16(plan.device):
        yield "This processor has no bfloat16 instructions, so float32 is likely faster as well as exact."
    elif trainer_reason == IN_BFLOAT16:
        yield "In float32 this model trains by compiled code, which is likely faster than bfloat16 as well."


def _moving(plan: Plan) -> list[str]:
    """The shared tensors that the model changes without gradients."""
    return sorted(plan.spec.moving.intersection(plan.runtime.network.names("shared")))


def _sparing_buffers(plan: Plan) -> list[Part]:
    """The parts that alter a client's parameters, and let its buffers pass."""
    if plan.method.mechanism or not len(plan.runtime.network.shared_buffers()):
        return []
    return [part for part in plan.method.using("upload") if not part.holds("upload_buffers")]


def _buffers_travel(part: Part) -> str:
    return (
        f"{part.name} alters the parameters that a client sends, but the model's buffers (such as batch norm "
        "statistics) travel as they are. Give the part an upload_buffers hook, or use a model without them, as with "
        "--norm group."
    )


def _schedule_warnings(plan: Plan) -> Iterator[str]:
    if part := plan.method.asynchronous:
        if part.buffer_size() >= (
            clients := max(map(np.count_nonzero, map(plan.stream.sizes, range(plan.stream.stages))))
        ):
            yield (
                f"{part.name} waits for {counted(part.buffer_size(), 'update')}, which is every client's, so no step "
                f"comes sooner than under fedavg. Give it a size below {clients}, or use more clients."
            )
        elif not plan.data.conditions.has_clock:
            yield (
                f"Without a clock, {part.name}'s clients answer in the order in which they are asked. Give "
                "compute_speed or link_speed, so that some are slower than others."
            )
    # A part that asks clients about themselves does so to rank them.
    selector = plan.method.holder("select")
    if selector and plan.settings.participation == 1 and "extra_uploads" in selector.assumptions():
        yield f"Every client is asked in every round, so {selector.name} has no choice to make. Lower participation."


def _check_conditions(plan: Plan) -> None:
    settings, method = plan.settings, plan.method
    if settings.folds == BY_SITE and not method.has_global_model:
        raise Refused(
            f"{method.name} has a model for each client, and none for a site that is left out. Use a method with a "
            "global model, such as finetune or ditto, or give --folds a number."
        )
    if method.local_mechanism and settings.precision != "float32":
        raise Refused(f"In {settings.precision}, a gradient could be longer than the clip. Leave precision out.")
    if settings.optimizer != "sgd" and (part := next((part for part in method.parts if part.needs_sgd), None)):
        raise Refused(
            f"{part.name} reads the mean gradient off a client's update, which works only for sgd. Set optimizer = sgd."
        )
    if settings.augment in CROPS and len(plan.dataset.input_shape) != 3:
        raise Refused("augment is for images, and these inputs are not. Leave it out.")
    if (target := plan.dataset.target).compares_samples:
        why = f"The loss of the target {target.name} compares samples with each other, so one sample alone has none."
        if settings.batch_size == 1:
            raise Refused(f"{why} Raise batch_size.")
        for part in filter(lambda part: part.needs_sample_losses, method.parts):
            raise Refused(f"{why} {part.name} needs each sample's loss. Use another method.")
    if plan.stream.task_domains and len(plan.stream.tasks) > 1:
        for part in filter(lambda part: part.needs_class_tasks, method.parts):
            raise Refused(
                f"{part.name} tells old classes from new ones, but these tasks are domains, which share every class. "
                "Use a method such as replay, derpp, lwf or ewc, or give the domains to clients with --skew domain."
            )
    has_local = plan.runtime.network.layout.has_local
    for keeper in method.using("local_tensors")[:1]:
        if not has_local:
            raise Refused(f"{keeper.name} keeps nothing on the clients, since what it names is frozen. Leave it out.")
        for part in filter(lambda part: part.needs_whole_model, method.parts):
            raise Refused(
                f"{part.name} runs the whole model on the server, and {keeper.name} keeps some of it on the clients. "
                "Keep one of them, or use finetune or ditto, which leave the global model whole."
            )
        for part in method.parts:
            if "proxy_data" in part.assumptions() and (part.holds("weighting") or part.scores_models):
                raise Refused(
                    f"{part.name} scores each client's model on the server, and {keeper.name} keeps some of it on the "
                    "clients. Keep one of them, or use finetune or ditto, which leave the global model whole."
                )
    for part in _sparing_buffers(plan):
        if part.upload_phase == "noise" and _moving(plan):
            raise Refused(_buffers_travel(part))
    if settings.rogue_clients and (holder := method.holder("round")):
        raise Refused(f"{holder.name}'s clients send no update for rogue_clients to replace. Leave one of them out.")


def _check_memory(plan: Plan) -> None:
    """Refuse a part that combines all of a round's updates at once, if those will not fit in memory."""
    settings, device, part = plan.settings, plan.device, plan.method.holder("combine")
    if part is None or plan.method.pools or settings.engine != "local":
        return
    clients = max(int(np.count_nonzero(plan.stream.sizes(stage))) for stage in range(plan.stream.stages))
    answers = round(count_of(settings.participation, clients) * (1 - settings.dropout) * (1 - settings.outage))
    # To score mixtures of the updates, a part stacks a copy of them.
    needed = answers * plan.runtime.network.weights().nbytes * (2 if part.scores_models else 1)
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else permitted_memory()
    if needed > _UPDATES_SHARE * memory:
        raise Refused(
            f"{part.name} needs all of a round's {answers:,} updates at once, which takes {needed / 1e9:,.1f} GB, and "
            f"{device} has {memory / 1e9:,.1f} GB in all. Lower participation to "
            f"{0.9 * settings.participation * _UPDATES_SHARE * memory / needed:.2g}, or take a smaller model."
        )


def _check_scorable(plan: Plan) -> None:
    stream = plan.stream
    if not stream.counts.any():
        raise Refused("No client has any samples. Lower reserve, or give more data.")
    for task in (task for task, classes in enumerate(stream.task_classes) if not classes):
        raise Refused(f"Task {task} ({some_of(stream.members(task))}) has no training samples. Lower tasks.")
    for task in np.flatnonzero(plan.scoring.task_sizes == 0).tolist():
        classes = some_of(stream.members(task))
        raise Refused(
            f"Task {task} ({classes}) has no {plan.settings.score_on} samples, so no score. Lower tasks, or add some."
        )
