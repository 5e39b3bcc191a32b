"""Finding a model's LoRA adapters, in the form that peft gives them. A layer computes W + scale·BA."""

from typing import NamedTuple

from torch import nn

from fedley.core.errors import Refused
from fedley.training.network import Network


class Adapter(NamedTuple):
    #: The names of A (rank × inputs), B (outputs × rank) and W.
    a: str
    b: str
    weight: str
    scale: float
    #: Whether W is kept as inputs × outputs, as GPT-2's is.
    transposed: bool


def adapters_of(model: Network, method: str) -> list[Adapter]:
    adapters = [
        Adapter(
            f"{name}.lora_A.{key}.weight",
            f"{name}.lora_B.{key}.weight",
            f"{name}.base_layer.weight",
            layer.scaling[key],
            getattr(layer, "fan_in_fan_out", False),
        )
        for name, layer in model.module.named_modules()
        if isinstance(getattr(layer, "lora_A", None), nn.ModuleDict)
        for key in layer.lora_A
        if model.layout.spans[f"{name}.lora_B.{key}.weight"]
    ]
    if not adapters:
        raise Refused(
            f"{method} trains LoRA adapters, and the model has none. Give --model hf:OWNER/NAME with --trainable "
            "lora, or a model of your own to which peft has added them."
        )
    return adapters
