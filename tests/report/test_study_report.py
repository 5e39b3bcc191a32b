import csv
from itertools import product

import matplotlib
import pytest
from report.folders import (
    AWKWARD,
    PROTOCOL,
    Page,
    blocks,
    compared,
    figure,
    make_run,
    make_study,
    printed,
    words,
)

from fedley.core.errors import Refused
from fedley.core.files import write_json
from fedley.records.study import StudyIndex, StudyRun, Tuned
from fedley.report import findings
from fedley.report.comparison import Comparison
from fedley.report.outcomes import read_studies
from fedley.report.pages import write_study_report
from fedley.report.plotting import wrapped
from fedley.report.terminal import study_view

CLAIM = {
    "claim": "It helps under skew.",
    "published": "+4.1 points",
    "rule": "The interval lies above 0.",
    "measured": 0.0312,
    "interval": [-0.01, 0.0724],
    "verdict": "unclear",
}


def files(folder):
    return {path.name for path in folder.iterdir()} if folder.exists() else set()


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("fedley.report.pages._Exports.plots", lambda self, plot: [])


@pytest.mark.slow
def test_a_study_s_files_hold_its_names_as_text(tmp_path):
    arms = {"_first": [0.5, 0.6, 0.7], AWKWARD: [0.54, 0.65, 0.76], "数据": [0.1, f"{AWKWARD} died", None]}
    # Nor may the user's own matplotlib settings turn them into TeX.
    with matplotlib.rc_context({"text.usetex": True}):
        page = Page(write_study_report(make_study(tmp_path, ({"note": "$\\bad{$"}, arms))))
    shown = AWKWARD.replace("\x1b", "\\x1b")
    for text in (page.text, words(study_view(tmp_path), 300)):
        assert f"{shown} leads with 65.0% accuracy, 5.0 points ahead of _first." in text
        assert f"{shown} died (runs/7)" in text
        assert "+5.0 (+2.5, +7.5)" in text
        assert "\x1b" not in text
    # Only the leader's score is bold.
    assert len(page.all("b")) == 1
    assert all(image["src"].startswith("data:image/svg+xml") for image in page.all("img"))

    figures = ["differences", "curves", "clients", "samples-by-class"]
    assert files(tmp_path / "figures") == {f"{name}.{kind}" for name in figures for kind in ("pdf", "png", "csv")}
    tables = ["scores", "differences", "costs", "to-target"]
    assert files(tmp_path / "tables") == {f"{name}.{kind}" for name in tables for kind in ("md", "tex")}
    pdf = (tmp_path / "figures/curves.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf
    with (tmp_path / "results.csv").open(encoding="utf-8") as results:
        assert [row["accuracy"] for row in csv.DictReader(results)][-4:] == ["0.76", "0.1", "", ""]


def test_a_new_report_removes_its_own_stale_files_and_no_others(tmp_path):
    write_study_report(make_study(tmp_path, ({}, {"a": [{"curve": [0.5], "per_client": None}]})))
    (tmp_path / "figures/mine.png").write_bytes(b"")
    (tmp_path / "runs/0/summary.json").unlink()
    assert "No run has a score" in Page(write_study_report(tmp_path)).text
    assert files(tmp_path / "figures") == {"mine.png"}


def test_a_report_keeps_the_user_s_files_that_have_the_names_of_its_own(tmp_path, caplog, no_figures):
    (tmp_path / "tables").mkdir()
    for name in ("tables/scores.tex", "fedley.bib", "report.html"):  # release 0.1.0 wrote a page, but no bib
        (tmp_path / name).write_text("mine")
    write_study_report(make_study(tmp_path, ({}, {"a": [0.5], "b": [0.6]})))
    (tmp_path / "runs/0/summary.json").unlink()
    write_study_report(tmp_path)
    kept = {path.name: path.read_text() for path in tmp_path.rglob("*-kept-*")}
    assert (list(kept.values()), all(name in caplog.text for name in kept)) == (["mine"] * 2, True)
    assert "60.0" in (tmp_path / "tables/scores.tex").read_text()


def test_studies_in_subfolders_and_claims_make_one_page(tmp_path):
    make_study(tmp_path / "Label skew", ({}, {"a": [None]}))
    make_study(tmp_path / "label-skew", ({}, {"b": ["Died."]}))
    untested = CLAIM | {"measured": None, "interval": None, "verdict": "not tested"}
    claims = {"format": 1, "scale": "smoke", "departures": ["A smaller model."], "claims": [CLAIM, untested]}
    write_json(tmp_path / "claims.json", claims)
    for text in (Page(write_study_report(tmp_path)).text, words(study_view(tmp_path), 200)):
        for expected in [
            "2 claims at the smoke scale: 1 unclear and 1 not tested.",
            "It helps under skew. +4.1 points 0.0312 (−0.01, 0.0724) unclear",
            "A smaller model.",
            "Label skew",
            "Died. (label-skew/runs/0)",
        ]:
            assert expected in text
    assert {"claims.md", "label-skew_1-scores.md", "label-skew_2-scores.md"} <= files(tmp_path / "tables")


def test_the_terminal_leaves_claims_that_were_not_measured_to_the_page(tmp_path):
    absent = CLAIM | {"claim": "It scales.", "measured": None, "interval": None, "verdict": "not tested"}
    trial = CLAIM | {"claim": "It is fast.", "verdict": "not tested"}
    undefined = absent | {"claim": "It is stable.", "verdict": "unclear"}
    write_json(tmp_path / "claims.json", {"format": 1, "scale": "cpu", "claims": [absent, trial, undefined]})
    page, terminal = Page(write_study_report(tmp_path)).text, words(study_view(tmp_path), 200)
    names = "It scales.", "It is fast.", "It is stable.", "lists 1 claim that this scale does not measure"
    assert [name in page for name in names] == [True, True, True, False]
    assert [name in terminal for name in names] == [False, True, True, True]


def test_claims_need_no_study_but_must_be_whole(tmp_path):
    write_json(tmp_path / "claims.json", {"format": 1, "scale": "cpu", "claims": [CLAIM]})
    assert "1 claim at the cpu scale: 1 unclear." in Page(write_study_report(tmp_path)).text
    write_json(tmp_path / "claims.json", {"format": 1, "scale": "cpu", "claims": [{"claim": "?"}]})
    with pytest.raises(Refused, match=r"claims\.json is damaged"):
        write_study_report(tmp_path)


def test_a_grid_is_drawn_along_its_longest_setting_with_a_panel_for_the_other(tmp_path):
    scores = {(0, 0.1): 0.1, (0, 1): 0.2, (0, "iid"): 0.3, (1, 0.1): 0.4, (1, 1): None, (1, "iid"): 0.6}
    points = [({"rho": rho, "alpha": alpha}, {"a": [score]}) for (rho, alpha), score in scores.items()]
    first, second = figure(blocks(compared(tmp_path, *points))["sweep"]).axes
    assert (first.get_title(), second.get_title(), second.get_xlabel()) == ("ρ = 0", "ρ = 1", "α")
    assert [text.get_text() for text in second.get_xticklabels()] == ["0.1", "1", "iid"]
    assert second.lines[0].get_xydata().round(6).tolist() == [[0, 40], [2, 60]]


def test_curves_are_means_in_a_band_of_one_deviation(tmp_path):
    seeds = [{"curve": [0.1, 0.4]}, {"curve": [0.2, 0.6]}, {"curve": [0.3, 0.8]}]
    (panel,) = figure(blocks(compared(tmp_path, ({}, {"a": seeds})))["curves"]).axes
    assert panel.lines[0].get_xydata().round(6).tolist() == [[1, 20], [2, 60]]
    band = {tuple(corner) for corner in panel.collections[0].get_paths()[0].vertices.round(6)}
    assert band == {(1, 10), (1, 30), (2, 40), (2, 80)}


def test_a_figure_keeps_the_baseline_and_the_best_of_too_many_methods(tmp_path):
    arms = {f"m{at}": [{"accuracy": at / 20, "curve": [0.5]}] for at in range(14)}
    page = Page(write_study_report(make_study(tmp_path, ({}, arms))))
    assert "Of 14 methods, the baseline and the best are shown." in page.text
    assert [at for at in range(14) if f">m{at}<" not in page.svgs()[0]] == [1, 2]


def test_no_line_joins_scores_of_different_protocols(tmp_path):
    pretrained = {"protocol": PROTOCOL | {"pretrained": True}}
    first = ({"model": "mlp"}, {"a": [0.5]})
    assert "sweep" in blocks(compared(tmp_path / "same", first, ({"model": "cnn"}, {"a": [0.6]})))
    assert "sweep" not in blocks(compared(tmp_path / "other", first, ({"model": "cnn"}, {"a": [pretrained]})))


def test_a_large_study_keeps_its_terminal_view_short(tmp_path):
    points = [({"clients": count}, {"a": [0.5], "b": [0.6], "c": ["Died."]}) for count in range(30)]
    text = printed(study_view(make_study(tmp_path, *points)))
    assert "b leads in all 30 settings" in text
    assert "and 20 more rows" in text
    assert len(text.splitlines()) < 80


def test_a_long_title_breaks_between_its_values():
    assert wrapped("clients = 100, α = 0.1, dropout = 0.4", 30) == "clients = 100, α = 0.1,\ndropout = 0.4"


def test_each_site_left_out_has_a_row_and_counts_once(tmp_path):
    runs, scores = (
        [],
        {"a": {"north": [0.5, 0.7], "south": [0.8, 0.8]}, "b": {"north": [0.7, 0.7], "south": [0.8, 1.0]}},
    )
    for arm, site, seed in product(scores, ("north", "south"), range(2)):
        runs.append(StudyRun(arm=arm, seed=seed, fold=site, point={}, folder=f"runs/{len(runs)}"))
        bins = [
            {"predicted": chance, "observed": 0.2 + 0.3 * (site == "south") + seed / 10, "count": 20}
            for chance in (0.2, 0.6)
        ]
        more = {"best_constant_scores": {"accuracy": 0.9}, "calibration": bins}
        make_run(tmp_path / runs[-1].folder, scores[arm][site][seed], **more)
    tuned = Tuned(arm="a", point={}, chosen={"lr": 0.1}, trials=[], fold="north", at_edge=["lr"])
    StudyIndex(arms=["a", "b"], baseline="a", varied={}, runs=runs, tuned=[tuned]).save(tmp_path)
    found = blocks(comparison := Comparison(read_studies(tmp_path)[0]))
    assert [[cell.split()[0] for cell in row] for row in found["left-out.md"].rows] == [
        ["north", "360", "90.0", "60.0", "70.0"],
        ["south", "360", "90.0", "80.0", "90.0"],
    ]
    assert [row["mean"] for row in found["left-out"].data] == pytest.approx([0.6, 0.8, 0.7, 0.9])
    assert figure(found["left-out"]).axes[0].get_xlim()[1] > 90
    assert {row["panel"]: row["observed"] for row in found["calibration"].data} == pytest.approx(
        {"north": 0.25, "south": 0.55}
    )
    assert found["differences.md"].rows[0][:2] == ["b", "2"]
    assert found["tuning.md"].rows[0][:3] == ["a", "fold north", "lr = 0.1 (at the edge)"]
    assert "2 sites are enough" in findings.headline(comparison)


def test_joined_studies_each_say_what_their_verdict_rests_on(tmp_path):
    kinds = {None: [(0, None), (1, None)], 3: [(0, 0), (0, 1), (0, 2)], "site": [(0, "north"), (0, "south")]}
    runs = []
    for arm, folds in product("ab", kinds):
        for place, (seed, fold) in enumerate(kinds[folds]):
            runs.append(StudyRun(arm=arm, seed=seed, fold=fold, point={"folds": folds}, folder=f"runs/{len(runs)}"))
            make_run(tmp_path / runs[-1].folder, 0.6 + 0.1 * place * (arm == "b"))
    StudyIndex(arms=["a", "b"], baseline="a", varied={"folds": [*kinds]}, runs=runs).save(tmp_path)
    comparison = Comparison(read_studies(tmp_path)[0])
    for verdict, count in zip(findings.by_setting(comparison), ("2 seeds", "3 folds", "2 sites"), strict=True):
        assert f"{count} cannot tell" in verdict
        assert ("more sites" in verdict) == ("sites" in count)
    assert "new site" not in " ".join(findings.criteria(comparison))
    table = blocks(comparison)["left-out.md"]
    assert ([row[:2] for row in table.rows], [*table.breaks]) == ([["folds = site", "north"], ["", "south"]], [])
