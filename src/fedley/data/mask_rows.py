"""From pictures and their masks to rows. Each keeps its own size, in an array that is as large as the largest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedley.core.data_settings import NONE, DataSettings, names_in
from fedley.core.errors import Refused, some_of
from fedley.data.array_keys import SampleArrays
from fedley.data.arrays import as_inputs, as_numbers
from fedley.data.inputs import require_kind, with_array
from fedley.data.masks import Pair
from fedley.data.partitions import Partition, Splits, choose
from fedley.data.picture_groups import grouped_by_file_name
from fedley.data.pictures import Picture, decode_pictures, open_mask, resize_arrays
from fedley.data.questions import Question, flag, require_answers
from fedley.data.rows import Rows
from fedley.data.schema import Schema
from fedley.targets import Segmentation
from fedley.targets.segmentation import OUTSIDE, UNLABELLED, foreground

#: The side of a crop, unless the setting `image_size` has whole pictures train.
CROP = 64
#: A colour's value is this plus its three bytes. A grey's is its level.
_COLOURS = 1 << 24
#: A mask with more values than this was smoothed, or saved with loss.
_MOST_VALUES = 64
#: What Pascal VOC and its like paint the pixels that have no label.
_VOIDS = ("255", "#e0e0c0")


def folder_mask_rows(name: str, partitions: Sequence[Partition[list[Pair]]], settings: DataSettings) -> Rows:
    chosen = choose(partitions, lambda each: any(pair.mask for pair in each.content))
    pairs = [pair for each in chosen.partitions for pair in each.content]
    if lacking := [pair.picture.path for pair in pairs if pair.mask is None]:
        raise Refused(
            f"These pictures have no mask of their name: {some_of(lacking, 3)}. Give each one, which is all background "
            "if there is nothing to find, or move them away."
        )
    pictures = [Picture(str(pair.picture.path), pair.picture.read) for pair in pairs]
    masks = [Picture(str(pair.mask.path), pair.mask.read) for pair in pairs if pair.mask]
    decoded = decode_pictures(pictures, settings.image_size, whole=not settings.image_size)
    found = []
    for at, size in zip(decoded.kept.tolist(), decoded.sizes, strict=True):
        if (values := _mask_values(masks[at])).shape != size:
            raise Refused(
                f"{masks[at].name} has {values.shape[0]}×{values.shape[1]} pixels, and its picture has "
                f"{size[0]}×{size[1]}. Save both at one size, and turned the same way."
            )
        found.append(_coded(values, masks[at].name, settings.image_size))
    rows = _rows(name, chosen, [len(each.content) for each in chosen.partitions], decoded.kept, settings)
    rows = _with_masks(rows, decoded.inputs, found, settings, divisor=decoded.divisor).noting(*decoded.notes)
    if settings.group_column == NONE:
        return rows
    paths = [pictures[at].name for at in rows.places]
    grouped = grouped_by_file_name(replace(rows, labels=foreground(rows.labels)), paths, settings.group_column)
    return replace(grouped, labels=rows.labels)


def array_mask_rows(name: str, chosen: Splits[SampleArrays], settings: DataSettings) -> Rows:
    pictures, found = [], []
    for part in (partition.content for partition in chosen.partitions):
        inputs, masks = (
            as_inputs(as_numbers(part.x, part.x_name), part.x_name, "image"),
            as_numbers(part.y, part.y_name),
        )
        due = (len(inputs), *inputs.shape[2:])
        if masks.squeeze().shape != np.empty(due, bool).squeeze().shape or (masks % 1).any() or masks.max() >= _COLOURS:
            raise Refused(f"{part.y_name} should hold a whole number for each pixel of {part.x_name}, in shape {due}.")
        pictures.append(resize_arrays(inputs, settings.image_size).inputs if settings.image_size else inputs)
        found += [_coded(mask, part.y_name, settings.image_size) for mask in masks.reshape(due).astype(np.int32)]
    if len({each.shape[1:] for each in pictures}) > 1:
        raise Refused("The arrays of pictures differ in shape. Give them one, or save them as files.")
    rows = _rows(name, chosen, [*map(len, pictures)], np.arange(len(found)), settings)
    return _with_masks(rows, np.concatenate(pictures), found, settings)


def mask_picture(classes: NDArray[np.uint8], names: Sequence[str]) -> NDArray[Any]:
    """A mask with the values that the training masks had, as height × width, or × 3 if they were colours."""
    words = {"no": "0", "yes": "255"}
    values = [words.get(name, name) for name in names]
    if any(value.startswith("#") for value in values):
        colours = [[*bytes.fromhex(value[1:])] if value.startswith("#") else [int(value)] * 3 for value in values]
        return np.array(colours, np.uint8)[classes]
    levels = np.array(values, np.int32)
    return levels.astype(np.result_type(*map(np.min_scalar_type, levels)))[classes]


def _mask_values(mask: Picture) -> NDArray[np.int32]:
    image = open_mask(mask)
    if image.mode.startswith(("I", "F")):
        return np.array(np.rint(image), np.int32)
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    grey = np.asarray(shown.convert("L"))
    is_blurred = image.format == "JPEG" or np.count_nonzero(np.bincount(grey.ravel())) > _MOST_VALUES
    if is_blurred and ((grey < 48) | (grey > 207)).mean() > 0.9:
        return np.where(grey > 127, 255, 0).astype(np.int32)
    red, green, blue = np.asarray(shown, np.int32).transpose(2, 0, 1)[:3]
    return np.asarray(np.where((red == green) & (green == blue), red, _COLOURS | red << 16 | green << 8 | blue))


def _coded(values: NDArray[np.int32], name: str, side: int | None) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """A mask's different values, and each pixel's index into them."""
    if len(own := np.unique(values)) > _MOST_VALUES:
        raise Refused(
            f"A mask in {name} has {len(own):,} different values, as if it had been smoothed or saved as JPEG. Save "
            "masks as PNG, with one value or colour for each class."
        )
    codes = own.searchsorted(values).astype(np.uint8)
    return own, np.asarray(Image.fromarray(codes).resize((side, side), Image.Resampling.NEAREST)) if side else codes


def _rows(name: str, chosen: Splits[Any], sizes: Sequence[int], kept: NDArray[np.intp], settings: DataSettings) -> Rows:
    """The `kept` ones of the partitions' samples, with no inputs or labels yet."""
    require_kind(name, settings.inputs, "image")
    if settings.target not in ("auto", Segmentation.name):
        raise Refused(f"{name} has a mask for each picture, so its target is segmentation. Leave --target out.")
    places, schema = np.arange(sum(sizes)), Schema(inputs="image", target=Segmentation.name)
    is_test = places >= sum(sizes[: len(chosen.train)])
    rows = Rows(name, schema, places, Segmentation(()), places, is_test, places, tuple(chosen.notes))
    return replace(rows, sites=chosen.sites(sizes), apart=True, shared_test=chosen.shares_test).only(kept)


