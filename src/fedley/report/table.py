"""A table of plain text, which the page, the terminal, Markdown and LaTeX each escape in their own way."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from fedley.core.text import counted


class Strong(str):
    """A cell to be set in bold."""


class Second(str):
    """The cell of the second best, which LaTeX underlines."""


@dataclass(frozen=True)
class ReportTable:
    #: Empty for a table of pairs, whose first column names each row.
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    #: The columns that hold numbers, and so align right and do not wrap.
    numeric: Collection[int] = ()
    #: The rows that begin a group, and so have a rule above them.
    breaks: Collection[int] = ()
    #: The stem of the files under `tables/`; empty for a table that is only shown.
    name: str = ""
    #: Whether a page sets it in small type, with no cell wrapped.
    is_dense: bool = False

    def head(self, limit: int) -> Self:
        """The first rows, with a caption that counts the rest."""
        if len(self.rows) <= limit:
            return self
        caption = f"… and {counted(len(self.rows) - limit, 'more row')}. {self.caption}"
        return replace(self, rows=self.rows[:limit], caption=caption)

    def grouped(self, columns: int) -> Self:
        """The table with its first columns shown only where they change, under a rule."""
        rows = self.rows
        starts = {at for at, row in enumerate(rows) if not at or row[:columns] != rows[at - 1][:columns]}
        shown = [row if at in starts else [*[""] * columns, *row[columns:]] for at, row in enumerate(rows)]
        return replace(self, rows=shown, breaks=starts - {0})
