"""Arrays of inputs and labels, from NumPy, torch or lists."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused, some_of
from fedley.core.text import counted
from fedley.data import limits
from fedley.data.array_keys import SampleArrays
from fedley.data.assembly import assemble, describe_shape
from fedley.data.dataset import Dataset
from fedley.data.division import Division, divide
from fedley.data.inputs import InputKind, holds_bytes, read_as, require_kind
from fedley.data.portions import Chosen
from fedley.data.text.lists import as_texts, holds_texts
from fedley.data.text.samples import assemble_texts, with_text
from fedley.data.truth import truth_of_arrays

if TYPE_CHECKING:
    from fedley.data.pictures import Picture

_MOST_COLOUR_CHANNELS = 4


def dataset_from_arrays(name: str, chosen: Chosen[SampleArrays], settings: DataSettings) -> Dataset:
    parts = [portion.content for portion in chosen.portions]
    values = labels_of(parts)
    truth, rows, notes = truth_of_arrays(values, settings.target, label_names(parts[0].y))
    sizes, notes = [*map(len, values.values())], chosen.notes + notes
    sites, trained = chosen.sites(sizes), sum(sizes[: len(chosen.train)])

    def divided(rows: NDArray[np.int64]) -> Division:
        return divide(truth.take(rows), sites and sites.take(rows), rows >= trained, asked=settings.target)

    if settings.inputs == "text" or holds_texts(parts[0].x):
        require_kind(name, settings.inputs, "text")
        texts = [text for part in parts for text in as_texts(part.x, part.x_name)]
        rows = with_text(texts, rows, name, notes)
        return assemble_texts(name, [texts[row] for row in rows], divided(rows), notes, {"text": {}})

    if holds_pictures(parts[0].x):
        from fedley.data.pictures import decode_pictures

        require_kind(name, settings.inputs, "image")
        pictures = [one for part in parts for one in as_pictures(part.x, part.x_name)]
        decoded = decode_pictures([pictures[row] for row in rows], settings.image_size, None, settings.backbone_pixels)
        return assemble(name, decoded.inputs, divided(rows[decoded.kept]), notes + decoded.notes, decoded.encoding)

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
    inputs = inputs if len(rows) == len(inputs) else inputs[rows]
    dataset = assemble_resized(name, inputs, divided(rows), settings.image_size, notes + reading.notes)
    return replace(dataset, encoding=dataset.encoding | {"could_be": reading.other}) if reading.other else dataset


def labels_of(parts: Sequence[SampleArrays]) -> dict[str, NDArray[Any]]:
    """Sample × column by the labels' name, in one type wherever only the types differ."""
    values = {part.y_name: label_values(part.y, part.y_name)[:, _label_order(part, parts[0])] for part in parts}
    for part in parts:
        if (count := _length(part.x, part.x_name)) != len(values[part.y_name]):
            raise Refused(
                f"{part.x_name} has {counted(count, 'sample')} but {part.y_name} has {len(values[part.y_name]):,}. "
                "Give a label each."
            )
    types = {each.dtype for each in values.values()}
    if len(types) == 1 or any(kind.kind not in "buif" for kind in types):
        return values
    # By way of text, since 0.1 in 32 bits is not 0.1 in 64.
    return {
        key: (each.astype(str) if each.dtype.kind == "f" else each).astype(np.result_type(*types))
        for key, each in values.items()
    }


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


def assemble_resized(
    name: str, inputs: NDArray[Any], division: Division, image_size: int | None, notes: Sequence[str] = ()
) -> Dataset:
    if image_size is None:
        return assemble(name, inputs, division, notes)
    from fedley.data.pictures import resize_arrays

    resized = resize_arrays(inputs, image_size)
    return assemble(name, resized.inputs, division, [*notes, *resized.notes], resized.encoding)


