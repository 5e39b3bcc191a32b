"""A study makes again what its folder has lost, and nothing else."""

import os
import shutil

import pytest
from toys import files_in

import fedley

pytestmark = pytest.mark.usefixtures("no_figures")

SMALL = {"model": "linear", "clients": 3, "rounds": 2, "batch_size": 512, "seeds": 2, "workers": 1, "quiet": True}


@pytest.mark.parametrize(
    "names", [["summary.json"], ["model.safetensors"], ["identity.json"], ["summary.json", "checkpoint/manifest.json"]]
)
def test_a_run_with_files_cut_short_gets_its_score_again(tmp_path, capsys, names):
    before = list(fedley.compare(out=tmp_path, **SMALL))
    harmed, other = (tmp_path / row["folder"] for row in before)
    model, untouched = (harmed / "model.safetensors").read_bytes(), files_in(other)
    for name in names:
        os.truncate(harmed / name, 40)
    after = list(fedley.compare(out=tmp_path, **SMALL))
    assert [(row["status"], row["accuracy"]) for row in after] == [("finished", row["accuracy"]) for row in before]
    assert (tmp_path / after[0]["folder"] / "model.safetensors").read_bytes() == model
    assert files_in(other) == untouched
    assert names[0] in capsys.readouterr().err


def test_an_unfinished_run_with_a_damaged_checkpoint_starts_again(tmp_path, capsys):
    before = fedley.compare(out=tmp_path, **SMALL)[0]
    folder = tmp_path / before["folder"]
    (folder / "summary.json").unlink()
    shutil.copy(folder / "model.safetensors", next(folder.glob("checkpoint/server-*")))
    assert fedley.compare(out=tmp_path, **SMALL)[0]["accuracy"] == before["accuracy"]
    assert "trained from the start" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["config.toml", "identity.json", "rounds.jsonl", "summary.json", "../../study.json"])
def test_a_damaged_file_of_an_earlier_study_does_not_stop_the_next(tmp_path, name):
    (earlier,) = fedley.compare(out=tmp_path, **SMALL | {"seeds": 1})
    (tmp_path / earlier["folder"] / name).write_bytes(b"\0" * 40 + b"\n")
    rows = fedley.compare(out=tmp_path, **SMALL | {"seeds": 1, "method": "equal"})
    assert [row["status"] for row in rows if row["method"] == "equal"] == ["finished"]
