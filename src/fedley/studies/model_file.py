"""model.safetensors: the module's `state_dict` under its own names, beside all else that prediction needs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fedley.core.files import check_format, replacing
from fedley.core.settings import Settings
from fedley.engine.federation import Federation
from fedley.engine.tensor_files import load_groups, save_groups
from fedley.methods import name_or_reference
from fedley.parts.state import Values
from fedley.studies.recipe import settings_of

MODEL_FORMAT = 1
_INPUTS, _SERVER, _CLIENT = "inputs", "server", "client."


@dataclass(frozen=True)
class SavedModel:
    header: dict[str, Any]
    state_dict: dict[str, Tensor]
    #: The `mean` and `std` that standardise inputs.
    statistics: Values
    #: The state of the part that holds `predictor`: the server's, or if it is personal each client's.
    server_state: Values
    client_states: dict[int, Values]


def save_model(path: Path, federation: Federation, settings: Settings) -> None:
    world = federation.world
    dataset, predictor = world.dataset, world.method.holder("predictor")
    groups = {
        "": {name: tensor.detach().clone() for name, tensor in federation.model.module.state_dict().items()},
        _INPUTS: {"mean": dataset.mean, "std": dataset.std},
    }
    header: dict[str, Any] = {
        "format": MODEL_FORMAT,
        "model": settings.model,
        "norm": settings.norm,
        "input_shape": dataset.input_shape,
        "classes": dataset.classes,
        "task_of_class": world.blueprint.task_of_class,
        "sites": world.stream.sites,
        "encoding": dataset.encoding,
        "predictor": None,
    }
    if predictor is not None:
        part = name_or_reference(predictor, "method")
        header["predictor"] = {"part": part, "name": predictor.name, "settings": settings_of(predictor)}
        if predictor.personal:
            for client in np.flatnonzero(world.stream.counts.any(axis=1)).tolist():
                groups[f"{_CLIENT}{client}"] = federation.store.get(client, predictor.name)
        else:
            groups[_SERVER] = federation.states[predictor.name].export()
    with replacing(path, durable=True) as scratch:
        save_groups(scratch, groups, header)


def load_model(path: Path) -> SavedModel:
    groups, header = load_groups(path)
    check_format(header.get("format"), MODEL_FORMAT, path)
    clients = {int(name.removeprefix(_CLIENT)): groups[name] for name in groups if name.startswith(_CLIENT)}
    return SavedModel(header, groups[""], groups[_INPUTS], groups.get(_SERVER, {}), clients)
