"""What every built-in target must do."""

import numpy as np
import pytest
import toys
from in_process_sites import NAMES, Sites, simulate
from simulated_gpu import simulated_gpu
from typer.testing import CliRunner

import fedley
from fedley.cli import app
from fedley.core.sums import sum_of
from fedley.runs.population import read_data
from fedley.runs.request import read_request
from fedley.targets import TARGETS
from fedley.targets.scoring import DERIVED, scores_of
from fedley.testing import check_contract

COLUMNS = {
    "multiclass": {"label": "sick"},
    "multilabel": {"label": "sick,died"},
    "regression": {"label": "days"},
    "survival": {"label": "days", "event_column": "died"},
}


@pytest.fixture(params=TARGETS)
def case(request, tmp_path):
    """A folder for each site, and the settings that go with them."""
    name = request.param
    if name == "generation":
        folder, settings = request.getfixturevalue("instructions"), {"model": request.getfixturevalue("language_model")}
    elif name == "segmentation":
        folder, settings = request.getfixturevalue("pictures"), {"image_size": 16, "optimizer": "sgd"}
    else:
        rng, folder, settings = np.random.default_rng(0), tmp_path / "data", {"model": "linear", **COLUMNS[name]}
        for site in NAMES:
            (folder / site).mkdir(parents=True)
            for split, count in (("train", 40), ("test", 15)):
                a, b, noise = rng.normal(size=(3, count))
                rows = np.stack([a, b, a + noise > 0, b + noise > 0, 100 * np.exp(a + noise / 2)], axis=1)
                np.savetxt(folder / site / f"{split}.csv", rows, "%.6g", ",", header="a,b,sick,died,days", comments="")
    return folder, settings | {"target": name}


def test_scores_follow_from_the_total_of_any_parts_sums(case):
    folder, settings = case
    dataset, rng = read_data(read_request({"data": folder, "sites": True, **settings})), np.random.default_rng(0)
    target, labels = dataset.target, np.asarray(dataset.test.y_true)
    outputs = rng.integers(0, 3, labels.shape) if target.per_pixel else rng.random((len(labels), len(target.outputs)))
    outputs, parts = outputs.astype(np.float32), np.split(np.arange(len(labels)), [0, 4, 11])
    whole = scores_of(target, sum_of([target.score_sums(labels, outputs)]))
    joined = scores_of(target, sum_of(target.score_sums(labels[rows], outputs[rows]) for rows in parts))
    own = [key for key in target.scores if key in whole and key not in DERIVED]
    assert own[0] == target.scores[0]
    assert None not in [joined[key] for key in own]
    # The C-index of sites counts only the pairs within each.
    assert target.compares_samples or [joined[key] for key in own] == pytest.approx([whole[key] for key in own])


def test_real_sites_get_the_scores_of_a_simulation(tmp_path, case):
    folder, settings = case
    data, settings = {name: folder / name for name in NAMES}, settings | {"rounds": 1}
    simulated, deployed = simulate(tmp_path / "simulated", data, **settings), Sites(tmp_path, data, **settings).serve()
    for key in (TARGETS[settings["target"]].scores[0], "per_client", "b10"):
        assert deployed.summary[key] == pytest.approx(simulated.summary[key], rel=1e-3), key
    assert fedley.load(deployed).classes == fedley.load(simulated).classes
    assert not list(deployed.folder.glob("examples.*"))


def test_forgetting_is_no_score_for_one_task(tmp_path, case):
    with pytest.raises(fedley.Refused, match=r"af is undefined .* 1 task\. Choose auto or one of \w+"):
        fedley.compare(data=case[0], sites=True, **case[1], score="af", out=tmp_path / "study", quiet=True)


def test_probabilities_that_a_target_lacks_are_refused_before_the_data_is_read(tmp_path, case):
    run, name = toys.run(tmp_path / "run", data=case[0], sites=True, **case[1], rounds=1), case[1]["target"]
    out = tmp_path / ("masks" if name == "segmentation" else "out.csv")
    words = ["predict", str(run.folder), "absent.csv", "--probabilities", "--out", str(out)]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 2
    assert ("absent.csv" if name.startswith("multi") else "has no probabilities") in result.stderr


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(tmp_path, case):
    settings = {"data": case[0], "sites": True, "rounds": 2, **case[1]}
    with pytest.raises(toys.Stop):
        toys.run(tmp_path / "resumed", on_round=toys.stop_after(1), checkpoint_every=1, **settings)
    resumed, unbroken = (toys.run(tmp_path / name, **settings) for name in ("resumed", "unbroken"))
    assert toys.results_in(resumed.folder) == toys.results_in(unbroken.folder)
    assert resumed.examples == unbroken.examples


@pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")
def test_a_gpu_gives_the_scores_of_the_cpu(tmp_path, case):
    settings, key = {"data": case[0], "sites": True, **case[1]}, TARGETS[case[1]["target"]].scores[0]
    with simulated_gpu():
        there = toys.run(tmp_path / "there", **settings, device="cuda")
    assert there.summary[key] == pytest.approx(toys.run(tmp_path / "here", **settings).summary[key], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["generation", "segmentation"], indirect=True)
def test_workers_and_stops_change_no_bit(case):
    folder, settings = case
    check_contract("replay", **{"model": "unet"} | settings | {"image_size": None}, data=folder, clients=4, tasks=2)
