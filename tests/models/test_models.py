import pytest
import torch
from torch import nn

from fedley import Refused
from fedley.models import GINS, MODELS, SEQUENCE_MODELS, find_model


@pytest.mark.parametrize(
    ("name", "shape", "parameters"),
    [
        ("linear", (1, 28, 28), 7_850),
        ("mlp", (1, 28, 28), 199_210),
        ("cnn", (1, 28, 28), 582_026),
        ("cnn", (3, 32, 32), 878_538),
        ("resnet8", (3, 32, 32), 78_042),
        ("resnet18", (3, 32, 32), 11_173_962),
        ("resnet34", (3, 32, 32), 21_282_122),
    ],
)
def test_models_have_their_usual_size(name, shape, parameters):
    with torch.device("meta"):
        assert sum(tensor.numel() for tensor in find_model(name)(shape, 10).parameters()) == parameters


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("resnet34", *GINS, *SEQUENCE_MODELS)])
def test_models_take_oblong_images(name):
    pixels = (16, 23) if name == "unet" else ()
    assert find_model(name)((2, 16, 23), 7)(torch.randn(2, 2, 16, 23)).shape == (2, 7, *pixels)


@pytest.mark.parametrize(("norm", "kind"), [("batch", nn.BatchNorm2d), ("group", nn.GroupNorm)])
def test_norm_chooses_every_normalisation(norm, kind):
    layers = [type(layer) for layer in find_model("resnet8", norm)((3, 8, 8), 10).modules()]
    assert layers.count(kind) == layers.count(nn.Conv2d) == 9


@pytest.mark.parametrize(
    ("name", "shape", "reason"),
    [
        ("cnn", (1, 8, 8), "16 pixels a side"),
        ("cnn", (30,), "needs images"),
        ("resnet8", (30,), "needs images"),
        ("lstm", (1, 8, 8), "needs sequences"),
    ],
)
def test_a_model_that_cannot_take_the_data_is_refused(name, shape, reason):
    with pytest.raises(Refused, match=reason):
        find_model(name)(shape, 10)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("resnet-18", "Did you mean 'resnet18'"),
        ("math:pi", "is not a function"),
        (lambda shape, outputs: nn.Linear(3, outputs), "does not fit the data"),
        (lambda shape, outputs: nn.Linear(shape[0], outputs + 1), r"2 samples gave \(2, 3\)"),
        (lambda shape, outputs: None, "returned NoneType"),
    ],
)
def test_a_wrong_model_is_refused_before_anything_is_written(tmp_path, train, model, reason):
    with pytest.raises(Refused, match=reason):
        train(counts=[10], model=model)
    assert not list(tmp_path.iterdir())
