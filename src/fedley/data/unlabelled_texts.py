"""New texts, found where a run's own were, and turned into inputs as those were."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedley.core.errors import Refused, some_of
from fedley.data.dataset import Unlabelled, row_numbers
from fedley.data.members import Member, opened
from fedley.data.memory import is_table, is_torch_dataset, samples_of
from fedley.data.sources import classify, locate, locate_path
from fedley.data.tables.arrow import read_frame
from fedley.data.tables.numbers import is_text
from fedley.data.tables.table import Table
from fedley.data.tables.text_columns import read_texts
from fedley.data.tables.unlabelled import read_new_table
from fedley.data.tables.words import holds_free_text
from fedley.data.text.lists import as_texts
from fedley.data.text.tokens import token_ids


@dataclass(frozen=True)
class NewTexts:
    texts: Sequence[str]
    names: tuple[str, ...]
    notes: Sequence[str] = ()

    def as_inputs(self, encoding: dict[str, Any]) -> Unlabelled:
        inputs, notes = token_ids(self.texts, encoding)
        if empty := [name for name, text in zip(self.names, self.texts, strict=True) if not text]:
            notes.append(f"These samples have no text, so their predictions mean nothing: {some_of(empty)}.")
        return Unlabelled(inputs, self.names, (*self.notes, *notes))


def find_texts(given: object, encoding: dict[str, Any]) -> NewTexts:
    if is_table(given):
        return texts_in_frame(given, encoding)
    if is_torch_dataset(given):
        given = [sample[0] if isinstance(sample, tuple | list) else sample for sample in samples_of(given)]
    if not isinstance(given, str | os.PathLike):
        return texts_in_list(given, encoding)
    source = locate(given) if isinstance(given, str) else locate_path(Path(given))
    with opened(source.root, source.files) as members:
        kind, chosen = classify(source.name, members)
        if kind != "table":
            raise Refused(f"The run takes texts, and {source.name} holds none. Give a table or text files.")
        return texts_in_tables(chosen, encoding)


def texts_in_list(given: object, encoding: dict[str, Any]) -> NewTexts:
    texts = as_texts(given, "x")
    return NewTexts(texts, row_numbers(len(texts)))


def texts_in_frame(frame: object, encoding: dict[str, Any]) -> NewTexts:
    return _in_table(read_frame(frame, "the table"), encoding, [])


def texts_in_tables(members: Sequence[Member], encoding: dict[str, Any]) -> NewTexts:
    table, notes = read_new_table(members, encoding, encoding["text"].get("columns", []))
    return _in_table(table, encoding, notes)


def _in_table(table: Table, encoding: dict[str, Any], notes: list[str]) -> NewTexts:
    wanted = encoding["text"].get("columns", ["text"])
    columns = [found for column in wanted if (found := table.find(column))]
    if len(columns) < len(wanted):
        words = [column for column, cells in table.columns.items() if is_text(cells.type)]
        columns = words if len(table.columns) == 1 else [column for column in words if holds_free_text(table, column)]
        if len(columns) != 1 or len(wanted) > 1:
            raise Refused(
                f"The run reads texts from {some_of(wanted)}, and {table.name} has the columns "
                f"{some_of(table.columns)}. Name the columns of texts as the run does."
            )
        notes = [*notes, f"The texts are taken from the column {columns[0]}."]
    return NewTexts(read_texts(table, columns), tuple(map(str, table.numbers)), (*notes, *table.notes))
