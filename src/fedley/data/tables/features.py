"""What each column is, and how it becomes inputs: numbers with their gaps filled, categories one-hot."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedley.core.errors import Refused, some_of
from fedley.core.text import counted
from fedley.data import limits
from fedley.data.labels import natural_order
from fedley.data.spellings import Words, word_key
from fedley.data.tables.identifiers import is_id_name
from fedley.data.tables.layout import SMILES_LIKE
from fedley.data.tables.numbers import GAP_WORDS, NumberReader, Numbers, is_text
from fedley.data.tables.table import Table, is_numeric, name_key
from fedley.data.tables.words import holds_free_text, read_words

#: {"column", "position", "fill"} for numbers and {"column", "position", "categories"} for categories.
Feature = dict[str, Any]
Cells = NDArray[np.float32] | Words

#: Why a column is left out, where more rows could make it an input.
NO_VALUES, ONE_VALUE = "no values", "one value only"
_FEW_VALUES = 20
_FREE_TEXT = "free text or ids"
# The years 2000 to 2040, as spreadsheets count days.
_SERIAL_DATES = (36_526, 51_501)
_NO_NAME = re.compile(r"unnamed column \d+|Unnamed: \d+|__index_level_\d+__")
_COUNTER_NAME = re.compile(r"(?i)(id|no|nr|num|number|row|#|idx|key|serial|record|patient|subject|case|sample)\.?$")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_OR_TIME = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?\d{{2,4}}|\d\d?[ -]{_MONTH}[ -]\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}})([ T,].*)?|\d\d?:\d\d:\d\d.*",
    re.I,
)


@dataclass(frozen=True)
class Encoded:
    inputs: NDArray[np.float32]
    features: list[Feature]
    notes: list[str]
    #: Of columns that are learnt from, and probably should not be.
    warnings: list[str]


def learn_features(
    table: Table,
    columns: Sequence[str],
    categorical: Collection[str],
    reader: NumberReader,
    rows: NDArray[np.intp],
    is_train: NDArray[np.bool_],
) -> Encoded:
    """Encode `rows`. Gap fills and categories come from the training rows among them alone."""
    features: list[Feature] = []
    cells: list[Cells] = []
    notes: list[str] = []
    warnings: list[str] = []
    left_out = defaultdict(list)
    position_of = {column: position for position, column in enumerate(columns)}
    # In order of name, so that the order of a file's columns has no bearing on a result.
    for column in sorted(columns, key=lambda column: natural_order(name_key(column))):
        forced = column in categorical or column in table.declared_classes
        found = read_words(table, column) if forced else understand(table, column, reader, rows)
        feature: Feature = {"column": column, "position": position_of[column]}
        if isinstance(found, str):
            left_out[found].append(column)
            continue
        if isinstance(found, Words):
            seen = [found.texts[code] for code in np.unique(found.codes[rows][is_train])]
            if len(seen) > limits.MAX_CATEGORIES:
                raise Refused(
                    f"Column {column!r} has {len(seen):,} categories; the limit is "
                    f"{limits.MAX_CATEGORIES:,}. Group them, or name the column in --ignore-columns."
                )
            feature["categories"] = sorted(seen, key=lambda text: natural_order(word_key(text)))
            cells.append(Words(found.codes[rows], found.texts, found.notes))
        else:
            values = as_float32(found.values[rows], column, notes)
            if not len(known := values[is_train & ~np.isnan(values)]):
                left_out[NO_VALUES].append(column)
                continue
            if _counts_rows(found.values):
                warnings.append(f"{column!r} counts the rows. If it is an id, name it in --ignore-columns.")
            if _SERIAL_DATES[0] <= known.min() < known.max() <= _SERIAL_DATES[1]:
                warnings.append(f"{column!r} may be a spreadsheet's dates. If so, name it in --ignore-columns.")
            feature["fill"] = float(np.median(known.astype(np.float64)))
            cells.append(values)
        features.append(feature)

    reasons = "; ".join(f"{some_of(names)} ({reason})" for reason, names in left_out.items())
    texts = [column for column in columns if column in left_out.get(_FREE_TEXT, ()) and holds_free_text(table, column)]
    if texts and not features:
        raise Refused(
            f"All that {table.name} has to learn from is free text, in {some_of(texts)}. To learn from that, give "
            f"--text-column {shlex.quote(','.join(texts))}."
        )
    if not features:
        raise Refused(
            f"{table.name} has no column to learn from{': ' if reasons else ''}{reasons}. "
            "Add columns of numbers or categories, or name some in --categorical-columns."
        )
    inputs, gap_notes = encode(features, cells, len(rows))
    left_out_notes = [f"Left out: {reasons}."] if reasons else []
    if texts:
        left_out_notes.append(f"To learn from the text instead, give --text-column {shlex.quote(','.join(texts))}.")
    notes = [*_describe(features), *left_out_notes, *reader.notes, *notes, *gap_notes]
    return Encoded(inputs, features, notes, warnings)


def encode(features: Sequence[Feature], cells: Sequence[Cells], rows: int) -> tuple[NDArray[np.float32], list[str]]:
    widths = [len(feature["categories"]) if "categories" in feature else 1 for feature in features]
    limits.check_input_bytes(
        4 * rows * sum(widths),
        f"A table of {rows:,} rows and {sum(widths):,} features",
        "Use fewer rows, or name columns with many categories in --ignore-columns.",
    )
    inputs = np.zeros((rows, sum(widths)), np.float32)
    notes, filled, unseen = [], [], []
    for feature, found, start in zip(features, cells, np.cumsum([0, *widths]), strict=False):
        if isinstance(found, Words):
            index_of = {word_key(text): index for index, text in enumerate(feature["categories"])}
            index_of |= {text: index for index, text in enumerate(feature["categories"])}
            indices = np.array([index_of.get(text, index_of.get(word_key(text), -1)) for text in found.texts])
            known = indices[found.codes] >= 0
            inputs[known, start + indices[found.codes][known]] = 1
            new = np.unique(found.codes[~known])
            unseen += [f"{found.texts[code]!r} in {feature['column']}" for code in new]
            notes += found.notes
        else:
            gaps = np.isnan(found)
            inputs[:, start] = np.where(gaps, feature["fill"], found)
            if gaps.any():
                filled.append(f"{gaps.sum():,} in {feature['column']}")
    if filled:
        notes.append(f"Gaps filled with the training median: {some_of(filled)}.")
    if unseen:
        notes.append(f"Categories not met in training count as none of the known ones: {some_of(unseen)}.")
    return inputs, notes


def as_float32(values: NDArray[np.float64], column: str, notes: list[str]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    if (infinite := np.isinf(narrow)).any():
        notes.append(f"{column!r} has {counted(int(infinite.sum()), 'infinite value')}, read as gaps.")
        narrow[infinite] = np.nan
    return narrow


def stray_refusal(table: Table, column: str, row: int, remedy: str) -> Refused:
    cell = str(table.columns[column][int(row)].as_py())[:60]
    return Refused(f"Column {column!r} holds numbers, but {table.place(int(row))} has {cell!r}. {remedy}")


def understand(table: Table, column: str, reader: NumberReader, rows: NDArray[np.intp]) -> Numbers | Words | str:
    """The column as numbers or as categories, or why it is neither."""
    cells = table.columns[column]
    if _NO_NAME.fullmatch(column):
        return "no name"
    if pa.types.is_null(cells.type):
        return NO_VALUES
    if pa.types.is_temporal(cells.type):
        return "dates or times"
    if not (is_numeric(cells.type) or is_text(cells.type) or pa.types.is_boolean(cells.type)):
        return "neither numbers nor words"

    is_id = is_id_name(column)
    if not is_id and not _has_leading_zeros(cells):
        numbers = reader.read(column)
        strays = np.intersect1d(numbers.strays, rows)
        if not len(strays):
            return "ids" if _COUNTER_NAME.search(column) and _counts_rows(numbers.values) else numbers
        values = numbers.values[~np.isnan(numbers.values)]
        # A few numbers that repeat, with a word among them, are a scale such as 0, 1, 2, 3+.
        if len(values) >= 4 * len(strays) and len(np.unique(values)) > min(10, len(values) / 2):
            remedy = "Correct or empty the cell, or name the column in --categorical-columns or --ignore-columns."
            raise stray_refusal(table, column, strays[0], remedy)

    words = read_words(table, column)
    counts = np.bincount(words.codes[rows], minlength=len(words.texts))
    used = {text: count for text, count in zip(words.texts, counts, strict=True) if count and text}
    said = [text for text in used if text.lower() not in GAP_WORDS][:1000]
    mostly_distinct = len(used) > sum(used.values()) / 2
    if not used:
        return NO_VALUES
    if np.count_nonzero(counts) == 1:
        return ONE_VALUE
    if is_id and (mostly_distinct or len(used) > _FEW_VALUES):
        return "ids"
    if sum(bool(_DATE_OR_TIME.fullmatch(text)) for text in said) > 0.8 * len(said):
        return "dates or times"
    if mostly_distinct and len(said) > _FEW_VALUES and _are_smiles(said):
        return "SMILES, it seems: name the column smiles to learn from the molecules"
    if (mostly_distinct and len(used) > _FEW_VALUES) or len(used) == len(rows):
        return _FREE_TEXT
    if len(used) >= limits.MAX_CATEGORIES:
        return f"{limits.MAX_CATEGORIES:,} or more different values"
    return words


def _are_smiles(texts: Sequence[str]) -> bool:
    """Codes such as C12 have neither branches nor double bonds."""
    alike = [text for text in texts if SMILES_LIKE.fullmatch(text)]
    return len(alike) > 0.8 * len(texts) and any("(" in text or "=" in text for text in alike)


def _has_leading_zeros(cells: pa.ChunkedArray) -> bool:
    """Postcodes and the like: digits, but not amounts."""
    if not is_text(cells.type):
        return False
    return bool(pc.any(pc.match_substring_regex(cells.cast(pa.string()), r"^0\d{2,}$")).as_py())


def _counts_rows(values: NDArray[np.float64]) -> bool:
    with np.errstate(invalid="ignore"):
        return len(values) >= 10 and bool((np.diff(values) == 1).all())


def _describe(features: Sequence[Feature]) -> list[str]:
    in_file_order = sorted(features, key=lambda feature: feature["position"])
    numbers = [feature["column"] for feature in in_file_order if "fill" in feature]
    categories = [
        f"{feature['column']} ({len(feature['categories']):,})" for feature in in_file_order if "categories" in feature
    ]
    kinds = (("Numbers", numbers), ("Categories", categories))
    return [f"{kind}: {some_of(names, 12)}." for kind, names in kinds if names]
