"""`--method patches` and `--backbone patches`, against pooled fits and features worked out patch by patch."""

import numpy as np
import pytest
import torch
import toys
from in_process_sites import Sites, simulate, write_arrays
from safetensors.numpy import load_file
from scipy.special import softmax
from sklearn.linear_model import Ridge, RidgeCV
from toys import blobs, spy

import fedley
from fedley import Refused
from fedley.core.data_settings import DataSettings
from fedley.core.sums import sum_of
from fedley.data import load_dataset
from fedley.data.backbones import patches
from fedley.methods.patches import Patches, features_of
from fedley.methods.secure import Secure
from fedley.methods.shared.gram import RIDGES, fit_ridge, gram_triangle, symmetric

SMALL = {"features": 72, "grid": 2, "mirror": False}


def stripes(count=160, shape=(1, 8, 8), classes=4):
    """Stripes in a direction for each class, and in any phase, which no linear model of the pixels can tell apart."""
    rng, arrays = np.random.default_rng(0), {}
    down, across = np.indices(shape[1:])
    for split, size in (("train", count), ("test", 60)):
        angles = np.pi * (labels := np.arange(size) % classes)[:, None, None, None] / classes
        waves = np.sin(1.5 * (down * np.cos(angles) + across * np.sin(angles)) + rng.uniform(0, 7, angles.shape))
        arrays[f"x_{split}"] = (waves + 0.3 * rng.normal(size=(size, *shape))).astype(np.float32)
        arrays[f"y_{split}"] = labels
    return arrays


def saved(run):
    tensors = load_file(run.folder / "model.safetensors")
    return {name.rpartition("/")[2]: each for name, each in tensors.items() if name.startswith("server")}


def learnt(pictures, count, side=32, fewest=0):
    def ask(bank):
        pieces = np.array_split(pictures, 2)
        sums = (
            patches.patch_sums(bank, patches.keys_of(x), lambda at, x=x: torch.tensor(x[at]), fewest) for x in pieces
        )
        return sum_of(sums)

    return patches.learn_filters(ask, pictures.shape[1:], count, side, 3)


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    """A bank, and scikit-learn's ridge regression on its features of all the rows."""
    bank, held = {}, []

    class Watched(Patches):
        def _learn(self, server):
            bank.update(super()._learn(server))
            return bank

    method = [Watched(**SMALL), spy(end_task=lambda client: held.append(client.samples))]
    toys.run(tmp_path_factory.mktemp("pooled") / "run", data=stripes(), clients=1, method=method)
    features = features_of(held[0].inputs(), bank).double().numpy()
    scales = np.sqrt(features.var(0) + 0.01 * features.var(0).mean())
    fit = Ridge(0.1 * 72).fit(features / scales, np.eye(4)[held[0].labels])
    return bank, np.vstack([fit.coef_.T / scales[:, None], fit.intercept_])


@pytest.mark.parametrize("seed", range(8))
def test_given_the_filters_any_partition_and_order_give_the_pooled_weights(train, monkeypatch, pooled, seed):
    rng, (bank, expected) = np.random.default_rng(seed), pooled
    monkeypatch.setattr(Patches, "_learn", lambda self, server: bank)
    tasks = int(rng.choice([1, 2, 4]))
    stream = {"clients": int(rng.integers(2, 14)), "alpha": 10 ** rng.uniform(-2, 2), "dropout": rng.uniform(0, 0.6)}
    stream |= {"tasks": tasks, "rho": rng.random() * (tasks > 1), "seed": seed}
    run = train(data=stripes(), method="patches", patches={"ridge": 0.1}, **stream)
    np.testing.assert_allclose(saved(run)["weights"], expected, atol=1e-4)


def test_with_one_task_the_filters_do_not_depend_on_the_partition_either(train, monkeypatch):
    monkeypatch.setattr(patches, "PICTURES", 60)
    settings = {"data": stripes(), "method": "patches", "patches": SMALL}
    one, many = (saved(train(**settings, clients=clients, alpha=0.1)) for clients in (1, 7))
    np.testing.assert_allclose(many["filters"], one["filters"], atol=1e-4)


