import json

import numpy as np
import pytest
from toys import blobs

import fedley
from fedley import Refused
from fedley.core.stream_settings import StreamSettings
from fedley.streams.build import build_stream
from fedley.streams.orders import draw_orders, noisy_sort, order_distance
from fedley.streams.partition import largest_remainder, reserve_counts
from fedley.streams.saved import SavedStream

SIZES = [200, 150, 120, 100, 100, 80, 60, 55, 12, 3]


def build(sizes=SIZES, **settings):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return build_stream(StreamSettings(**settings), labels, tuple(map(str, range(len(sizes)))))


@pytest.mark.parametrize(
    ("settings", "digest"),
    [
        ({}, "d0cb51b3f469c04fae634c40"),
        ({"alpha": "iid", "clients": 7, "reserve": 0}, "f21b62b0e2475ed9d46ef23e"),
        ({"seed": 3, "alpha": 0.1, "tasks": 5, "rho": 0.5, "clients": 20}, "4a1ab03b851de082f12c02e7"),
        ({"seed": 2**63 - 1, "alpha": 1e-4, "tasks": 3, "rho": 1}, "ca95b78c14c3bf7d6309df58"),
        ({"alpha": 0.2, "min_samples": 30}, "f5c6a3666701abf6b3dc59f0"),
    ],
)
def test_golden_digests(settings, digest):
    """Published results name streams by these. A change here is a new stream format."""
    assert build(**settings).digest[:24] == digest


@pytest.mark.parametrize("seed", range(3))
def test_task_split_client_split_and_order_are_independent(seed):
    settings = {"seed": seed, "tasks": 5, "alpha": 0.3, "rho": 0.7}

    def moved_by(**change):
        before, after = build(**settings), build(**settings | change)
        return {key for key in ("tasks", "owners", "orders") if after.document()[key] != before.document()[key]}

    assert moved_by(rho=1) == {"orders"}
    assert moved_by(alpha=5) == moved_by(alpha="iid") == moved_by(reserve=0) == {"owners"}
    assert moved_by(tasks=2) == {"tasks", "orders"}
    assert moved_by(seed=seed + 1) == {"tasks", "owners", "orders"}
    assert moved_by(seed=99, stream_seed=seed) == set()


def test_more_clients_keep_the_tasks_the_reserve_and_the_first_orders():
    few, many = (build(clients=clients, tasks=5, rho=1) for clients in (4, 9))
    assert (few.tasks, few.reserve_indices()) == (many.tasks, many.reserve_indices())
    assert few.orders.tolist() == many.orders[:4].tolist()


@pytest.mark.parametrize(
    ("fewest", "reason"), [(10, "need 1,000 samples, but there are 200"), (1, "No split at alpha = 0.01")]
)
def test_pitfall_01_an_impossible_split_is_refused(fewest, reason):
    with pytest.raises(Refused, match=reason):
        build([20] * 10, clients=100, alpha=0.01, min_samples=fewest, reserve=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("alpha", [1e-4, 1e-320, 1e308])
def test_pitfall_01_extreme_alphas_deal_every_sample(alpha):
    owners = set()
    for seed in range(100):
        counts = build([20, 20], clients=4, alpha=alpha, seed=seed, reserve=0).counts
        assert counts.sum(axis=0).tolist() == [20, 20]
        owners.update(counts.nonzero()[0].tolist())
    assert owners == {0, 1, 2, 3}


@pytest.mark.parametrize("alpha", [0, -1, "nan", "inf", True, "low"])
def test_pitfall_01_alpha_must_be_positive(alpha):
    with pytest.raises(Refused, match="above 0, or iid"):
        fedley.stream(alpha=alpha)


@pytest.mark.parametrize("alpha", ["iid", 0.01, 0.5, 100])
@pytest.mark.parametrize("reserve", [0, 0.1])
def test_pitfall_02_every_sample_has_one_owner(alpha, reserve):
    stream = build([90, 10, 3], clients=7, alpha=alpha, reserve=reserve, tasks=2, rho=1)
    held = [row for client in range(7) for stage in range(2) for row in stream.indices(client, stage)]
    assert sorted(held + stream.reserve_indices()) == list(range(103))
    assert stream.sizes(0).sum() + stream.sizes(1).sum() == len(held)


def test_pitfall_02_the_test_set_stays_apart(train):
    data = blobs([90, 10, 3]) | {"x_test": np.zeros((20, 4), np.float32), "y_test": np.arange(20) % 3}
    summary = train(data=data, clients=7, model="linear").summary
    assert (summary["train_samples"], summary["test_samples"]) == (103, 20)


@pytest.mark.parametrize("labels", [[1, 2, 3], [-1, 1], [10, 20, 9999], ["cat", "dog"]], ids=str)
@pytest.mark.parametrize("alpha", ["iid", 0.5])
def test_pitfall_13_labels_need_not_count_from_zero(train, labels, alpha):
    data = blobs([20] * len(labels))
    data |= {key: np.array(labels)[data[key]] for key in ("y_train", "y_test")}
    run = train(data=data, alpha=alpha, clients=3, model="linear", rounds=3, lr=0.5)
    assert run.stream["classes"] == list(run.summary["per_class"]) == list(map(str, labels))
    assert np.shape(run.stream["counts"]) == (3, len(labels))
    assert run.summary["accuracy"] > 0.7


@pytest.mark.parametrize("alpha", [0.1, 1, 100])
def test_shares_have_the_dirichlet_variance(alpha):
    shares = build([1000] * 300, clients=5, alpha=alpha, reserve=0).counts / 1000
    assert shares.var() == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.1)


