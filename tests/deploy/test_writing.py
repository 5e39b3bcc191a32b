"""`fedley deploy`, up to where Flower starts."""

import os
import sys
import tomllib
from zipfile import ZipFile

import pytest
import toys
from in_process_sites import Sites, simulate, write_tables
from PIL import Image
from typer.testing import CliRunner

import fedley
from fedley.cli import app
from fedley.deploy.trial import local_sites
from fedley.deploy.writing import write_app

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"


def deploy(folder, config, *words):
    (folder / "given.toml").write_text(config)
    ended = CliRunner().invoke(app, ["deploy", str(folder / "given.toml"), "--out", str(folder / "app"), *words])
    return ended.exit_code, " ".join(ended.output.split())


def written(folder, name):
    return tomllib.loads((folder / "app" / name).read_text())


def test_what_only_a_simulation_has_is_dropped_by_name(tmp_path):
    config = 'clients = 7\nalpha = 0.5\ndropout = 0.2\nlink_speed = 5\nlr = 0.3\nmethod = "fedprox"\nfedprox.mu = 0.7'
    status, output = deploy(tmp_path, config, "--set", "score=simulated_seconds")
    assert status == 0
    for words in ("Dropped alpha = 0.5", "Dropped dropout = 0.2, link_speed = 5.0", "Dropped score"):
        assert words in output
        assert words in (tmp_path / "app" / "README.md").read_text()
    assert written(tmp_path, "config.toml") == {
        "format": 1,
        "lr": 0.3,
        "method": "fedprox",
        "fedprox.mu": 0.7,
        "reserve": 0,
    }
    assert written(tmp_path, "pyproject.toml")["tool"]["flwr"]["app"]["config"]["sites"] == 7


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        ('clients = 2\nmethod = "central"', [], "central is for simulations only"),
        ('clients = 2\nmethod = "fedbuff+fedprox"', [], "fedbuff is for simulations only"),
        ('clients = 2\nmethod = "fedeas"\ngenerator = "held-out"', [], "held-out is for simulations only"),
        ("clients = 2\nrotations = 3", [], "rotations is for simulations only"),
        ('clients = 2\nmodel = "mpl"', [], "mlp"),
        ('clients = 2\nscore = "acuracy"', [], "accuracy"),
        ("rounds = 2", [], "--set clients=4"),
        ("clients = 2", ["--try"], "--try needs each site's data"),
        ("clients = 2", ["--site", "a.csv"], "are for --try"),
    ],
)
def test_refusals_write_nothing(tmp_path, config, words, message):
    status, output = deploy(tmp_path, config, *words)
    assert (status, message in output) == (2, True), output
    assert not (tmp_path / "app").exists()


@pytest.mark.parametrize(("seen", "status"), [("public", 0), ("unknown", 2), ("train", 2)])
def test_a_generator_deploys_only_if_it_has_seen_public_data_alone(tmp_path, seen, status):
    (tmp_path / "made" / "cat").mkdir(parents=True)
    Image.new("L", (4, 4)).save(tmp_path / "made" / "cat" / "1.png")
    config = f'clients = 2\nmethod = "fedeas"\ngenerator = "folder"\nfolder.seen = "{seen}"'
    assert deploy(tmp_path, config, "--set", f"folder.path={tmp_path / 'made'}")[0] == status


def test_only_an_app_is_written_over(tmp_path):
    assert deploy(tmp_path, "clients = 2")[0] == deploy(tmp_path, "clients = 3")[0] == 0
    (tmp_path / "app" / "pyproject.toml").write_text('[project]\nname = "mine"')
    before = toys.files_in(tmp_path / "app")
    assert "holds other files" in deploy(tmp_path, "clients = 2")[1]
    assert toys.files_in(tmp_path / "app") == before


def test_the_config_of_a_simulated_or_a_deployed_run_is_taken(tmp_path):
    data, settings = write_tables(tmp_path / "data"), {"method": "fedprox", "model": "linear", "rounds": 1}
    runs = simulate(tmp_path / "simulated", data, **settings), Sites(tmp_path / "sites", data, **settings).serve()
    configs = []
    for run in runs:
        assert deploy(tmp_path, (run.folder / "config.toml").read_text())[0] == 0
        configs.append(written(tmp_path, "config.toml"))
        assert written(tmp_path, "pyproject.toml")["tool"]["flwr"]["app"]["config"]["sites"] == 3
    assert configs[0] == configs[1]
    assert "--try needs each site's data" in deploy(tmp_path, (runs[1].folder / "config.toml").read_text(), "--try")[1]
    with pytest.raises(fedley.Refused, match="config of a deployed run"):
        fedley.run(runs[1].folder / "config.toml", out=tmp_path / "again")


def test_the_readme_keeps_your_text_as_text_and_clear_of_flowers_names(tmp_path):
    write_app({"data": "<b>a\n```sh\n\x1b.csv", "client_column": "ward"}, tmp_path / "local", 2)
    readme = (tmp_path / "local" / "README.md").read_text()
    assert "\n\n    Dropped data = <b>a\n    ```sh\n    \\x1b.csv: each" in readme
    assert "\n    Dropped client_column, and added ward to ignore_columns" in readme
    assert "flwr run /path/to/this/folder fedley-local " in readme


def test_flower_bundles_your_own_code_and_nothing_else(tmp_path, monkeypatch):
    build = pytest.importorskip("flwr.cli.build")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "deployed_share.py").write_text("SHARE = 0.0\n")
    (tmp_path / "deployed_part.py").write_text(
        "from deployed_share import SHARE\nfrom fedley import Part\n\n\n"
        "class Still(Part):\n    def update(self, server, delta):\n        return SHARE * delta\n"
    )
    assert deploy(tmp_path, 'clients = 2\nmethod = "fedprox+deployed_part.py:Still"')[0] == 0
    assert written(tmp_path, "config.toml")["method"] == "fedprox+deployed_part:Still"
    (tmp_path / "app" / "patients.json").write_text("{}")
    (tmp_path / "app.fab").write_bytes(build.build_fab_from_disk(tmp_path / "app"))
    bundled = {name for name in ZipFile(tmp_path / "app.fab").namelist() if not name.startswith(".info")}
    assert bundled == {"pyproject.toml", "config.toml", "fedley_app.py", "deployed_part.py", "deployed_share.py"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["a.csv", "b.csv", "README.md"], {"data": "a.csv"}),
        (["a/train.csv", "a/test.csv", "b/train.csv"], {"data": "a"}),
        (["train/a.csv", "test/a.csv", "train/b.csv"], {"data": "train/a.csv", "test-data": "test/a.csv"}),
        (["a_train.csv", "a_test.csv", "b_train.csv"], {"data": "a_train.csv", "test-data": "a_test.csv"}),
    ],
)
def test_each_node_of_a_trial_is_given_its_own_files_alone(tmp_path, files, expected):
    for file in files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("x,label\n1,0\n")
    sites = local_sites({"data": str(tmp_path), "sites": True}, [])
    assert (sorted(sites), sites["a"]) == (["a", "b"], {key: str(tmp_path / path) for key, path in expected.items()})