@pytest.mark.parametrize("mirror", [False, True])
def test_features_are_those_worked_out_patch_by_patch(mirror):
    pictures = 40 * stripes(20, (2, 5, 6))["x_train"] + 100
    bank = patches.arranged(learnt(pictures, 3), 24, 2, mirror)

    def by_hand(picture):
        picture = (picture - pictures.mean((0, 2, 3))[:, None, None]) / pictures.std((0, 2, 3))[:, None, None]
        sums, weights = np.zeros((2, 2, 2, 3)), np.zeros((2, 2, 1))
        for down, across, row, column in np.ndindex(3, 4, 2, 2):
            patch = picture[:, down : down + 3, across : across + 3].transpose(1, 2, 0).ravel()
            patch = (patch - patch.mean()) / np.sqrt(patch.var() + 0.0125) + patch.mean()
            response = bank["filters"] @ patch + bank["biases"]
            cells_away = np.hypot((down + 0.5) / 1.5 - row - 0.5, (across + 0.5) / 2 - column - 0.5)
            weights[row, column] += (weight := np.exp(-(cells_away**2) / (2 * 0.5**2)))
            sums[:, row, column] += weight * np.maximum([response - 0.6, -response - 0.6], 0)
        return np.sqrt(sums / weights + 1e-4).ravel()

    expected = (by_hand(pictures[0]) + by_hand(pictures[0, ..., :: -1 if mirror else 1])) / 2
    np.testing.assert_allclose(patches.patch_features(torch.tensor(pictures), bank)[0], expected, atol=1e-4)


def test_k_means_finds_the_one_edge_that_the_pictures_have():
    rng = np.random.default_rng(0)
    pictures = (rng.choice([-1, 1], (200, 1, 1, 1)) * [-1, 0, 1] + 0.01 * rng.normal(size=(200, 1, 3, 3))).astype("f")
    (found,) = learnt(pictures, 1)["filters"]
    assert abs(np.corrcoef(found, [-1, 0, 1] * 3)[0, 1]) > 0.999


def test_a_real_site_withholds_a_centroid_with_few_patches():
    picture, bank = stripes(1)["x_train"], learnt(stripes(20)["x_train"], 1)
    bank |= {"centre": np.zeros(9), "whiten": np.eye(9), "centroids": np.eye(9)[:1]}
    pulls = [patches.patch_sums(bank, np.array([1]), lambda _: torch.tensor(picture), n)["pull"] for n in (25, 26)]
    assert [pull.any() for pull in pulls] == [True, False]


def test_a_triangle_wider_than_a_block_unfolds_to_the_gram_matrix():
    rows = torch.randint(-9, 9, (7, 600), generator=torch.Generator().manual_seed(0)).double()
    assert torch.equal(symmetric(gram_triangle(rows.split(3))), rows.T @ rows)


@pytest.mark.parametrize("noise", [1, 4, 10])
def test_the_ridge_is_the_one_that_leaving_each_row_out_would_choose(monkeypatch, noise):
    monkeypatch.setattr("fedley.methods.shared.gram._BLOCK", 64)
    rng = np.random.default_rng(0)
    features = rng.normal(size=(500, 200))
    features = (features - features.mean(0)) / features.std(0)
    outputs = features @ rng.normal(size=(200, 5)) / 3 + noise * rng.normal(size=(500, 5)) + 3
    fit = fit_ridge(gram_triangle([torch.tensor(np.c_[features, outputs, np.ones(500)])]), 5)
    exact = RidgeCV(200 * 1.01 * np.array(RIDGES)).fit(features, outputs)
    assert 200 * 1.01 * fit.ridge == pytest.approx(exact.alpha_)
    assert fit.error == pytest.approx(-5 * exact.best_score_, rel=0.05)
    np.testing.assert_allclose(fit.weights, np.vstack([exact.coef_.T, exact.intercept_]), atol=1e-3)


def test_copies_among_the_rows_do_not_lead_to_the_fitting_of_noise():
    rows = np.random.default_rng(0).normal(size=(90, 201))[np.arange(100) % 90]
    assert fit_ridge(gram_triangle([torch.tensor(np.c_[rows, np.ones(100)])]), 1).ridge > 0.5


