"""A run's scores agree with scikit-learn's, given the run's own predictions."""

import json

import numpy as np
import pytest
from sklearn import metrics
from toys import Knobs, blobs, spy

import fedley
from fedley import Stream
from fedley.core.sums import sum_of
from fedley.targets import Multiclass, Multilabel, Regression, multiclass, read_target, scoring
from fedley.targets.scoring import MOST_PASSES, Holdout


def overlapping(classes):
    rng = np.random.default_rng(classes)
    labels = rng.choice(classes, 400, p=np.arange(1, classes + 1) / sum(range(classes + 1)))
    inputs = (rng.normal(size=(400, 5)) + np.eye(5)[labels]).astype(np.float32)
    return {"x_train": inputs[:250], "y_train": labels[:250], "x_test": inputs[250:], "y_test": labels[250:]}


@pytest.mark.parametrize("classes", [2, 5])
def test_a_classifier_s_scores(train, classes):
    data = overlapping(classes)
    run = train(data=data, model="linear", rounds=3, lr=0.3, clients=3)
    truth, chances = data["y_test"], fedley.load(run).predict(data["x_test"]).probabilities
    expected = {
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, chances.argmax(1)),
        "macro_f1": metrics.f1_score(truth, chances.argmax(1), average="macro"),
        "brier": np.square(chances - np.eye(classes)[data["y_test"]]).sum(1).mean() / (1 + (classes == 2)),
        "auroc": metrics.roc_auc_score(truth, chances if classes > 2 else chances[:, 1], multi_class="ovr"),
        "client_mean": np.mean(run.summary["per_client"]),
        "b10": min(run.summary["per_client"]),
    }
    assert {key: run.summary[key] for key in expected} == pytest.approx(expected)
    assert {key: run.rounds[-1][key] for key in expected} == pytest.approx(expected)
    assert run.summary["constant_scores"]["accuracy"] == np.mean(truth == classes - 1)
    assert [run.summary[key] for key in ("r2", "rmse", "mae", "ap")] == [None] * 4


def test_a_model_with_one_answer_is_at_chance_and_never_predicts_the_others(train):
    summary = train(data=blobs([9] * 3), model=Knobs, clients=2).summary
    assert (summary["balanced_accuracy"], summary["auroc"], summary["never_predicted"]) == (1 / 3, 0.5, ["1", "2"])


def test_rounds_record_the_score_on_the_tasks_seen_so_far(train):
    run = train(data=blobs([30] * 6), tasks=3, clients=2, model="linear", lr=0.5)
    by_stage = [np.mean(scores[: stage + 1]) for stage, scores in enumerate(run.summary["task_scores"])]
    assert [record["seen_score"] for record in run.rounds] == pytest.approx(by_stage)
    assert run.rounds[0]["seen_score"] == pytest.approx(3 * run.rounds[0]["accuracy"])


def test_too_many_outputs_to_keep_cost_only_the_auroc(train, monkeypatch):
    settings = {"data": overlapping(5), "clients": 2, "metrics": {"loss": metrics.log_loss}}
    whole = train(**settings)
    monkeypatch.setattr(multiclass, "MOST_OUTPUTS", 10)
    assert train(**settings).summary["loss"] == whole.summary["loss"]
    assert train(**settings | {"metrics": None}).rounds == [whole.rounds[0] | {"auroc": None, "brier": None}]


def evaluated(target, truth, outputs, strata=None, clients=1, personal=False):
    """`outputs` is an array, or a function of the client and the rows."""
    strata = np.zeros(len(truth), int) if strata is None else strata
    classes = tuple(map(str, range(strata.max() + 1)))
    owners = np.arange(clients).repeat(2)
    labels = np.stack([np.arange(clients), np.arange(clients) + 1], 1).ravel() % len(classes)
    stream = Stream({}, classes, (tuple(range(len(classes))),), np.zeros((clients, 1), int), labels, owners)
    judge = target.scoring(Holdout(stream, truth, strata, None, "test", personal))
    answer = outputs if callable(outputs) else lambda client, rows: outputs[rows]
    found = judge.evaluate(((each, answer(each.client, each.rows)) for each in judge.assignments()), 0)
    return found.scores | found.details


@pytest.mark.parametrize("seed", range(3))
def test_the_scores_of_regression(seed):
    rng = np.random.default_rng(seed)
    truth, outputs = rng.normal(50, 10, (60, 1)), rng.normal(size=(60, 1)).astype(np.float32)
    found, values = evaluated(Regression(("y",), 50, 10), truth, outputs), 50 + 10 * outputs.astype(float)
    assert found["r2"] == pytest.approx(metrics.r2_score(truth, values)) == found["client_mean"]
    assert found["rmse"] == pytest.approx(metrics.mean_squared_error(truth, values) ** 0.5)
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(truth, values))


