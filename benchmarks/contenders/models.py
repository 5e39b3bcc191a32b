"""Fedley's `mlp` and `cnn` for Fashion-MNIST, layer for layer."""

from torch import nn

IMAGE_SHAPE = (1, 28, 28)
CLASSES = 10


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(28 * 28, 200),
        nn.ReLU(),
        nn.Linear(200, 200),
        nn.ReLU(),
        nn.Linear(200, CLASSES),
    )


def cnn() -> nn.Module:
    # Pooling before ReLU is the same function at less cost. Fedley does it, so the peers do too.
    return nn.Sequential(
        nn.Conv2d(1, 32, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(32, 64, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * 4 * 4, 512),
        nn.ReLU(),
        nn.Linear(512, CLASSES),
    )


MODELS = {"mlp": mlp, "cnn": cnn}
