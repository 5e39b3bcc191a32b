"""What a run's settings become, given the data, the model and the method."""

from pathlib import Path

import numpy as np
import pytest
from toys import blobs

from fedley import Part
from fedley.models import ADAM_MODELS
from fedley.runs.planning import draft_plan
from fedley.runs.population import populate
from fedley.runs.request import read_request

SEQUENCES = {"data": blobs([20, 20], (5, 2)), "inputs": "sequence", "model": "lstm"}
RATES = ADAM_MODELS["lstm"]


class ReadsGradients(Part):
    needs_sgd = True


def plan(**values):
    request = read_request({"data": blobs([20, 20])} | values)
    return draft_plan(request, populate(request))


@pytest.mark.parametrize(
    ("given", "optimizer", "lr"),
    [
        ({}, "sgd", 0.05),
        ({"lr": 0.5}, "sgd", 0.5),
        (SEQUENCES, "adam", RATES["adam"]),
        (SEQUENCES | {"lr": 0.05}, "adam", 0.05),
        (SEQUENCES | {"optimizer": "sgd"}, "sgd", RATES["sgd"]),
        (SEQUENCES | {"optimizer": "adamw"}, "adamw", RATES["adam"]),
        (SEQUENCES | {"momentum": 0.9}, "sgd", RATES["sgd"]),
        (SEQUENCES | {"method": "scaffold"}, "sgd", RATES["sgd"]),
        (SEQUENCES | {"method": ReadsGradients()}, "sgd", RATES["sgd"]),
    ],
)
def test_the_user_s_rate_wins_over_the_model_s_and_is_the_one_trained_with_and_recorded(given, optimizer, lr):
    found = plan(**given)
    local = found.runtime.workload.config
    assert (local.optimizer, local.lr) == (found.config["optimizer"], found.config["lr"]) == (optimizer, lr)
    assert any("needs sgd" in warning for warning in found.warnings) == ("method" in given)


@pytest.mark.parametrize(("method", "left"), [("fedavg", (0.2, 0.1)), ("local", (0, 0.1)), ("central", (0, 0))])
def test_a_method_that_sends_nothing_loses_nothing(method, left):
    settings = plan(method=method, dropout=0.2, stragglers=0.1).settings
    assert (settings.dropout, settings.stragglers) == left


def test_a_saved_stream_gives_its_shape_and_paths_hold_from_any_folder():
    np.savez("blobs.npz", **blobs([20, 20]))
    plan(data="blobs.npz", clients=3, alpha=2).stream.save(Path("saved.json"))
    settings = plan(data="blobs.npz", stream="saved.json").settings
    assert (settings.clients, settings.alpha) == (3, 2)
    assert [settings.data, settings.stream] == [str(Path(name).absolute()) for name in ("blobs.npz", "saved.json")]


def test_what_nothing_implies_stays_unset():
    assert not plan().config.keys() & {"group_column", "time_column", "test_data", "stream", "deadline"}