def test_mirroring_is_chosen_only_where_a_mirror_image_keeps_its_class(train):
    data, settings = stripes(), {"method": "patches", "patches": {"features": 144}, "clients": 2}
    run = train(data=data, **settings)
    assert (run.rounds[0]["notes"]["patches.mirror"], run.summary["accuracy"]) == (0, 1)
    # The two diagonals are now one class.
    merged = data | {key: np.where(data[key] == 3, 1, data[key]) for key in ("y_train", "y_test")}
    assert train(data=merged, **settings).rounds[0]["notes"]["patches.mirror"] == 1


@pytest.mark.parametrize("shape", [(3, 40, 90), (1, 1, 12), (1, 2, 2), (45, 6, 6)], ids=str)
def test_pictures_of_any_shape_are_learnt_and_predicted_from_a_file_without_the_sums(train, shape):
    data = blobs([12, 12], (1, *shape[1:]))
    data["x_train"][12:] += 9
    data["x_test"][5:] += 9
    data |= {key: data[key].repeat(shape[0], 1) for key in ("x_train", "x_test")}
    run = train(data=data, inputs="image", clients=2, method="patches", patches={"grid": 2, "mirror": False})
    assert run.summary["accuracy"] == 1
    assert fedley.load(run).predict(data["x_test"]).labels == ("0",) * 5 + ("1",) * 5
    assert not saved(run).keys() & {"gram", "heard"}


def test_pictures_that_are_all_alike_give_the_classes_shares(train):
    data = {key: np.ones_like(x) if key[0] == "x" else x for key, x in blobs([15, 5], (1, 4, 4)).items()}
    run = train(data=data, clients=2, method="patches")
    found = fedley.load(run).predict(data["x_test"]).probabilities
    np.testing.assert_allclose(found[0], softmax([7.5, 2.5]), atol=1e-4)


@pytest.mark.parametrize("settings", [{"method": "patches"}, {"backbone": "patches"}], ids=str)
def test_what_is_no_picture_is_refused(train, settings):
    with pytest.raises(Refused, match=r"patches .* pictures"):
        train(data=blobs([9, 9]), **settings)


def test_the_backbone_serves_any_method_and_is_saved_with_the_model(train):
    data = stripes()
    assert train(data=data, model="linear", method="analytic", clients=2).summary["accuracy"] < 0.6
    run = train(data=data, backbone="patches", clients=2, alpha="iid", model="linear", lr=0.01)
    assert np.array_equal(np.array(fedley.load(run).predict(data["x_test"]).labels, int), data["y_test"])
    assert "pretrained" not in run.summary["assumes"]


def test_the_backbone_learns_nothing_from_test_rows():
    data = stripes(20)
    one, other = (load_dataset(DataSettings(backbone="patches"), data | {"x_test": k * data["x_test"]}) for k in (1, 2))
    assert one.preprocessor.bank == other.preprocessor.bank


@pytest.mark.slow
def test_the_backbone_is_learnt_at_real_sites(tmp_path):
    arrays, settings = stripes(), {"backbone": "patches", "model": "linear", "rounds": 2, "lr": 0.01}
    data = write_arrays(tmp_path / "data", arrays)
    runs = simulate(tmp_path / "simulated", data, **settings), Sites(tmp_path, data, **settings).serve()
    assert [run.summary["accuracy"] for run in runs] == [1, 1]
    assert np.array_equal(np.array(fedley.load(runs[1]).predict(arrays["x_test"]).labels, int), arrays["y_test"])


@pytest.mark.parametrize("method", ["patches", "analytic", "refit", "fedeas"])
def test_masking_its_sums_leaves_a_method_s_model_as_it_was(train, method):
    settings = {"data": stripes(), "clients": 3, "alpha": 0.3, "model": "linear"}
    settings |= {"patches": SMALL} if method == "patches" else {}
    runs = (train(method=each, **settings) for each in (method, [method, Secure()]))
    plain, masked = (fedley.load(run).predict(settings["data"]["x_test"]).probabilities for run in runs)
    np.testing.assert_allclose(masked, plain, atol=2e-3)
