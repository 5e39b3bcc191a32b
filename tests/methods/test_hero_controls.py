"""The controls and measures by which the preset hero explains the sign of ρ's effect."""

from types import SimpleNamespace

import pytest
from toys import blobs, vector_of

from fedley.methods.glfc import GLFC
from fedley.methods.lwf import LwF
from fedley.papers.presets import hero_measures
from fedley.papers.presets.hero_controls import SlicedGLFC, SlicedLwF

STREAM = {"data": blobs([24] * 6), "model": "linear", "clients": 3, "alpha": "iid", "tasks": 3, "reserve": 0}


@pytest.mark.parametrize(
    ("sliced", "own"), [(SlicedGLFC(proxy_server=False), GLFC(proxy_server=False)), (SlicedLwF(), LwF())]
)
@pytest.mark.parametrize("rho", [0, 1])
def test_slicing_changes_a_method_only_if_orders_differ(train, monkeypatch, sliced, own, rho):
    # A part's draws are keyed by its name.
    monkeypatch.setattr(type(sliced), "name", own.name)
    first, second = (vector_of(train(method=part, rho=rho, **STREAM)) for part in (sliced, own))
    assert first.equal(second) == (rho == 0)


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        ("peak", (0.8 + 0.9 + 0 + 0.7) / 4),
        ("end", (0.5 + 0.6 + 0.7 + 0.5) / 4),
        ("end_if_trained", (0.6 + 0.7) / 2),
        ("end_if_untrained", 0.5),
        ("af_by_reference_order", 0.3),
        ("af_by_position", (0.4 - 0.6 + 0.8 - 0.55) / 2),
        ("af_from_any_peak", 0.2),
        ("af_since_learning", (0.3 + 0.3 - 0.7 + 0.2) / 4),
    ],
)
def test_the_measures_by_hand(measure, expected):
    scores = [[0.8, 0.6, None], [0.7, 0.9, 0], [0.5, 0.6, 0.7]]
    run = SimpleNamespace(summary={"task_scores": scores}, stream={"orders": [[0, 1, 2], [2, 0, 1]]})
    assert getattr(hero_measures, measure)(run) == pytest.approx(expected)


def test_af_is_the_peak_less_the_end(train):
    run = train(rho=1, **STREAM)
    assert hero_measures.peak(run) - hero_measures.end(run) == pytest.approx(run.summary["af"])
    assert run.summary["af"] != 0
