import numpy as np
import pytest
from rich.console import Console

import fedley
from fedley import Refused
from fedley.core.stream_settings import StreamSettings
from fedley.report.terminal import run_table
from fedley.streams.build import build_stream
from fedley.streams.saved import SavedStream
from fedley.targets.scoring import average_forgetting

SIZES = [400, 300, 250, 200, 200, 150, 120, 110, 100, 90]


def build(sizes=SIZES, **settings):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return build_stream(StreamSettings(**settings), labels, tuple(map(str, range(len(sizes)))))


@pytest.mark.parametrize(
    ("settings", "digest"),
    [
        ({"skew": "quantity"}, "9040e88761f082f92468db46"),
        ({"classes_per_client": 2, "tasks": 2}, "8146f98f65b8477d7e0fb8db"),
        ({"tasks": 3, "stages": 7, "rho": 0.6}, "783a5eec31e92a971a2bda22"),
    ],
)
def test_golden_digests_survive_saving(tmp_path, settings, digest):
    stream = build(**settings)
    stream.save(tmp_path / "s.json")
    assert SavedStream(tmp_path / "s.json").bind(stream.labels, stream.classes).digest[:24] == digest


@pytest.mark.parametrize("seed", range(5))
def test_quantity_skew_keeps_the_class_mix(seed):
    counts = build(skew="quantity", seed=seed, reserve=0, min_samples=2).counts
    sizes = counts.sum(axis=1, keepdims=True)
    assert counts.sum(axis=0).tolist() == SIZES
    assert sizes.max() > 5 * sizes.min() >= 10
    assert np.abs(counts - sizes * np.array(SIZES) / sum(SIZES)).max() < 2.5


def test_quantities_have_the_dirichlet_variance():
    sizes = build([20_000] * 2, skew="quantity", alpha=2, clients=1000, reserve=0).counts.sum(axis=1)
    assert (sizes / sizes.mean()).var() == pytest.approx(1 / 2, rel=0.2)


@pytest.mark.parametrize(("clients", "each", "tasks"), [(5, 2, 1), (23, 3, 1), (7, 10, 1), (9, 2, 3), (4, 1, 3)])
def test_each_client_holds_so_many_of_each_tasks_classes(clients, each, tasks):
    stream = build(clients=clients, classes_per_client=each, tasks=tasks, reserve=0)
    assert stream.counts.sum(axis=0).tolist() == SIZES
    for task in stream.tasks:
        held = stream.counts[:, list(task)] > 0
        assert set(held.sum(axis=1)) == {each}
        assert np.ptp(held.sum(axis=0)) <= 1
    assert max(np.ptp(column[column > 0]) for column in stream.counts.T) <= 1


def test_classes_per_client_replaces_alpha(capsys, train):
    assert "alpha" not in train(classes_per_client=2, alpha=0.1, model="linear").config
    assert "Ignoring alpha: classes_per_client decides" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"classes_per_client": 3, "tasks": 5}, "a task has only 2"),
        ({"classes_per_client": 2, "clients": 4}, "would leave classes unheld"),
        ({"classes_per_client": 1, "min_samples": 140}, "under min_samples"),
        ({"classes_per_client": 1, "skew": "quantity"}, "two ways to split"),
        ({"tasks": 3, "stages": 2}, "too few"),
        ({"stages": 2}, "there is only one"),
        ({"tasks": 2, "stages": 1000, "clients": 1_000_000}, "1,000 stages is over the limit"),
    ],
)
def test_impossible_streams_are_refused(settings, reason):
    with pytest.raises(Refused, match=reason):
        fedley.stream(**settings)


def test_recurring_tasks_extend_the_orders_and_move_no_sample():
    once, again = build(tasks=4, rho=1), build(tasks=4, rho=1, stages=10)
    assert again.orders[:, :4].tolist() == once.orders.tolist() != again.orders[:, 4:8].tolist()
    assert np.sort(again.orders[:, 4:8]).tolist() == [[0, 1, 2, 3]] * 10
    assert again.indices(0) == once.indices(0)
    assert build(tasks=4, rho=1, stages=4).document() == once.document()
    assert build(tasks=3, stages=7).orders[0].tolist() == [0, 1, 2, 0, 1, 2, 0]


def test_a_recurring_task_counts_once_in_forgetting():
    scores = np.array([[0.9, 0.95, 0], [0.2, 0.8, 0], [0.1, 0.3, 0.7], [0.6, 0.1, 0.4], [0.5, 0.9, 0.3]])
    # Task 1 is left out, as the one that the client ends on.
    assert average_forgetting(scores[:, None], np.array([[0, 1, 2, 0, 1]])) == pytest.approx((0.4 + 0.4) / 2)
    # Task 1's 0.95 came before the client met it.
    assert average_forgetting(scores[:, None], np.array([[0, 1, 2, 1, 0]])) == pytest.approx((-0.1 + 0.4) / 2)


def test_a_run_has_every_stage_and_reports_its_memory(capsys, train):
    run = train(tasks=2, stages=5, clients=2, alpha="iid", model="linear", method="replay", memory=10)
    assert [record["stage"] for record in run.rounds] == [0, 1, 2, 3, 4]
    assert np.shape(run.summary["task_scores"]) == (5, 2)
    Console(width=200).print(run_table(run))
    for shown in (capsys.readouterr().out, (run.folder / "report.html").read_text()):
        assert "720 B, with 10 real samples" in shown
        assert "With task ids" not in shown


def test_scores_with_task_ids_are_shown_apart(capsys, train):
    run = train(tasks=2, clients=1, model="linear", method="tagfed")
    Console(width=200).print(run_table(run))
    for shown in (capsys.readouterr().out, (run.folder / "report.html").read_text()):
        assert f"AFA {run.summary['task_aware']['afa']:.1%}, AF 0.0%" in shown.partition("With task ids")[2]
        assert "with no real samples" in shown
