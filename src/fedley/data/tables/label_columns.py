"""The columns that hold the labels, as targets read them, and the choice of target where the user made none."""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedley.core.data_settings import DataSettings, names_in
from fedley.core.errors import Refused, some_of
from fedley.core.sums import FEWEST
from fedley.data import labels, limits
from fedley.data.chat import answered
from fedley.data.evidence import Floats, differ, follows_order, standardised
from fedley.data.questions import Question, gap_question
from fedley.data.spellings import GAP_WORDS, SPREADSHEET_ERRORS, YES_OR_NO, Words, matching, tidy, word_key
from fedley.data.tables.cells import Cells
from fedley.data.tables.conversations import holds_messages, read_conversations
from fedley.data.tables.gap_codes import gap_code_questions
from fedley.data.tables.kinds import forms_in, holds_numbers, usual_form
from fedley.streams.strata import Indices
from fedley.targets import Target, find_target

#: A gap among labels, and a cell that is neither a yes nor a no.
GAP, UNPARSED = -1, 2
#: Up to this many different numbers are classes. With fractions, as grades and ratings have, up to the second.
_FEW, _FEW_GRADES = 7, 20
_PLAIN_GAPS = {"", "?", "nan", "<na>", "null", "\\n", *SPREADSHEET_ERRORS}
_NOTHING = re.compile(r"(?i)(no|none|nothing|normal|healthy)\b.*")


