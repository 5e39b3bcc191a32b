"""A table's columns read as numbers, words or times. Nothing here decides what a column is."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedley.core.data_settings import names_in
from fedley.core.errors import Refused
from fedley.core.text import counted
from fedley.data.evidence import Floats, Mask
from fedley.data.labels import all_numbers
from fedley.data.questions import Question, require_answers
from fedley.data.rows import Features
from fedley.data.schema import DATE, DURATION, Column
from fedley.data.spellings import GAP_WORDS, YES_OR_NO, Words, merge_spellings, tidy, word_key
from fedley.data.tables import forms
from fedley.data.tables.numbers import NumberReader, Numbers, is_text, plain
from fedley.data.tables.table import Table, is_numeric
from fedley.data.tables.words import distinct_cells

_LARGEST = float(np.finfo(np.float32).max)


class Cells:
    def __init__(
        self,
        table: Table,
        missing: Sequence[str] = (),
        mark: str | None = None,
        usual_mark: str | None = None,
        verbatim: bool = False,
    ) -> None:
        """`missing` are further spellings of a gap, which COLUMN=SPELLING limits to one column.

        `usual_mark` only settles what the table leaves open.
        Words keep their spacing and accents if `verbatim`, so that predictions equal the labels that a program gave.
        """
        self._tidy = str if verbatim else tidy
        self.table, self.missing = table, tuple(missing)
        self.reader = NumberReader(table, mark, usual_mark)
        self.notes: list[str] = []
        self.numbers, self.distinct = cache(self._numbers), cache(partial(distinct_cells, table))

    def gaps(self, name: str) -> list[str]:
        """What `missing` names as gaps in this column."""
        gaps = []
        for entry in self.missing:
            before, _, gap = entry.rpartition("=")
            column = self.table.find(before) if before else None
            gaps += [gap] * (column == name) if column else [entry]
        return gaps

    def text(self, name: str, rows: int | None = None) -> pa.ChunkedArray:
        """The first rows or all, as trimmed lower-case text with gaps as nulls."""
        text = plain(self.table.columns[name][:rows])
        gaps = pa.array([code.lower() for code in self.gaps(name)], pa.string())
        return pc.if_else(pc.is_in(text, gaps), None, text) if self.missing else text

    def _numbers(self, name: str) -> Numbers:
        """The column as plain numbers."""
        kind = self.table.columns[name].type
        if pa.types.is_duration(kind):
            return Numbers(self.table.columns[name].to_numpy() / np.timedelta64(1, "s"), np.empty(0, np.intp))
        if not (is_numeric(kind) or is_text(kind) or pa.types.is_null(kind) or pa.types.is_boolean(kind)):
            raise Refused(f"Column {name!r} holds {kind}, and numbers are needed. Convert it, or name another.")
        found = self.reader.read(name)
        if len(found.unparsed) and self.missing:
            found = self.reader.read_text(name, self.text(name))
        codes = [float(code) for code in self.gaps(name) if all_numbers([code])]
        return replace(found, values=np.where(np.isin(found.values, codes), np.nan, found.values)) if codes else found

    def strict_numbers(self, name: str, form: str = "", questions: list[Question] | None = None) -> list[Floats]:
        """An array for each number in a cell. True and false count as 1 and 0.

        Any other word is refused, unless there is a list of `questions` to join.
        """
        if form == DATE:
            return [self.times(name) / 86_400]
        if not form or not is_text(self.table.columns[name].type):
            found = [self.numbers(name)] * max(1, form.count("#"))
            if form.count("#") > 1:
                found = [replace(each, unparsed=np.flatnonzero(~np.isnan(each.values))) for each in found]
        elif form == DURATION:
            found = [Numbers(*forms.seconds_of(self.text(name)))]
        else:
            parts, unparsed = forms.parts_of(self.text(name), form)
            found = [self.reader.read_text(name, part) for part in parts]
            found = [replace(each, unparsed=np.union1d(each.unparsed, unparsed)) for each in found]
        if not form and len(found[0].unparsed):
            words = self.words(name)
            flags = np.array([YES_OR_NO.get(text.lower(), np.nan) for text in words.texts])[words.codes]
            if np.isin(found[0].values[~np.isnan(found[0].values)], (0, 1)).all():
                values, unparsed = np.where(np.isnan(flags), found[0].values, flags), found[0].unparsed
                found = [Numbers(values, unparsed[np.isnan(flags[unparsed])])]
        asked = [self.unparsed_question(name, each.unparsed) for each in found if len(each.unparsed)]
        (require_answers if questions is None else questions.extend)(asked)
        return [each.values for each in found]

    def unparsed_question(self, name: str, unparsed: NDArray[np.intp], choices: str = "") -> Question:
        cells = counted(len(unparsed), "cell has", "cells have")
        remedy = f"Correct or empty it, or if it marks a gap, name it in --missing.{choices}"
        return self._question(name, unparsed, f"Column {name!r} holds numbers, but {cells} something else", remedy)

    def _question(self, name: str, rows: NDArray[np.intp], finding: str, remedy: str) -> Question:
        """It shows the first of these rows."""
        row = int(rows[0])
        return Question(finding, remedy, [self.table.columns[name][row].as_py()], self.table.place(row))

    def words(self, name: str, differ: Callable[[Mask, Mask], bool] | None = None, merge: bool = True) -> Words:
        """What `missing` names becomes the empty text. `differ` is as for `merge_spellings`."""
        codes, distinct = self.distinct(name)
        texts = [*map(self._tidy, distinct.to_pylist())]
        if gaps := {word_key(code).lower() for code in self.gaps(name)}:
            texts = ["" if word_key(text).lower() in gaps else text for text in texts]
        if merge and not (is_numeric(self.table.columns[name].type) or name in self.table.declared_classes):
            return merge_spellings(codes, texts, repr(name), differ)
        index_of = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        return Words(np.array([index_of[text] for text in texts], np.int64)[codes], list(index_of), [])

    def time_readings(self, name: str) -> list[Floats]:
        """Values that rise with time, with NaN where there is none. Dates may be read in two ways."""
        cells = self.table.columns[name]
        if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
            return [np.asarray((cells.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s"))]
        if is_text(cells.type) and forms.share_of_dates(self.text(name, 1000)) > 0.5:
            return forms.date_readings(self.text(name))
        if not (pa.types.is_time(cells.type) or len(self.numbers(name).unparsed)):
            return [self.numbers(name).values]
        return [forms.seconds_of(self.text(name))[0]]

    def times(self, name: str) -> Floats:
        """Of two readings of the dates, one is taken only if they order the rows alike or the file is in its order."""
        first, *others = readings = self.time_readings(name)
        known = ~np.isnan(first)
        if others and (first[known].argsort(kind="stable") != others[0][known].argsort(kind="stable")).any():
            if len(in_order := [each for each in readings if (np.diff(each[known]) >= 0).all()]) != 1:
                finding = f"The dates in {name!r} could start with the day or with the month"
                require_answers([Question(finding, "Write them as 2024-12-31.", self.sample(name))])
            first = in_order[0]
        if len(unparsed := np.flatnonzero(~known & pc.is_valid(self.text(name)).to_numpy())):
            finding = f"Column {name!r} has a cell that is no date or time"
            remedy = "Write times as 2024-12-31 23:59, or as numbers."
            require_answers([self._question(name, unparsed, finding, remedy)])
        return first

    def sample(self, name: str) -> list[str]:
        """A few of the column's values, for a question."""
        texts = (str(cell).strip() for cell in self.table.columns[name][:200].drop_null().to_pylist())
        return [text for text in dict.fromkeys(texts) if text.lower() not in GAP_WORDS][:3]

    def features(self, columns: Sequence[Column]) -> Features:
        """The inputs that a schema's `features` name."""
        numbers, words = [], []
        for column in columns:
            name = self.table.require(column.name, "the run")
            if column.kind == "category":
                words.append(found := self.words(name, merge=not column.cased))
                self.notes += found.notes
                continue
            for values in self.strict_numbers(name, column.form):
                if infinite := np.count_nonzero(beyond := np.abs(values) > _LARGEST):
                    self.notes.append(f"{name!r} has {counted(int(infinite), 'infinite value')}, read as gaps.")
                numbers.append(np.where(beyond, np.nan, values) if infinite else values)
        return Features(np.array(numbers, np.float64).reshape(len(numbers), len(self.table)).T, words)


def listed(table: Table, names: str | None, flag: str) -> list[str]:
    """The columns that a setting names."""
    if names and (whole := table.find(names)):  # a name with a comma in it
        return [whole]
    return list(dict.fromkeys(table.require(name, flag) for name in names_in(names)))
