"""model.safetensors: the module's `state_dict` less its base, beside all else that prediction needs."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedley.core.errors import Refused
from fedley.core.files import check_format, replacing
from fedley.data.preprocessor import Preprocessor
from fedley.engine.evaluation import personal_models
from fedley.engine.federation import Federation
from fedley.engine.tensor_files import load_groups, save_groups
from fedley.methods import name_or_reference
from fedley.models import MODELS, ModelFunction
from fedley.models.pretrained import FineTuned
from fedley.parts.state import CPU, Values
from fedley.records import migrations
from fedley.records.run import PERSONAL
from fedley.runs.recipe import settings_of
from fedley.targets import Target, find_target, read_target
from fedley.training.base_weights import Base, frozen_parameters
from fedley.training.hardware import own_randomness
from fedley.training.model_spec import ModelSpec
from fedley.training.network import Network

MODEL_FORMAT = 3
_INPUTS, _TRIAL, _SERVER, _CLIENT, _OWN = "inputs", "trial", "server", "client.", "model."


@dataclass(frozen=True)
class SavedModel:
    header: dict[str, Any]
    target: Target
    preprocessor: Preprocessor
    state_dict: dict[str, Tensor]
    #: For each client with weights of its own, the entries of `state_dict` that they replace.
    client_tensors: dict[int, Values]
    #: The `mean` and `std` that standardise inputs.
    statistics: Values
    #: The state of the part that holds `predictor`: the server's, or if it is personal each client's.
    server_state: Values
    client_states: dict[int, Values]
    #: For a model of the user's own, its `trial_logits`, by which an edit to its code is noticed.
    trial_logits: Tensor | None

    def in_its_dtypes(self, model: ModelFunction) -> ModelFunction:
        """All floats were float32 in the run, unless the file says otherwise."""
        return model if self.header.get("mixed_dtypes") else lambda shape, outputs: model(shape, outputs).float()

    def with_its_base(self, spec: ModelSpec) -> ModelSpec:
        """A freshly built model, whose base is what the file leaves out. Refuses another base than the run's."""
        if (recorded := self.header.get("base")) is None:
            return replace(spec, base=None)
        base = Base.of(spec.module, frozen_parameters(spec.module).keys() - self.state_dict.keys())
        if base.digest != recorded["digest"]:
            raise Refused(
                f"The model's frozen weights are not those that the run had from {recorded['name']}. "
                "A run stores only what it trained. Restore those weights and leave them frozen, or train again."
            )
        return replace(spec, base=base)

    def network(self, spec: ModelSpec, client: int | None = None) -> Network:
        """The global model, or a client's."""
        network, base = Network(spec, CPU), spec.base.names if spec.base else ()
        kept = {name: tensor for name, tensor in network.module.state_dict().items() if name in base}
        try:
            network.module.load_state_dict(
                kept | self.state_dict | ({} if client is None else self.client_tensors[client])
            )
        except RuntimeError as error:
            raise Refused(f"This is not the model that the run trained. Give that one. ({error})") from None
        return network


@torch.no_grad()
def trial_logits(network: Network) -> Tensor | None:
    """What the model makes of some fixed noise, or None if that is random or not finite."""
    network.module.eval()
    with own_randomness():
        first, second = (network.forward(network.spec.trial_inputs(4, network.device)).cpu() for _ in range(2))
    if not (first.isfinite().all() and torch.allclose(first, second)):
        return None
    # Whole maps could take far more room than the model, so a few pixels stand for them.
    step = first.shape[-1] // 8 + 1
    return (first[..., ::step, ::step] if network.spec.per_pixel else first).clone()


