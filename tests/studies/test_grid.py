import numpy as np
import pytest

from fedley import Refused
from fedley.core.config import flatten
from fedley.studies.compare import study
from fedley.studies.conditions import draft_conditions
from fedley.studies.grid import read_grid
from fedley.studies.parsing import parse_settings


def grid(**values):
    return read_grid(parse_settings(flatten(values)))


@pytest.mark.parametrize(
    ("values", "varied"),
    [
        ({"alpha": "0.1, 100,IID"}, {"alpha": [0.1, 100, "iid"]}),
        ({"model": "mlp,cnn", "norm": "batch,group"}, {"model": ["mlp", "cnn"], "norm": ["batch", "group"]}),
        ({"lr": np.array([0.5, 0.25]), "clients": range(2, 4)}, {"lr": [0.5, 0.25], "clients": [2, 3]}),
        ({"fedeas": {"beta": [4, 8]}}, {"fedeas.beta": [4, 8]}),
        ({"fedeas.beta": "4,8"}, {"fedeas.beta": [4, 8]}),
        ({"vary": {"fedeas": {"beta": [4]}, "batch-size": "8,16"}}, {"fedeas.beta": [4], "batch_size": [8, 16]}),
        ({"ignore_columns": ["id", "leak"], "categorical_columns": ("a", "b")}, {}),
        ({"ignore_columns": [["id"], ["id", "age"]]}, {"ignore_columns": [["id"], ["id", "age"]]}),
        ({"data": ["digits", "a.csv"]}, {"data": ["digits", "a.csv"]}),
        ({"ignore_columns": "1,2", "alpha": [0.1], "data": [np.zeros((4, 2)), np.zeros(4)]}, {}),
    ],
)
def test_what_a_list_varies(values, varied):
    assert grid(**values).varied.shown == varied


def test_flags_win_over_the_file_and_an_arm_over_both(tmp_path):
    (tmp_path / "s.toml").write_text(
        "seed = 7\nlr = 0.2\nepochs = 2\n[vary]\nalpha = [1, 2]\nfedprox.mu = [0.1, 1]\n"
        '[[arm]]\nmethod = "fedprox"\n[[arm]]\nlabel = "slow"\nmethod = "fedavg"\nlr = 0.01\nlocal_steps = 3\n'
    )
    flags = {"alpha": "0.3", "seeds": "2", "lr": "0.5", "method": "fedlbw,fedprox"}
    one = study(tmp_path / "s.toml", None, flags).grids[""]
    assert ([*one.arms], one.seeds, one.varied.shown) == (
        ["fedlbw", "fedprox", "slow"],
        [0, 1],
        {"fedprox.mu": [0.1, 1]},
    )
    settings = [draft.request.settings for draft in draft_conditions(one)[:3]]
    assert [(each.alpha, each.lr, each.local_steps) for each in settings] == [(0.3, 0.5, None)] * 2 + [(0.3, 0.01, 3)]


def test_arms_without_a_method_take_the_study_s():
    arms = grid(method="fedprox", arm=[{"label": "a", "lr": 1}, {"label": "b", "lr": 2}]).arms
    assert [(label, values["method"]) for label, values in arms.items()] == [("a", "fedprox"), ("b", "fedprox")]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"alpha": "0.1,0.10"}, "alpha lists 0.1 twice"),
        ({"alpha": "0.1,"}, "empty entry"),
        ({"alpha": "0.1,-1"}, "alpha = '-1' is not valid"),
        ({"method": "fedavg,fedlwb"}, "Did you mean 'fedlbw'"),
        ({"method": "fedavg,fedavg"}, "Two arms are called 'fedavg'"),
        ({"sedes": 3}, "Did you mean 'seed"),
        ({"seeds": 0}, "should be a count"),
        ({"seeds": "0,1"}, "--seed 4,5,6"),
        ({"seeds": 2, "seed": 1}, "more than one of seed and seeds"),
        ({"seed": "1,1"}, "seed lists 1 twice"),
        ({"lr": 1, "tune": {"lr": [1, 2]}}, "lr is given in more than one"),
        ({"tune": {"alpha": [1, 2]}}, "cannot be tuned"),
        ({"tune": {"lr": [1]}}, "two or more values"),
        ({"tune_seeds": 6}, "more than the study's seeds"),
        ({"workers": "1,2"}, "holds for the whole study"),
        ({"baseline": "fedavgg"}, "Did you mean 'fedavg'"),
        ({"seeds": "auto", "margin": 2}, "margin = 2 is not valid"),
        ({"seeds": "auto", "max_seeds": 1}, "max_seeds = 1 is not valid"),
        ({"max_seeds": 8}, "Add --seeds auto"),
        ({"score": ["accuracy", "auroc"]}, "holds for the whole study"),
        ({"target_score": 80}, "target_score = 80 is not valid"),
        ({"lr": [1, 2], "arm": [{"lr": 3}]}, "sets lr, which the study varies"),
        ({"arm": [{"seeds": 3}]}, "which all arms share"),
        ({"method": "fedavg,fedlbw", "arm": [{"lr": 3}]}, "An arm names no method"),
        ({"seeds": 1000, "rounds": range(1, 1000)}, "999,000 runs, over the limit"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(Refused, match=message):
        draft_conditions(grid(**values))
