"""Rules, judged on made-up results whose intervals were worked out by hand: t(0.975, 2) = 4.303."""

import numpy as np
import pytest
import tomli_w
from report.folders import PROTOCOL, make_study

from fedley import Refused
from fedley.report.outcomes import read_studies
from fedley.report.statistics import Measured
from fedley.studies.claims.judging import check_claims, judge
from fedley.studies.claims.preset import Claim, Preset
from fedley.studies.claims.quantities import Quantity
from fedley.studies.claims.rules import evaluate
from fedley.studies.claims.verdicts import RISK

BASE = [0.5, 0.6, 0.7]
PRESET = {
    "title": "T",
    "study": {"main": {"method": ["a", "b", "c", "d", "e"], "alpha": [0.1, 1], "fedeas": {"beta": 4}}},
    "smoke": {"study": {"main": {"alpha": 0.1}}},
    "cpu": {"study": {"main": {}}},
    "point": {"hard": {"alpha": 0.1}},
    "measure": {
        "early": {"rounds": "accuracy", "span": [0, 0.5]},
        "late": {"rounds": "accuracy", "span": [0.8, 1]},
        "wobble": {"rounds": "accuracy", "take": "oscillation"},
        "drift": {"rounds": "p.drift"},
        "absent": {"summary": "nothing"},
        "recall": {"summary": "per_class.class 0"},
        "doubled": {"function": "own_measures.py:doubled"},
        "drawn": {"function": "own_measures.py:drawn", "seeds": 3},
    },
}


def write_preset(folder, *claims):
    (folder / "paper.toml").write_text(tomli_w.dumps(PRESET | {"claim": list(claims)}))
    return Preset(folder / "paper.toml")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("claims")
    (folder / "own_measures.py").write_text(
        "def doubled(run):\n    return 2 * run.summary['accuracy']\ndef drawn(seed, plus):\n    return seed + plus\n"
    )
    notes = {1: {"notes": {"p.drift": [1, None, 3]}}, 2: {"notes": {"p.drift": 6}}}
    shared = {
        "a": [{"accuracy": score, "records": notes} for score in BASE],
        "d": [0.9, {"status": "diverged"}, 0.99],
        "e": [{"accuracy": 0.99, "protocol": PROTOCOL | {"pretrained": True}}] * 3,
    }
    make_study(
        folder / "main",
        ({"alpha": 0.1}, shared | {"b": [0.59, 0.70, 0.81], "c": [0.69, 0.80, 0.91]}),
        ({"alpha": 1}, shared | {"b": [0.52, 0.6, 0.68], "c": [0.41, 0.5, 0.59]}),
    )
    return folder


@pytest.fixture(scope="module")
def judged(folder):
    preset = write_preset(folder)
    grids, studies = preset.grids("cpu"), {"main": read_studies(folder)[0]}
    return lambda rule, **more: judge(preset, Claim(claim="C", published="P", rule=rule, **more), "cpu", grids, studies)


def test_a_paired_difference(judged):
    result = judged("accuracy('b') > accuracy('a')", at="hard")
    assert (result.verdict, result.measured) == ("held", pytest.approx(0.1))
    assert result.interval == pytest.approx((0.1 - 0.02484, 0.1 + 0.02484), abs=1e-5)