def save_model(path: Path, federation: Federation, personal_apart: bool = False) -> None:
    """With `personal_apart`, what is each client's own goes into a file beside it, which only its owner can read."""
    plan, settings = federation.plan, federation.plan.settings
    dataset, predictor = plan.dataset, plan.method.holder("predictor")
    module, base = federation.model.module, plan.spec.base
    # A part may have changed it.
    base = base if base and base.is_unchanged_in(module) else None
    stored = {name: tensor for name, tensor in module.state_dict().items() if not (base and name in base.names)}
    groups = {
        "": {name: tensor.detach().clone() for name, tensor in stored.items()},
        _INPUTS: {"mean": dataset.mean, "std": dataset.std},
    }
    header: dict[str, Any] = {
        "format": MODEL_FORMAT,
        "model": settings.model,
        "norm": settings.norm,
        "seed": settings.seed,
        "input_shape": dataset.input_shape,
        "classes": dataset.target.outputs,
        # The setting may name a user's file, which finds the class from any folder.
        "target": dataset.target.document() | ({"name": settings.target} if ":" in settings.target else {}),
        "task_of_class": plan.stream.task_of_class.tolist(),
        "untrained": np.flatnonzero(~plan.stream.is_trained).tolist(),
        "sites": plan.stream.sites,
        "preprocessor": dataset.preprocessor.model_dump(mode="json"),
        "predictor": None,
    }
    if isinstance(module, FineTuned):
        header["pretrained"] = asdict(module.source)
    if any(
        each.is_floating_point() and each.dtype != torch.float32 for each in (*module.parameters(), *module.buffers())
    ):
        header["mixed_dtypes"] = True
    if base:
        header["base"] = {"name": settings.model, "digest": base.digest}
    if settings.model not in MODELS and (logits := trial_logits(federation.model)) is not None:
        groups[_TRIAL] = {"logits": logits}
    if predictor is not None:
        part = name_or_reference(predictor, "method")
        header["predictor"] = {"part": part, "name": predictor.name, "settings": settings_of(predictor)}
        if not predictor.personal:
            state = federation.states[predictor.name].export()
            groups[_SERVER] = {key: value for key, value in state.items() if key not in predictor.server_only}
        elif not federation.deployed:
            for client in np.flatnonzero(plan.stream.counts.any(axis=1)).tolist():
                groups[f"{_CLIENT}{client}"] = federation.store.get(client, predictor.name)
    if federation.deployed:
        header["completed_at_sites"] = not plan.method.has_global_model
    elif plan.method.personal_weights:
        groups |= {f"{_OWN}{client}": tensors for client, tensors in personal_models(federation)}
    if personal_apart and (personal := [name for name in groups if name.startswith((_CLIENT, _OWN))]):
        header["personal_file"] = "optional" if plan.method.has_global_model else "needed"
        with replacing(path.with_name(PERSONAL), durable=True) as scratch:
            scratch.touch(0o600, exist_ok=False)
            save_groups(scratch, {name: groups.pop(name) for name in personal})
    with replacing(path, durable=True) as scratch:
        save_groups(scratch, groups, header)


def load_model(path: Path, find: Callable[[str], type[Target]] = find_target) -> SavedModel:
    groups, header = load_groups(path)
    check_format(header.get("format"), MODEL_FORMAT, path)
    personal = path.with_name(PERSONAL)
    if (need := header.get("personal_file")) and os.access(personal, os.R_OK):
        groups |= load_groups(personal)[0]
    elif need == "needed":
        raise Refused(f"{path} has only the shared part of a personal model. Put the run's {PERSONAL} beside it.")
    states, tensors = (
        {int(name.removeprefix(prefix)): groups[name] for name in groups if name.startswith(prefix)}
        for prefix in (_CLIENT, _OWN)
    )
    if _INPUTS not in groups:
        raise Refused(f"{path} is not a run's final model. Give the run's folder, or its model.safetensors.")
    trial = groups.get(_TRIAL, {}).get("logits")
    header = migrations.model_header(header, *(groups[_INPUTS][key].tolist() for key in ("mean", "std")))
    target, fitted = read_target(header["target"], find), Preprocessor(**header["preprocessor"])
    return SavedModel(
        header, target, fitted, groups[""], tensors, groups[_INPUTS], groups.get(_SERVER, {}), states, trial
    )
