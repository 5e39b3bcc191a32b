"""What a text encoder's sentence-transformers files say about making one vector of a text."""

import json
from pathlib import Path
from typing import TypedDict

from fedley.core.errors import Refused, first_line
from fedley.data.backbones.scaling import read_settings
from fedley.data.backbones.weights import MODULES, SENTENCE_CONFIG, BackboneWeights

#: In the order in which several are joined, with each one's key in the older files.
MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid")


class Pooling(TypedDict):
    modes: list[str]
    #: What follows: {"kind": "Normalize"}, or {"kind": "Dense", "path", "activation"}.
    steps: list[dict[str, str]]
    #: The most tokens that it was meant for.
    length: int | None
    lower_case: bool


def stated_pooling(weights: BackboneWeights) -> Pooling:
    """A model without such files gives the mean over its tokens."""
    try:
        stated = read_settings(weights.folder / SENTENCE_CONFIG)
        length, lower_case = int(stated.get("max_seq_length") or 0) or None, bool(stated.get("do_lower_case"))
        pooling = Pooling(modes=["mean"], steps=[], length=length, lower_case=lower_case)
        for module in read_settings(weights.folder / MODULES):
            _add(pooling, module["type"].rpartition(".")[2], module["path"], weights.folder)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Refused(
            f"Cannot follow the sentence-transformers files of the backbone {weights.name} ({first_line(error)}). "
            "Save it again, or choose another."
        ) from None
    return pooling


def describe_pooling(pooling: Pooling) -> str:
    steps = {"Dense": "a dense layer", "Normalize": "scaling to unit length"}
    return ", then ".join([f"{' and '.join(pooling['modes'])} pooling", *(steps[s["kind"]] for s in pooling["steps"])])


def _add(pooling: Pooling, kind: str, path: str, folder: Path) -> None:
    config = folder / path / "config.json"
    if kind == "Pooling":
        stated = json.loads(config.read_bytes())
        modes = stated.get("pooling_mode") or [mode for mode, key in MODES.items() if stated.get(key)]
        pooling["modes"] = [modes] if isinstance(modes, str) else modes
        if not modes or set(pooling["modes"]) - set(MODES):
            raise ValueError(f"its pooling is {modes}")
    elif kind == "Dense":
        activation = json.loads(config.read_bytes())["activation_function"].rpartition(".")[2]
        if activation not in ACTIVATIONS or not (folder / path / "model.safetensors").is_file():
            raise ValueError(f"{path} needs a model.safetensors and a usual activation")
        pooling["steps"].append({"kind": kind, "path": path, "activation": activation})
    elif kind == "Normalize":
        pooling["steps"].append({"kind": kind})
    elif kind not in ("Transformer", "Dropout"):
        raise ValueError(f"it has a module {kind}")
