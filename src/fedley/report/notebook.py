"""A study as a notebook shows it: the answer and the scores, in the notebook's own style."""

from pathlib import Path

from markupsafe import Markup

from fedley.report import answer, study_tables
from fedley.report.comparison import Comparison
from fedley.report.outcomes import read_studies
from fedley.report.table import Strong
from fedley.report.wording import one_line

_MOST_ROWS = 60


def study_html(folder: Path) -> str:
    comparison = Comparison(read_studies(folder, with_earlier=False)[0])
    table = study_tables.scores_table(comparison, brief=True)
    rows = [_tags("th", *table.header), *(_tags("td", *row) for row in table.rows[:_MOST_ROWS])]
    rest = f"The first {_MOST_ROWS} rows are shown. " * (len(table.rows) > _MOST_ROWS)
    # Jupyter would otherwise take two $ in users' labels for mathematics.
    return Markup('<div class="tex2jax_ignore mathjax_ignore">{}<table>{}</table>{}</div>').format(
        _tags("p", Strong(answer.headline(comparison)), *answer.cautions(comparison)),
        Markup().join(Markup("<tr>{}</tr>").format(row) for row in rows),
        _tags("p", f"{table.caption} {rest}The whole report is in {folder}."),
    )


def _tags(tag: str, *texts: str) -> Markup:
    return Markup().join(
        Markup("<{0}><b>{1}</b></{0}>" if isinstance(text, Strong) else "<{0}>{1}</{0}>").format(tag, one_line(text))
        for text in texts
    )
