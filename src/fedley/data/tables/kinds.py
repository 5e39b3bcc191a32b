"""What each of a table's other columns is. A plain reading is taken, and two plausible ones make a question."""

import re
from collections import Counter
from collections.abc import Collection
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedley.core.sums import FEWEST
from fedley.data import limits
from fedley.data.evidence import Evidence, Floats, differ
from fedley.data.identifiers import MANY_VALUES, names_a_code, names_a_counter
from fedley.data.questions import Question, flag
from fedley.data.schema import DATE, NO_VALUES, Column
from fedley.data.tables import forms
from fedley.data.tables.cells import Cells
from fedley.data.tables.gap_codes import gap_code_questions
from fedley.data.tables.layout import SMILES_LIKE
from fedley.data.tables.numbers import NumberReader, Numbers, is_text
from fedley.data.tables.table import is_numeric

DATES, ROW_NUMBERS, FREE_TEXT = "dates or times", "row numbers", "free text or ids"
NO_NAME = re.compile(r"unnamed column \d+|Unnamed: \d+|__index_level_\d+__")
#: Up to this many different values are a scale or a few categories, even if they look like numbers.
_FEW = 10
_HEAD = 1000
#: For each way to count time, the years 2000 to 2040 and the length of a day: spreadsheets', Unix's four, and SPSS's.
_EPOCHS = (
    (36_526, 51_501, 1),
    *((946_684_800 * scale, 2_208_988_800 * scale, 86_400 * scale) for scale in (1, 1e3, 1e6, 1e9)),
    (13_166_064_000, 14_428_368_000, 86_400),
)


def holds_numbers(cells: Cells, name: str) -> bool:
    """Whether the column is mostly plain numbers, or many numbers and a word or two, by its first rows."""
    column = cells.table.columns[name]
    if not is_text(column.type):
        return is_numeric(column.type) or bool(pa.types.is_duration(column.type))
    head = column.drop_null()[:_HEAD].cast(pa.string())
    if not len(head) or pc.mean(pc.match_substring_regex(head, r"^\s*(-?[\d.]+)?\s*$")).as_py() > 0.8:
        return True
    text = cells.text(name, _HEAD) if not column.null_count else cells.text(name).drop_null()[:_HEAD]
    return _are_numbers(NumberReader(cells.table, "point").read_text(name, text), text)  # the mark only settles ties


def _are_numbers(found: Numbers, text: pa.ChunkedArray) -> bool:
    known = found.values[~np.isnan(found.values)]
    if len(known) >= 4 * len(found.unparsed):
        return True
    return len(pc.unique(text.take(found.unparsed))) <= 3 and len(np.unique(known)) > _FEW


def forms_in(cells: Cells, name: str) -> Counter[str]:
    """The cells in each form, unless the first ones have none or very many."""
    head = forms.count_forms(cells.text(name, _HEAD)) if is_text(cells.table.columns[name].type) else Counter()
    return forms.count_forms(cells.text(name)) if 0 < len(head) <= 5 else Counter()


def usual_form(counts: Counter[str], cells: int) -> str | None:
    """The one form of nearly all cells, if that is no plain number."""
    if len(found := [form for form in counts if form != "#"]) != 1:
        return None
    count = counts[form := found[0]]
    count += counts["#"] * (form.count("#") == 1 and count > counts["#"] / 20)
    return form if count > 0.9 * cells else None


