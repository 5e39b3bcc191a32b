import hashlib
import json

import numpy as np
import pytest

import fedley
from fedley import Refused
from fedley.cli.catalogue import list_
from fedley.core.stream_settings import StreamSettings
from fedley.reproductions import PRESETS
from fedley.streams.build import build_stream
from fedley.streams.released import released_streams
from fedley.studies.claims.judging import check_claims
from fedley.studies.claims.preset import Preset

DIGESTS = {each.name: each.digest for each in released_streams()}


def arrays(classes=100, size=500):
    rng, labels = np.random.default_rng(0), np.arange(classes * size) % classes
    inputs = rng.normal(size=(len(labels), 2)).astype(np.float32)
    return {"x_train": inputs, "y_train": labels, "x_test": inputs[:classes], "y_test": labels[:classes]}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Stands in for a published data set, with its class sizes."""
    monkeypatch.setenv("FEDLEY_DATA", str(tmp_path))

    def install(name, **sizes):
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "data.npz", **arrays(**sizes))

    return install


def test_the_first_release_never_changes():
    first = {name: digest for name, digest in DIGESTS.items() if "-v1-" in name}
    assert len(first) == 2 * 9 * 5
    assert hashlib.sha256(json.dumps(first, sort_keys=True).encode()).hexdigest()[:24] == "71451983b9fb7944e79794b6"


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.slow)])
def test_released_streams_follow_from_class_sizes(stride):
    for each in released_streams()[::stride]:
        labels = np.repeat(np.arange(100), each.class_sizes)
        stream = build_stream(StreamSettings(seed=each.seed, **each.shape), labels, tuple(map(str, range(100))))
        assert stream.digest == each.digest, each.name


def test_the_seed_picks_from_a_family_but_a_full_name_is_fixed(install):
    install("cifar100")
    family = "cifar100-joint-hard-v1"
    for settings in (
        {"stream": family, "seed": 2},
        {"stream": family, "seed": 9, "stream_seed": 2},
        {"stream": f"{family}-s2", "seed": 9},
        {"data": "cifar100", "tasks": 10, "alpha": 0.1, "rho": 1, "seed": 2},
    ):
        stream = fedley.stream(**settings)
        assert (stream.name, stream.digest) == (f"{family}-s2", DIGESTS[f"{family}-s2"])
    with pytest.raises(Refused, match=r"alpha = 1\.0 is given, but the stream cifar100-joint-hard-v1-s0"):
        fedley.stream(stream=family, alpha=1)


@pytest.mark.slow
def test_a_study_meets_each_seeds_stream_of_each_data_set(install, tmp_path):
    install("cifar100")
    install("tinyimagenet", classes=200)
    names = "cifar100-easy-v1,tinyimagenet-joint-hard-v1"
    quick = {"model": "linear", "rounds": 1, "local_steps": 1, "participation": 0.1, "workers": 1, "quiet": True}
    rows = fedley.compare(stream=names, seeds=2, out=tmp_path / "out", **quick)
    assert len(rows) == 4
    for row in rows:
        name = f"{row['stream']}-s{row['seed']}"
        assert (row["stream_digest"], row["data"]) == (DIGESTS[name], name.partition("-")[0])
        assert name in (tmp_path / "out" / row["folder"] / "report.html").read_text()


def test_other_data_never_passes_for_a_released_stream(install, tmp_path):
    install("cifar100", size=200)
    shape = {"clients": 10, "tasks": 10, "alpha": 100}
    with pytest.raises(Refused, match=r"100 classes of 200\. .* --clients 10 --tasks 10 --alpha 100 --rho 0"):
        fedley.stream(stream="cifar100-easy-v1")
    with pytest.raises(Refused, match="This data is arrays"):
        fedley.stream(stream="cifar100-easy-v1", data=arrays())
    assert fedley.stream(data=arrays(), **shape).name is None
    document = fedley.stream(data="cifar100", **shape).document()
    assert document["name"] is None
    (tmp_path / "s.json").write_text(json.dumps(document | {"name": "cifar100-easy-v1-s0"}))
    assert fedley.stream(data="cifar100", stream=tmp_path / "s.json").name is None


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"stream": "cifar100-easy"}, "Did you mean 'cifar100-easy-v1'"),
        ({"stream": "cifar100-easy-v1", "seed": 5}, "released for the seeds 0 to 4"),
        ({"stream": "missing.json"}, "Cannot read missing.json"),
    ],
)
def test_wrong_names_and_seeds_are_refused(settings, reason):
    with pytest.raises(Refused, match=reason):
        fedley.stream(**settings)


def test_they_are_listed(capsys):
    list_("streams", as_json=True)
    assert {each["name"]: each["digest"] for each in json.loads(capsys.readouterr().out)} == DIGESTS
    list_("streams")
    assert capsys.readouterr().out.count("HERO-style") == 18


def test_heros_paper_scale_runs_on_the_released_streams():
    preset = Preset(PRESETS["hero"])
    check_claims(preset)
    (grid,) = preset.grids("paper").values()
    keys = ("data", "seed", *released_streams()[0].shape)
    planned = (
        StreamSettings(seed=seed, **point.values, **{key: grid.shared[key] for key in keys if key in grid.shared})
        for seed in grid.seeds
        for point in grid.varied.choices()
    )
    released = {(each.data["data"], each.seed, *each.shape.values()) for each in released_streams()}
    assert {tuple(getattr(settings, key) for key in keys) for settings in planned} == released
