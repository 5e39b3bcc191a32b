"""`fedley deploy`, up to where Flower starts."""

import os
import subprocess
import sys
import tomllib
from io import BytesIO
from zipfile import ZipFile

import pytest
import toys
from in_process_sites import Sites, simulate, write_tables
from PIL import Image
from typer.testing import CliRunner

import fedley
from fedley.cli import app
from fedley.core.config import read_config
from fedley.deploy.trial import local_sites
from fedley.deploy.writing import write_app
from fedley.runs.request import read_request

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
        "secure.enabled": True,
    }
    assert written(tmp_path, "pyproject.toml")["tool"]["flwr"]["app"]["config"]["sites"] == 7


def test_the_settings_of_the_data_reach_the_app(tmp_path):
    settings = {"time_column": "day", "event_column": "died", "encoding": "cp1251", "numeric_columns": "bed"}
    words = [f"--set={key}={value}" for key, value in (settings | {"missing": -200}).items()]
    assert deploy(tmp_path, "clients = 2\npositive = [1, 2]", *words)[0] == 0
    app_settings = read_request(read_config(tmp_path / "app" / "config.toml")).settings
    assert settings.items() | {("missing", "-200"), ("positive", "1,2")} <= {
        (key, str(value)) for key, value in app_settings
    }


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        ('clients = 2\nmethod = "central"', [], "central is for simulations only"),
        ('clients = 2\nmethod = "fedbuff+fedprox"', [], "fedbuff is for simulations only"),
        ('clients = 2\nmethod = "fedeas"\ngenerator = "held-out"', [], "held-out is for simulations only"),
        ("clients = 2\nrotations = 3", [], "rotations is for simulations only"),
        ('clients = 2\nshift = "blur"', [], "shift is for simulations only"),
        ('clients = 2\nskew = "domain"', [], "skew = domain is for simulations only"),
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


OWN_CODE = {
    "parts/still.py": "from fedley import Part\nfrom . import share_test\n\nclass Still(Part):\n    pass\n",
    "parts/share_test.py": "import json\nfrom lib.env import SHARE\n\ndef later():\n    import test_late\n",
    "lib/__init__.py": "",
    "lib/env/__init__.py": "from ..test_values import SHARE\n",
    "lib/test_values.py": "SHARE = 0.25\n",
    "test_late.py": "",
    "json/unused.py": "",
    "parts/unused.py": "",
}
LOADING = """
import sys
from pathlib import Path
from fedley.deploy.own_code import BundledCode
BundledCode(Path(sys.argv[1])).install()
import parts.share_test
parts.share_test.later()
print(parts.share_test.SHARE)
"""


def test_flower_bundles_your_own_code_whatever_its_names_and_nothing_else(tmp_path, monkeypatch):
    build = pytest.importorskip("flwr.cli.build")
    for name, text in OWN_CODE.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    try:
        assert deploy(tmp_path, 'clients = 2\nmethod = "fedprox+parts.still:Still"')[0] == 0
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] in ("parts", "lib")]:
            del sys.modules[name]
    (tmp_path / "app" / "patients.json").write_text("{}")
    with ZipFile(BytesIO(build.build_fab_from_disk(tmp_path / "app"))) as bundle:
        bundle.extractall(node := tmp_path / "node")
    modules = ["parts.still", "parts.share_test", "lib.test_values", "test_late"]
    assert {path.name for path in node.iterdir()} == {
        *(".info", "pyproject.toml", "config.toml", "fedley_app.py"),
        *(f"fedley_own.{name}.module.py" for name in modules),
        *(f"fedley_own.{name}.package.py" for name in ("parts", "lib", "lib.env")),
    }
    assert subprocess.check_output([sys.executable, "-c", LOADING, node], cwd=node, text=True) == "0.25\n"


def edit(folder, name, old, new):
    (path := folder / "app" / name).write_text(path.read_text().replace(old, new, 1))


def test_writing_again_keeps_the_owners_edits_or_stops(tmp_path):
    deploy(tmp_path, "clients = 2\nlr = 0.3")
    edit(tmp_path, "pyproject.toml", "timeout = 600.0", "timeout = 60")
    assert deploy(tmp_path, "clients = 3\nlr = 0.2")[0] == 0
    options = written(tmp_path, "pyproject.toml")["tool"]["flwr"]["app"]["config"]
    assert (options["timeout"], options["sites"], written(tmp_path, "config.toml")["lr"]) == (60, 3, 0.2)

    edit(tmp_path, "pyproject.toml", "timeout = 60", "timeout = 60  # agreed with north")
    edit(tmp_path, "config.toml", "lr = 0.2", "lr = 0.1")
    before = toys.files_in(tmp_path / "app")
    for config, status, words in [
        ("clients = 3\nlr = 0.2", 0, "Kept your edits to config.toml"),
        ("clients = 3\nlr = 0.4", 2, "config.toml was edited"),
        ("clients = 4\nlr = 0.2", 2, "would lose your comments"),
    ]:
        ended, output = deploy(tmp_path, config)
        assert (ended, words in output) == (status, True), output
        assert toys.files_in(tmp_path / "app") == before
    edit(tmp_path, "pyproject.toml", "sites = 3", "sites = 9")
    assert "Kept sites = 9" in deploy(tmp_path, "clients = 3\nlr = 0.2")[1]


def test_an_app_with_no_record_of_what_was_written_loses_nothing(tmp_path):
    deploy(tmp_path, "clients = 2\nlr = 0.3")
    (tmp_path / "app" / ".written.json").unlink()
    assert "copied to config.toml.old" in deploy(tmp_path, "clients = 2\nlr = 0.2")[1]
    assert (written(tmp_path, "config.toml.old")["lr"], written(tmp_path, "config.toml")["lr"]) == (0.3, 0.2)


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
