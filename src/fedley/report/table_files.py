"""Tables as Markdown and as LaTeX."""

import re
from collections.abc import Sequence

from fedley.report.table import Strong, Table
from fedley.report.wording import one_line

_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|$&~#]")
_LATEX = str.maketrans(
    {
        **{special: f"\\{special}" for special in "&%$#_{}"},
        # At the start of a row, these would be read as arguments of the line break before it.
        **{special: f"{{{special}}}" for special in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "α": r"$\alpha$",
        "ρ": r"$\rho$",
        "σ": r"$\sigma$",
        "β": r"$\beta$",
        "±": r"$\pm$",
        "−": "$-$",
        "×": r"$\times$",
        "≥": r"$\geq$",
        "≤": r"$\leq$",
        "≈": r"$\approx$",
        "→": r"$\rightarrow$",
        "↓": r"$\downarrow$",
        "†": r"$^\dagger$",
        "–": "--",
        "…": r"\dots{}",
        "’": "'",
        "“": "``",
        "”": "''",
    }
)
_MOST_ROWS_FLOATED = 40
_LONGEST_UNWRAPPED = 36


def markdown(table: Table) -> str:
    def cell(text: str) -> str:
        escaped = _MARKDOWN_SPECIAL.sub(r"\\\g<0>", one_line(text))
        return f"**{escaped}**" if isinstance(text, Strong) else escaped

    rule = ["---:" if column in table.numeric else "---" for column in range(len(table.header))]
    lines = [list(map(cell, table.header)), rule, *(list(map(cell, row)) for row in table.rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{cell(table.caption)}\n"


def latex(table: Table) -> str:
    """A booktabs table to `\\input`. One too long for a page is a longtable."""
    body = [r"\toprule", _latex_row(table.header), r"\midrule"]
    floated = len(table.rows) <= _MOST_ROWS_FLOATED
    body += [] if floated else [r"\endhead"]
    for index, row in enumerate(table.rows):
        body += [r"\addlinespace", _latex_row(row)] if index in table.breaks else [_latex_row(row)]
    body.append(r"\bottomrule")
    caption, columns = rf"\caption{{{_latex_cell(table.caption)}}}", _latex_columns(table)
    if floated:
        opening = [r"% Needs \usepackage{booktabs}.", r"\begin{table}", r"\centering\small", caption]
        lines = [*opening, rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}", r"\end{table}"]
    else:
        opening = [r"% Needs \usepackage{booktabs,longtable}.", r"\begingroup\small"]
        lines = [
            *opening,
            rf"\begin{{longtable}}{{{columns}}}",
            rf"{caption} \\",
            *body,
            r"\end{longtable}",
            r"\endgroup",
        ]
    return "\n".join(lines) + "\n"


def _latex_columns(table: Table) -> str:
    """Columns of prose share the width that the others leave."""
    lengths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
    prose = [
        at for at, length in enumerate(lengths) if length > _LONGEST_UNWRAPPED and at not in table.numeric
    ]
    # A line holds about 90 characters, and the gap between columns about 3.
    taken = sum(3 if at in prose else length + 3 for at, length in enumerate(lengths))
    share = max((1 - taken / 90) / max(len(prose), 1), 0.15)
    return "".join(
        rf"p{{{share:.2f}\linewidth}}" if at in prose else "r" if at in table.numeric else "l"
        for at in range(len(lengths))
    )


def _latex_row(row: Sequence[str]) -> str:
    return " & ".join(map(_latex_cell, row)) + r" \\"


def _latex_cell(text: str) -> str:
    escaped = one_line(text).translate(_LATEX)
    return rf"\textbf{{{escaped}}}" if isinstance(text, Strong) else escaped