def holds_pictures(samples: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return bool(pillow and isinstance(samples, list | tuple) and samples and isinstance(samples[0], pillow.Image))


def as_pictures(samples: Sequence[Any], what: str) -> list["Picture"]:
    from fedley.data.pictures import Picture

    return [Picture(f"{what}[{index}]", partial(samples.__getitem__, index)) for index in range(len(samples))]


def as_numbers(samples: Any, what: str) -> NDArray[Any]:
    _length(samples, what)
    array = _as_array(samples, what)
    if array.dtype.kind == "O":
        array = _as_array(array.tolist(), what)
    if array.dtype.kind not in "buif":
        raise Refused(
            f"{what} must hold real numbers, with no text or None. For categories and gaps, give a table "
            "(a DataFrame or a CSV file) and name its label column."
        )
    if array.ndim > 4 or array.size == 0:
        raise Refused(
            f"{what} has shape {array.shape}. Give (samples, features), (samples, time, channels), or images as "
            "(samples, height, width) with the channels, if any, second or last."
        )
    return array


def as_inputs(array: NDArray[Any], what: str, kind: InputKind, shape: Sequence[int] | None = None) -> NDArray[Any]:
    """Inputs in the form of `Split.inputs`. A run's `shape`, if given, settles where the channels are."""
    if kind == "tokens":
        return _as_tokens(array, what)
    if kind == "image" and array.ndim < 3 and shape is None:
        array = _as_squares(array, what)
    if kind == "sequence" and array.ndim not in (2, 3):
        raise Refused(f"{what} has shape {array.shape}. Give sequences as (samples, time, channels).")
    is_bytes = kind == "image" and array.ndim > 2 and holds_bytes(array)
    limits.check_input_bytes(array.size * (1 if is_bytes else 4), what, "Use fewer or smaller samples.")
    with np.errstate(over="ignore"):
        inputs = array.astype(np.uint8 if is_bytes else np.float32, copy=False)
    if not is_bytes and not (finite := np.isfinite(inputs)).all():
        position = np.unravel_index(np.argmin(finite), finite.shape)
        raise Refused(
            f"{what}[{', '.join(map(str, position))}] is {array[position]}, and inputs must be finite in "
            f"float32 ({finite.size - finite.sum():,} in all are not). Fill or drop them; a table's gaps "
            "are filled for you."
        )
    if kind == "features":
        inputs = inputs.reshape(len(inputs), -1)
    elif kind == "sequence":
        inputs = inputs.reshape(*inputs.shape[:2], -1)
    elif inputs.ndim in (1, 3):
        inputs = inputs[:, None]
    elif inputs.ndim == 4 and inputs.shape[1:] != tuple(shape or ()) and _channels_are_last(inputs.shape):
        inputs = inputs.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(inputs)


def _as_tokens(array: NDArray[Any], what: str) -> NDArray[np.int32]:
    if array.ndim != 2:
        raise Refused(f"{what} has shape {array.shape}. Give token ids as (samples, time), padded to one length.")
    if not (fits := (array >= 0) & (array <= limits.MAX_TOKEN_ID) & (array == np.floor(array))).all():
        row, step = np.argwhere(~fits)[0]
        raise Refused(
            f"{what}[{row}, {step}] is {array[row, step]}, and token ids are whole numbers from 0 to "
            f"{limits.MAX_TOKEN_ID:,}. Number the tokens so, or give --inputs features."
        )
    limits.check_input_bytes(4 * array.size, what, "Use fewer or shorter samples.")
    return np.ascontiguousarray(array, np.int32)


def _as_squares(array: NDArray[Any], what: str) -> NDArray[Any]:
    side = math.isqrt(array[0].size)
    if array.shape[1:] != (side * side,):
        raise Refused(f"{what} has shape {array.shape}, so its rows are no square pictures. Reshape it.")
    return array.reshape(-1, side, side)


def _channels_are_last(shape: tuple[int, ...]) -> bool:
    _, first, middle, last = shape
    if min(first, last) <= _MOST_COLOUR_CHANNELS:
        return last < first
    return first == middle != last


def _length(samples: Any, what: str) -> int:
    shape = getattr(samples, "shape", None)
    count = len(samples) if isinstance(samples, list | tuple | range) else shape[0] if shape else 0
    if not count:
        raise Refused(f"{what} holds no samples. Give an array or a list with an entry for each sample.")
    return int(count)


def _as_array(values: Any, what: str) -> NDArray[Any]:
    if hasattr(values, "detach"):  # torch; NumPy has no bfloat16
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy()
    elif hasattr(values, "toarray"):  # a sparse matrix
        limits.check_input_bytes(math.prod(values.shape) * 4, what, "Use fewer features.")
        values = values.astype(np.float32).toarray()
    elif isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        values = [_as_array(value, what) for value in values]
    try:
        return np.asarray(values)
    except ValueError:
        raise Refused(f"The samples in {what} differ in shape. Resize or pad them to one shape.") from None


def label_values(given: Any, what: str) -> NDArray[Any]:
    """Sample × column."""
    _length(given, what)
    values = _as_array(given, what)
    if values.dtype.kind == "U" and isinstance(given, list | tuple):
        values = np.array(given, object)  # NumPy would spell a NaN among words as the word "nan"
    if values.ndim > 2 or not values.size:
        raise Refused(f"{what} has shape {values.shape}. Give one label for each sample, or a row of 1 and 0.")
    return values.reshape(len(values), -1)


def label_names(given: Any) -> list[str] | None:
    """Those of a data frame's columns."""
    return [*map(str, getattr(given, "column_names", getattr(given, "columns", ())))] or None
