"""New data, turned into inputs like those that a run trained on."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused, some_of
from fedley.core.files import check_format
from fedley.data.array_files import read_npy, read_npz
from fedley.data.array_keys import key_to_predict_on
from fedley.data.arrays import as_inputs, as_numbers, as_pictures, holds_pictures
from fedley.data.assembly import ENCODING_FORMAT, describe_shape
from fedley.data.backbones.dataset import features_for_run
from fedley.data.dataset import Unlabelled, row_numbers
from fedley.data.inputs import kind_in_run
from fedley.data.leaf import leaf_portions
from fedley.data.load import load_dataset
from fedley.data.members import left_out_notes, opened
from fedley.data.memory import is_table, is_torch_dataset, samples_of
from fedley.data.named import NAMED_DATASETS
from fedley.data.official import read_official
from fedley.data.portions import choose, to_predict_on
from fedley.data.sources import Source, classify, locate, locate_path

# New inputs this many times larger or smaller than the run's are likely in other units.
_SCALE_FACTOR = 10


def read_unlabelled(source: str | Path | object, encoding: dict[str, Any]) -> Unlabelled:
    """Read new data with a run's own preprocessing, which `encoding` (from its `Dataset`) describes."""
    check_format(encoding.get("format"), ENCODING_FORMAT, Path("The run's description of its inputs"))
    if "smiles_column" in encoding:
        from fedley.data.unlabelled_molecules import read_molecules

        return read_molecules(source, encoding)
    if "text" in encoding:
        from fedley.data.unlabelled_texts import read_new_texts

        return read_new_texts(source, encoding)
    if isinstance(source, os.PathLike):
        found = _from_files(locate_path(Path(source)), encoding)
    elif not isinstance(source, str):
        found = _from_memory(source, encoding)
    elif source in NAMED_DATASETS:
        found = _from_test_split(source, encoding)
    else:
        found = _from_files(locate(source), encoding)
    inputs = features_for_run(found.inputs, encoding) if "backbone" in encoding else found.inputs
    return Unlabelled(inputs, found.names, (*found.notes, *_scale_notes(found.inputs, encoding)))


def _from_test_split(name: str, encoding: dict[str, Any]) -> Unlabelled:
    dataset = load_dataset(DataSettings(data=name))
    rows, which = np.arange(len(dataset.test)), ""
    if (kept := encoding.get("classes")) and set(kept) <= set(dataset.classes):
        rows, which = rows[np.isin(dataset.classes, kept)[dataset.test.labels]], f", in the run's {len(kept):,} classes"
    found = _from_array(dataset.test.inputs[rows], name, encoding)
    notes = (f"Using the test split of {name}{which}.", *found.notes)
    return Unlabelled(found.inputs, tuple(map(str, rows + 1)), notes)


def _from_files(source: Source, encoding: dict[str, Any]) -> Unlabelled:
    with opened(source.root, source.files) as members:
        if official := read_official(members):
            images = np.concatenate([images for images, _ in official.test or official.train])
            return _from_array(images, source.name, encoding)
        kind, chosen = classify(source.name, members)
        if kind == "table":
            from fedley.data.tables.unlabelled import unlabelled_from_files

            return unlabelled_from_files(chosen, encoding)
        if kind == "pictures":
            from fedley.data.pictures import Picture, decode_for_run

            pictures = [Picture(str(member.path), member.read) for member in chosen]
            found = decode_for_run(pictures, [picture.name for picture in pictures], encoding)
            return replace(found, notes=(*found.notes, *left_out_notes(members, chosen)))
        if kind == "leaf":
            users = choose(leaf_portions(chosen, sites=False))
            used = users.test or users.train
            parts = [_from_array(each.content.x, each.content.x_name, encoding).inputs for each in used]
            notes = [f"Using {some_of(dict.fromkeys(each.name for each in used))}, user by user."]
            return Unlabelled(np.concatenate(parts), row_numbers(sum(map(len, parts))), tuple(notes))
        chosen, notes = to_predict_on(chosen)
        if len(chosen) > 1:
            raise Refused(
                f"{source.name} holds several array files ({some_of(each.path for each in chosen)}). Give one."
            )
        if chosen[0].suffix == ".npy":
            with chosen[0].open() as file:
                return _from_array(read_npy(file, source.name), source.name, encoding)
        found = _from_memory(read_npz(chosen[0]), encoding)
        return replace(found, notes=(*notes, *found.notes))


def _from_memory(given: Any, encoding: dict[str, Any]) -> Unlabelled:
    if isinstance(given, Mapping):
        arrays = {str(key).lower(): given[key] for key in given}
        key, notes = key_to_predict_on(arrays)
        found = _from_memory(arrays[key], encoding)
        return replace(found, notes=(*notes, *found.notes))
    if is_table(given):
        from fedley.data.tables.unlabelled import unlabelled_from_frame

        return unlabelled_from_frame(given, encoding)
    if is_torch_dataset(given):
        given = [sample[0] if isinstance(sample, tuple | list) else sample for sample in samples_of(given)]
    elif holds_pictures([given]):
        given = [given]
    if holds_pictures(given):
        from fedley.data.pictures import decode_for_run

        return decode_for_run(as_pictures(given, "x"), row_numbers(len(given)), encoding)
    return _from_array(given, "x", encoding)


def _from_array(samples: Any, what: str, encoding: dict[str, Any]) -> Unlabelled:
    shape, notes = tuple(encoding["shape"]), []
    array, kind = as_numbers(samples, what), kind_in_run(encoding)
    inputs = as_inputs(array, what, kind, shape)
    if "features" in encoding:
        from fedley.data.tables.unlabelled import unlabelled_from_matrix

        return unlabelled_from_matrix(inputs, encoding)
    if inputs.shape[1:] != shape:
        if encoding.get("pictures") and inputs.ndim == 4 and inputs.dtype == np.uint8:
            from fedley.data.pictures import resize_arrays

            resized = resize_arrays(inputs, shape=shape)
            inputs, notes = resized.inputs, resized.notes
        elif inputs.shape[1:] == (math.prod(shape),) and len(shape) == 3 and shape[0] == 1:  # grey images, a row each
            inputs = inputs.reshape(-1, *shape)
        else:
            raise Refused(
                f"The run takes {describe_shape(shape)}, but {what} holds "
                f"{describe_shape(inputs.shape[1:])}. Give data like the run's, one sample a row."
            )
    return Unlabelled(inputs, row_numbers(len(inputs)), tuple(notes))


def _scale_notes(inputs: NDArray[Any], encoding: dict[str, Any]) -> list[str]:
    if len(encoding["shape"]) == 1:
        return []
    low, high = encoding["range"]
    new_low, new_high = inputs.min().item(), inputs.max().item()
    trained, new = max(abs(low), abs(high)), max(abs(new_low), abs(new_high))
    if new <= trained * _SCALE_FACTOR and trained <= new * _SCALE_FACTOR:
        return []
    return [
        f"These values run from {new_low:g} to {new_high:g}, but the run's ran from {low:g} to {high:g}. "
        "Scale them alike, or the predictions will be poor."
    ]