class ColumnJudge:
    """Judges one column. `column` is the provisional answer, even where there is a question."""

    def __init__(self, cells: Cells, evidence: Evidence, name: str, parts: NDArray[np.int64]) -> None:
        """`parts` numbers each row's site and split, since each of those may count its rows from 1."""
        self._cells, self._evidence, self.name, self._parts = cells, evidence, name, parts
        self._type = cells.table.columns[name].type
        self.questions: list[Question] = []
        self.has_mixed_forms = False

    def judge(self, numeric: Collection[str], categorical: Collection[str], is_input: bool) -> Column:
        """Beside texts, pictures or molecules, no other column `is_input`."""
        name, kind = self.name, self._type
        if not is_input:
            return self._unused(DATES if self._are_dates else "beside the inputs")
        if name in categorical or name in self._cells.table.declared_classes:
            return self._category()
        if name in numeric:
            form = "" if holds_numbers(self._cells, name) else DATE if self._are_dates else self._form or ""
            return self._number(form)
        if NO_NAME.fullmatch(name):
            return self._unused("no name")
        if pa.types.is_null(kind):
            return self._unused(NO_VALUES)
        if pa.types.is_boolean(kind):
            return self._category()
        if holds_numbers(self._cells, name):
            return self._of_plain_numbers() or self._of_words()
        if pa.types.is_temporal(kind):
            return self._unused(DATES)
        return self._of_words() if is_text(kind) else self._unused("neither numbers nor words")

    def _unused(self, reason: str) -> Column:
        return Column(name=self.name, role="unused", reason=reason)

    def _number(self, form: str = "") -> Column:
        return Column(name=self.name, role="input", kind="number", form=form)

    def _category(self) -> Column:
        known = self._evidence
        words = self._cells.words(
            self.name, lambda one, other: differ(known.labels, one[known.rows], other[known.rows], known.sites)
        )
        return Column(name=self.name, role="input", kind="category", cased=words.cased)

    def _ask(self, finding: str, **flags: str) -> None:
        remedies = (f"If {case}, give {flag(key.replace('_', '-'), self.name)}." for key, case in flags.items())
        self.questions.append(
            Question(f"Column {self.name!r} {finding}", " ".join(remedies), self._cells.sample(self.name))
        )

    def _of_plain_numbers(self) -> Column | None:
        """None if it is words after all."""
        found = self._cells.numbers(self.name)
        known = found.values[np.isfinite(found.values)]
        if len(found.unparsed):
            # A few numbers that repeat, with a word among them, are a scale such as 0, 1, 2, 3+.
            is_scale = len(np.unique(known)) <= min(_FEW, len(known) / 2)
            if is_scale or not _are_numbers(found, self._cells.text(self.name)) or self._form:
                return None
            remedy = " Otherwise name the column in --categorical-columns or --ignore-columns."
            self.questions.append(self._cells.unparsed_question(self.name, found.unparsed, remedy))
            return self._number()
        if not len(known):
            return self._unused(NO_VALUES)
        repeat = self._has_leading_zeros and self._counts[self._counts >= FEWEST].sum() > len(found.values) / 2
        if repeat and len(self._counts) < max(MANY_VALUES, np.ptp(known) / 2):
            return None  # postcodes and the like, which unlike ages leave most numbers out
        if names_a_code(self.name) and not (known % 1).any() and len(self._counts) < min(MANY_VALUES, len(known) / 2):
            return None  # such as ward_id
        return self._measurement(found.values, known) or self._number()

    def _measurement(self, values: Floats, known: Floats) -> Column | None:
        """None if the numbers are a measurement, and otherwise what they are."""
        name = self.name
        self.questions += gap_code_questions(self._cells, name, values, self._parts)
        if time := self._time(values, known):
            return time
        if self.questions or len(known) < _FEW:
            return None
        order = np.flatnonzero(np.isfinite(values))
        steps = np.diff(values[order])[np.diff(self._parts[order]) == 0]
        rises, falls = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
        if (known[:_HEAD] % 1).any() or (share := self._share_distinct(known, order)) < 0.85:
            fewer, more = sorted((rises, falls))
            if more >= _FEW and fewer <= 0.05 * more and self._evidence.is_in_label_order():
                self._ask_if_counter("only rises or falls down the file", values)
            return None
        rising, named = max(rises, falls) >= 0.95 * len(steps) > 0, names_a_counter(name)
        low, quarter, three_quarters, high = np.quantile(known, (0, 0.25, 0.75, 1))
        full = high - low < 1.1 * len(known) and len(known) >= 50
        # Measurements that lie so close together would repeat by chance.
        crowded = share == 1 and len(known) ** 2 > 30 * (three_quarters - quarter) and len(known) >= 50
        long = low >= 1e6 and len(str(int(low))) == len(str(int(high)))
        if named and (rising or crowded or not self._evidence.bears_on_label(values)):
            return self._unused("ids")
        if share < 0.95 or not (rising or crowded or long or named):
            return None
        if self._ask_if_counter("has a different whole number in each row", values):
            return None
        return self._unused(ROW_NUMBERS) if full or (rising and (crowded or (steps == 1).all())) else None

    def _share_distinct(self, known: Floats, rows: NDArray[np.intp]) -> float:
        """Each site and split may count its rows from 1."""
        parts, count = self._parts[rows], len(np.unique(known))
        if parts.any() and count >= 0.85 * np.bincount(parts).max():
            count = len(np.unique(parts + 1j * known))
        return float(count / len(known))

    def _ask_if_counter(self, finding: str, values: Floats) -> bool:
        if bears := self._evidence.bears_on_label(values):
            cases = {"ignore_columns": "it numbers or dates the rows", "numeric_columns": "it is a measurement"}
            self._ask(f"{finding}, and the label goes with it", **cases)
        return bears

    def _time(self, values: Floats, known: Floats) -> Column | None:
        """Dates that are written as numbers."""
        low, high = known.min(), known.max()
        days = 100 * known + 1 if 190001 <= low <= high <= 210012 else known
        if 19000101 <= days.min() < days.max() <= 21001231 and not (known % 1).any():
            months, days = days // 100 % 100, days % 100
            if ((months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)).all():
                return self._unused(DATES)
        unit = next((day for start, end, day in _EPOCHS if start <= low and high <= end and high - low > day), None)
        if unit and self._evidence.bears_on_label(values):
            self._ask(
                "may hold dates, and the label goes with it",
                time_column="the rows are to be tested in order of time",
                ignore_columns="the date is beside the point",
                numeric_columns="it is a measurement",
            )
            return None
        return self._unused(DATES) if unit and unit > 1 else None

    def _of_words(self) -> Column:
        counts = self._counts
        if not len(counts):
            return self._unused(NO_VALUES)
        if self._are_dates:
            return self._unused(DATES)
        if len(counts) > _FEW and (form := self._form) is not None:
            values = self._cells.strict_numbers(self.name, form, self.questions)
            known = values[0][np.isfinite(values[0])]
            return (len(known) > 0 and self._measurement(values[0], known)) or self._number(form)
        rows = counts.sum()
        if len(counts) > _FEW and len(self._forms) > 1 and self._forms.total() > 0.9 * rows:
            self.has_mixed_forms = True
            self._ask(
                "holds numbers in several units or forms",
                ignore_columns="you cannot write them in one",
                categorical_columns="they are categories",
            )
        if len(counts) < MANY_VALUES and len(counts) < len(self._parts):
            return self._category()
        # A category needs its rows among those that are trained on.
        if 2 * counts[counts >= 1.5 * FEWEST].sum() >= rows and len(counts) < 5 * limits.MAX_CATEGORIES:
            return self._category()
        texts = self._cells.distinct(self.name)[1][:_HEAD].to_pylist()
        alike = [text for text in texts if SMILES_LIKE.fullmatch(text)]
        # Codes such as C12 have neither branches nor double bonds.
        if len(alike) > 0.8 * len(texts) and any("(" in text or "=" in text for text in alike):
            return self._unused("SMILES, it seems: name the column smiles to learn from the molecules")
        return self._unused("ids" if names_a_counter(self.name) else FREE_TEXT)

    @cached_property
    def _counts(self) -> NDArray[np.int64]:
        """The rows of each different text that is not empty."""
        codes, texts = self._cells.distinct(self.name)
        return np.asarray(np.bincount(codes)[np.asarray(pc.not_equal(pc.utf8_trim_whitespace(texts), ""))])

    @cached_property
    def _are_dates(self) -> bool:
        if not is_text(self._type):
            return bool(pa.types.is_temporal(self._type))
        return forms.share_of_dates(self._cells.text(self.name, _HEAD)) > 0.8

    @cached_property
    def _has_leading_zeros(self) -> bool:
        head = self._cells.table.columns[self.name][: 20 * _HEAD]
        return is_text(head.type) and pc.any(pc.match_substring_regex(head.cast(pa.string()), r"^0\d{2,}$")).as_py()

    @cached_property
    def _forms(self) -> Counter[str]:
        return forms_in(self._cells, self.name)

    @cached_property
    def _form(self) -> str | None:
        return usual_form(self._forms, len(self._cells.text(self.name).drop_null())) if self._forms else None
