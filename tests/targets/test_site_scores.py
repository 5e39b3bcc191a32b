"""Scores made of sites' sums are those of their samples in one place."""

import json

import numpy as np
import pytest
from in_process_sites import Sites, simulate, write_arrays, write_tables
from sklearn import metrics

from fedley.core.sums import sum_of
from fedley.deploy import server
from fedley.targets import Multiclass, Multilabel
from fedley.targets.histograms import Ranking, ranking_scores
from fedley.targets.scoring import scores_of


def over_sites(target, labels, outputs, sites=4):
    """The sites differ, since each gets a run of the rows."""
    messages = [
        target.score_sums(*each) for each in zip(*(np.array_split(a, sites) for a in (labels, outputs)), strict=True)
    ]
    return scores_of(target, sum_of(messages)), messages


@pytest.mark.parametrize(
    ("rows", "rate", "gap", "scale", "offset"),
    [
        (2000, 0.4, 1, 1, 0),
        (2000, 0.4, 3, 40, 0),
        (2000, 0.4, 1, 0.02, -3),
        (20_000, 0.002, 2, 1, -6),
        (200_000, 0.3, 1, 3, 0),
    ],
    ids=["ordinary", "confident", "barely trained", "rare", "many"],
)
def test_histograms_give_the_auroc_and_the_ap(rows, rate, gap, scale, offset):
    rng = np.random.default_rng(0)
    labels = (rng.random((rows, 1)) < rate).astype(np.int8)
    shift = np.linspace(0, 1, rows)[:, None]
    outputs = (offset + scale * (rng.normal(size=(rows, 1)) + gap * (labels - 0.5) + shift)).astype(np.float32)
    found, _ = over_sites(Multilabel(("a",)), labels, outputs)
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(labels, outputs), abs=1e-4)
    assert found["ap"] == pytest.approx(metrics.average_precision_score(labels, outputs), abs=2e-4)


def test_probabilities_that_round_to_one_tie_as_they_do_in_one_place():
    rng, target = np.random.default_rng(0), Multiclass(("no", "yes"))
    labels = rng.integers(2, size=1000)
    outputs = (30 * (rng.normal(size=(1000, 2)) + np.eye(2)[labels])).astype(np.float32)
    expected = metrics.roc_auc_score(labels, target.predict(outputs)[:, 1])
    assert over_sites(target, labels, outputs)[0]["auroc"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("decimals", [1, 6])
def test_a_histogram_of_many_labels_stays_small_and_right(monkeypatch, decimals):
    # As fine as with 128 labels.
    monkeypatch.setattr("fedley.targets.histograms.PARTS", 128 * 8)
    rng = np.random.default_rng(0)
    labels = (rng.random((12_000, 8)) < np.geomspace(0.01, 0.5, 8)).astype(np.int8)
    outputs = (rng.normal(size=labels.shape) + 1.5 * labels).round(decimals).astype(np.float32)
    found, messages = over_sites(Multilabel(tuple("abcdefgh")), labels, outputs, sites=2)
    assert len(messages[0]["ranking"]) < 1000 * 8
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(labels, outputs), abs=1e-4)
    assert found["ap"] == pytest.approx(metrics.average_precision_score(labels, outputs), abs=2e-4)


def test_a_bin_holds_outputs_that_differ():
    ranking = Ranking([(np.float32([1.234500, 1.234502]), np.array([False, True]))])
    assert ranking_scores(ranking, 1)[0] == 1
    assert ranking_scores(dict(ranking), 1)[0] == 0.5


def arrays(form):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 4)).astype(np.float32) + np.arange(150)[:, None] % 3
    noisy = x[:, :3] + rng.normal(size=(150, 3)) + [1, -1, -2]
    y = {"multiclass": noisy.argmax(1) * 2 + (x[:, 3] > 1), "multilabel": noisy > 0, "regression": 9 + noisy[:, 0]}[
        form
    ]
    return {
        "x_train": x[:90].astype(np.float32),
        "y_train": y[:90],
        "x_test": x[90:].astype(np.float32),
        "y_test": y[90:],
    }


def numbers(value):
    if isinstance(value, dict | list):
        return [number for each in (value.values() if isinstance(value, dict) else value) for number in numbers(each)]
    return [value]


@pytest.mark.parametrize(("form", "more"), [("multiclass", {"tasks": 2}), ("multilabel", {}), ("regression", {})])
def test_a_deployment_has_every_score_of_the_simulation(tmp_path, form, more):
    from fedley.targets import SCORES

    data, settings = write_arrays(tmp_path / "data", arrays(form)), {"model": "linear", "rounds": 1, **more}
    simulated = simulate(tmp_path / "simulated", data, **settings)
    deployed = Sites(tmp_path, data, consent="rare-classes", **settings).serve()
    assert deployed.summary["target"] == form
    if form == "multilabel":  # The server does not learn each label's share of yes.
        simulated.summary["constant_scores"]["brier"] = None
    if form == "multiclass":
        assert deployed.summary["intervals"]["accuracy"] == pytest.approx(
            simulated.summary["intervals"]["accuracy"], abs=0.04
        )
    for key in (*SCORES, "constant_scores", "per_client_constant", "test_samples", "train_samples"):
        assert numbers(deployed.summary[key]) == pytest.approx(numbers(simulated.summary[key]), abs=1e-4), key
    if form == "multiclass":
        assert deployed.summary["stream_digest"] == simulated.summary["stream_digest"]
    assert deployed.rounds[-1].keys() == simulated.rounds[-1].keys()
    tables = [(run.folder / "clients.csv").read_text().splitlines() for run in (deployed, simulated)]
    assert len({tuple(line.rsplit(",", 2)[0] for line in table) for table in tables}) == 1


def test_a_site_with_few_test_samples_sends_the_brier_score_of_the_final_model_alone():
    from fedley.deploy.scores import site_sums

    labels, outputs = np.array([0, 1]), np.zeros((2, 2), np.float32)
    sent = (site_sums(Multiclass(("a", "b")), labels, labels, outputs, outputs[0], final) for final in (False, True))
    assert [list(each["sums"]["brier"]) for each in sent] == [[0, 0], [0.5, 2]]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda sums: sums.pop("right"),
        lambda sums: sums.update(right=sums["right"] + 50),
        lambda sums: sums.update(true=sums["true"] * 2),
        lambda sums: sums.update(predicted=np.zeros(9)),
        lambda sums: sums.update(ranking={"high": 1}),
    ],
)
def test_a_site_whose_sums_make_no_sense_is_left_out_of_the_scores(tmp_path, spoil):
    def meddle(name, request, reply):
        if (name, request["step"]) == ("north", "score"):
            spoil(reply["sums"])
        return reply

    run = Sites(tmp_path, write_tables(tmp_path / "data"), meddle, model="linear", rounds=1).serve()
    assert run.summary["deployment"]["unscored"] == ["north"]


def test_the_server_s_plan_has_no_row_for_a_site_s_sample(tmp_path, monkeypatch):
    plans, make = [], server.server_plan
    monkeypatch.setattr(server, "server_plan", lambda *given: plans.append(make(*given)) or plans[-1])
    run = Sites(tmp_path, write_tables(tmp_path / "data"), model="linear", rounds=1).serve()
    (plan,) = plans
    assert len(plan.dataset.train) == len(plan.dataset.test) == len(plan.stream.owners) == 0
    sizes = np.sum(json.loads((run.folder / "stream.json").read_text())["counts"], axis=1)
    assert run.rounds[0]["weights"] == pytest.approx(sizes / run.summary["train_samples"])
