import numpy as np
import pytest
from report.folders import PROTOCOL, blocks, compared, stream_document

from fedley.records.study import StudyRun
from fedley.report import findings
from fedley.report.caveats import caveats
from fedley.report.comparison import ArmResults, Setting
from fedley.report.outcomes import Outcome
from fedley.report.scores import ACCURACY
from fedley.report.sections import results

BASE = [0.5, 0.6, 0.7]
DIVERGED = {"status": "diverged", "reason": "Blew up."}
CENTRAL = [{"accuracy": score, "method": "central"} for score in (0.89, 0.9, 0.91)]


@pytest.mark.parametrize(
    ("arms", "expected"),
    [
        # The seeds differ far more than the arms, so only pairing shows this lead.
        (
            {"a": BASE, "b": [0.54, 0.65, 0.76]},
            "b leads with 65.0% accuracy, 5.0 points ahead of a. 3 seeds are enough to tell it from a.",
        ),
        ({"a": BASE, "b": [0.6, 0.55, 0.8]}, "5.0 points ahead of a. 3 seeds cannot tell it from a."),
        ({"a": [0.1], "b": [0.9]}, "80.0 points ahead of a. One seed cannot tell a lead from chance."),
        # t = 3 / (1 / √3) = 5.20: above the 4.30 that a winner needs, but below the 6.21 for one of two rivals.
        ({"a": BASE, "b": [0.52, 0.63, 0.74], "c": [0.1, 0.2, 0.3]}, "to tell it from every other method."),
        (
            {"a": BASE, "b": [0.52, 0.63, 0.74], "c": [0.7, 0.5, 0.3]},
            "3 seeds cannot tell it from a or c, given that it was picked as the best of 3.",
        ),
        # The lead on the nearest rival is 5 ± 8.66 points, and 4.30 × 8.66 / √3 is 21.5.
        (
            {"a": BASE, "b": [0.6, 0.55, 0.8], "c": [0.6, 0.35, 0.4]},
            "Only a lead of more than 21.5 points could have shown. More seeds would lower that.",
        ),
        # One more test sample right on both seeds has no spread, yet proves nothing.
        ({"a": [0.5, 0.75], "b": [0.5 + 1 / 360, 0.75 + 1 / 360]}, "2 seeds cannot tell it from a."),
        (
            {"pooled": CENTRAL, "a": BASE, "b": [0.54, 0.65, 0.76]},
            "b leads with 65.0% accuracy, 5.0 points ahead of a. 3 seeds are enough to tell it from a. "
            "pooled pools the data and is not ranked; it has 90.0% accuracy.",
        ),
        ({"a": BASE, "b": [DIVERGED] * 3, "pooled": CENTRAL}, "a reaches 60.0% accuracy, with no other method"),
        ({"a": BASE, "pooled": CENTRAL}, "pooled leads with 90.0% accuracy, 30.0 points ahead of a."),
        ({"a": BASE, "b": BASE}, "a and b tie for first; a has 60.0% accuracy."),
        ({"a": BASE}, "a reaches 60.0% accuracy, with no other method to rank it against."),
        (
            {"a": [0.5, "Died."], "b": ["Died.", 0.6]},
            "but shares no seed with a. The seeds they share cannot",
        ),
        (
            {"a": BASE, "b": [DIVERGED, "Died.", None]},
            "b has no score (1 diverged, 1 failed, 1 not run yet).",
        ),
        (
            {"a": [0.5, 0.6, 0.7], "b": [DIVERGED, 0.8, 0.9]},
            "b has a score in only 2 of 3 runs (1 diverged).",
        ),
        ({"a": ["Died."]}, "No run has a score."),
    ],
)
def test_the_finding_for_one_setting(tmp_path, arms, expected):
    assert expected in findings.headline(compared(tmp_path, ({}, arms)))


def test_failing_on_the_hard_seed_wins_nothing(tmp_path):
    comparison = compared(tmp_path, ({}, {"a": [0.2, 0.8, 0.9], "b": [DIVERGED, 0.7, 0.8]}))
    assert comparison.settings[0].ranks == {"a": 1, "b": 2}
    assert "10.0 points ahead of b where both have a score" in findings.headline(comparison)
    assert "Of 6 runs: 1 diverged." in caveats(comparison)[0]