def _with_masks(
    rows: Rows,
    inputs: NDArray[Any],
    masks: Sequence[tuple[NDArray[np.int32], NDArray[np.uint8]]],
    settings: DataSettings,
    divisor: int | None = None,
) -> Rows:
    values = np.unique(np.concatenate([own for own, _ in masks]))
    names = [f"#{value - _COLOURS:06x}" if value >= _COLOURS else str(value) for value in values.tolist()]
    outputs, classes = _classes(names, settings)
    labels = np.full((len(masks), *inputs.shape[2:]), OUTSIDE, np.uint8)
    for label, (own, codes) in zip(labels, masks, strict=True):
        label[: len(codes), : codes.shape[1]] = classes[values.searchsorted(own)][codes]
    rows = with_array(replace(rows, labels=labels, target=Segmentation(outputs)), inputs, "image", divisor=divisor)
    side = settings.image_size or CROP
    schema = rows.schema.but(shape=(inputs.shape[1], side, side), pictures=True, resized=bool(settings.image_size))
    return replace(rows, schema=schema)


def _classes(names: Sequence[str], settings: DataSettings) -> tuple[tuple[str, ...], NDArray[np.uint8]]:
    """The classes' names, and the class of each of the masks' values."""
    missing, positive = ([*map(str.lower, names_in(each))] for each in (settings.missing, settings.positive))
    known = [name for name in names if name not in missing and not name.startswith("-")]
    if positive:
        return ("no", "yes"), np.array([name in positive if name in known else UNLABELLED for name in names], np.uint8)
    check_classes(known)
    return tuple(known), np.array([known.index(name) if name in known else UNLABELLED for name in names], np.uint8)


def check_classes(names: Sequence[str]) -> None:
    for void in (name for name in _VOIDS if name in names and (name != "255" or "1" in names)):
        remedy = f"If it marks pixels with no label, give {flag('missing', void)}. "
        remedy += "If some masks mark by 255 what others mark by 1, give --positive 1,255. " * (void == "255")
        finding = f"Beside their other values the masks have {void}, which is seldom a class of its own"
        require_answers([Question(finding, f"{remedy}Otherwise give that class another value.")])
    if len(names) > UNLABELLED:
        raise Refused(f"The masks have {len(names):,} values; the limit is {UNLABELLED}. Give each class one value.")
