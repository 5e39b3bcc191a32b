"""Settings that change nothing are pointed out."""

from pathlib import Path

import pytest

import fedley

pytestmark = pytest.mark.usefixtures("no_figures")

SMALL = {"model": "linear", "clients": 3, "rounds": 1, "batch_size": 512, "workers": 1, "quiet": True}
IDLE = [
    ({"label_noise": 0.9}, {"noisy_clients": 0.5}, "label_noise has no effect without noisy_clients"),
    ({"outage_length": 2}, {"outage": 0.1}, "outage_length has no effect without outage"),
    ({"rogue_scale": 2}, {"rogue_clients": 0.5}, "rogue_scale has no effect without rogue_clients"),
    ({"speed_spread": 2}, {"compute_speed": 9}, "speed_spread has no effect without link_speed or compute_speed"),
    ({"norm": "group"}, {"model": "resnet8"}, "norm has no effect without a ResNet"),
    ({"gaussian": {"rank": 3}}, {"method": "fedeas"}, "without a method that draws from the generator gaussian"),
    ({"fedeas": {"beta": 3}}, {"method": "uniform"}, "fedeas.beta has no effect without the part fedeas"),
]


@pytest.mark.parametrize(("idle", "needed", "warning"), IDLE)
def test_a_run_warns_until_what_is_needed_is_given(tmp_path, capsys, idle, needed, warning):
    fedley.run(out=tmp_path / "a", **SMALL | idle)
    assert warning in capsys.readouterr().err
    fedley.run(out=tmp_path / "b", **SMALL | idle | needed)
    assert "no effect" not in capsys.readouterr().err


@pytest.mark.parametrize(("idle", "needed", "warning"), [IDLE[0], *IDLE[-2:]])
def test_a_study_warns_only_if_no_arm_has_what_is_needed(tmp_path, capsys, idle, needed, warning):
    study = {"out": tmp_path, "seeds": 1, "dry_run": True} | SMALL | idle
    fedley.compare(**study)
    assert warning in capsys.readouterr().err
    fedley.compare(arms=[{"label": "without"}, {"label": "with"} | needed], **study)
    assert "no effect" not in capsys.readouterr().err


def test_a_preset_s_common_settings_need_bear_on_one_of_its_studies_only(command, tmp_path):
    result = command("reproduce", "fedlbw", "--scale", "smoke", "--dry-run", "--out", tmp_path)
    assert result.exit_code == 0
    assert "no effect" not in result.stderr


@pytest.mark.parametrize("how", ["vary", "tune"])
def test_a_study_over_an_idle_setting_is_refused(tmp_path, how):
    with pytest.raises(fedley.Refused, match="label_noise has no effect without noisy_clients"):
        fedley.compare(out=tmp_path, **SMALL, **{how: {"label_noise": [0.5, 1]}})
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("reserve", "warned"), [(0.1, False), (0.3, True)])
def test_a_reserve_that_is_cut_is_pointed_out(capsys, reserve, warned):
    fedley.stream(reserve=reserve)
    assert ("reserve = 0.3 is cut to 0.09" in capsys.readouterr().err) == warned


def test_fewer_rounds_go_beside_the_default_folder_and_more_extend_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, fewer, more = (fedley.run(**SMALL | {"rounds": rounds}).folder for rounds in (2, 1, 3))
    assert (fewer, more) == (Path(f"{first}-1-rounds"), first)
    assert [len(fedley.Run(folder).rounds) for folder in (fewer, more)] == [1, 3]


def test_a_run_s_settings_give_its_stream_which_must_be_saved_to_be_passed(tmp_path):
    run = fedley.run(out=tmp_path, **SMALL)
    stream = fedley.stream(**run.config, quiet=True)
    assert stream.digest == run.stream["digest"]
    with pytest.raises(fedley.Refused, match="Call save"):
        fedley.run(stream=stream)
