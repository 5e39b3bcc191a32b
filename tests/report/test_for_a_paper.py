"""Figures and tables fitted to a paper, and results in a notebook."""

import pytest
from report.folders import AWKWARD, blocks, compared, figure, make_run, make_study, stream_document

from fedley import Refused
from fedley.report.pages import study_html, write_study_report
from fedley.report.plotting import house_style, wrapped
from fedley.report.sections import results
from fedley.report.style import MOST_SERIES, Style, inches, series_styles
from fedley.report.table import ReportTable
from fedley.report.table_files import latex

ARMS = {"a_1": [0.5, 0.6], r"ours, $\beta_1 = 8$": [0.8, 0.9], "c": [0.6, 0.7]}


def test_a_latex_table_has_a_label_the_second_best_underlined_and_maths_only_on_request(tmp_path):
    table = results.scores_table(compared(tmp_path, ({}, ARMS)))
    plain, maths = latex(table), latex(table, maths=True)
    assert r"Underlined: the second best.}\label{tab:scores}" in plain
    assert plain.count(r"\underline") == 1
    assert r"c & \underline{" in plain
    assert r"ours, \$\textbackslash{}beta\_1 = 8\$ & \textbf{85.0" in plain
    assert r"ours, $\beta_1 = 8$ & \textbf{85.0" in maths
    assert r"a\_1" in maths


def test_no_colour_or_marker_repeats():
    styles = series_styles([*map(str, range(MOST_SERIES))]).values()
    assert len({style["color"] for style in styles}) == len({style["marker"] for style in styles}) == MOST_SERIES


def test_a_column_wide_figure_stacks_its_panels_and_draws_the_highlighted_arm_heaviest(tmp_path):
    plot = blocks(compared(tmp_path, ({"alpha": 0.1}, ARMS), ({"alpha": 1}, ARMS)))["curves"]
    drawn = figure(plot, Style(inches("column"), maths=True, highlight="c"))
    assert (drawn.get_figwidth(), drawn.axes[0].get_gridspec().get_geometry()) == (3.3, (2, 1))
    assert [line.get_linewidth() > 2 for line in drawn.axes[0].lines] == [False, False, True]
    assert all(text.get_parse_math() for text in drawn.legends[0].get_texts())
    assert plot.data[3] == pytest.approx(
        {"setting": "α = 0.1", "method": "a_1", "round": 4, "mean": 0.55, "sd": 0.005**0.5}
    )


@pytest.mark.parametrize(
    ("style", "reason"), [(Style(maths=True), "cannot be drawn"), (Style(highlight="fedavgg"), "Did you mean 'fedavg'")]
)
def test_a_style_that_cannot_be_drawn_is_refused_before_anything_is_written(tmp_path, style, reason):
    with pytest.raises(Refused, match=reason):
        write_study_report(make_study(tmp_path, ({}, {"fedavg": [0.5], r"$\bad{$": [0.6]})), style)
    assert not (tmp_path / "results.csv").exists()


def test_a_continual_study_shows_each_task_by_stage_and_the_tasks_seen(tmp_path):
    records = {number: {"seen_score": 1 / number} for number in range(1, 5)}
    runs = [
        {"stream": stream_document(tasks=2), "task_scores": [[0.8, None], [late, 0.9]], "records": records}
        for late in (0.1, 0.3)
    ]
    comparison = compared(tmp_path, ({}, {"replay": runs}))
    matrix, seen = blocks(comparison)["tasks"], blocks(comparison)["tasks-seen"]
    cells = [text.get_text() for text in figure(matrix).axes[0].texts]
    assert cells == ["80", "20", "–", "90"]
    assert [row["mean"] for row in seen.data] == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4])


def test_a_study_repeats_the_warning_of_a_subset_and_a_notebook_gets_text_as_text(tmp_path):
    notes = ["Read 3 columns.", "A subset of cifar10. Scores do not compare with published ones."]
    html = study_html(make_study(tmp_path / "s", ({}, {AWKWARD: [{"data_notes": notes}], "b": [0.1]})))
    assert (notes[1] in html, notes[0] in html, "<b>x</b>" in html) == (True, False, False)
    assert "<td>&lt;b&gt;x&lt;/b&gt;" in html
    html = make_run(tmp_path / "r", 0.81234, method=AWKWARD)._repr_html_()
    assert ("<th>accuracy</th><td>0.8123</td>" in html, "<b>x</b>" in html) == (True, False)


def test_latex_gets_no_greek_letter_that_it_cannot_set_and_no_column_break_in_maths():
    table = ReportTable(header=["ε", "δ"], rows=[["μ = 1, Σ", "$λx & 1$"]], caption="", name="privacy")
    assert r"$\varepsilon$ & $\delta$ \\" in latex(table)
    assert r"$\mu$ = 1, $\Sigma$ & ${\lambda}x \& 1$ \\" in latex(table, maths=True)


def test_a_long_label_is_never_cut_inside_its_maths(tmp_path):
    label = r"ours, with $\lambda_{\mathrm{max}} = \frac{1}{2}, \beta_{\mathrm{min}} = 8$"
    comparison = compared(tmp_path, ({"setting": label}, {"a": [0.5, 0.6], label: [0.8, 0.9]}))
    with house_style(Style(maths=True)):
        assert wrapped(label, 20).splitlines() == ["ours,", label.removeprefix("ours, ")]
    drawn = figure(blocks(comparison)["differences"], Style(maths=True))
    assert [text.get_text() for text in drawn.axes[0].get_yticklabels()] == [label]
    with pytest.raises(Refused, match=r"\$ without its partner"):
        Style(maths=True).check(["costs $5"], [])
