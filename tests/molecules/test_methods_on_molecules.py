import csv
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fedley.reproductions.presets.molecule_measures import loss_since_learning
from manual import ROOT, follow
from toys import NEED_ADAPTERS, spy, vector_of
from typer.testing import CliRunner

from fedley import Refused, Run
from fedley import load as load_run
from fedley.cli import app
from fedley.methods import METHODS
from fedley.reproductions import PRESETS
from fedley.studies.claims.preset import Preset

TOY = {"data": "toy-molecules", "model": "linear", "clients": 2, "tasks": 2, "local_steps": 3, "memory": 20}
PROMISED = ("fedprox", "scaffold", "replay", "derpp", "ewc", "fedlbw")
NEED_ONE_CLASS = {
    *("analytic", "feddkw", "fedlc", "fedntd", "logit-adjust", "lwf", "tagfed", "target"),
    *("glfc", "lga", "fedcbdr", "icarl", "mfcl", "lander", "refed-plus", "refit", "fedproto"),
    *("fedeas", "fedeas-linear", "fedeas-no-entropy", "uniform", "missing-only", "full-balance", "by-size"),
    *("equal-steps", "synthetic-only", "sliced-glfc", "sliced-lwf", "patches"),
}


@pytest.mark.parametrize("model", ["linear", pytest.param("gin", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_each_promised_method_has_an_effect(train, model):
    settings = TOY | {"model": model, "optimizer": "sgd", "reserve": 0.1, "rounds": 2}
    plain = vector_of(train(**settings))
    for method in PROMISED:
        run = train(**settings, method=method, **({"ewc": {"samples": 5}} if method == "ewc" else {}))
        assert run.summary["pooled_ap"] > run.summary["pooled_ap_chance"], method
        assert not torch.equal(vector_of(run), plain), method


@pytest.mark.parametrize("method", sorted(NEED_ONE_CLASS))
def test_a_part_that_needs_one_class_a_sample_is_refused_with_the_reason(train, tmp_path, method):
    with pytest.raises(Refused, match=f"{method} needs one class a sample, but the target .* is multilabel"):
        train(**TOY, method=method)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", sorted(METHODS.keys() - NEED_ONE_CLASS - {*PROMISED, *NEED_ADAPTERS, "trees", "fedws", "dp-sgd", "glm"})
)
def test_every_other_method_trains_a_gin(train, method):
    method = "dp+fedbn" if method == "dp" else method
    run = train(**TOY | {"model": "gin", "clients": 5, "alpha": "iid", "local_steps": 1}, method=method)
    assert (run.summary["status"], run.rounds[-1]["rejected"]) == ("finished", [])
    assert run.rounds[-1]["returned"]


def test_scaffold_keeps_sgd_and_given_settings_win(train):
    runs = train(**TOY, method="scaffold"), train(**TOY), train(**TOY, lr=0.5)
    assert [(run.config["optimizer"], run.config["lr"]) for run in runs] == [("sgd", 1), ("adam", 0.003), ("adam", 0.5)]


def test_validation_scores_come_from_a_fifth_of_the_training_molecules(train):
    summary = train(**TOY, rounds=5, score_on="validation").summary
    assert summary["test_samples"] == pytest.approx(summary["train_samples"] / 4, abs=8)
    assert summary["pooled_ap"] > 1.2 * summary["pooled_ap_chance"]


def test_a_smaller_proxy_has_the_reserve_s_share_of_positives(train):
    def share(**settings):
        seen = []
        watcher = spy(check=lambda server: seen.append(np.mean(server.proxy.labels > 0)))
        train(**TOY | {"tasks": 1}, reserve=0.3, method=["fedlbw", watcher], **settings)
        return seen[0]

    assert share(proxy_size=20) == pytest.approx(share(), abs=0.05)


def test_a_named_set_is_predicted_on_the_run_s_own_test_split(train):
    run = train(**TOY, label="acid")
    assert len(load_run(run).predict("toy-molecules").probabilities) == run.summary["test_samples"]


def test_the_loss_since_learning_has_no_best_score_in_it():
    scores = [[0.1, 0.9, 0.5, None], [0.7, 0.9, 0.9, None], [0.9, 0.9, 0.9, None], [0.8, 0.3, 0.2, None]]
    run = SimpleNamespace(summary={"task_scores": scores}, stream={"orders": [[2, 0, 3, 1]]})
    assert loss_since_learning(run) == pytest.approx((0.5 - 0.2 + 0.7 - 0.8) / 2)


def test_label_noise_flips_outcomes_and_leaves_gaps(train, load):
    clean, seen = load("toy-molecules").train.targets, []
    watcher = spy(prepare=lambda client: seen.append((client.samples.rows, client.samples.targets().numpy())))
    train(**TOY | {"tasks": 1, "clients": 1}, noisy_clients=1, label_noise=1, method=watcher)
    ((rows, targets),) = seen
    assert np.array_equal(targets, np.where(clean[rows] < 0, np.nan, 1 - clean[rows]), equal_nan=True)


@pytest.mark.parametrize("scale", ["smoke", "cpu", "paper"])
def test_the_preset_gives_every_granularity_the_same_rounds(scale):
    studies = Preset(PRESETS["hero-molecules"]).scales[scale].study.values()
    assert len({study["tasks"] * study["rounds"] for study in studies}) == 1
    assert scale == "smoke" or [study["tasks"] for study in studies] == [5, 15, 25]


@pytest.mark.slow
def test_the_smoke_scale_trains_all_on_as_many_samples_and_scores_the_same_assays(tmp_path):
    words = ["reproduce", "hero-molecules", "--scale", "smoke", "--workers", "1", "--out", str(tmp_path)]
    assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
    summaries = [Run(folder.parent).summary for folder in tmp_path.glob("runs/*/summary.json")]
    assert len(summaries) == 12
    assert len({(summary["samples_trained"], summary["pooled_ap_chance"]) for summary in summaries}) == 1
    claims = json.loads((tmp_path / "claims.json").read_text())["claims"]
    assert [(claim["measured"] is None, claim["verdict"]) for claim in claims] == [(False, "not tested")] * 8


@pytest.mark.slow
def test_the_manual_s_examples_run(tmp_path):
    assert "Traceback" not in follow(ROOT / "docs" / "molecules.md", tmp_path, Path(sys.executable).parent)
    with (tmp_path / "predictions.csv").open(encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert (header[:4], len(header), len(rows)) == (["sample", "smiles", "prediction", "p(acid)"], 7, 2)


@pytest.mark.slow
def test_the_defaults_get_twice_chance_on_tox21(train, shared_data):
    summary = train(data="tox21", model="gin", tasks=5, clients=5, rounds=10, method="replay", eval_every=10).summary
    assert summary["ap"] > 2 * summary["ap_chance"]