def test_several_outputs_are_standardised_apart_and_scored_as_their_uniform_average():
    rng, target = np.random.default_rng(0), Regression(("a", "b"))
    truth, outputs = rng.normal([1e6, 0], [0.1, 500], (60, 2)), rng.normal(size=(60, 2)).astype(np.float32)
    for _ in range(target.passes):
        target = target.updated(sum_of(map(target.statistics, (truth[:7], truth[7:], truth[:0]))))
    np.testing.assert_allclose([target.mean, target.std], [truth.mean(0), truth.std(0)], rtol=1e-9)
    assert read_target(json.loads(json.dumps(target.document()))) == target
    found, values = evaluated(target, truth, outputs), target.predict(outputs)
    assert found["r2"] == pytest.approx(metrics.r2_score(truth, values)) == found["client_mean"]
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(truth, values))
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(truth, values))


@pytest.mark.parametrize("seed", range(3))
def test_the_scores_of_several_labels_with_gaps_and_ties(seed):
    rng = np.random.default_rng(seed)
    truth, outputs = rng.choice([1, 0, -1], (80, 3)).astype(np.int8), rng.normal(size=(80, 3)).round(seed)
    found = evaluated(Multilabel(("a", "b", "c")), truth, outputs)
    known = [(one[one >= 0], score[one >= 0]) for one, score in zip(truth.T, outputs.T, strict=True)]
    assert found["auroc"] == pytest.approx(np.mean([metrics.roc_auc_score(*each) for each in known]))
    for key, judge in (("balanced_accuracy", metrics.balanced_accuracy_score), ("macro_f1", metrics.f1_score)):
        assert found[key] == pytest.approx(np.mean([judge(one, score > 0) for one, score in known]))


def test_a_thousand_personal_models_cost_about_twenty_passes_and_keep_their_scores():
    truth, answered, rng = np.arange(2000) % 10, [], np.random.default_rng(0)
    easy = rng.random(2000) < 0.9

    def outputs(client, rows):
        """Right on the easy samples of the client's two classes, and on no other."""
        answered.extend(rows)
        right = easy[rows] & np.isin(truth[rows], [client % 10, (client + 1) % 10])
        return np.eye(10, dtype=np.float32)[(truth[rows] + ~right) % 10]

    found = evaluated(Multiclass(tuple("abcdefghij")), truth, outputs, truth, clients=1000, personal=True)
    assert len(set(answered)) == 2000
    assert len(answered) <= 1.1 * MOST_PASSES * 2000
    assert found["client_mean"] == pytest.approx(easy.mean(), abs=0.005)
    assert found["accuracy"] == pytest.approx(0.2 * easy.mean(), abs=0.02)


def test_a_curve_of_personal_scores_costs_fewer_passes_than_the_final_score(train, monkeypatch):
    seen = []
    monkeypatch.setattr(scoring, "FEW_SAMPLES", 100)
    counting = spy(predictor=lambda model, state, inputs: seen.append(len(inputs)) or model(inputs).logits)
    totals = []
    train(
        data=overlapping(2),
        clients=10,
        alpha="iid",
        rounds=2,
        method=["local", counting],
        on_round=lambda _: totals.append(sum(seen)),
    )
    assert totals[0] <= 4.2 * 150
    assert totals[1] - totals[0] == 10 * 150


@pytest.mark.slow
def test_a_score_of_one_s_own_is_added_and_a_finished_run_is_scored_again_without_training(tmp_path):
    data, trained = overlapping(5), []
    settings = {"data": data, "rounds": 3, "clients": 2, "workers": 1, "out": tmp_path, "quiet": True}
    model = (fedley.run(**settings).folder / "model.safetensors").read_bytes()
    chances = fedley.load(tmp_path).predict(data["x_test"]).probabilities
    run = fedley.run(**settings, metrics={"mine": metrics.log_loss}, on_round=trained.append)
    assert run.summary["mine"] == pytest.approx(metrics.log_loss(data["y_test"], chances))
    assert ([record["round"] for record in trained], len(run.rounds)) == ([3], 3)
    assert (tmp_path / "model.safetensors").read_bytes() == model
    assert fedley.run(**settings, metrics={"mine": lambda labels, outputs: len(labels)}).summary["mine"] == 150


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"accuracy": max}, "has a key accuracy already"),
        ({"mine": metrics.accuracy_score}, "The metric mine fails on made-up outputs"),
        ([max], "should map names to functions"),
    ],
)
def test_a_metric_that_cannot_work_is_refused_before_training(train, tmp_path, given, reason):
    with pytest.raises(fedley.Refused, match=reason):
        train(metrics=given)
    assert not list(tmp_path.iterdir())


def test_no_metric_can_take_a_name_of_the_summary(train):
    from fedley.runs.results import SUMMARY_KEYS

    assert train(counts=[4]).summary.keys() == SUMMARY_KEYS
