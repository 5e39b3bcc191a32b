"""From pictures and their masks to rows. Each keeps its own size, in an array that is as large as the largest."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedley.core.data_settings import NONE, DataSettings, names_in
from fedley.core.errors import Refused, some_of
from fedley.core.text import counted
from fedley.data.array_keys import SampleArrays
from fedley.data.arrays import as_inputs, as_numbers, as_pictures, holds_pictures, length
from fedley.data.identifiers import FEWEST_PERSONS, FILE_NAME, REPEATED
from fedley.data.inputs import require_kind, with_array
from fedley.data.labels import from_values
from fedley.data.masks import Pair
from fedley.data.partitions import Partition, Splits, choose
from fedley.data.picture_groups import grouped_by_file_name
from fedley.data.pictures import Decoded, Picture, decode_pictures, open_mask, resize_arrays
from fedley.data.questions import Question, flag, require_answers
from fedley.data.rows import Rows
from fedley.data.schema import Schema
from fedley.targets import Segmentation
from fedley.targets.segmentation import OUTSIDE, UNLABELLED, foreground, pixel_counts

#: The side of a crop, unless the setting `image_size` has whole pictures train.
CROP = 64
#: A colour's value is this plus its three bytes. A grey's is its level.
_COLOURS = 1 << 24
#: A mask with more values than this was smoothed, or saved with loss.
_MOST_VALUES = 64
#: How far JPEG moves a level from black or white, and the most greys that are sure to be classes.
_NOISE, _FEW_GREYS = 48, 4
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
    rows = _rows(name, chosen, [len(each.content) for each in chosen.partitions], decoded, masks, settings)
    if settings.group_column == NONE or rows.is_test.any():
        return rows
    return _grouped(rows, [pairs[at] for at in rows.places], settings.group_column)


def array_mask_rows(name: str, chosen: Splits[SampleArrays], settings: DataSettings) -> Rows:
    parts, side = [partition.content for partition in chosen.partitions], settings.image_size
    counts = [length(part.x, part.x_name) for part in parts]
    for part, count in zip(parts, counts, strict=True):
        if count != length(part.y, part.y_name):
            raise Refused(f"{part.x_name} has {counted(count, 'picture')}, and {part.y_name} needs a mask for each.")
    if holds_pictures(parts[0].x):
        decoded = decode_pictures([one for x in parts for one in as_pictures(x.x, x.x_name)], side, whole=not side)
    else:
        arrays = [as_inputs(as_numbers(part.x, part.x_name), part.x_name, "image") for part in parts]
        sizes = [size for each in arrays for size in [each.shape[2:]] * len(each)]
        arrays = [resize_arrays(x, side).inputs if side and x.shape[2:] != (side, side) else x for x in arrays]
        if len({each.shape[1:] for each in arrays}) > 1:
            raise Refused("The arrays of pictures differ in shape. Give them one, or save them as files.")
        decoded = Decoded(np.concatenate(arrays), np.arange(len(sizes)), [], sizes=sizes)
    given = [(mask, f"{part.y_name}[{at}]") for part in parts for at, mask in enumerate(part.y)]
    masks = [Picture(what, partial(_as_image, mask, what)) for mask, what in given]
    return _rows(name, chosen, counts, decoded, masks, settings)


def _as_image(mask: Any, name: str) -> Image.Image:
    if isinstance(mask, Image.Image):
        return mask
    values = np.atleast_2d(as_numbers(mask, name).squeeze())
    if values.ndim > 2 or (values % 1).any() or values.max() >= _COLOURS:
        raise Refused(f"{name} should hold a whole number for each pixel, its class, as height × width.")
    return Image.fromarray(values.astype(np.int32))


def _grouped(rows: Rows, pairs: Sequence[Pair], asked: str | None) -> Rows:
    """Folders name no classes here, so many of them are patients or videos. A few could be anything."""
    folders: list[str] = []
    for depth in range(1, 1 + max(len(pair.within) for pair in pairs)):
        own = ["/".join(pair.within[:depth]) for pair in pairs]
        if len({*folders} - {""}) < FEWEST_PERSONS and 1 < len({*own} - {""}) <= (1 - REPEATED) * len(own):
            folders = own
    paths, names = [str(pair.picture.path) for pair in pairs], sorted({*folders} - {""})
    if len(names) < FEWEST_PERSONS:
        by_name = grouped_by_file_name(replace(rows, labels=foreground(rows.labels)), paths, asked)
        if by_name.groups or not names:
            return replace(by_name, labels=rows.labels)
        remedy = f"If each is one person's, give --group-column {FILE_NAME}. If not, give --group-column none"
        remedy += "." if rows.sites else ", or --sites true."
        require_answers([Question("The pictures lie in a few folders", remedy, names)] * (asked is None))
    groups = from_values([folder or path for folder, path in zip(folders, paths, strict=True)])
    return replace(rows, groups=groups, group_column=FILE_NAME).noting(
        f"Groups: the pictures in each of {len(names):,} folders, such as {names[0]}, stay together. They look like "
        "one person's; --group-column none turns this off."
    )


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
        return np.array(np.asarray(image).round(), np.int32)
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    red, green, blue = np.asarray(shown, np.int32).transpose(2, 0, 1)[:3]
    if max(abs(red - green).max(), abs(blue - green).max()) < _NOISE and _is_blurred(green, image.format == "JPEG"):
        return np.where(green > 127, 255, 0).astype(np.int32)
    if image.format == "JPEG":
        raise Refused(f"The mask {mask.name} is not black and white, so JPEG has blurred its classes. Save it as PNG.")
    return np.asarray(np.where((red == green) & (green == blue), red, _COLOURS | red << 16 | green << 8 | blue))


def _is_blurred(grey: NDArray[np.int32], is_jpeg: bool) -> bool:
    """Whether a mask is black and white but for edges and JPEG's ripples. A grey that fills areas is a class."""
    present = np.bincount(grey.ravel(), minlength=256) > 0
    ripples = is_jpeg or present[-_NOISE:].sum() > _FEW_GREYS
    if not (ripples or (present.sum() > _FEW_GREYS and present[255] and present[_NOISE:-_NOISE].any())):
        return False
    margin = _NOISE if ripples else 1
    between, corner = (grey >= margin) & (grey < 256 - margin), grey[1:, 1:]
    flat = between[1:, 1:] & (abs(corner - grey[:-1, 1:]) + abs(corner - grey[1:, :-1]) <= margin // 6)
    return bool(2 * flat.sum() <= between.sum() and ((grey < _NOISE) | (grey >= 256 - _NOISE)).mean() > 0.8)


def _coded(values: NDArray[np.int32], name: str, side: int | None) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """A mask's different values, and each pixel's index into them."""
    if len(own := np.unique(values)) > _MOST_VALUES:
        raise Refused(
            f"The mask {name} has {len(own):,} different values, as if it had been smoothed or had one for each "
            "object. Save masks as PNG, with one value or colour for each class."
        )
    codes = own.searchsorted(values).astype(np.uint8)
    return own, np.asarray(Image.fromarray(codes).resize((side, side), Image.Resampling.NEAREST)) if side else codes


def _rows(
    name: str,
    chosen: Splits[Any],
    counts: Sequence[int],
    decoded: Decoded,
    masks: Sequence[Picture],
    settings: DataSettings,
) -> Rows:
    """`counts` are the sizes of the partitions."""
    require_kind(name, settings.inputs, "image")
    if settings.target not in ("auto", Segmentation.name):
        raise Refused(
            f"{name} has a mask for each picture, so its target is segmentation. Leave out --target, or the masks."
        )
    places, schema = np.arange(len(masks)), Schema(inputs="image", target=Segmentation.name)
    is_test, notes = places >= sum(counts[: len(chosen.train)]), (*chosen.notes, *decoded.notes)
    rows = Rows(name, schema, places, Segmentation(()), places, is_test, places, notes)
    rows = replace(rows, sites=chosen.sites(counts), apart=True, shared_test=chosen.shares_test).only(decoded.kept)
    target, labels = _labels([masks[at] for at in decoded.kept], decoded, settings)
    inputs, side = decoded.inputs, settings.image_size or CROP
    rows = with_array(replace(rows, labels=labels, target=target), inputs, "image", divisor=decoded.divisor)
    pictures = bool(decoded.divisor) or inputs.dtype == np.uint8  # other arrays may be on any scale
    schema = rows.schema.but(shape=(inputs.shape[1], side, side), pictures=pictures, resized=bool(settings.image_size))
    return replace(rows, schema=schema)


def _labels(
    masks: Sequence[Picture], decoded: Decoded, settings: DataSettings
) -> tuple[Segmentation, NDArray[np.uint8]]:
    found = []
    for mask, size in zip(masks, decoded.sizes, strict=True):
        if (pixels := _mask_values(mask)).shape != size:
            raise Refused(
                f"{mask.name} has {pixels.shape[0]}×{pixels.shape[1]} pixels, and its picture has "
                f"{size[0]}×{size[1]}. Save both at one size, and turned the same way."
            )
        found.append(_coded(pixels, mask.name, settings.image_size))
    values = np.unique(np.concatenate([own for own, _ in found]))
    names = [f"#{value - _COLOURS:06x}" if value >= _COLOURS else str(value) for value in values.tolist()]
    outputs, classes = _classes(names, settings)
    labels = np.full((len(found), *decoded.inputs.shape[2:]), OUTSIDE, np.uint8)
    for label, (own, codes) in zip(labels, found, strict=True):
        label[: len(codes), : codes.shape[1]] = classes[values.searchsorted(own)][codes]
    if len(outputs) > 1 and not settings.positive:
        _check_background(outputs, pixel_counts(labels).sum(axis=0))
    return Segmentation(outputs), labels


def _check_background(names: Sequence[str], counts: NDArray[np.int64]) -> None:
    """The lowest value is no background in trimaps of 1, 2 and 3, or where objects are black on white."""
    is_black_on_white = len(names) == 2 and 0 < 3 * counts[0] < counts[1]
    if is_black_on_white or (names[0] != "0" and counts.argmax()):
        finding = "The masks' lowest value would be the background, but another covers more"
        remedy = "Name the objects' values in --positive, or save the background as 0."
        remedy += " If no class is background, give --missing 0." * (names[0] != "0")
        require_answers([Question(finding, remedy, [names[0], names[int(counts.argmax())]])])


def _classes(names: Sequence[str], settings: DataSettings) -> tuple[tuple[str, ...], NDArray[np.uint8]]:
    """The classes' names, and the class of each of the masks' values."""
    missing, positive = ([*map(str.lower, names_in(each))] for each in (settings.missing, settings.positive))
    known = [name for name in names if name not in missing and not name.startswith("-")]
    if positive:
        return ("no", "yes"), np.array([name in positive if name in known else UNLABELLED for name in names], np.uint8)
    # Where 0 marks pixels with no label, the background is empty, so that every class is scored.
    check_classes(outputs := ["0"] * ("0" in missing) + known)
    return tuple(outputs), np.array([outputs.index(name) if name in known else UNLABELLED for name in names], np.uint8)


def check_classes(names: Sequence[str]) -> None:
    for void in (name for name in _VOIDS if name in names and (name != "255" or "1" in names)):
        remedy = f"If it marks pixels with no label, give {flag('missing', void)}. "
        remedy += "If some masks mark by 255 what others mark by 1, give --positive 1,255. " * (void == "255")
        finding = f"Beside their other values the masks have {void}, which is seldom a class of its own"
        require_answers([Question(finding, f"{remedy}Otherwise give that class another value.")])
    if len(names) > UNLABELLED:
        raise Refused(f"The masks have {len(names):,} values; the limit is {UNLABELLED}. Give each class one value.")
