import numpy as np
import pytest
from toys import blobs, results_in

import fedley
from fedley import Refused
from fedley.core.data_settings import DataSettings
from fedley.core.stream_settings import StreamSettings
from fedley.data import load_dataset
from fedley.data.load import Loader
from fedley.data.split import Fold
from fedley.report.stream_summary import StreamSummary
from fedley.streams.build import build_stream
from fedley.streams.strata import Domains

EVEN = [[100] * 10] * 4


def build(sizes, **settings):
    """`sizes` is domain × class."""
    sizes = np.array(sizes)
    domains, labels = (np.repeat(axis.ravel(), sizes.ravel()) for axis in np.indices(sizes.shape))
    names = [tuple(map(str, range(count))) for count in sizes.shape]
    settings = StreamSettings(**{"skew": "domain", "reserve": 0} | settings)
    return build_stream(settings, labels, names[1], domains=Domains(names[0], domains))


def mixes(stream):
    counts = np.array(stream.document()["domain_counts"])
    return counts / counts.sum(axis=1, keepdims=True)


def shifted(shift, inputs):
    """The training samples of each domain."""
    arrays = {"x_train": inputs, "y_train": np.arange(len(inputs)) % 2, "x_test": inputs[:4], "y_test": [0, 1] * 2}
    train = load_dataset(DataSettings(shift=shift), arrays).train
    return [train.inputs[train.domains == domain] for domain in range(4)]


@pytest.fixture
def places(tmp_path):
    """In the south the label is the feature, and in the north its opposite."""
    rows = [f"{(row % 2) ^ (row >= 100)},{row % 2},{'SN'[row // 100]},{row // 4}" for row in range(200)]
    (tmp_path / "t.csv").write_text("\n".join(["x,label,place,person", *rows]))
    return {"data": tmp_path / "t.csv", "skew": "domain"}


def test_golden_digest():
    assert build(EVEN).digest[:24] == "39b48c79a0f925b6d2fa046f"


@pytest.mark.parametrize("alpha", [1e-300, 0.01, 1, 1e300, "iid"])
@pytest.mark.parametrize("clients", [1, 3, 10, 200])
def test_clients_have_equal_sizes_and_class_mixes(alpha, clients):
    counts = build([[300, 100], [30, 10], [0, 0], [900, 300]], alpha=alpha, clients=clients).counts
    assert counts.sum(axis=0).tolist() == [1230, 410]
    assert np.ptp(counts.sum(axis=1)) <= 1
    assert np.abs(counts[:, 1] - counts.sum(axis=1) / 4).max() <= 2.25  # under one sample in each domain


@pytest.mark.parametrize("seed", range(3))
def test_alpha_runs_from_one_domain_a_client_to_one_mix_for_all(seed):
    assert (mixes(build(EVEN, alpha=1e-6, clients=8, seed=seed)).max(axis=1) == 1).all()
    assert np.abs(mixes(build(EVEN, alpha=1e4, clients=8, seed=seed)) - 0.25).max() < 0.02


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_mixes_have_the_dirichlet_variance(alpha):
    found = mixes(build([[10_000] * 2] * 4, alpha=alpha, clients=400))
    assert found.var() == pytest.approx(0.25 * 0.75 / (4 * alpha + 1), rel=0.15)


def test_small_clients_do_not_get_the_same_classes_of_every_domain():
    assert (build(EVEN, alpha=100, clients=500).counts > 0).sum(axis=1).mean() > 5


def test_tasks_are_classes_and_move_no_sample():
    plain, stream = build(EVEN), build(EVEN, tasks=5)
    assert stream.owners.tolist() == plain.owners.tolist()
    assert stream.tasks == stream.task_classes == build(EVEN[:1], tasks=5).tasks
    assert stream.reached(0).tolist() == list(stream.tasks[0])
    assert set(stream.labels[stream.indices(3, 1)]) == set(stream.tasks[1])
    assert StreamSummary(stream.document()).task_counts[1] == stream.sizes(1).tolist()


def test_tints_worked_by_hand():
    pictures = np.tile(np.array([0, 200], np.uint8), (8, 3, 8, 4))
    found = [each[0, :, 0, :2].T.tolist() for each in shifted("colour", pictures)]
    assert found == [
        [[0, 0, 0], [200, 200, 200]],
        [[100, 20, 0], [200, 160, 100]],
        [[0, 20, 100], [100, 160, 200]],
        [[60, 60, 60], [140, 140, 140]],
    ]


def test_blur_spreads_a_point_within_its_own_channel():
    pictures = np.zeros((8, 3, 64, 64), np.float32)
    pictures[:, 1, 32, 32] = 1
    for sigma, found in enumerate(shifted("blur", pictures)):
        assert found[0].sum(axis=(1, 2)) == pytest.approx([0, 1, 0], abs=1e-5)
        assert found[0, 1].sum(axis=0) @ (np.arange(64) - 32) ** 2 == pytest.approx(sigma**2, rel=0.01)


