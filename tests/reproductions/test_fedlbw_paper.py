"""One real round of each model of FedLBW's `paper` scale, with a very small cohort."""

import math
from pathlib import Path

import pytest

import fedley
from fedley.reproductions import PRESETS
from fedley.studies.claims.preset import Preset

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("study", "model", "changes"),
    [
        ("fashion", "cnn", {"method": "fedlaw", "fedlaw": {"epochs": 1}}),
        ("cifar10", "resnet18", {"method": "fedlbw", "proxy_data": "svhn"}),
        ("cifar100", "resnet34", {"method": "fedlbw", "classes": 10}),
    ],
)
def test_a_round_of_the_papers_model(tmp_path, request, study, model, changes):
    if study != "fashion":
        request.getfixturevalue("shared_data")
    elif not Path("/usr/share/datasets/fashion-mnist").is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    settings = Preset(PRESETS["fedlbw"]).grids("paper")[study].shared
    small = {"rounds": 1, "participation": 0.02, "local_steps": 2, "proxy_size": 40, "reserve": 0.02, "alpha": 0.1}
    plain = {key: value for key, value in settings.items() if "." not in key and key != "epochs"}
    run = fedley.run(out=tmp_path, quiet=True, workers=1, score_on="validation", **plain | small | changes)
    (record,) = run.rounds
    assert (run.config["model"], run.summary["status"], len(record["returned"])) == (model, "finished", 2)
    assert math.isfinite(record["loss"])
    assert sum(record["weights"]) == pytest.approx(1)