def test_iid_clients_differ_by_one_sample_at_most():
    counts = build(alpha="iid", clients=13).counts
    assert np.ptp(counts, axis=0).max() == np.ptp(counts.sum(axis=1)) == 1


def test_min_samples_is_met():
    assert build(alpha=0.2).counts.sum(axis=1).min() < 30 <= build(alpha=0.2, min_samples=30).counts.sum(axis=1).min()


def test_largest_remainder():
    assert largest_remainder(np.array([0.46, 0.35, 0.19]), 10).tolist() == [5, 3, 2]
    assert largest_remainder(np.ones(3), 4).tolist() == [2, 1, 1]


@pytest.mark.parametrize(
    ("sizes", "share", "reserved"),
    [
        ([6000] * 3, 0.01, [60] * 3),
        ([9000, 1000], 0.01, [50, 50]),
        ([140, 140], 0.01, [5, 5]),
        ([1000, 30, 9], 0.01, [5, 3, 0]),
        ([1000, 1000], 0.5, [100, 100]),
        ([1000, 1000], 0, [0, 0]),
    ],
)
def test_reserve_is_equal_by_class_within_bounds(sizes, share, reserved):
    assert reserve_counts(np.array(sizes), share, len(sizes)).tolist() == reserved
    assert build(sizes, reserve=share).document()["reserve"] == reserved


def test_tasks_partition_the_classes_evenly():
    tasks = build(tasks=4).tasks
    assert sorted(map(len, tasks)) == [2, 2, 3, 3]
    assert sorted(label for task in tasks for label in task) == list(range(10))
    with pytest.raises(Refused, match="10 classes cannot form 11 tasks"):
        build(tasks=11)


@pytest.mark.parametrize(("rho", "order"), [(0, [0, 1, 2]), (0.25, [0, 1, 2]), (0.5, [1, 0, 2]), (1, [1, 2, 0])])
def test_noisy_sort(rho, order):
    assert noisy_sort(np.array([[0.9, 0.1, 0.5]]), rho).tolist() == [order]


@pytest.mark.parametrize(("rho", "distance"), [(1 / 6, 0), (0.25, 0.032), (0.5, 0.2), (0.75, 0.378), (1, 0.5)])
def test_order_distance_has_its_expected_value(rho, distance):
    assert order_distance(draw_orders(0, 20_000, 5, rho)) == pytest.approx(distance, abs=0.005)


@pytest.mark.parametrize(("tasks", "warning"), [(1, "no effect with one task"), (3, "changes no client's order")])
def test_a_rho_without_effect_is_pointed_out(capsys, tasks, warning):
    fedley.stream(tasks=tasks, rho=0.2)
    assert warning in capsys.readouterr().err


def test_a_saved_stream_binds_to_the_same_data_in_any_interleaving(tmp_path):
    stream = build(tasks=3, rho=1)
    stream.save(tmp_path / "new" / "s.json")
    for labels in (stream.labels, np.random.default_rng(0).permutation(stream.labels)):
        assert SavedStream(tmp_path / "new" / "s.json").bind(labels, stream.classes).document() == stream.document()
    with pytest.raises(Refused, match="built for other data"):
        SavedStream(tmp_path / "new" / "s.json").bind(stream.labels[1:], stream.classes)


@pytest.mark.parametrize(
    "edit",
    [
        lambda document: document["orders"][0].reverse(),
        lambda document: document["counts"].reverse(),
        lambda document: document["owners"][0].reverse(),
        lambda document: document["settings"].update(clients=11),
        lambda document: document["settings"].update(rho="high"),
        lambda document: document["settings"].update(rho=None),
        lambda document: document.update(tasks=None),
        lambda document: document.pop("owners"),
        lambda document: document["settings"].update(stages=6),
        lambda document: document["settings"].update(classes_per_client=2),
    ],
)
def test_an_edited_stream_is_refused(tmp_path, edit):
    stream = build(tasks=3)
    document = json.loads(json.dumps(stream.document()))
    edit(document)
    (tmp_path / "s.json").write_text(json.dumps(document))
    with pytest.raises(Refused, match="not a stream as Fedley saved it"):
        SavedStream(tmp_path / "s.json").bind(stream.labels, stream.classes)


@pytest.mark.parametrize("alpha", [1, "iid"])
def test_a_run_takes_its_shape_from_a_saved_stream(tmp_path, train, alpha):
    stream = fedley.stream(clients=4, tasks=2, rho=1, alpha=alpha, seed=5)
    stream.save(tmp_path / "s.json")
    run = train(stream=tmp_path / "s.json", model="linear", seed=1)
    assert run.summary["stream_digest"] == stream.digest
    assert (run.config["clients"], run.config["tasks"], run.config["seed"]) == (4, 2, 1)
    with pytest.raises(Refused, match="clients = 5 is given, but the stream"):
        train(stream=tmp_path / "s.json", clients=5)


def test_real_sites_own_their_rows_and_survive_saving(tmp_path):
    rows = [f"{row},{row % 2},{'north' if row < 60 else 'south'}" for row in range(200)]
    (tmp_path / "t.csv").write_text("\n".join(["x,label,site", *rows]))
    settings = {"data": tmp_path / "t.csv", "client_column": "site", "reserve": 0}
    stream = fedley.stream(**settings)
    assert dict(zip(stream.sites, stream.counts.sum(axis=1), strict=True)) == {"north": 48, "south": 112}
    stream.save(tmp_path / "s.json")
    assert fedley.stream(stream=tmp_path / "s.json", **settings).digest == stream.digest
