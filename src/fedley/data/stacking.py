"""The tables of a source's files, splits and sites, stacked into one."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedley.core.data_settings import DataSettings, names_in
from fedley.core.errors import Refused, some_of
from fedley.data.array_keys import SampleArrays, choose_arrays
from fedley.data.array_rows import label_table
from fedley.data.identifiers import names_a_counter
from fedley.data.labels import Categorical
from fedley.data.members import Member
from fedley.data.mismatches import Content, column_questions
from fedley.data.molecules.columns import SMILES, find_smiles, is_assay, molecule_labels
from fedley.data.partitions import Partition, choose, training
from fedley.data.questions import Question
from fedley.data.spellings import GAP_WORDS, name_key
from fedley.data.tables.arrow import read_frame
from fedley.data.tables.cells import Cells, listed
from fedley.data.tables.conversations import ANSWER_COLUMNS, holds_messages
from fedley.data.tables.files import read_tables
from fedley.data.tables.header import NUMBER_LIKE
from fedley.data.tables.label_columns import UNPARSED, outcomes_in
from fedley.data.tables.layout import HEAD_ROWS
from fedley.data.tables.numbers import NumberReader, is_text
from fedley.data.tables.table import Table, is_numeric, stack
from fedley.targets import Generation

_USUAL_LABELS = ("label", "labels", "fine_label", "target", "class", "y")
_DECIMAL = re.compile(r"-?\d+([.,])(\d\d?|\d{4,})")


@dataclass(frozen=True)
class CombinedTable:
    table: Table
    label: list[str]
    is_test: NDArray[np.bool_]
    #: Each row's file.
    files: NDArray[np.int64]
    #: The setting `decimal_mark`, as it applies to the combined table.
    mark: str | None = None
    sites: Categorical | None = None
    shared_test: bool = False
    #: The rows that are in either split, if some are in neither.
    used: NDArray[np.bool_] | None = None
    ignored: Sequence[str] = ()
    #: For molecules: why other columns are no labels, and the target if the labels are assays.
    unused: dict[str, str] = field(default_factory=dict)
    target: str | None = None
    #: What the first file's columns hold, for a real site to tell the server.
    contents: dict[str, Content] = field(default_factory=dict)
    notes: Sequence[str] = ()
    questions: Sequence[Question] = ()


def combine_tables(
    partitions: Sequence[Partition[Member | SampleArrays | Table]], settings: DataSettings
) -> CombinedTable:
    ignored = names_in(settings.ignore_columns)
    expected = [SMILES, *([settings.label, *names_in(settings.label)] if settings.label else _usual_labels(settings))]
    expected += [settings.text_column, *names_in(settings.text_column)] if settings.text_column else []
    by_id = {id(partition): partition for partition in partitions}

    @cache
    def read(key: int) -> Table:
        content = by_id[key].content
        if isinstance(content, Member):
            return read_tables([content], expected, settings.sheet, None, settings.header, settings.encoding)
        return content if isinstance(content, Table) else read_frame(content.x, by_id[key].name)

    given = [each for each in partitions if isinstance(each.content, SampleArrays) and each.content.y is not None]
    if given:
        if len(given) < len(partitions) or settings.label is not None:
            raise Refused("The labels are given both as y and as a column (label). Give them in one way throughout.")
        chosen = choose_arrays(partitions)
        tables, label = _with_given_labels(
            [read(id(each)) for each in chosen.partitions], chosen.partitions, settings.target
        )
    else:
        first = read(id(training(partitions)[0]))
        expected += first.columns if first.has_header else ()
        label = _label_columns(first := with_columns(first, ignored), settings)
        chosen = choose(partitions, lambda each: any(_has_labels(read(id(each)), first, y, settings) for y in label))
        tables = [read(id(each)) for each in chosen.partitions]

    ignored += (index := list(dict.fromkeys(name for table in tables for name in table.index)))
    mark = settings.decimal_mark
    # Numbers in prompts and answers are text, and keep their spelling.
    if settings.target != Generation.name and _numbers_differ(tables):
        tables, mark = [_with_points(table, mark) for table in tables], mark and "point"
    # A column that is left out need not be in every file.
    absent = [x for x in (*ignored, settings.ignore_columns) if x and any(each.find(x) for each in tables)]
    tables = [with_columns(table, absent) for table in tables]
    settled = {
        name_key(x)
        for key in ("ignore_columns", "categorical_columns", "text_column")
        for x in names_in(getattr(settings, key))
    }
    # One site's answers may all be numbers.
    settled |= {*map(name_key, label if settings.target == Generation.name else ())}
    questions: list[Question] = []
    if sites := chosen.site_names():
        by_site = {site: _contents(table, settled) for site, table in zip(sites[::-1], tables[::-1], strict=True)}
        if len({table.has_header for table in tables}) == 1 and (questions := [*column_questions(by_site, label)]):
            # So that the one message has the other columns' questions too.
            names = {name_key(name): name for table in tables for name in table.columns}
            tables = [with_columns(table, names.values()) for table in tables]
    table, sizes = stack(tables), [*map(len, tables)]
    notes = [f"There is no header, so the columns are c1 to c{len(table.columns)}."] * (not table.has_header)
    found = CombinedTable(
        table,
        [table.require(name, "--label") for name in label],
        np.arange(len(table)) >= sum(sizes[: len(chosen.train)]),
        np.arange(len(sizes)).repeat(sizes),
        mark,
        chosen.sites(sizes),
        chosen.shares_test,
        ignored=[*listed(table, settings.ignore_columns, "--ignore-columns"), *index],
        contents=_contents(tables[0], settled),
        notes=[*chosen.notes, *notes],
        questions=questions,
    )
    smiles = smiles_column(table, settings)
    return as_molecules(found, smiles, settings, bool(given)) if smiles else found


def as_molecules(read: CombinedTable, smiles: str, settings: DataSettings, labels_given: bool = False) -> CombinedTable:
    label, unused = (read.label, {}) if labels_given else molecule_labels(read.table, smiles, settings)
    # Even a single assay is a yes-or-no label, since its positives are rare and ranked.
    are_assays = settings.target == "auto" and not settings.event_column and is_assay(read.table, label[0])
    return replace(read, label=label, unused=unused, target="multilabel" if are_assays else None)


def is_labelled_table(member: Member) -> bool:
    """Whether it could be trained on with no --label."""
    names = (SMILES, *_USUAL_LABELS)
    try:
        table = read_tables([member], names)
    except Refused:
        return False
    return len(table.columns) > 1 and any(map(table.find, names))


def smiles_column(table: Table, settings: DataSettings) -> str | None:
    if settings.text_column is not None or settings.inputs == "text" or settings.target == Generation.name:
        return None
    return find_smiles(table, listed(table, settings.ignore_columns, "--ignore-columns"))


def with_columns(table: Table, names: Collection[str]) -> Table:
    """The table with an empty column for each of these names that it lacks."""
    empty = {name: pa.chunked_array([pa.nulls(len(table))]) for name in names if not table.find(name)}
    return replace(table, columns=table.columns | empty) if empty else table


def _numbers_differ(tables: Sequence[Table]) -> bool:
    """Whether the files come from programs that write numbers in different ways."""
    if len(tables) == 1:
        return False
    return len({table.delimiter for table in tables}) > 1 or len({*filter(None, map(_mark_shown, tables))}) > 1


def _typed_columns(table: Table) -> dict[str, pa.ChunkedArray]:
    """Those of a text file, less any pictures that stand in for their names."""
    return {column: cells for column, cells in table.columns.items() if table.delimiter and is_text(cells.type)}


def _mark_shown(table: Table) -> str | None:
    cells = [cell for column in _typed_columns(table).values() for cell in column[:HEAD_ROWS].to_pylist()]
    return next((found[1] for cell in cells if cell and (found := _DECIMAL.fullmatch(cell))), None)


def _with_points(table: Table, usual_mark: str | None) -> Table:
    """A text file with its numbers as its own decimal mark has them, written with a point and no thousands."""
    reader, columns = NumberReader(table, usual_mark=usual_mark), dict(table.columns)
    unsure = r"\d,\d" if table.delimiter == "," else r"\d,\d|\d\.\d{3}"
    for column, cells in _typed_columns(table).items():
        if pc.any(pc.match_substring_regex(cells, unsure)).as_py() and not len((read := reader.read(column)).unparsed):
            numbers = pa.array(read.values, from_pandas=True)
            columns[column] = pa.chunked_array([numbers.cast(pa.string()).fill_null("")])
    return replace(table, columns=columns, notes=(*table.notes, *reader.notes))


def _usual_labels(settings: DataSettings) -> tuple[str, ...]:
    return ANSWER_COLUMNS if settings.target == Generation.name else _USUAL_LABELS


def _label_columns(table: Table, settings: DataSettings) -> list[str]:
    if smiles := smiles_column(table, settings):
        return molecule_labels(table, smiles, settings)[0]
    columns = list(table.columns)
    chats = [name for name in columns if holds_messages(table, name)]
    if len(columns) == 1 and not chats:
        raise Refused(
            f"{table.name} has one column only ({columns[0][:60]!r}). Give a label and at least one more "
            "column, separated by commas, semicolons or tabs."
        )
    if named := listed(table, settings.label, "--label"):
        return named
    # Beside a column x, y is a coordinate.
    usual = [
        found
        for name in _usual_labels(settings)
        if (name != "y" or not table.find("x")) and (found := table.find(name))
    ]
    likely = usual[:1] if table.find("label") in usual else usual or chats or list(table.declared_classes)
    if len(likely) != 1:
        has = "has" if table.has_header else "seems to start with data, so its columns are"
        raise Refused(f"Name the column to predict with --label. {table.name} {has}: {some_of(columns, 30)}.")
    return likely


def _has_labels(test: Table, train: Table, label: str, settings: DataSettings) -> bool:
    if not (found := test.find(label)):
        return False
    if smiles_column(train, settings) and UNPARSED not in outcomes_in(Cells(train), label):
        return bool(np.isin(outcomes_in(Cells(test), found), (0, 1)).any())
    return test.columns[found].null_count < len(test) and (
        pa.types.is_nested(test.columns[found].type) or any(Cells(test).words(found).texts)
    )


def _with_given_labels(
    tables: Sequence[Table], partitions: Sequence[Partition[Any]], target: str
) -> tuple[list[Table], list[str]]:
    """Labels that were given beside the tables become columns of them."""
    given = label_table([partition.content for partition in partitions], target)
    names = {name: f"{name} (the label)" if tables[0].find(name) else name for name in given.columns}
    ends = np.cumsum([*map(len, tables)]).tolist()
    return [
        replace(
            table,
            columns=table.columns
            | {names[name]: cells[end - len(table) : end] for name, cells in given.columns.items()},
        )
        for table, end in zip(tables, ends, strict=True)
    ], [*names.values()]


def _contents(table: Table, settled: Collection[str]) -> dict[str, Content]:
    """What each column holds, by its first cells."""

    def content(name: str) -> Content:
        cells = table.columns[name]
        if name_key(name) in settled or names_a_counter(name) or not (is_text(cells.type) or is_numeric(cells.type)):
            return "either"
        texts = {str(cell).strip().lower() for cell in cells[:HEAD_ROWS].drop_null().to_pylist()}
        kinds = {bool(NUMBER_LIKE.match(text)) for text in texts - GAP_WORDS - {"true", "false", "inf", "-inf"}}
        return "either" if len(kinds) != 1 else "numbers" if kinds.pop() else "words"

    return {name: content(name) for name in table.columns}
