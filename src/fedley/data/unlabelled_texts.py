"""New data for a run on texts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused, some_of
from fedley.data.array_files import read_npy, read_npz
from fedley.data.array_keys import key_to_predict_on
from fedley.data.dataset import Unlabelled, row_numbers
from fedley.data.load import load_texts
from fedley.data.members import Member, left_out_notes, opened
from fedley.data.memory import is_table, is_torch_dataset, samples_of
from fedley.data.named import NAMED_DATASETS
from fedley.data.sources import Source, classify, holds_data_files, locate, locate_path
from fedley.data.tables.arrow import read_frame
from fedley.data.tables.numbers import is_text
from fedley.data.tables.table import Table
from fedley.data.tables.text_columns import read_texts
from fedley.data.tables.unlabelled import read_new_table
from fedley.data.tables.words import holds_free_text
from fedley.data.text.conversion import inputs_for_run
from fedley.data.text.files import read_files, text_files
from fedley.data.text.lists import as_texts
from fedley.data.text.plays import find_play


@dataclass(frozen=True)
class _Found:
    texts: Sequence[str]
    names: Sequence[str]
    notes: Sequence[str] = ()


def read_new_texts(given: object, encoding: dict[str, Any]) -> Unlabelled:
    if isinstance(given, str) and given in NAMED_DATASETS:
        found = _test_split(given)
    elif isinstance(given, str | os.PathLike):
        found = _in_files(_located(given), encoding)
    else:
        found = _in_memory(given, encoding)
    inputs, notes = inputs_for_run(found.texts, encoding)
    if empty := [name for name, text in zip(found.names, found.texts, strict=True) if not text.strip()]:
        notes.append(f"These samples have no text, so their predictions mean nothing: {some_of(empty)}.")
    return Unlabelled(inputs, tuple(found.names), (*found.notes, *notes))


def _located(given: str | os.PathLike[str]) -> Source:
    try:
        return locate(given) if isinstance(given, str) else locate_path(Path(given))
    except Refused as refusal:
        if isinstance(given, str) and " " in given:
            raise Refused(f"{refusal} To predict on that text itself, put it in a list or a file.") from None
        raise


def _test_split(data: str) -> _Found:
    dataset = load_texts(DataSettings(data=data))
    if dataset.test.texts is None:
        raise _no_texts(data)
    return _Found(
        list(dataset.test.texts), row_numbers(len(dataset.test)), [f"Using the test split of {dataset.name}."]
    )


def _no_texts(name: str) -> Refused:
    return Refused(f"The run takes texts, and {name} holds none. Give a table, text files or a list of strings.")


def _in_memory(given: Any, encoding: dict[str, Any]) -> _Found:
    if is_table(given):
        return _in_table(read_frame(given, "the table"), encoding, [])
    if isinstance(given, Mapping):
        arrays = {str(key).lower(): given[key] for key in given}
        key, notes = key_to_predict_on(arrays)
        return replace(_in_memory(arrays[key], encoding), notes=notes)
    if is_torch_dataset(given):
        given = [sample[0] if isinstance(sample, tuple | list) else sample for sample in samples_of(given)]
    texts = as_texts(given, "x")
    return _Found(texts, row_numbers(len(texts)))


def _in_files(source: Source, encoding: dict[str, Any]) -> _Found:
    with opened(source.root, source.files) as members:
        files, notes = [] if holds_data_files(members) else text_files(members), list[str]()
        if "window" in encoding["text"] and find_play(files):
            return _test_split(str(source.root))
        if not files or _is_table(files[0], encoding):
            return _in_data_files(source.name, members, encoding)
        texts = read_files(files, notes)
        if len(files) > 1 or source.root.is_dir() or encoding["text"].keys() & {"files", "window"}:
            return _Found(texts, [str(file.path) for file in files], [*notes, *left_out_notes(members, files)])
    lines = {str(number): line for number, line in enumerate(texts[0].split("\n"), 1) if line.strip()}
    if not lines:
        raise _no_texts(source.name)
    return _Found([*lines.values()], [*lines], [*notes, f"Each line of {source.name} is read as a text."])


def _is_table(file: Member, encoding: dict[str, Any]) -> bool:
    """Of a file that is named like a text."""
    if not (columns := encoding["text"].get("columns")):
        return False
    try:
        table = read_new_table([file], encoding, columns)[0]
    except Refused:
        return "\t" in read_files([file], [])[0].partition("\n")[0]
    return all(map(table.find, columns)) and (table.has_header or table.delimiter == encoding["text"]["delimiter"])


def _in_data_files(name: str, members: Sequence[Member], encoding: dict[str, Any]) -> _Found:
    kind, chosen = classify(name, members)
    if kind == "table":
        table, notes = read_new_table(chosen, encoding, encoding["text"].get("columns", ["text"]))
        return _in_table(table, encoding, notes)
    if kind != "arrays" or len(chosen) > 1:
        raise _no_texts(name)
    if chosen[0].suffix == ".npz":
        return _in_memory(read_npz(chosen[0]), encoding)
    with chosen[0].open() as file:
        return _in_memory(read_npy(file, name), encoding)


def _in_table(table: Table, encoding: dict[str, Any], notes: list[str]) -> _Found:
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
        notes = [*notes, f"The texts are taken from the column {columns[0][:60]!r}."]
    return _Found(read_texts(table, columns), [*map(str, table.numbers)], (*notes, *table.notes))
