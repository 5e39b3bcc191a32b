"""Format 3 of the model file, which holds a schema and a preprocessor."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from stored.checks import command, require_resumes, rows

from fedley.engine.checkpoint import CHECKPOINT_FORMAT
from fedley.runs.model_file import MODEL_FORMAT


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-3"), tmp_path / "copy"))


def test_each_current_format_has_a_folder():
    assert Path(__file__).with_name(f"format-{max(MODEL_FORMAT, CHECKPOINT_FORMAT)}").is_dir()


def test_a_table_s_run_predicts_the_same_and_goes_on():
    command("predict labs labs.csv --probabilities --out again.csv")
    now, then = ([float(row["p(yes)"]) for row in rows(name)] for name in ("again.csv", "labs-predictions.csv"))
    assert now == pytest.approx(then, abs=1e-4)
    require_resumes("labs", 4)


def test_a_segmentation_run_predicts_the_same_and_goes_on():
    command("predict masks cells/images --out again")
    now, then = (
        np.concatenate([np.reshape(Image.open(path), (-1, 3)) for path in sorted(Path(folder).iterdir())])
        for folder in ("again", "masks-predictions")
    )
    assert len(np.unique(then, axis=0)) == 3
    assert (now != then).any(axis=1).mean() < 0.002  # another processor may tip a tie
    require_resumes("masks", 4)


def test_a_tuned_language_model_writes_the_same_and_goes_on():
    pytest.importorskip("peft")
    command("predict answers prompts.jsonl --max-tokens 4 --out again.csv")
    assert rows("again.csv") == rows("answers.csv")
    require_resumes("answers", 5)
