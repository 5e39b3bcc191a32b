"""From arrays and lists to rows. Their labels become a table, so that one reader parses all labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedley.core.data_settings import DataSettings, names_in
from fedley.core.errors import Refused, some_of
from fedley.core.text import counted
from fedley.data import limits
from fedley.data.array_keys import SampleArrays
from fedley.data.arrays import as_array, as_inputs, as_numbers, as_pictures, holds_pictures, label_names, length
from fedley.data.chat import asked
from fedley.data.evidence import MOST_COLUMNS, sample_of, standardised
from fedley.data.inputs import (
    describe_shape,
    read_as,
    require_kind,
    with_array,
    with_conversations,
    with_pictures,
    with_texts,
)
from fedley.data.mismatches import label_questions_of
from fedley.data.partitions import Splits
from fedley.data.questions import require_answers
from fedley.data.rows import Rows
from fedley.data.schema import Schema
from fedley.data.tables.cells import Cells
from fedley.data.tables.conversations import read_conversations
from fedley.data.tables.label_columns import Labels
from fedley.data.tables.table import Table
from fedley.data.text.lists import as_texts, holds_texts
from fedley.targets import Generation


def array_rows(name: str, chosen: Splits[SampleArrays], settings: DataSettings) -> Rows:
    parts = [partition.content for partition in chosen.partitions]
    if _holds_masks(parts[0].y):
        from fedley.data.mask_rows import array_mask_rows

        return array_mask_rows(name, chosen, settings)
    table, sizes = label_table(parts, settings.target), [length(part.x, part.x_name) for part in parts]

    if settings.target == Generation.name:
        prompts = [text for part in parts for text in as_texts(part.x, part.x_name)]
        rows = labelled_rows(name, table, chosen, sizes, settings)
        answers = read_conversations(table, [], next(iter(table.columns)))
        said = (asked(prompts[row]) + answers[row] for row in rows.places)
        return with_conversations(replace(rows, schema=rows.schema.but(inputs="text")), said)

    if settings.inputs == "text" or holds_texts(parts[0].x):
        require_kind(name, settings.inputs, "text")
        texts = [text for part in parts for text in as_texts(part.x, part.x_name)]
        rows = labelled_rows(name, table, chosen, sizes, settings)
        return with_texts(rows, [texts[row] for row in rows.places])

    if holds_pictures(parts[0].x):
        require_kind(name, settings.inputs, "image")
        pictures = [one for part in parts for one in as_pictures(part.x, part.x_name)]
        rows = labelled_rows(name, table, chosen, sizes, settings)
        return with_pictures(rows, [pictures[row] for row in rows.places], settings)

    arrays = [as_numbers(part.x, part.x_name) for part in parts]
    reading = read_as(settings, arrays, parts[0].x_name)
    limits.check_input_bytes(sum(array.size for array in arrays), name, "Use fewer or smaller samples.")
    arrays = [as_inputs(array, part.x_name, reading.kind) for array, part in zip(arrays, parts, strict=True)]
    for array, part in zip(arrays, parts, strict=True):
        if array.shape[1:] != arrays[0].shape[1:]:
            raise Refused(
                f"{parts[0].x_name} holds {describe_shape(arrays[0].shape[1:])} but {part.x_name} holds "
                f"{describe_shape(array.shape[1:])}. Give both one shape."
            )
    inputs = np.concatenate(arrays)
    rows = labelled_rows(name, table, chosen, sizes, settings, inputs if reading.kind == "features" else None)
    inputs = inputs if len(rows) == len(inputs) else inputs[rows.places]
    rows = with_array(rows, inputs, reading.kind, could_be=reading.other).noting(*reading.notes)
    return resized(rows, settings.image_size)


def _holds_masks(labels: Any) -> bool:
    if isinstance(labels, list | tuple) and labels:
        return holds_pictures(labels) or len(getattr(labels[0], "shape", ())) > 1
    return len(getattr(labels, "shape", ())) > 2


def resized(rows: Rows, side: int | None) -> Rows:
    """Rows whose inputs are an array, as the setting `image_size` asks."""
    if side is None:
        return rows
    from fedley.data.pictures import resize_arrays

    found = resize_arrays(np.asarray(rows.inputs), side)
    return with_array(rows, found.inputs, "image", pictures=True).noting(*found.notes)


def labelled_rows(
    name: str,
    table: Table,
    chosen: Splits[Any],
    sizes: Sequence[int],
    settings: DataSettings,
    features: NDArray[Any] | None = None,
    has_gaps: bool = True,
) -> Rows:
    """The rows that have a label in `table`, with no inputs yet. `sizes` are those of the chosen partitions."""
    places, files = np.arange(len(table)), np.arange(len(sizes)).repeat(sizes)
    is_test = files >= len(chosen.train)
    sampled, inputs = sample_of(np.flatnonzero(~is_test)), None
    if features is not None:
        inputs = standardised(features[:, :: -(-features.shape[1] // MOST_COLUMNS)][sampled])
    event = settings.event_column and table.require(settings.event_column, "--event-column")
    names = [column for column in table.columns if column != event]
    reader = Labels(
        Cells(table, names_in(settings.missing), verbatim=True),
        names,
        event,
        settings,
        sampled,
        inputs,
        files,
        has_gaps,
    )
    kind = settings.target if settings.target != "auto" else reader.choose() if has_gaps else "multiclass"
    target, labels = reader.read(kind)
    if not (labelled := target.labelled(labels)).any():
        require_answers(reader.questions)
        raise Refused(f"No sample of {table.name} has a label. Check the array.")
    notes = [*chosen.notes, *reader.notes]
    if lacking := np.count_nonzero(~labelled):
        first = table.place(int(labelled.argmin()))
        notes.append(f"Left out {counted(int(lacking), 'sample')} with no label, from {first} on.")
    rows = Rows(name, Schema(inputs="features", target=kind), places, target, labels, is_test, places, tuple(notes))
    rows = replace(rows, sites=chosen.sites(sizes), apart=True, shared_test=chosen.shares_test)
    rows = rows.only(np.flatnonzero(labelled))
    require_answers(reader.questions + label_questions_of(rows, settings))
    return rows


def label_table(parts: Sequence[SampleArrays], target: str) -> Table:
    """The parts' labels end to end. One-hot rows become one column of classes, unless `target` says otherwise."""
    first = parts[0]
    arrays = [_label_values(part.y, part.y_name)[:, _label_order(part, first)] for part in parts]
    for part, values in zip(parts, arrays, strict=True):
        if (count := length(part.x, part.x_name)) != len(values):
            raise Refused(
                f"{part.x_name} has {counted(count, 'sample')} but {part.y_name} has {len(values):,}. "
                "Give a label each."
            )
        if values.shape[1] != arrays[0].shape[1]:
            widths = [counted(each.shape[1], "column") for each in (arrays[0], values)]
            raise Refused(f"{first.y_name} has {widths[0]} but {part.y_name} has {widths[1]}. Give both one form.")
    if len(types := {each.dtype for each in arrays}) > 1 and all(kind.kind in "buif" for kind in types):
        # By way of text, since 0.1 in 32 bits is not 0.1 in 64.
        arrays = [
            (each.astype(str) if each.dtype.kind == "f" else each).astype(np.result_type(*types)) for each in arrays
        ]
    values = np.concatenate(
        [each.astype(object) if len({x.dtype.kind for x in arrays}) > 1 else each for each in arrays]
    )
    names = label_names(first.y) or [*map(str, range(values.shape[1]))]
    if values.shape[1] > 1 and target in ("auto", "multiclass") and _is_one_hot(values):
        values = values.argmax(axis=1)[:, None]
    names = names if values.shape[1] > 1 or label_names(first.y) == names[:1] else ["y"]
    starts = np.cumsum([0, *map(len, arrays)])

    def place(row: int) -> str:
        part = int(starts.searchsorted(row, "right")) - 1
        return f"{parts[part].y_name}[{row - starts[part]}]"

    columns = {name: pa.chunked_array([_column(column)]) for name, column in zip(names, values.T, strict=True)}
    return Table(first.y_name, columns, range(1, len(values) + 1), place)