def test_the_headline_counts_leads_and_the_findings_name_each_setting(tmp_path):
    comparison = compared(
        tmp_path,
        ({"alpha": 0.1}, {"a": BASE, "b": [0.7, 0.8, 0.9]}),
        ({"alpha": 1.0}, {"a": BASE, "b": [0.6, 0.55, 0.8]}),
        ({"alpha": "iid"}, {"a": BASE, "b": [0.55, 0.5, 0.6]}),
    )
    assert findings.headline(comparison) == (
        "b leads in 2 of 3 settings and a in 1. The leader is clearly ahead of all the rest in 1 of 3 settings."
    )
    starts = [finding.split(" leads")[0] for finding in findings.by_setting(comparison)]
    assert starts == ["α = 0.1: b", "α = 1: b", "α = iid: a"]


def test_a_continual_study_is_ranked_by_afa(tmp_path):
    run = {"stream": stream_document(tasks=2)}
    arms = {"a": [run | {"accuracy": 0.9, "afa": 0.4}], "b": [run | {"accuracy": 0.5, "afa": 0.6}]}
    assert findings.headline(compared(tmp_path, ({}, arms))).startswith("b leads with 60.0% AFA")


@pytest.mark.parametrize(
    ("difference", "terms"),
    [
        ({"protocol": PROTOCOL | {"task_id": True}}, ["no task id", "with task id"]),
        ({"protocol": PROTOCOL | {"score_on": "validation"}}, ["scored on test", "scored on validation"]),
        ({"data_digest": "e" * 64}, ["data dddddddd", "data eeeeeeee"]),
    ],
)
def test_other_protocols_and_data_are_ranked_apart(tmp_path, difference, terms):
    arms = {"a": [0.5], "b": [0.6], "c": [{"accuracy": 0.99} | difference]}
    comparison = compared(tmp_path, ({}, arms))
    assert [(one.protocol, one.ranks) for one in comparison.settings] == [
        (terms[0], {"b": 1, "a": 2}),
        (terms[1], {"c": 1}),
    ]
    assert findings.headline(comparison).startswith(f"{terms[0]}: b leads with 60.0%")
    assert "differ in protocol or data" in caveats(comparison)[0]


def test_varying_the_data_needs_no_caveat(tmp_path):
    other = {"data_digest": "e" * 64}
    comparison = compared(tmp_path, ({"data": "one"}, {"a": [0.5]}), ({"data": "two"}, {"a": [other]}))
    assert caveats(comparison) == []


@pytest.mark.parametrize("arm_count", [2, 6])
def test_equal_arms_rarely_give_a_clear_leader(arm_count):
    def arm(label, scores):
        entries = (StudyRun(arm=label, seed=seed, point={}, folder="") for seed in range(len(scores)))
        summaries = ({"accuracy": score} for score in scores)
        return ArmResults(
            label,
            [Outcome(one, "finished", summary=two) for one, two in zip(entries, summaries, strict=True)],
        )

    studies = np.random.default_rng(0).normal(0.5, 0.02, (1000, arm_count, 3)).tolist()
    settings = (
        Setting({}, "", [arm(str(at), one) for at, one in enumerate(study)], None, ACCURACY) for study in studies
    )
    # 5% of 1,000, and two standard errors.
    assert sum(not setting.contenders for setting in settings) <= 64


def test_a_rare_clear_lead_among_many_settings_may_be_chance(tmp_path):
    unclear = [({"clients": count}, {"a": BASE, "b": [0.6, 0.55, 0.8]}) for count in range(4)]
    comparison = compared(tmp_path, *unclear, ({"clients": 9}, {"a": BASE, "b": [0.7, 0.8, 0.9]}))
    assert "in 1 of 5 settings. Chance alone can do that" in findings.headline(comparison)


def test_a_close_race_does_not_hide_a_clear_lead_on_the_baseline(tmp_path):
    arms = {"a": [0.1, 0.2, 0.3], "b": BASE, "c": [0.52, 0.59, 0.71]}
    comparison = compared(tmp_path, ({"rho": 0}, arms), ({"rho": 1}, {"a": BASE, "b": BASE, "c": BASE}))
    assert findings.headline(comparison) == (
        "c leads in 1 of 2 settings and 1 is a tie. In no setting is the leader clearly ahead of all the rest. "
        "It is clearly ahead of a, the baseline, in 1 of 2 settings."
    )
    assert findings.by_setting(comparison)[0].endswith(
        "cannot tell it from b. Only a lead of more than 3.8 points could have shown. More seeds would lower "
        "that. It is clearly ahead of a."
    )


def test_a_flag_that_differs_between_seeds_is_named_by_its_kind(tmp_path):
    arms = {"a": [{"never_predicted": ["x"]}, {"never_predicted": ["y"]}], "b": [{"never_predicted": ["x", "y"]}, 0.5]}
    assert caveats(compared(tmp_path, ({}, arms))) == [
        "In 2 of its 2 runs, a never predicts some class.",
        "In 1 of its 2 runs, b never predicts “x” or “y”.",
    ]


