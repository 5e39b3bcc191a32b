import json
import re

import pytest
from typer.testing import CliRunner

from fedley.cli import app
from fedley.reproductions import PRESETS
from fedley.studies.claims.judging import check_claims
from fedley.studies.claims.preset import SCALES, Preset
from fedley.studies.conditions import draft_conditions


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_sound_at_every_scale(name):
    preset = Preset(PRESETS[name])
    check_claims(preset)
    # These are our own studies, so they have no published scale.
    for scale in ("smoke", "cpu") if name in ("medley", "patches", "fedeas-ddpm", "fedlbw-cnn") else SCALES:
        if scale == "full" and name == "hero-molecules":
            continue
        for grid in preset.grids(scale).values():
            assert draft_conditions(grid)
            # A seed moves a fit from sums far less than the test rows do.
            assert scale == "smoke" or len(grid.seeds) >= (2 if name == "patches" else 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_a_presets_smoke_scale_measures_its_claims(tmp_path, monkeypatch, name):
    """It runs on one seed and without figures, which tests/report covers."""
    monkeypatch.setattr("fedley.report.pages._Exports.plots", lambda self, plots: [])
    text = re.sub(r"\bseeds = \d+", "seeds = 1", PRESETS[name].read_text(encoding="utf-8"))
    text = text.replace('function = "', f'function = "{PRESETS[name].parent.as_posix()}/')
    (tmp_path / "preset.toml").write_text(text, encoding="utf-8")
    words = ["reproduce", str(tmp_path / "preset.toml"), "--workers", "1", "--out", str(tmp_path / "out")]
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    claims = json.loads((tmp_path / "out" / "claims.json").read_text())["claims"]
    measured = [claim for claim in claims if claim["measured"] is not None]
    assert measured
    assert not [claim["note"] for claim in claims if " record no " in claim["note"]]
    if name == "fedeas":
        assert all("generator" in claim["note"].lower() for claim in measured)
    if name == "hero":
        assert [claim["verdict"] for claim in measured] == ["not tested"] * len(claims)
