"""The built-in models by name. Each is a function `(input_shape, outputs) -> nn.Module`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from fedley.core.errors import Refused, unknown_name
from fedley.core.imports import import_object, plugins

if TYPE_CHECKING:
    from torch import nn

ModelFunction = Callable[[tuple[int, ...], int], "nn.Module"]

MODELS = {
    "linear": "One linear layer: multinomial logistic regression.",
    "mlp": "Two hidden layers of 200, with ReLU.",
    "cnn": "Two 5×5 convolutions (32, 64) with ReLU and pooling, then 512 hidden units.",
    "resnet8": "A small-image ResNet with three stages of one block (16, 32, 64 channels).",
    "resnet18": "ResNet-18 with a small-image stem.",
    "resnet34": "ResNet-34 with a small-image stem.",
}


def find_model(name: str, norm: str = "batch") -> ModelFunction:
    """The model function behind a built-in name, a plugin's name, or `module:function`."""
    if name in MODELS:
        from fedley.models import basic, resnet

        return partial(resnet.resnet, name, norm) if name in resnet.STAGES else getattr(basic, name)
    reference = name if ":" in name else plugins("models").get(name)
    if reference is None:
        raise unknown_name("model", name, [*MODELS, *plugins("models")])
    function: ModelFunction = import_object(reference)
    if not callable(function):
        raise Refused(f"The model {name!r} is not a function. Name one that takes (input_shape, outputs).")
    return function