def test_noise_grows_by_domain_in_each_inputs_own_units():
    pictures = np.full((8, 1, 40, 40), 100, np.uint8)
    pictures[:, 0, 0, :2] = 0, 200
    assert [each[:, :, 1:].std() for each in shifted("noise", pictures)] == pytest.approx([0, 20, 40, 55], rel=0.05)
    numbers = np.outer(np.arange(4000) % 2, [2, 2000, 0])
    for domain, found in enumerate(shifted("noise", numbers)):
        assert found.var(axis=0) == pytest.approx(np.array([1, 1e6, 0]) * (1 + (domain / 3) ** 2), rel=0.12)


def test_each_shift_is_repeatable_and_has_a_cache_entry_of_its_own():
    settings = [DataSettings(shift=shift) for shift in (None, "rotation", "colour", "blur", "noise")]
    assert len({load_dataset(each).digest for each in settings}) == 5
    rows = Loader(settings[-1]).rows()
    assert (rows.training.inputs == load_dataset(settings[-1]).train.inputs).all()


def test_a_table_gets_noise_and_each_person_one_domain(places):
    stream = fedley.stream(**places, group_column="person", alpha=1e-6, clients=4, reserve=0)
    assert stream.domains.names == ("no noise", "light noise", "medium noise", "strong noise")
    assert mixes(stream).max(axis=1).tolist() == [1] * 4


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"shift": "blur", "data": blobs([10, 10])}, "--shift blur is for pictures"),
        ({"data": "toy-molecules"}, "no pictures or numbers to shift"),
        ({"shift": "blur", "rotations": 3}, "rotations and shift both make"),
        ({"shift": "noise", "domain_column": "place"}, "domain_column and shift both make"),
        ({"classes_per_client": 2}, "two ways to split"),
        ({"rotations": 360}, "only 359 samples, too few for 360 domains"),
    ],
)
def test_bad_shifts_are_refused(settings, reason):
    with pytest.raises(Refused, match=reason):
        fedley.stream(skew="domain", **settings)


def test_real_sites_are_refused(places):
    with pytest.raises(Refused, match="the data's own sites"):
        fedley.stream(**places, client_column="place")


@pytest.mark.parametrize("score_on", ["test", "validation"])
def test_each_client_is_scored_in_its_own_domains(train, places, score_on):
    places |= {"domain_column": "place", "ignore_columns": "person", "group_column": "none", "reserve": 0}
    run = train(**places, alpha=1e-6, clients=2, method="local", model="linear", lr=1, epochs=5, score_on=score_on)
    assert (run.summary["per_client"], run.summary["accuracy"], run.config["tasks"]) == ([1, 1], 1, 1)


def test_a_run_repeats_from_its_config_or_its_stream_and_predicts_on_its_own_test_rows(tmp_path, train):
    settings = {"model": "linear", "method": "icarl", "classes": 4, "seed": 1}
    run = train(**settings, skew="domain", tasks=2, clients=3)
    again = fedley.run(run.folder / "config.toml", out=tmp_path / "again", quiet=True, workers=1)
    assert results_in(again.folder) == results_in(run.folder)
    assert results_in(train(**settings, stream=run.folder / "stream.json").folder) == results_in(run.folder)

    test = Loader(DataSettings(classes=4, shift="rotation")).dataset(Fold(fold=1)).test
    model = fedley.load(run.folder)
    assert (model.predict("digits").probabilities == model.predict(test.inputs).probabilities).all()


@pytest.mark.parametrize(
    "settings", [{"skew": "domain"}, {"rotations": 2}, {"shift": "noise", "score_on": "validation"}]
)
def test_a_proxy_holds_no_test_sample_as_it_was_before_its_shift(tmp_path, train, settings):
    x, y = np.random.default_rng(0).integers(0, 256, (2, 100, 8, 8), np.uint8), np.arange(100) % 2
    np.savez(tmp_path / "all.npz", x_train=x[0], y_train=y, x_test=x[1], y_test=y)
    np.savez(tmp_path / "test.npz", x=x[1], y=y)
    for proxy, reason in (("test.npz", "Every sample of proxy_data"), ("all.npz", "the data itself")):
        with pytest.raises(Refused, match=reason):
            train(data=tmp_path / "all.npz", proxy_data=tmp_path / proxy, method="fedlbw", model="linear", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["replay+fedlbw", "ditto"])
def test_the_contract_holds_under_domain_skew(method):
    from fedley.testing import check_contract

    check_contract(method, skew="domain", shift="noise")
