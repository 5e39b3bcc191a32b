from pathlib import Path

from report.folders import blocks, compared

import fedley
from fedley.records.study import Tuned
from fedley.report.sections import results
from fedley.report.table import ReportTable, Strong
from fedley.report.table_files import latex, markdown
from fedley.reproductions import PRESETS

ARMS = {"a": [0.5, 0.6, 0.7], "b": [0.54, 0.65, 0.76]}


def test_scores_and_differences(tmp_path):
    comparison = compared(tmp_path, ({"alpha": 0.1}, ARMS))
    scores = results.scores_table(comparison)
    assert scores.header == ["α", "Method", "Accuracy (%)", "95% interval", "B10 (%)"]
    assert scores.rows == [
        ["0.1", "a", "60.0 ± 10.0", "(35.2, 84.8)", "30.0 ± 5.0"],
        ["", "b", "65.0 ± 11.0", "(37.7, 92.3)", "32.5 ± 5.5"],
    ]
    assert [isinstance(row[2], Strong) for row in scores.rows] == [False, True]
    differences = blocks(comparison)["differences.md"]
    assert differences.rows == [["0.1", "b", "3", "+5.0 (+2.5, +7.5)", "+2.5 (+1.3, +3.7)"]]


def test_one_seed_shows_no_spread_and_lost_seeds_are_counted(tmp_path):
    single = results.scores_table(compared(tmp_path / "1", ({}, {"a": [0.5], "b": [0.6]})))
    assert single.rows == [["a", "50.0", "25.0"], ["b", "60.0", "30.0"]]
    uneven = compared(tmp_path / "2", ({}, {"a": [0.5, 0.7], "b": [0.4, "Died."], "c": ["Died.", "Died."]}))
    assert results.scores_table(uneven).rows[1:] == [
        ["b", "1 of 2", "†40.0", "–", "20.0"],
        ["c", "0 of 2", "failed", "–", "–"],
    ]


def test_rounds_to_reach_own_up_to_seeds_that_never_do(tmp_path):
    # Each curve climbs by quarters to its final accuracy.
    point = ({}, {"a": [0.8, 1.0], "b": [0.6, 0.4], "c": [0.3, 0.3]})
    given = blocks(compared(tmp_path, point, target_score=0.5))
    assert given["costs.md"].rows[0] == ["a", "4 kB", "8 kB", "2.0 s"]
    assert [row[1:] for row in given["to-target.md"].rows] == [
        ["50.0%", "2.5", "2.5 kB"],
        ["50.0%", "4.0 (1 of 2 seeds)", "4 kB"],
        ["50.0%", "never", "never"],
    ]
    assert blocks(compared(tmp_path, point))["to-target.md"].rows[0][1] == "85.0%"


def test_the_overview_has_methods_down_and_settings_across(tmp_path):
    comparison = compared(tmp_path, ({"rho": 0.0}, ARMS), ({"rho": 1.0}, {"a": [0.5] * 3, "b": [0.3, 0.4, 0.5]}))
    overview = blocks(comparison)["overview.md"]
    assert overview.header == ["Method", "ρ = 0", "ρ = 1"]
    assert overview.rows == [["a", "60.0 ± 10.0", "50.0 ± 0.0"], ["b", "65.0 ± 11.0", "†40.0 ± 10.0"]]


def test_assumptions_and_tuning(tmp_path):
    trials = [{"settings": {"lr": 0.1}, "score": 0.5}, {"settings": {"lr": 9.0}, "score": None}]
    comparison = compared(
        tmp_path,
        ({}, {"a": [0.5], "b": [{"assumes": {"raw_replay": "Keeps 200.", "proxy_data": "Needs 50."}}]}),
        tuned=[Tuned(arm="a", point={}, chosen={"lr": 0.1}, trials=trials)],
    )
    assert blocks(comparison)["assumptions.md"].rows == [
        ["b", "Raw replay", "Keeps 200."],
        ["", "Proxy data", "Needs 50."],
    ]
    assert blocks(comparison)["tuning.md"].rows == [["a", "lr = 0.1", "lr = 0.1: 50.0%; lr = 9: –"]]


def test_markdown_keeps_names_as_text():
    table = ReportTable(["Method", "α"], [["a|b\n<i>*c*[d](e)", Strong("1 ± 2")]], "$5 & more_", numeric=[1])
    assert markdown(table).splitlines() == [
        "| Method | α |",
        "| --- | ---: |",
        r"| a\|b \<i\>\*c\*\[d\](e) | **1 ± 2** |",
        "",
        r"\$5 \& more\_",
    ]


def test_latex_spells_every_symbol_that_fedley_writes():
    source = Path(fedley.__file__).parent
    files = [*source.glob("report/**/*.py"), *PRESETS.values()]
    symbols = {each for file in files for each in file.read_text(encoding="utf-8") if not each.isascii()}
    assert [each for each in symbols if not latex(ReportTable(["a"], [[each]])).isascii()] == []


def test_latex_keeps_names_as_text_and_is_ascii():
    table = ReportTable(["Method", "α"], [[r"[a]_\b{%&#$~^", Strong("†−1 ± 2")]], "5%", numeric=[1], name="t")
    lines = latex(table).splitlines()
    assert r"\begin{tabular}{lr}" in lines
    assert r"\caption{5\%}\label{tab:t}\smallskip" in lines
    assert r"Method & $\alpha$ \\" in lines
    name = r"{[}a{]}\_\textbackslash{}b\{\%\&\#\$\textasciitilde{}\textasciicircum{}"
    assert name + r" & \textbf{$^\dagger$$-$1 $\pm$ 2} \\" in lines
    assert r"\endhead" in latex(ReportTable(["a"], [["b"]] * 41))
