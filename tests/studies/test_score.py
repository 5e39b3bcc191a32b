"""What a study ranks and tunes on, and how many seeds it takes."""

import json

import numpy as np
import pytest

import fedley
from fedley.studies.claims.preset import Preset

pytestmark = pytest.mark.usefixtures("no_figures")

SMALL = {"model": "linear", "clients": 3, "rounds": 2, "batch_size": 128, "workers": 1, "quiet": True}


def index(folder):
    return json.loads((folder / "study.json").read_text())


def said(done):
    return " ".join(done.stdout.split())


@pytest.fixture
def rare_outcome(tmp_path):
    rng = np.random.default_rng(0)
    sick = rng.random(1500) < 0.05
    inputs = (rng.normal(size=(1500, 4)) + 0.5 * sick[:, None]).round(3)
    lines = (",".join([*map(str, row), "sick" if one else "well"]) for row, one in zip(inputs, sick, strict=True))
    (path := tmp_path / "rare.csv").write_text("\n".join(["a,b,c,d,label", *lines]))
    return ["--data", path, "--clients", 3, "--alpha", "iid", "--rounds", 5, "--workers", 1]


def test_a_rare_outcome_is_ranked_on_balanced_accuracy(tmp_path, command, rare_outcome):
    out = tmp_path / "s"
    done = command("compare", *rare_outcome, "--method", "fedavg,logit-adjust", "--seeds", 2, "--out", out)
    for text in (said(done), (out / "report.html").read_text(encoding="utf-8")):
        assert "ranked on balanced accuracy, because always answering “well” would be right for 9" in text
        assert "In 2 of its 2 runs, fedavg never predicts “sick”." in text
        assert "fedavg does not beat the constant answer, which scores 50.0% balanced accuracy." in text
        assert "logit-adjust leads" in text
    assert index(out)["score"] == "balanced_accuracy"

    again = command(
        "compare", *rare_outcome, "--method", "fedavg,logit-adjust", "--seeds", 2, "--out", out, "--score", "accuracy"
    )
    assert ("fedavg leads" in said(again), "0 to train" in again.stderr) == (True, True)


def test_a_run_is_flagged_and_its_score_only_picks_the_headline(tmp_path, command, rare_outcome):
    done = command("run", *rare_outcome, "--out", tmp_path / "r")
    assert "balanced accuracy 50.0%" in done.stderr
    assert "never predicts “sick”. This run does not beat the constant answer" in said(done)
    assert "balanced accuracy. Balanced accuracy 50.0%" in said(done)
    again = command("run", tmp_path / "r/config.toml", "--score", "auroc", "--out", tmp_path / "r")
    assert ("already holds this run" in again.stderr, "“sick”. AUROC" in said(again)) == (True, True)


@pytest.mark.parametrize(
    ("score", "message"),
    [
        ("acuracy", "Did you mean 'accuracy'"),
        ("-accuracy", "Did you mean 'accuracy'"),
        ("rmse", "rmse is undefined for digits, which has a multiclass target"),
        ("af", "af is undefined for digits, .* 1 task"),
        ("simulated_seconds", "needs a clock"),
    ],
)
def test_a_score_that_the_runs_would_lack_is_refused(tmp_path, score, message):
    with pytest.raises(fedley.Refused, match=message):
        fedley.compare(score=score, out=tmp_path / "s", **SMALL)
    assert not (tmp_path / "s").exists()


def test_training_alone_is_tuned_and_ranked_on_data_like_each_client_s(tmp_path):
    settings = SMALL | {"clients": 6, "alpha": 0.05, "reserve": 0.2, "batch_size": 32}
    rows = fedley.compare(method="local", tune={"lr": [1e-5, 0.1]}, seeds=1, out=tmp_path, **settings)
    ((row,), (tuned,)) = rows, index(tmp_path)["tuned"]
    assert (row["lr"], row["ranked_on"], row["score"]) == (0.1, "client_mean", row["client_mean"])
    assert row["client_mean"] > 0.8 > 0.5 > row["accuracy"]
    trials = sorted(map(fedley.Run, tmp_path.glob("runs/*-validation-*")), key=lambda run: run.config["lr"])
    assert [one["score"] for one in tuned["trials"]] == [run.summary["client_mean"] for run in trials]


def test_a_user_s_metric_decides_in_the_direction_given(tmp_path):
    def misses(labels, outputs):
        return float((outputs.argmax(axis=1) != labels).sum())

    study = SMALL | {"metrics": {"misses": misses}, "tune": {"lr": [1e-5, 0.3]}, "seeds": 1, "out": tmp_path}
    for score, rate in (("-misses", 0.3), ("misses", 1e-5)):
        (row,) = fedley.compare(score=score, **study)
        assert (row["lr"], row["score"], index(tmp_path)["score"]) == (rate, row["misses"], "misses")
    assert "score" not in fedley.Run(tmp_path / row["folder"]).config


def test_each_data_set_gets_the_score_that_suits_it(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 3))
    rows = fedley.compare(vary={"data": [(x, x[:, 0] > 0), (x, x[:, 0] + 0.1)]}, seeds=1, out=tmp_path, **SMALL)
    assert [row["score"] for row in rows] == [rows[0]["accuracy"], rows[1]["r2"]]


@pytest.mark.slow
def test_seeds_go_only_to_the_arms_in_contention_and_the_same_again(tmp_path):
    arms = [{"label": str(lr), "lr": lr} for lr in (0.3, 0.31, 1e-6)]
    study = SMALL | {"arms": arms, "alpha": "iid", "seeds": "auto", "max_seeds": 5, "margin": 0, "out": tmp_path}
    assert len(fedley.compare(dry_run=True, **study)) == 9
    rows = fedley.compare(**study)
    assert [row["method"] for row in rows] == ["0.3"] * 5 + ["0.31"] * 5 + ["1e-06"] * 3
    assert "Even 5 seeds, the most allowed, cannot tell" in rows.report.read_text(encoding="utf-8")
    (tmp_path / rows[1]["folder"] / "summary.json").unlink()
    assert [(row["folder"], row["score"]) for row in fedley.compare(**study)] == [
        (row["folder"], row["score"]) for row in rows
    ]
    assert len(list((tmp_path / "runs").iterdir())) == 13


def test_a_paper_keeps_its_score_and_its_number_of_seeds(tmp_path, command):
    head = 'title = "t"\nclaim = []\n[smoke.study.main]\nmethod = "local"\nmodel = "linear"\nrounds = 1\n'
    (preset := tmp_path / "p.toml").write_text(head + "seeds = 1")
    assert command("reproduce", preset, "--workers", 1, "--out", tmp_path / "s").exit_code == 0
    assert index(tmp_path / "s/main")["score"] == "accuracy"
    preset.write_text(head + 'seeds = "auto"')
    with pytest.raises(fedley.Refused, match="fixed beforehand"):
        Preset(preset).grids("smoke")
