"""The recipe is its ingredients and nothing more."""

import pytest
import tiny
import torch
from toys import vector_of

from fedley import Refused

SPELT_OUT = {"fedeas.classes": "reached", "ema.window": 0.2}


@pytest.mark.parametrize(
    ("tasks", "form", "parts", "own"),
    [
        (1, "features", "fedeas+fedacg+ema+refit", SPELT_OUT | {"refit.samples_per_feature": 10}),
        (2, "features", "fedeas+fedacg+ema+replay", SPELT_OUT),
        (1, "regression", "fedacg+ema", {"ema.window": 0.2}),
        (2, "tokens", "fedacg+ema+replay", {"ema.window": 0.2}),
    ],
)
def test_medley_is_the_parts_that_suit_the_stream(train, tasks, form, parts, own):
    run, spelt = (
        train(**tiny.settings(name, form, tasks=tasks) | more) for name, more in (("medley", {}), (parts, own))
    )
    assert torch.equal(vector_of(run), vector_of(spelt))
    assert (run.summary["method"], run.summary["assumes"]) == ("medley", spelt.summary["assumes"])


def test_the_user_s_settings_win_and_the_config_repeats_the_run(train):
    settings = tiny.settings("medley+ema", tasks=1) | {"fedacg.momentum": 0.5, "medley.without": "refit + fedeas"}
    run = train(**settings)
    spelt = train(**tiny.settings("fedacg+ema", tasks=1) | {"fedacg.momentum": 0.5})
    again = train(**run.config | {"data": settings["data"], "model": settings["model"]})
    assert vector_of(run).tolist() == vector_of(spelt).tolist() == vector_of(again).tolist()


@pytest.mark.parametrize(
    ("method", "without", "reason"),
    [
        ("medley+fedadam", "", "fedacg and fedadam both hold .* --set medley.without"),
        ("medley+dp", "fedeas", "refit exchanges more than the model.* medley stands for fedacg.ema.refit here"),
        ("medley", "fedprox", "medley has no ingredient 'fedprox'"),
    ],
)
def test_a_clash_names_the_ingredient_and_the_way_out(train, method, without, reason):
    with pytest.raises(Refused, match=reason):
        train(**tiny.settings(method, tasks=1) | {"medley.without": without})
