"""Tables in JSON: an object a line, an array of objects, or what pandas writes."""

import json
import math
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.json

from fedley.core.errors import Refused
from fedley.data.members import Member
from fedley.data.tables.arrow import from_arrow
from fedley.data.tables.delimited import read_utf8
from fedley.data.tables.table import Table

_LARGEST_BLOCK = 2**31 - 1


def read_json(member: Member, expected: Collection[str], encoding: str | None) -> Table:
    name = str(member.path)
    content, notes = read_utf8(member, encoding)
    if not content or content.isspace():
        raise Refused(f"{name} is empty. Export it again.")
    are_lines = member.suffix != ".json" or bool(re.match(rb"\s*\{[^\n]*\}\s*\n\s*\{", content))
    is_array = bool(re.match(rb"\s*\[\s*\{", content))
    try:
        arrow = _by_arrow(content, is_array) if is_array or are_lines else None
    except pa.ArrowException:  # such as a column of both numbers and words
        arrow = None
    if arrow is None:
        arrow = _by_python(content, name, are_lines and not is_array)
    while any(map(pa.types.is_struct, arrow.schema.types)):
        arrow = arrow.flatten()
    table = from_arrow(arrow, name, expected)
    return replace(table, notes=(*notes, *table.notes))


def _by_arrow(content: bytes, is_array: bool) -> pa.Table:
    if is_array:
        content = b'{"rows":%b}' % content
    blocks = pyarrow.json.ReadOptions(use_threads=False, block_size=min(len(content) + 1, _LARGEST_BLOCK))

    def read(schema: pa.Schema | None) -> pa.Table:
        options = pyarrow.json.ParseOptions(explicit_schema=schema, newlines_in_values=is_array)
        return pyarrow.json.read_json(pa.BufferReader(content), blocks, options)

    arrow = read(None)
    if (found := pa.struct(list(arrow.schema))) != (wanted := _without_times(found)):
        arrow = read(pa.schema(list(wanted)))
    return pa.Table.from_struct_array(arrow["rows"].chunk(0).flatten()) if is_array else arrow


def _without_times(kind: pa.DataType) -> pa.DataType:
    """PyArrow takes some strings for times, which would change their spelling."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _by_python(content: bytes, name: str, are_lines: bool) -> pa.Table:
    documents = []
    for number, text in enumerate(content.splitlines() if are_lines else [content]):
        try:
            documents += [json.loads(text)] if text.strip() else []
        except (ValueError, RecursionError) as error:
            where = f" on line {number + error.lineno}: {error.msg}" if isinstance(error, json.JSONDecodeError) else ""
            raise Refused(f"{name} is not whole JSON{where}. Copy or save it again.") from None
    try:
        return table_of(documents if are_lines else documents[0])
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise Refused(
            f'{name} holds no table. Give an object for each row, as in [{{"age": 50, "label": "a"}}], or one a line.'
        ) from None


def table_of(document: Any) -> pa.Table:
    columns = _columns(document)
    return pa.table([_array(cells) for _, cells in columns], [str(column) for column, _ in columns])


def _columns(document: Any) -> list[tuple[object, list[Any]]]:
    if isinstance(document, list):
        names = dict.fromkeys(name for record in document for name in record)
        return [(name, [record.get(name) for record in document]) for name in names]
    if isinstance(document.get("columns"), list) and "data" in document:  # pandas' orient="split"
        return list(zip(document["columns"], map(list, zip(*document["data"], strict=True)), strict=True))
    lists = [value for value in document.values() if isinstance(value, list)]
    if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict):  # records beside a description of them
        return _columns(lists[0])
    if len(lists) == len(document):
        return list(document.items())
    inner = dict.fromkeys(key for cells in document.values() for key in cells)
    if all(map(str.isdigit, document)) and not all(map(str.isdigit, inner)):  # pandas' orient="index"
        return _columns(list(document.values()))
    return [(name, [cells.get(key) for key in inner]) for name, cells in document.items()]


def _array(cells: list[Any]) -> pa.Array:
    # pandas has NaN for an empty cell, even among texts.
    cells = [None if isinstance(cell, float) and math.isnan(cell) else cell for cell in cells]
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError):
        if any(isinstance(cell, list) for cell in cells):  # one word, where other rows have several
            lists = (cell if cell is None or isinstance(cell, list) else [cell] for cell in cells)
            return pa.array([cell and [*map(str, cell)] for cell in lists])
        return pa.array([None if cell is None else str(cell) for cell in cells])