def test_an_interval_s_end_shows_its_side_of_zero():
    ends = [ACCURACY.ends(ends, signed=True) for ends in ((-0.00024, 0.0136), (0.00003, 0.01), (-1e-17, 0.01))]
    assert ends == ["(−0.02, +1.4)", "(+0.003, +1.0)", "(+0.0, +1.0)"]


@pytest.mark.parametrize(
    ("value", "ends", "shown"),
    [
        (-0.00266, (-0.004, -0.001), "−0.3 (−0.4, −0.1)"),
        (-0.00266, (-0.00274, -0.00258), "−0.27 (−0.27, −0.26)"),
        (-0.0004, (-0.0007, -0.0001), "−0.04 (−0.1, −0.01)"),
    ],
)
def test_an_estimate_shows_between_the_ends_of_its_interval(value, ends, shown):
    assert f"{ACCURACY.within(value, ends).number(value)} {ACCURACY.ends(ends)}" == shown


def regressions(*errors):
    return [{"target": "regression", "rmse": error, "r2": 1 - error**2} for error in errors]


@pytest.mark.parametrize(
    ("score", "expected"),
    [("r2", "b leads with 0.990 R², 0.080 ahead of a."), ("rmse", "b leads with 0.1000 RMSE, 0.2000 ahead of a.")],
)
def test_a_wild_arm_hides_no_difference_between_the_others(tmp_path, score, expected):
    arms = {"wild": regressions(1e9, 2e9, 3e9), "a": regressions(0.3, 0.3, 0.3), "b": regressions(0.1, 0.1, 0.1)}
    comparison = compared(tmp_path, ({}, arms), score=score)
    assert findings.headline(comparison).startswith(expected)
    assert "It is clearly ahead of a." in findings.headline(comparison)
    assert any("−4.7e+18" in cell for cell in results.scores_table(comparison).rows[0])


def scored(accuracy, swing, test="a"):
    """A run whose accuracy has a standard error of `swing` × √39 over the test rows."""
    replicates = {"test": test, "units": 360, "scores": {"accuracy": [accuracy - swing, accuracy + swing] * 20}}
    return {"accuracy": accuracy, "replicates": replicates}


@pytest.mark.parametrize(
    ("swing", "tests", "winner", "expected"),
    [
        (0.001, "aaa", "b", "3 seeds are enough to tell it from a."),
        # t(0.975, 39) × 0.005 × √39 is 6.3 points, which every seed shares.
        (0.005, "aaa", None, "6.3 points could have shown. More seeds would not settle this; only more data can."),
        # On other rows in each seed, the standard error falls by √3, but has little more than 2 degrees of freedom.
        (0.005, "abc", None, "More seeds can lower that only so far, and the rest takes more data."),
    ],
)
def test_seeds_that_agree_name_no_winner_that_the_test_rows_explain(tmp_path, swing, tests, winner, expected):
    arms = {"a": [scored(0.5, 0, test) for test in tests], "b": [scored(0.55, swing, test) for test in tests]}
    comparison = compared(tmp_path, ({}, arms))
    assert findings.headline(comparison).endswith(expected)
    assert comparison.winners == [winner]
    assert "both the chance in training and the sampling" in findings.criteria(comparison)[1]


def test_runs_without_replicates_say_that_they_cover_the_seeds_alone(tmp_path):
    comparison = compared(tmp_path, ({"alpha": 1}, {"a": BASE, "b": [0.7, 0.8, 0.9]}), ({"alpha": 2}, {"a": BASE}))
    assert "cover the seeds alone" in findings.criteria(comparison)[1]
    assert comparison.winners == ["b", None]


@pytest.mark.parametrize(("order", "gaps"), [("abc", {"b": 0.05, "c": 0.3}), ("cab", {"a": -0.3, "b": -0.25})])
def test_central_is_not_ranked_but_keeps_its_differences(tmp_path, order, gaps):
    arms = {"a": BASE, "b": [0.54, 0.65, 0.76], "c": CENTRAL}
    comparison = compared(tmp_path, ({}, {label: arms[label] for label in order}))
    assert comparison.settings[0].ranks == {"b": 1, "a": 2}
    assert "since the data is pooled: c." in results.scores_table(comparison).caption
    plot = blocks(comparison)["differences"]
    assert {row["method"]: row["mean"] for row in plot.data} == pytest.approx(gaps)
