"""A table's cells, as every table reader returns them."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedley.core.errors import Refused, some_of, unknown_name
from fedley.data.spellings import name_key, tidy


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, pa.ChunkedArray]
    #: For each row, its number below the header, from 1. Rows that were skipped leave holes.
    numbers: Sequence[int] | NDArray[np.int64]
    #: Where a row is, in words that help to find it, such as "line 7 of visits.csv".
    place: Callable[[int], str]
    notes: tuple[str, ...] = ()
    delimiter: str | None = None
    #: Columns of text that was written out from true numbers, and so has a decimal point.
    written_with_point: frozenset[str] = frozenset()
    #: The classes of columns that declare them, in their declared order.
    declared_classes: dict[str, list[str]] = field(default_factory=dict)
    #: If not, the columns are c1 to cN.
    has_header: bool = True
    #: The columns that were a data frame's index. They are no inputs, but may say whose row it is.
    index: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: Sequence[int] | NDArray[np.intp]) -> "Table":
        rows = np.asarray(rows, np.intp)
        columns = {name: cells.take(rows) for name, cells in self.columns.items()}
        numbers = np.asarray(self.numbers)[rows]
        return replace(self, columns=columns, numbers=numbers, place=lambda row: self.place(int(rows[row])))

    def find(self, name: str) -> str | None:
        """The column of that name, else the only one that differs from it in case or punctuation alone."""
        if name in self.columns:
            return name
        alike = self._by_key.get(name_key(name), [])
        return alike[0] if len(alike) == 1 else None

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        by_key: dict[str, list[str]] = {}
        for column in self.columns:
            by_key.setdefault(name_key(column), []).append(column)
        return by_key

    def require(self, name: str, flag: str) -> str:
        if (found := self.find(name)) is None:
            lacking = "" if self.has_header else ", which has no header (if it has, give --header true)"
            if self.has_header and self.delimiter and re.fullmatch(r"c\d+", name):
                lacking = ", whose first row is read as a header (if it is data, give --header false)"
            raise unknown_name("column", name, self.columns, f" for {flag} in {self.name}{lacking}")
        return found


def unnamed(position: int) -> str:
    return f"unnamed column {position + 1}"


def named_columns(
    header: Iterable[object], columns: Sequence[pa.ChunkedArray], table: str, expected: Collection[str] = ()
) -> tuple[dict[str, int], list[str]]:
    """Each column's position under a name of its own, and notes. A copy is dropped, unless it is `expected`."""
    names = [tidy(str(cell)) or unnamed(position) for position, cell in enumerate(header)]
    positions: dict[str, int] = {}
    notes, taken = [], set(names)
    for position, name in enumerate(names):
        if name in positions:
            own = next(free for number in count(1) if (free := f"{name}.{number}") not in taken)
            taken.add(own)
            if own not in expected and columns[position].equals(columns[positions[name]]):
                notes.append(f"Left out a copy of the column {name!r} in {table}.")
                continue
            notes.append(f"{table} has another column called {name!r}, which is read as {own!r}.")
            name = own
        positions[name] = position
    return positions, notes


def is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def stack(tables: Sequence[Table]) -> Table:
    """One table below the other. They must have the same columns, in any order."""
    first = tables[0]
    if len(tables) == 1:
        return first
    for table in tables[1:]:
        _check_same_columns(first, table)
    starts = np.cumsum([0, *map(len, tables)])

    def place(row: int) -> str:
        index = int(np.searchsorted(starts, row, side="right")) - 1
        return tables[index].place(row - int(starts[index]))

    return Table(
        name=first.name,
        columns={name: _joined(name, tables) for name in first.columns},
        numbers=np.arange(1, starts[-1] + 1),
        place=place,
        notes=tuple(dict.fromkeys(note for table in tables for note in table.notes)),
        delimiter=first.delimiter,
        written_with_point=frozenset.intersection(*(table.written_with_point for table in tables)),
        declared_classes=first.declared_classes,
        has_header=first.has_header,
    )


def _check_same_columns(first: Table, second: Table) -> None:
    differences = [
        f"{other.name} lacks columns that {one.name} has: {some_of(missing)}."
        for one, other in ((first, second), (second, first))
        if (missing := [name for name in one.columns if other.find(name) is None])
    ]
    if differences and first.has_header != second.has_header:
        named, bare = (first, second) if first.has_header else (second, first)
        raise Refused(
            f"{named.name} has a header ({some_of(named.columns, 3)}), but {bare.name} seems to have none. Give them "
            "the same first line, or give --header true or false."
        )
    if differences:
        raise Refused(" ".join([*differences, "Give them the same columns, or name those in --ignore-columns."]))


def _joined(name: str, tables: Sequence[Table]) -> pa.ChunkedArray:
    parts = [table.columns[table.find(name) or name] for table in tables]
    kinds = {part.type for part in parts if not pa.types.is_null(part.type)} or {pa.null()}
    are_numbers = all(is_numeric(kind) or pa.types.is_boolean(kind) for kind in kinds)
    common = kinds.pop() if len(kinds) == 1 else pa.float64() if are_numbers else pa.string()
    try:
        if kinds and all(map(pa.types.is_nested, kinds)):  # such as chat messages, whose keys differ or are reordered
            common = pa.unify_schemas([pa.schema({name: x.type}) for x in parts], promote_options="permissive").types[0]
        return pa.chunked_array([chunk for part in parts for chunk in part.cast(common, safe=False).chunks], common)
    except pa.ArrowException:
        files = some_of(table.name for table in tables)
        raise Refused(f"Column {name!r} holds different kinds of value in {files}. Save them alike.") from None