class Labels:
    """Implements `LabelColumns`. What it finds on the way is in `notes` and `questions`."""

    def __init__(
        self,
        cells: Cells,
        names: Sequence[str],
        event: str | None,
        settings: DataSettings,
        sampled: Indices,
        inputs: Floats | None,
        files: Indices,
        has_gaps: bool = True,
    ) -> None:
        """`inputs` are the standardised numbers of the `sampled` rows, and `files` numbers each row's file or site."""
        self._cells, self.names, self.event, self._settings = cells, names, event, settings
        self._sampled, self._files, self._has_gaps = sampled, files, has_gaps
        self._inputs = np.zeros((len(self._sampled), 0)) if inputs is None else inputs
        self._values, self._form = cache(self._read_values), cache(self._find_form)
        self._positive = names_in(settings.positive)
        self.notes: list[str] = []
        self.questions: list[Question] = []

    def read(self, target: str) -> tuple[Target, NDArray[Any]]:
        """The target, which has learnt nothing yet, and every row's label."""
        kind = find_target(target)
        outputs, values = kind.parse(self)
        return kind(outputs), values

    def ask_of_gap_codes(self, settled: Sequence[str]) -> None:
        named = [float(each) for each in self._positive if labels.all_numbers([each])]
        for name in self.names:
            if name not in settled and (values := self._values(name)) is not None:
                # What counts as yes is no gap.
                values = np.where(np.isin(values, named), values.min(initial=1, where=values > 0), values)
                self.questions += gap_code_questions(self._cells, name, values, np.zeros_like(self._files))

    def _read_values(self, name: str) -> Floats | None:
        """The column's numbers, if it holds such, with or without a unit."""
        if holds_numbers(self._cells, name):
            return self._cells.numbers(name).values
        return None if (form := self._form(name)) is None else self._cells.strict_numbers(name, form, [])[0]

    def _find_form(self, name: str) -> str | None:
        """A few values with a unit, such as 1 star, are classes unless a target says otherwise."""
        if holds_numbers(self._cells, name) or not (counts := forms_in(self._cells, name)):
            return None
        if self._settings.target == "auto" and not self.event and len(self._cells.distinct(name)[1]) <= _FEW:
            return None
        form = usual_form(counts, len(self._cells.text(name).drop_null()))
        return form if form and form.count("#") < 2 else None

    def choose(self) -> str:
        name = self.names[0]
        if self.event:
            return "survival"
        if holds_messages(self._cells.table, name):
            return "generation"
        if len(self.names) > 1:
            measured = not self._positive and all(len(self._amounts(each)) > _FEW for each in self.names)
            return "regression" if measured else "multilabel"
        if self._positive or name in self._cells.table.declared_classes:
            return "multiclass"
        if (lists := self._lists(name)) is None:
            return self._amount_or_classes(name) if len(self._amounts(name)) else "multiclass"
        if lists[1]:
            return "multilabel"
        finding = f"The label {name!r} seems to list several labels in one cell"
        remedy = "Give --target multilabel to predict each, or --target multiclass to make each list a class."
        self.questions.append(Question(finding, remedy, self._cells.sample(name)))
        return "multilabel"

    def numbers(self, name: str) -> Floats:
        if self._values(name) is None:
            kind = self._cells.table.columns[name].type
            holds = "words" if "string" in str(kind) else kind
            raise Refused(f"Column {name!r} holds {holds}, but this target takes numbers. Check --label and --target.")
        return self._cells.strict_numbers(name, self._form(name) or "")[0]

    def outcomes(self, name: str) -> NDArray[np.int8]:
        found = self._is_positive(name) if self._positive else outcomes_in(self._cells, name)
        if len(unparsed := np.flatnonzero(found == UNPARSED)):
            cell, place = (
                self._cells.table.columns[name][int(unparsed[0])].as_py(),
                self._cells.table.place(int(unparsed[0])),
            )
            remedy = (
                "Name what marks a gap in --missing, or what counts as yes in --positive, or leave it out of --label."
            )
            self.questions.append(
                Question(f"A yes-or-no label is 1, 0 or empty, but {name!r} has something else", remedy, [cell], place)
            )
        return np.where(found == UNPARSED, GAP, found).astype(np.int8)

    def classes(self, name: str) -> tuple[tuple[str, ...], Indices]:
        if self._positive:
            return ("no", "yes"), self._is_positive(name).astype(np.int64)
        words, declared = self._words(name), self._cells.table.declared_classes.get(name)
        gaps = {""} if declared else self._gaps(name, words)
        known = np.array([text not in gaps for text in words.texts])[words.codes]
        present = labels.from_indices(words.codes[known], words.texts)
        if declared:
            order = list(dict.fromkeys([*declared, *present.names]))
            places = {text: place for place, text in enumerate(order)}
            coded = labels.from_indices(np.array([places[text] for text in present.names], int)[present.codes], order)
        else:
            coded = labels.from_values(present.names).take(present.codes)
        self.notes += words.notes + labels.case_notes(coded.names, "Classes")
        self._check_classes(name, coded)
        codes = np.full(len(known), GAP, np.int64)
        codes[known] = coded.codes
        return coded.names, codes

    def members(self, name: str) -> tuple[tuple[str, ...], NDArray[np.int8]] | None:
        if self._positive or (found := self._lists(name)) is None:
            return None
        lists, _, codes = found
        beside = {member for each in lists if len(each) > 1 for member in each}
        # No Finding, which never stands beside another label, is the answer no to all of them.
        nothing = {
            each[0] for each in lists if len(each) == 1 and each[0] not in beside and _NOTHING.fullmatch(each[0])
        }
        outputs = sorted({*chain.from_iterable(lists)} - nothing, key=labels.natural_order)
        limits.check_input_bytes(len(outputs) * len(codes), "The labels", "Keep fewer of them.")
        outcomes, place_of = np.zeros((len(lists), len(outputs)), np.int8), {x: at for at, x in enumerate(outputs)}
        for row, each in zip(outcomes, lists, strict=True):
            row[[place_of[member] for member in each if member in place_of]] = 1
            row[:] = GAP if nothing and not each else row
        self.notes.append(f"Each cell of {name!r} lists labels; {some_of(nothing) or 'an empty one'} has none of them.")
        return tuple(outputs), outcomes[codes]

    def answers(self) -> list[str]:
        if len(self.names) > 1:
            raise Refused(f"For generation, --label names one column of answers, and not {some_of(self.names)}.")
        said = map(answered, read_conversations(self._cells.table, [], self.names[0]))
        gaps = self._cells.gaps(self.names[0])
        return [each[-1][1] if each and each[-1][1] not in gaps else "" for each in said]

    def _words(self, name: str) -> Words:
        rows = self._sampled
        return self._cells.words(
            name, lambda one, other: differ(self._inputs, one[rows], other[rows], self._files[rows])
        )

    def _gaps(self, name: str, words: Words) -> set[str]:
        gaps = {text for text in words.texts if self._has_gaps and text.lower() in GAP_WORDS}
        others = [text for text in words.texts if text not in gaps]
        words_among_numbers = [text for text in others if not any(map(str.isdigit, text))] * self._has_gaps
        if labels.all_numbers(others):
            return gaps
        plain = {text for text in gaps if text.lower() in _PLAIN_GAPS and not text.istitle()} | gaps & {"NULL"}
        if all(word_key(text).lower() in YES_OR_NO for text in others):
            plain = {text for text in gaps if text.lower() not in ("none", "unknown")}
        elif len(words_among_numbers) == 1 < len(others) - 1 and labels.all_numbers({*others} - {*words_among_numbers}):
            gaps |= {*words_among_numbers}
        # None is a grade, NA stands beside EU, and - beside +.
        meant = {"none", *["na"] * all(len(x) == 2 and x.isupper() for x in others), *["-", "--"] * ("+" in others)}
        if self._settings.target == "auto" and (doubtful := sorted(x for x in gaps - plain if x.lower() not in meant)):
            self.questions.append(
                gap_question(
                    f"The label {name!r} has a class that may stand for no label",
                    f"The label {name!r} has {some_of(map(repr, doubtful))} among its classes",
                    ",".join(doubtful),
                    "If it is a class, give --target multiclass.",
                    others,
                )
            )
        return plain

    def _is_positive(self, name: str) -> NDArray[np.int8]:
        words = self._words(name)
        gaps = self._gaps(name, words)
        places = matching(words.texts, self._positive, words.cased)
        named, others = np.array(places) >= 0, [x for x, at in zip(words.texts, places, strict=True) if at < 0]
        # A site may lack a label, so only one that is nearly another is refused.
        for lacking in (x for at, x in enumerate(self._positive) if at not in places and x.isalpha()):
            for nearest in get_close_matches(lacking, others, 1, 0.8):
                remedy = "Correct --positive, or leave that label out of it."
                self.questions.append(
                    Question(f"No row of {name!r} is {lacking!r}, but some nearly are", remedy, [nearest])
                )
        return np.where([text in gaps for text in words.texts], GAP, named).astype(np.int8)[words.codes]

    def _check_classes(self, name: str, coded: labels.Categorical) -> None:
        count, sizes = len(coded.names), np.bincount(coded.codes)
        if count > limits.MAX_CLASSES:
            raise Refused(f"There are {count:,} classes; the limit is {limits.MAX_CLASSES:,}. Merge or drop some.")
        finding = f"The label {name!r} takes {count:,} different values in {len(coded.codes):,} samples"
        remedy = (
            "To predict a number, give --target regression, and to write texts, --target generation; "
            "otherwise name another column with --label."
        )
        if count > max(_FEW_GRADES, len(coded.codes) / 2) or count == len(coded.codes) > 2:
            finding += ", like free text or an id, and classes need several samples each"
            self.questions.append(Question(finding, remedy, coded.names))
        elif count > _FEW_GRADES and self._settings.target == "auto" and 2 * np.count_nonzero(sizes == 1) > count:
            remedy = "If they are classes, give --target multiclass. To write such texts, give --target generation."
            self.questions.append(Question(f"{finding}, most of them once, like free text", remedy, coded.names))

    def _amounts(self, name: str) -> Floats:
        """The different numbers, if the column holds numbers."""
        values = self._values(name)
        return np.zeros(0) if values is None else np.unique(values[np.isfinite(values)])

    def _amount_or_classes(self, name: str) -> str:
        values = np.asarray(self._values(name))
        distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
        if (distinct % 1).any() and (len(distinct) > _FEW_GRADES or len(distinct) == counts.sum()):
            return "regression"
        if len(distinct) <= _FEW or self._settings.classes:
            return "multiclass"
        # Classes are numbered from 0 or 1 with none left out, in an order that means nothing.
        numbered = distinct[0] in (0, 1) and (distinct % 1 == 0).all() and len(distinct) >= 0.9 * (np.ptp(distinct) + 1)
        if self._form(name) or (len(distinct) > max(_FEW_GRADES, counts.sum() / 2) and not numbered):
            return "regression"  # it has a unit, or too many values to be classes
        # An amount's counts rise and fall smoothly, and some input goes up and down with it.
        smooth = counts.max() >= 5 * counts.min() and np.diff(counts).var() < counts.var()
        own = standardised(values[self._sampled, None])
        chance = 4 / np.sqrt(max(1, len(own)))
        ordered = (np.abs(own.T @ self._inputs) > max(0.5, chance) * len(own)).any()
        if ordered and (smooth or not numbered) and len(distinct) > 10:
            self.notes.append(f"{name!r} is read as an amount. If its numbers name classes, give --target multiclass.")
            return "regression"
        ranked = len(distinct) > _FEW_GRADES and follows_order(self._inputs, values[self._sampled])
        if numbered and not (smooth and self._inputs.shape[1]) and not ranked:
            return "multiclass"
        if self._inputs.shape[1] or len(distinct) > counts.sum() / FEWEST:
            finding = f"The label {name!r} takes {len(distinct):,} different numbers"
            remedy = "If it is an amount, give --target regression. If they name classes, give --target multiclass."
            self.questions.append(Question(finding, remedy, self._cells.sample(name)))
            return "regression"
        return "multiclass"

    def _lists(self, name: str) -> tuple[list[list[str]], bool, Indices] | None:
        """If cells list labels: the different lists, whether that is plain, and each row's index into them."""
        column = self._cells.table.columns[name]
        if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            cells = [tuple(map(str, cell or ())) for cell in column.to_pylist()]
            index_of = {cell: index for index, cell in enumerate(dict.fromkeys(cells))}
            return [*map(list, index_of)], True, np.array([index_of[cell] for cell in cells])
        if holds_numbers(self._cells, name) and not len(self._cells.numbers(name).unparsed):
            return None
        words = self._cells.words(name, merge=False)
        for mark in "|;,+、，/& ":  # noqa: RUF001
            if not any(mark in text for text in words.texts):
                continue
            lists = [
                [*filter(None, (tidy(x).strip("'\" ") for x in text.strip("[]").split(mark)))] for text in words.texts
            ]
            lists = [[] if text.lower() in _PLAIN_GAPS else each for text, each in zip(words.texts, lists, strict=True)]
            joined, uses = [each for each in lists if len(each) > 1], Counter(chain.from_iterable(lists))
            # The members of a true list recur in other lists, where the parts of "Smith, John" do not.
            recur = sum(all(uses[member] > 1 for member in each) for each in joined)
            alone = {each[0] for each in lists if len(each) == 1}
            whole = len(joined) >= 3 and 2 * sum(map(alone.issuperset, joined)) > len(joined)
            # The other marks are common within one label.
            if whole or (
                joined and mark in "|;,+" and (self._settings.target == "multilabel" or 2 * recur > len(joined))
            ):
                return lists, mark in "|;" and whole, words.codes
        return None


def outcomes_in(cells: Cells, name: str) -> NDArray[np.int8]:
    """For each row 1, 0, `GAP` or `UNPARSED`."""
    words = cells.words(name)
    return np.array([*map(_outcome, words.texts)], np.int8)[words.codes]


def _outcome(text: str) -> int:
    word = text.casefold()
    number = word.replace(",", ".")
    if labels.all_numbers([number]):
        # 1,000 may be a thousand.
        return int(float(number)) if float(number) in (0, 1) and word != "1,000" else UNPARSED
    return GAP if word in GAP_WORDS else YES_OR_NO.get(word.removesuffix("."), UNPARSED)
