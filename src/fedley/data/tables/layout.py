"""Finding the table in a sheet or text file that people made: below titles, above totals."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice

import pyarrow as pa
import pyarrow.compute as pc

from fedley.core.errors import Refused, some_of
from fedley.core.text import counted
from fedley.data.tables.numbers import GAP_WORDS
from fedley.data.tables.table import Table, column_names, name_key, tidy, unnamed

#: A row's number among all rows, the line on which it starts, and its cells.
Row = tuple[int, int, list[str]]

HEAD_ROWS = 100
_FOOT_ROWS = 20
_CELLS_AT_ONCE = 500_000
_NUMBER_LIKE = re.compile(r"[\W_]*\d[\d\W]*([eE][+-]?\d+)?")
_TOTAL = re.compile(
    r"((grand|sub) ?)?(totals?|sum|summe|gesamt|totale|totaal|average|mean|合计|合計|итого):?", re.I
)


def filled_rows(rows: Iterator[Row]) -> Iterator[Row]:
    return (row for row in rows if any(map(str.strip, row[2])))


def find_header(head: Sequence[Row], expected: Collection[str]) -> int:
    """Among the rows down to the first full one, that which is most like column names."""
    filled = [_filled(cells) for _, _, cells in head]
    width = sorted(map(len, filled))[len(filled) * 3 // 4]
    # A full row that repeats itself may name groups of columns, above the names of the columns themselves.
    last = next(index for index, cells in enumerate(filled) if len(cells) >= width)
    if len(set(filled[last])) < len(filled[last]) and not names_among(filled[last], expected):
        last = min(last + 1, len(head) - 1)

    def likeness(index: int) -> tuple[bool, int, int]:
        cells = filled[index]
        return len(cells) > width / 2, names_among(cells, expected), len(set(_words(cells)))

    return max(range(last + 1), key=likeness)


def names_among(cells: Sequence[str], expected: Collection[str]) -> int:
    return len({name_key(cell) for cell in cells} & {name_key(name) for name in expected})


def table_from_rows(
    name: str, rows: Iterator[Row], expected: Collection[str], unit: str, *, ragged: bool
) -> tuple[Table, dict[str, int]]:
    """The table, and each column's position in the file. `ragged` rows may lack their last empty cells."""
    rows = filled_rows(rows)
    head = list(islice(rows, HEAD_ROWS))
    if not head:
        raise Refused(f"{name} is empty. Export it again.")
    start = find_header(head, expected)
    (header_number, header_line, header), body = head[start], head[start + 1 :]
    skipped = [f"above the header on {unit} {header_line}"] if start else []
    if _is_units_row(body):
        skipped.append(f"{unit} {body.pop(0)[1]} (units)")
    named_width = max(position for position, cell in enumerate(header) if cell.strip()) + 1
    names = column_names(header[:named_width], name)

    chunks: list[list[pa.Array]] = [[] for _ in names]
    numbers: list[int] = []
    lines: list[int] = []
    pending: list[Row] = []

    def keep(batch: Sequence[Row]) -> None:
        fitted = []
        for number, line, cells in batch:
            if cells == header:
                skipped.append(f"{unit} {line} (the header again)")
                continue
            if len(cells) != named_width:
                if _filled(cells[named_width:]) or (len(cells) < named_width and not ragged):
                    raise Refused(
                        f"{unit.capitalize()} {line} of {name} has {counted(len(cells), 'cell')}, but the header "
                        f"on {unit} {header_line} names {named_width:,}. Give each column a name and each row "
                        "its cells"
                        + ("." if ragged else ", with quotes around any that holds the separator.")
                    )
                cells = (cells + [""] * named_width)[:named_width]
            fitted.append(cells)
            numbers.append(number - header_number)
            lines.append(line)
        for column, values in zip(chunks, zip(*fitted, strict=True), strict=False):
            column.append(pa.array(values, pa.string()))

    for row in chain(body, rows):
        pending.append(row)
        if len(pending) > _CELLS_AT_ONCE // named_width + HEAD_ROWS:
            keep(pending[:-HEAD_ROWS])
            del pending[:-HEAD_ROWS]
    for _ in range(_FOOT_ROWS):
        if not (reason := _footer_kind(pending, header)):
            break
        skipped.append(f"{unit} {pending.pop()[1]} ({reason})")
    keep(pending)
    if not numbers:
        raise Refused(f"{name} has no rows below its header. Export it again, with its data.")

    columns = {name: pa.chunked_array(parts) for name, parts in zip(names, chunks, strict=True)}
    positions = {
        column: position
        for position, column in enumerate(names)
        if column != unnamed(position)
        or pc.any(pc.not_equal(pc.utf8_trim_whitespace(columns[column]), "")).as_py()
    }
    table = Table(
        name=name,
        columns={column: columns[column] for column in positions},
        numbers=numbers,
        place=lambda row: f"{unit} {lines[row]} of {name}",
        notes=(f"Skipped in {name}: {some_of(skipped)}.",) if skipped else (),
    )
    return table, positions


def _filled(cells: Sequence[str]) -> list[str]:
    return [text for cell in cells if (text := cell.strip())]


def _words(cells: Sequence[str]) -> list[str]:
    return [cell for cell in _filled(cells) if not _NUMBER_LIKE.fullmatch(cell)]


def _column(rows: Sequence[Row], position: int) -> list[str]:
    return _filled([cells[position] for _, _, cells in rows if position < len(cells)])


def _is_units_row(body: Sequence[Row]) -> bool:
    """Whether the first row is only words that do not recur, some of them above numbers."""
    if len(body) < 4 or len(_words(body[0][2])) < len(_filled(body[0][2])):
        return False
    above_numbers = False
    for position, cell in enumerate(map(str.strip, body[0][2])):
        if cell.lower() not in GAP_WORDS:
            below = _column(body[1:], position)
            if cell in below:
                return False
            above_numbers |= len(_words(below)) < len(below) / 2
    return above_numbers


def _footer_kind(rows: Sequence[Row], header: Sequence[str]) -> str | None:
    """What the last row is, if it is no data."""
    if len(rows) < 3:
        return None
    cells, width = rows[-1][2], len(_filled(header))
    words = _words(cells)
    if len(words) != 1:
        return None
    position = [cell.strip() for cell in cells].index(words[0])
    if words[0] in _column(rows[:-1], position):
        return None
    if _TOTAL.fullmatch(tidy(words[0])) and not _filled(cells[:position]):
        return "totals"
    alone = len(_filled(cells)) == 1 and not _filled(header[:position])
    return "a remark" if alone and (width > 2 or (len(cells) == 1 and width > 1)) else None
