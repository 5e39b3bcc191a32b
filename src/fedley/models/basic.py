"""The linear model, and the MLP and CNN of McMahan et al. (2017)."""

import math

from torch import nn

from fedley.core.errors import Refused

SMALLEST_CNN_SIDE = 16


def linear(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), outputs))


def mlp(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), 200),
        nn.ReLU(),
        nn.Linear(200, 200),
        nn.ReLU(),
        nn.Linear(200, outputs),
    )


def cnn(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    channels, height, width = image_shape("cnn", input_shape)
    if min(height, width) < SMALLEST_CNN_SIDE:
        raise Refused(
            f"The model cnn needs images of {SMALLEST_CNN_SIDE} pixels a side or more, but these are "
            f"{height}×{width}. Use mlp or resnet8."
        )
    pixels_left = math.prod(((side - 4) // 2 - 4) // 2 for side in (height, width))
    # ReLU and max pooling commute, and pooling first leaves ReLU a quarter of the work.
    return nn.Sequential(
        nn.Conv2d(channels, 32, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(32, 64, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * pixels_left, 512),
        nn.ReLU(),
        nn.Linear(512, outputs),
    )


def image_shape(model: str, input_shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(input_shape) != 3:
        raise Refused(f"The model {model} needs images, but each sample has shape {input_shape}. Use mlp or linear.")
    return input_shape
