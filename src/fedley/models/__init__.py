"""The built-in models by name. Each is a function `(input_shape, outputs) -> nn.Module`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from fedley.core.errors import Refused, require_extra, unknown_name
from fedley.core.imports import import_object, plugins

if TYPE_CHECKING:
    from torch import nn

ModelFunction = Callable[[tuple[int, ...], int], "nn.Module"]


class GinShape(NamedTuple):
    layers: int
    width: int
    dropout: float
    virtual_node: bool = False


GINS = {
    "gin": GinShape(3, 64, 0.0),
    "gin-virtual": GinShape(3, 64, 0.0, virtual_node=True),
    "gin-4x128": GinShape(4, 128, 0.2),
    "gin-4x128-virtual": GinShape(4, 128, 0.2, virtual_node=True),
    "gin-5x300": GinShape(5, 300, 0.5),
    "gin-5x300-virtual": GinShape(5, 300, 0.5, virtual_node=True),
}
SEQUENCE_MODELS = ("cnn1d", "lstm")
#: The models that train by Adam unless told otherwise, with their learning rate under each optimiser.
ADAM_MODELS = {name: {"adam": 0.003 if shape.width == 64 else 0.001, "sgd": 0.3} for name, shape in GINS.items()} | {
    name: {"adam": 0.01, "sgd": 0.3} for name in SEQUENCE_MODELS
}
#: The same for a pretrained model, by the setting `trainable`.
FINE_TUNING_RATES = {
    "all": {"adam": 0.0001, "sgd": 0.01},
    "head": {"adam": 0.01, "sgd": 0.1},
    "lora": {"adam": 0.003, "sgd": 0.1},
}

MODELS = {
    "linear": "One linear layer: multinomial logistic regression.",
    "mlp": "Two hidden layers of 200, with ReLU.",
    "cnn": "Two 5×5 convolutions (32, 64) with ReLU and pooling, then 512 hidden units.",
    "cnn1d": "For sequences and token ids: two convolutions over time (32, 64), then their maximum and mean.",
    "lstm": "For sequences and token ids: an LSTM of 64, then its last state and its maximum.",
    "resnet8": "A small-image ResNet with three stages of one block (16, 32, 64 channels).",
    "resnet18": "ResNet-18 with a small-image stem.",
    "resnet34": "ResNet-34 with a small-image stem.",
    "unet": "For segmentation: a U-Net with four levels (16 to 128 channels).",
} | {
    name: f"For molecules: a GIN of {layers}×{width}{', with a virtual node' * virtual}."
    for name, (layers, width, _, virtual) in GINS.items()
}


def find_model(
    name: str, norm: str = "batch", vocabulary: int | None = None, padding: int | None = None
) -> ModelFunction:
    """The model function behind a built-in name, a plugin's name, or `module:function`."""
    if name in GINS:
        return partial(_gin, name)
    if name in MODELS:
        from fedley.models import basic, resnet, sequence, unet

        if name == "unet":
            return partial(unet.UNet, norm)
        if name in SEQUENCE_MODELS:
            return partial(sequence.sequence_model, name, vocabulary, padding=padding)
        return partial(resnet.resnet, name, norm) if name in resnet.STAGES else getattr(basic, name)
    reference = name if ":" in name else plugins("models").get(name)
    if reference is None:
        raise unknown_name("model", name, [*MODELS, *plugins("models")])
    function: ModelFunction = import_object(reference)
    if not callable(function):
        raise Refused(f"The model {name!r} is not a function. Name one that takes (input_shape, outputs).")
    return function


def _gin(name: str, input_shape: tuple[int, ...], outputs: int) -> "nn.Module":
    require_extra(f"The model {name}", "molecules", "torch_geometric")
    # PyTorch Geometric takes seconds to load.
    from fedley.models.gin import GIN

    return GIN(outputs, *GINS[name])