def _column(values: NDArray[Any]) -> pa.Array:
    if values.dtype.kind in "uif":
        return pa.array(
            values.astype(np.float32) if values.dtype == np.float16 else values.astype(values.dtype.newbyteorder("="))
        )
    texts = (value.decode(errors="replace") if isinstance(value, bytes) else value for value in values.tolist())
    return pa.array(
        [None if not isinstance(x, str) and str(x) in ("None", "nan", "<NA>", "NaT") else str(x) for x in texts],
        pa.string(),
    )


def _is_one_hot(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "buif" and bool(
        ((values == 0) | (values == 1)).all() and (values.sum(axis=1) == 1).all()
    )


def _label_values(given: Any, what: str) -> NDArray[Any]:
    """Sample × column."""
    length(given, what)
    values = as_array(given, what)
    if values.dtype.kind == "U" and isinstance(given, list | tuple):
        values = np.array(given, object)  # NumPy would spell a NaN among words as the word "nan"
    if values.ndim > 2 or not values.size:
        raise Refused(f"{what} has shape {values.shape}. Give one label for each sample, or a row of 1 and 0.")
    return values.reshape(len(values), -1)


def _label_order(part: SampleArrays, first: SampleArrays) -> list[int] | slice:
    """Where labels come as data frames, their columns are matched by name."""
    own, wanted = label_names(part.y), label_names(first.y)
    if not own or not wanted or len(wanted) == 1 or own == wanted:
        return slice(None)
    if sorted(own) != sorted(wanted):
        raise Refused(
            f"{first.y_name} has the columns {some_of(wanted)} but {part.y_name} has {some_of(own)}. Name them alike."
        )
    return [own.index(name) for name in wanted]
