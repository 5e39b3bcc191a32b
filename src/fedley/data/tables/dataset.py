"""From a table to a data set: its label, its sites, its test rows and its inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused, some_of
from fedley.core.text import counted
from fedley.data import labels
from fedley.data.arrays import array_pairs, label_values
from fedley.data.assembly import assemble
from fedley.data.dataset import Dataset
from fedley.data.division import Division, divide
from fedley.data.labels import Coded
from fedley.data.members import Member, SplitName
from fedley.data.memory import is_table
from fedley.data.pictures import decode_pictures
from fedley.data.tables.arrow import read_frame
from fedley.data.tables.features import learn_features
from fedley.data.tables.files import by_split, read_tables
from fedley.data.tables.numbers import GAP_WORDS, SPREADSHEET_ERRORS, NumberReader
from fedley.data.tables.picture_column import find_picture_column, pictures_in
from fedley.data.tables.table import Table, stack
from fedley.data.tables.words import Words, read_words

_USUAL_LABELS = ("label", "labels", "fine_label", "target", "class", "y")
_GIVEN_LABEL = "the labels given"
_TEST_SPLITS: tuple[SplitName, ...] = ("test", "validation")


def dataset_from_files(name: str, members: Sequence[Member], settings: DataSettings) -> Dataset:
    expected = [settings.label] if settings.label else _USUAL_LABELS
    splits = by_split(members)
    used = list(splits["train"])
    tables = [read_tables(used, expected, settings.sheet)]
    label = _label_column(tables[0], settings)
    notes = [f"Training files: {some_of(member.path for member in used)}."] if len(splits) == 1 < len(used) else []
    for split in _TEST_SPLITS:
        if split in splits:
            table = read_tables(splits[split], expected, settings.sheet)
            # Competitions and benchmarks often withhold their test labels.
            if (found := table.find(label)) and any(read_words(table, found).texts):
                tables.append(table)
                used += splits[split]
                if split != "test":
                    notes.append(f"{table.name} is the test split.")
                break
    if unused := [member.path for files in splits.values() for member in files if member not in used]:
        notes.append(f"Left out, as neither the training nor a labelled test split: {some_of(unused)}.")
    return _dataset(name, tables, label, settings, notes)


def dataset_from_frames(frames: Sequence[Any], settings: DataSettings) -> Dataset:
    """One frame, or a training and a test frame."""
    names = ("the table",) if len(frames) == 1 else ("the training table", "the test table")
    tables = [*map(read_frame, frames, names)]
    return _dataset("table", tables, _label_column(tables[0], settings), settings)


def dataset_from_frames_and_labels(arrays: Mapping[str, Any], settings: DataSettings) -> Dataset:
    if settings.label is not None:
        raise Refused("The labels are given both as y and as a column (label). Leave one out.")
    tables = []
    for x, y in array_pairs("The data", set(arrays)):
        if not is_table(arrays[x]):
            raise Refused(f"x_train is a table but {x} is not. Give both in one form.")
        table, values = read_frame(arrays[x], x), label_values(arrays[y], y)
        if len(table) != len(values):
            raise Refused(f"{x} has {counted(len(table), 'row')} but {y} has {len(values):,}. Give a label each.")
        column = pa.chunked_array([[str(value) for value in values]])
        tables.append(replace(table, columns=table.columns | {_GIVEN_LABEL: column}))
    return _dataset("table", tables, _GIVEN_LABEL, settings)


def _dataset(
    name: str, tables: Sequence[Table], label: str, settings: DataSettings, file_notes: Sequence[str] = ()
) -> Dataset:
    table = stack(tables)
    site = _group_column(table, settings.client_column, "client", label)
    domain = _group_column(table, settings.domain_column, "domain", label)
    ignored = _listed(table, settings.ignore_columns, "--ignore-columns")
    categorical = _listed(table, settings.categorical_columns, "--categorical-columns")
    columns = [column for column in table.columns if column not in (label, site, domain, *ignored)]
    roles = [
        f"{role}: {column}." for role, column in (("Label", label), ("Sites", site), ("Domains", domain)) if column
    ]
    notes = [] if label == _GIVEN_LABEL else [" ".join(roles)]
    notes += [*file_notes, *table.notes]
    label_words = read_words(table, label)
    groups = {
        kind: read_words(table, column) if column else None for kind, column in (("site", site), ("domain", domain))
    }
    rows = _complete_rows(table, label, label_words, groups, notes)

    def divided(rows: NDArray[np.intp]) -> Division:
        classes = _coded(label_words, rows, table.declared_classes.get(label))
        sites, domains = (_coded(words, rows, None) if words else None for words in groups.values())
        return divide(classes, sites, rows >= len(tables[0]), domains)

    if pictures := find_picture_column(table, columns):
        decoded = decode_pictures(
            pictures_in(table, pictures, rows.tolist()), settings.image_size, useful_side=settings.backbone_pixels
        )
        if others := [column for column in columns if column != pictures]:
            notes.append(f"Only the pictures are inputs; left out: {some_of(others)}.")
        encoding = {"pictures": True, "picture_column": pictures}
        return assemble(name, decoded.inputs, divided(rows[decoded.kept]), notes + decoded.notes, encoding)

    if settings.image_size is not None:
        raise Refused(f"--image-size is for pictures, and {name} has none. Leave it out.")
    division = divided(rows)
    classes = division.labels.names
    if len(classes) > labels.FEW_CLASSES and labels.all_numbers(classes):
        notes.append("Each number in the label is a class. If it is an amount, group it into ranges first.")
    reader = NumberReader(table, settings.decimal_mark)
    encoded = learn_features(table, columns, categorical, reader, rows, ~division.is_test)
    return assemble(
        name,
        encoded.inputs,
        division,
        notes + encoded.notes,
        {"features": encoded.features, "decimal_mark": reader.mark, "sheet": settings.sheet},
    )


def _label_column(table: Table, settings: DataSettings) -> str:
    columns = list(table.columns)
    if len(columns) == 1:
        raise Refused(
            f"{table.name} has one column only ({columns[0][:60]!r}). Give a label and at least one more "
            "column, separated by commas, semicolons or tabs."
        )
    if settings.label is None or table.find(settings.label) is None:
        numbers = sum(column.lstrip("-").replace(".", "").isdigit() for column in columns)
        if table.delimiter and numbers > len(columns) / 2 and not any(map(table.find, _USUAL_LABELS)):
            raise Refused(
                f"{table.name} seems to start with data ({some_of(columns, 3)}). "
                "Add a first line that names the columns, and name the one to predict with --label."
            )
    if settings.label is not None:
        return table.require(settings.label, "--label")
    # Beside a column x, y is a coordinate.
    usual = [found for name in _USUAL_LABELS if (name != "y" or not table.find("x")) and (found := table.find(name))]
    likely = usual[:1] if table.find("label") else usual or list(table.declared_classes)
    if len(likely) != 1:
        raise Refused(f"Name the column to predict with --label. {table.name} has: {some_of(columns, 30)}.")
    return likely[0]


def _group_column(table: Table, name: str | None, kind: str, label: str) -> str | None:
    column = None if name is None else table.require(name, f"--{kind}-column")
    if column == label:
        raise Refused(f"{label!r} is both the label and the {kind} column. Name two different columns.")
    return column


def _listed(table: Table, names: str | None, flag: str) -> list[str]:
    if names and (whole := table.find(names)):  # a name with a comma in it
        return [whole]
    return [table.require(name.strip(), flag) for name in (names or "").split(",") if name.strip()]


def _complete_rows(
    table: Table, label: str, label_words: Words, groups: Mapping[str, Words | None], notes: list[str]
) -> NDArray[np.intp]:
    """The rows that have a label, and a site and a domain if there are such."""
    texts = label_words.texts
    gap_like = [text for text in texts if text.lower() in GAP_WORDS]
    if label in table.declared_classes:
        gaps = {""}
    elif labels.all_numbers(set(texts) - set(gap_like)):
        gaps = set(gap_like)
    else:
        gaps = {text for text in gap_like if text.lower() in {"", "?", *SPREADSHEET_ERRORS}}
        if kept := [text for text in gap_like if text not in gaps]:
            notes.append(f"Read as classes: {some_of(kept)}. If one means no label, empty those cells.")

    complete = np.ones(len(table), bool)
    for what, words in {"label": label_words, **groups}.items():
        if words:
            missing = gaps if what == "label" else {"", "#N/A"}
            notes += words.notes
            lacking = complete & np.array([text in missing for text in words.texts])[words.codes]
            complete &= ~lacking
            if not complete.any():
                raise Refused(f"No row of {table.name} has a {what}. Check that its column is the right one.")
            if lacking.any():
                first = table.place(int(lacking.argmax()))
                notes.append(f"Left out {counted(int(lacking.sum()), 'row')} with no {what}, from {first} on.")
    return np.flatnonzero(complete)


def _coded(words: Words, rows: NDArray[np.intp], declared: Sequence[str] | None) -> Coded:
    present = labels.from_indices(words.codes[rows], words.texts)
    if declared is None:
        return labels.from_values(present.names).take(present.codes)
    order = list(dict.fromkeys([*declared, *present.names]))
    index_of = {name: index for index, name in enumerate(order)}
    return labels.from_indices(np.array([index_of[name] for name in present.names])[present.codes], order)
