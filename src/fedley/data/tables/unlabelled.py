"""New tables, encoded with a run's own columns, categories and gap fills."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedley.core.errors import Refused, some_of
from fedley.core.text import counted
from fedley.data.arrays import as_inputs
from fedley.data.assembly import describe_shape
from fedley.data.dataset import Unlabelled
from fedley.data.inputs import kind_in_run
from fedley.data.members import Member
from fedley.data.pictures import decode_for_run
from fedley.data.portions import to_predict_on
from fedley.data.tables.arrow import read_frame
from fedley.data.tables.features import Cells, as_float32, encode, stray_refusal
from fedley.data.tables.files import read_tables
from fedley.data.tables.header import Header, numbered
from fedley.data.tables.numbers import NumberReader, is_text
from fedley.data.tables.picture_column import find_picture_column, pictures_in
from fedley.data.tables.table import Table, is_numeric
from fedley.data.tables.words import read_words


def unlabelled_from_files(members: Sequence[Member], encoding: dict[str, Any]) -> Unlabelled:
    table, notes = read_new_table(members, encoding, [feature["column"] for feature in encoding.get("features", ())])
    found = _from_table(table, encoding)
    return replace(found, notes=(*notes, *found.notes))


def read_new_table(
    members: Sequence[Member], encoding: dict[str, Any], expected: Sequence[str]
) -> tuple[Table, list[str]]:
    """`expected` are the columns that the run used."""
    chosen, notes = to_predict_on(members)
    header: Header = "no_header" not in encoding if expected else "auto"
    table = read_tables(chosen, expected, usual_sheet=encoding.get("sheet"), header=header)
    if "no_header" in encoding and not table.has_header:
        table = _numbered_as_in_training(table, **encoding["no_header"])
    return table, notes


def _numbered_as_in_training(table: Table, columns: int, label: Sequence[str]) -> Table:
    """Without the label, the columns after it have moved."""
    unlabelled = [name for name in numbered(columns) if name not in label]
    if len(table.columns) not in (columns, len(unlabelled)):
        raise Refused(
            f"{table.name} has {counted(len(table.columns), 'column')}, and the run's data had {columns:,} with the "
            f"label ({some_of(label)}) and no header. Give the same columns, with or without the label."
        )
    names = dict(zip(table.columns, table.columns if len(table.columns) == columns else unlabelled, strict=True))
    with_point = frozenset(names[name] for name in table.written_with_point)
    return replace(table, columns={names[name]: table.columns[name] for name in names}, written_with_point=with_point)


def unlabelled_from_frame(frame: Any, encoding: dict[str, Any]) -> Unlabelled:
    return _from_table(read_frame(frame, "the table"), encoding)


def unlabelled_from_matrix(inputs: NDArray[Any], encoding: dict[str, Any]) -> Unlabelled:
    """An array in place of a table: its columns are those that the run used, in their first order."""
    features = sorted(encoding["features"], key=lambda feature: feature["position"])
    columns = [feature["column"] for feature in features]
    if inputs.shape[1:] != (len(features),) or any("categories" in feature for feature in features):
        raise Refused(f"The run was trained on a table. Give one, with the columns {some_of(columns, 12)}.")
    return unlabelled_from_frame(pa.table(list(inputs.T), names=columns), encoding)


def _from_table(table: Table, encoding: dict[str, Any]) -> Unlabelled:
    names = tuple(map(str, table.numbers))
    if len(encoding["shape"]) > 1:
        known = table.find(encoding.get("picture_column", ""))
        if not (column := find_picture_column(table, [known] if known else table.columns)):
            raise Refused(
                f"The run takes {describe_shape(encoding['shape'])}, and {table.name} holds no pictures. "
                "Give pictures or arrays."
            )
        return decode_for_run(pictures_in(table, column, range(len(table))), names, encoding)
    if "features" not in encoding:
        found = _by_position(table, encoding["shape"][0])
        return replace(found, inputs=as_inputs(found.inputs, table.name, kind_in_run(encoding)))

    features = encoding["features"]
    if missing := [feature["column"] for feature in features if not table.find(feature["column"])]:
        raise Refused(
            f"{table.name} lacks columns that the run was trained on: {some_of(missing, 12)}. "
            "Add them under those names; their cells may be empty."
        )
    reader, notes = NumberReader(table, usual_mark=encoding["decimal_mark"]), list(table.notes)
    cells: list[Cells] = []
    for feature in features:
        column = table.require(feature["column"], "the run")
        cells.append(read_words(table, column) if "categories" in feature else _numbers(table, column, reader, notes))
    inputs, gap_notes = encode(features, cells, len(table))
    return Unlabelled(inputs, names, (*notes, *reader.notes, *gap_notes))


def _by_position(table: Table, width: int) -> Unlabelled:
    """For a run on arrays, whose features have no names."""
    if len(table.columns) != width:
        raise Refused(
            f"The run was trained on arrays of {counted(width, 'feature')}, and {table.name} has "
            f"{counted(len(table.columns), 'column')}. Give just the features, in the same order."
        )
    reader, notes = NumberReader(table), list(table.notes)
    inputs = np.stack([_numbers(table, column, reader, notes) for column in table.columns], axis=1)
    if (gaps := np.isnan(inputs).any(axis=1)).any():
        raise Refused(f"There is a gap in {table.place(int(gaps.argmax()))}, and the run had none. Fill it.")
    return Unlabelled(inputs, tuple(map(str, table.numbers)), (*notes, *reader.notes))


def _numbers(table: Table, column: str, reader: NumberReader, notes: list[str]) -> NDArray[np.float32]:
    kind = table.columns[column].type
    if not (is_numeric(kind) or is_text(kind) or pa.types.is_null(kind)):
        raise Refused(f"Column {column!r} held numbers in training, but here it holds {kind}. Convert it.")
    numbers = reader.read(column)
    if len(numbers.strays):
        raise stray_refusal(table, column, numbers.strays[0], "Correct or empty the cell.")
    return as_float32(numbers.values, column, notes)