@pytest.mark.parametrize(
    ("rule", "verdict", "measured"),
    [
        ("accuracy('b', hard) < accuracy('a', hard)", "not held", 0.1),
        ("accuracy('b', alpha=1) > accuracy('a', alpha=1)", "unclear", 0),
        ("accuracy('b') - accuracy('a') > 0.03", "held", 0.05),
        ("all(accuracy('c', hard) > accuracy(m, hard) for m in others('c', 'd', 'e'))", "held", 0.1),
        ("all(accuracy('b', hard) > accuracy(m, hard) for m in ['a', 'c'])", "not held", -0.1),
        ("accuracy('c', hard) - accuracy('a', hard) > accuracy('c', alpha=1) - accuracy('a', alpha=1)", "held", 0.3),
        ("0.3 < (b10('b', hard) - b10('a', hard)) / (b10('c', hard) - b10('a', hard)) <= 0.7", "held", 0.49916),
        ("0.9 > (b10('b', hard) - b10('a', hard)) / (b10('c', hard) - b10('a', hard)) > 0.7", "not held", 0.49916),
        ("rising(accuracy(m, hard) for m in ['a', 'b', 'c'])", "held", 0.1),
        ("falling(accuracy('c', alpha=x) for x in values('alpha'))", "held", -0.3),
        ("rising(accuracy('c', alpha=x) for x in values('alpha'))", "not held", -0.3),
        (
            """any(afa(x, hard) > afa(y, hard) and afa(x, alpha=1) < afa(y, alpha=1)
                   for x in ['a', 'c'] for y in ['a', 'c'] if x != y)""",
            "held",
            -0.1,
        ),
        ("spearman([1, 2, 3], [accuracy(m, hard) for m in ['a', 'c', 'b']]) > 0.6", "not held", 0.5),
        ("slope(values('alpha'), [accuracy('c', alpha=x) for x in values('alpha')]) < 0", "held", -1 / 3),
        ("abs(-mean(accuracy('a'), max(accuracy('a'), 0))) > 0", "held", 0.6),
        # Each run climbs by quarters of its final score.
        ("early('a') > 0", "held", 0.375 * 0.6),
        ("late('a') > 0", "held", 0.6),  # a fifth of four rounds is the last one
        ("wobble('a') > 0", "held", 0.15),
        ("rounds_to(0.55, 'a') > 0", "held", (5 + 4 + 4) / 3),
        ("rounds_to(accuracy('a', hard), 'c', hard) <= 9", "held", (3 + 3 + 4) / 3),
        ("drift('a', beta=4) > 3", "held", 4),
        ("recall('a') < 0.2", "held", 0.1),
        ("doubled('a') > 0", "held", 1.2),
        ("drawn(plus=10) > 11", "unclear", 11),
        # A lost seed, a division by zero, and seeds that agree exactly on a lead below one test sample.
        ("accuracy('d') > 0", "unclear", 0.945),
        ("accuracy('a') / synthetic_samples('a') > 0", "unclear", None),
        ("accuracy('a') + 0.001 > accuracy('a')", "unclear", 0.001),
        ("accuracy('e') > accuracy('a')", "not tested", None),
        ("absent('a') > 0", "not tested", None),
        ("accuracy('a', alpha=5) > 0", "not tested", None),
        ("accuracy('a', fedeas_beta=5) > 0", "not tested", None),
        ("accuracy('a', study='other') > 0", "not tested", None),
    ],
)
def test_verdicts(judged, rule, verdict, measured):
    result = judged(rule)
    assert (result.verdict, result.measured) == (verdict, pytest.approx(measured, abs=1e-4))


def test_a_scale_that_is_no_test_measures_but_does_not_judge(judged):
    result = judged("accuracy('a') > 0", scales=["paper"])
    assert (result.verdict, result.measured) == ("not tested", pytest.approx(0.6))


def test_a_lead_that_the_test_rows_explain_does_not_hold():
    def shown(swing):
        lead = Measured(0.05, {("test", 360): np.tile([-swing, swing], 20)})
        return evaluate("2 * lead > 0", {"lead": Quantity(dict.fromkeys(range(3), lead))}).shown(True, RISK)

    # t(0.975, 39) × √39 is 12.6, so a swing of 0.00396 is the most that leaves out zero.
    assert (shown(0.0039), shown(0.004)) == (True, False)


def test_picking_among_many_comparisons_rarely_finds_a_lead_by_chance():
    draws = np.random.default_rng(0).normal(size=(400, 10, 3)).tolist()
    leads = ([Quantity(dict(enumerate(map(Measured, seeds)))) for seeds in draw] for draw in draws)
    held = sum(evaluate("any(x > 0 for x in leads)", {"leads": each}).shown(True, RISK) for each in leads)
    # 2.5% of 400 and three standard errors; uncorrected, it would be about 90.
    assert held <= 20


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"rule": "acuracy('a') > 0"}, "Did you mean 'accuracy'"),
        ({"rule": "accuracy('z') > 0"}, "No scale can test it. The study main has no arm z"),
        ({"rule": "accuracy('a', alhpa=1) > 0"}, "No scale can test it"),
        ({"rule": "accuracy('a', alpha=1) > 0", "scales": ["smoke"]}, "The smoke scale cannot test it"),
        ({"rule": "accuracy('a') > 0", "at": "harf"}, "Did you mean 'hard'"),
        ({"rule": "accuracy('a')"}, "should compare results"),
        ({"rule": "accuracy() > 0"}, "takes an arm's label"),
        ({"rule": "accuracy('a') > accuracy"}, "where a number belongs"),
        ({"rule": "accuracy('a') == 1"}, "cannot show that results are equal"),
        ({"rule": "accuracy('a' > 0"}, "cannot be read"),
        ({"rule": "accuracy.func > 0"}, "A rule cannot hold"),
        ({"rul": "x"}, "Did you mean 'claim 1: rule'"),
        ({}, "It has no rule"),
    ],
)
def test_a_faulty_claim_is_refused(folder, claim, message):
    with pytest.raises(Refused, match=message):
        check_claims(write_preset(folder, {"claim": "C", "published": "P"} | claim))
