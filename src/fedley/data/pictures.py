"""Pictures of any size and colour mode, decoded into one array: of bytes, or of floats if they are deeper."""

import io
import math
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fedley.core.errors import Refused, some_of
from fedley.core.text import counted
from fedley.data import limits

#: Pictures of one size up to this side are kept as they are; others are resized to at most `_RESIZED_SIDE`.
_KEPT_SIDE = 128
_RESIZED_SIDE = 64
#: Past this many pixels in all, padding may make whole pictures at most so many times larger.
_FREE_PIXELS, _MOST_PADDING = 250_000_000, 10
_GREY_MODES = {"1", "L", "LA", "I", "I;16", "I;16L", "I;16B", "F"}
# Pillow would also open EPS, by running an outside program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_ORIENTATION_TAG, _BITS_TAG, _PLANES_TAG = 0x0112, 0x0102, 0x011C
#: What 16 bits are divided by beside pictures of 8. Under the first, only grey pictures keep their finer steps.
_GREY_DIVISOR, _COLOUR_DIVISOR = 256, 257


@dataclass(frozen=True)
class Picture:
    name: str
    #: Gives a picture file's bytes, or a picture in memory.
    read: Callable[[], bytes | Image.Image]


@dataclass(frozen=True)
class Decoded:
    inputs: NDArray[Any]
    #: The positions of the pictures that could be read.
    kept: NDArray[np.intp]
    notes: list[str]
    #: What pixels of more than 8 bits were divided by, if the inputs are floats.
    divisor: int | None = None
    #: The height and width that each of them has in its file.
    sizes: Sequence[tuple[int, int]] = ()


def decode_pictures(
    pictures: Sequence[Picture],
    side: int | None = None,
    shape: Sequence[int] | None = None,
    useful_side: int | None = None,
    divisor: int | None = None,
    whole: bool = False,
) -> Decoded:
    """Decode to a run's `shape` and `divisor`, or else to a shape that suits the pictures and the wanted `side`.

    Large pictures are shrunk no further than to `useful_side`, the detail that a backbone can use. With `whole`
    none is resized, and the smaller ones are padded by mirroring, which leaves their mean much as it is.
    """
    failures: dict[int, str] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow warns of odd metadata, and of sizes that are checked here
        forms = set[tuple[int, int, int]]()
        sides, depths, sizes = [], Counter[str](), dict[int, tuple[int, int]]()
        for index, picture in enumerate(pictures):
            with _noting_failure(failures, index):
                image = _open(picture)
                forms.add((1 if image.mode in _GREY_MODES else 3, image.height, image.width))
                depths[_depth(image)] += 1
                sides.append(math.sqrt(image.height * image.width))
                # PNG's own getexif would decode the whole picture. A TIFF's size is that after turning.
                is_turned = image.format != "TIFF" and Image.Image.getexif(image).get(_ORIENTATION_TAG) in (5, 6, 7, 8)
                sizes[index] = image.size if is_turned else (image.height, image.width)
        _check_readable(pictures, failures)
        deep = depths["deep"] + depths["deep colour"]
        if shape is None and deep:
            # Beside pictures of 8 bits, white must be the same number in both.
            divisor = 1 if not depths["bytes"] else _COLOUR_DIVISOR if depths["deep colour"] else _GREY_DIVISOR
        shape = shape or _suitable_shape(forms, statistics.median(sides), side, useful_side or 0)
        if whole:
            shape = (shape[0], *_largest(pictures, sizes))
        limits.check_input_bytes(
            len(pictures) * math.prod(shape) * (4 if divisor else 1),
            counted(len(pictures), "picture"),
            "Lower --image-size.",
        )
        inputs = np.empty((len(pictures), *shape), np.float32 if divisor else np.uint8)
        kept: list[int] = []
        for index, picture in enumerate(pictures):
            if index not in failures:
                with _noting_failure(failures, index):
                    pixels = _pixels(picture, (shape[0], *sizes[index]) if whole else shape, divisor)
                    room = [(0, due - own) for due, own in zip(shape, pixels.shape, strict=True)]
                    inputs[len(kept)] = np.pad(pixels, room, "symmetric") if whole else pixels
                    kept.append(index)
    _check_readable(pictures, failures)
    notes = []
    if not whole and any(form[1:] != tuple(shape[1:]) for form in forms):
        given = some_of(sorted({f"{height}×{width}" for _, height, width in forms}), 3)
        notes.append(f"Pictures of {given} pixels are resized to {shape[1]}×{shape[2]}.")
    if divisor and deep:
        scale = "their values" if divisor == 1 else "their detail, on the others' scale of 0 to 255"
        notes.append(f"Pictures of more than 8 bits ({deep:,}) keep {scale}.")
    if failures:
        notes.append(f"Left out {counted(len(failures), 'unreadable picture')}: {_named(pictures, failures)}.")
    return Decoded(inputs[: len(kept)], np.array(kept, np.intp), notes, divisor, [sizes[index] for index in kept])


def _largest(pictures: Sequence[Picture], sizes: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """The height and width that hold every picture, unless nearly all of that memory would be padding."""
    height, width = map(max, zip(*sizes.values(), strict=True))
    if len(sizes) * height * width > max(_FREE_PIXELS, _MOST_PADDING * sum(map(math.prod, sizes.values()))):
        raise Refused(
            f"Every picture would be held at {height}×{width} pixels, since a few are far larger than most, such as "
            f"{pictures[max(sizes, key=lambda at: max(sizes[at]))].name}. Cut those into tiles, or give --image-size."
        )
    return height, width


def resize_arrays(inputs: NDArray[Any], side: int | None = None, shape: Sequence[int] | None = None) -> Decoded:
    """Treat (samples, channels, height, width) bytes as pictures."""
    if inputs.dtype != np.uint8 or inputs.ndim != 4 or inputs.shape[1] not in (1, 3):
        raise Refused("Only pictures of bytes with 1 or 3 channels can be resized. Resize the arrays yourself.")

    def as_image(index: int) -> Image.Image:
        return Image.fromarray(inputs[index, 0] if inputs.shape[1] == 1 else inputs[index].transpose(1, 2, 0))

    pictures = [Picture(f"image {index}", partial(as_image, index)) for index in range(len(inputs))]
    return decode_pictures(pictures, side, shape)


def open_mask(mask: Picture) -> Image.Image:
    """A mask, decoded as it is saved and turned as it is shown."""
    failures: dict[int, str] = {}
    with warnings.catch_warnings(action="ignore"), _noting_failure(failures, 0):
        if (image := _open(mask)).format == "TIFF" and getattr(image, "n_frames", 1) > 1:
            raise Refused(f"The mask {mask.name} has several pages. Save each slice of a volume as a file of its own.")
        ImageOps.exif_transpose(image, in_place=True)
        return image
    raise Refused(f"Cannot read the mask {mask.name} ({failures[0]}). Save it again as PNG.")


def grey_levels(picture: Picture) -> NDArray[Any]:
    """The picture in one channel at its own size, or a single pixel if it cannot be read."""
    with warnings.catch_warnings(action="ignore"), _noting_failure({}, 0):
        image = _open(picture)
        return np.asarray(image if len(image.getbands()) == 1 and image.mode != "1" else image.convert("L"))
    return np.zeros((1, 1))


@contextmanager
def _noting_failure(failures: dict[int, str], index: int) -> Iterator[None]:
    try:
        yield
    except (Refused, MemoryError):
        raise
    except UnidentifiedImageError:
        failures[index] = "not a picture"
    except Exception as error:  # each decoder has errors of its own
        failures[index] = getattr(error, "strerror", None) or str(error)


def _check_readable(pictures: Sequence[Picture], failures: dict[int, str]) -> None:
    # Large collections nearly always hold a broken file or two. Many mean that something else is wrong.
    if len(failures) == len(pictures) or len(failures) > max(1, len(pictures) // 10):
        raise Refused(
            f"Cannot read {len(failures):,} of {counted(len(pictures), 'picture')}: "
            f"{_named(pictures, failures)}. Remove them, or save them again as PNG or JPEG."
        )


def _named(pictures: Sequence[Picture], failures: dict[int, str]) -> str:
    return some_of((f"{pictures[index].name} ({why})" for index, why in sorted(failures.items())), 3)


def _open(picture: Picture) -> Image.Image:
    content = picture.read()
    if isinstance(content, Image.Image):
        return content.copy()  # decoding changes a picture in place
    if not isinstance(content, bytes):
        raise UnidentifiedImageError
    Image.init()
    try:
        image = Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])
        if image.width * image.height <= limits.MAX_IMAGE_PIXELS:
            return image
    except Image.DecompressionBombError:
        pass
    raise Refused(f"{picture.name} has more than {limits.MAX_IMAGE_PIXELS:,} pixels, the limit. Shrink it.")


def _depth(image: Image.Image) -> str:
    if image.mode.startswith(("I", "F")):
        return "deep"
    if image.format == "TIFF" and image.mode.startswith("RGB"):
        return "deep colour" if np.max(image.getexif().get(_BITS_TAG, 8)) > 8 else "bytes"
    is_deep = image.format == "PNG" and any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))
    return "deep colour" if is_deep else "bytes"


def _suitable_shape(
    forms: set[tuple[int, int, int]], typical_side: float, side: int | None, useful_side: int
) -> Sequence[int]:
    channels = max(form[0] for form in forms)
    sizes = {form[1:] for form in forms}
    if side is None and len(sizes) == 1 and max(size := sizes.pop()) <= max(_KEPT_SIDE, useful_side):
        return (channels, *size)
    side = side or min(max(_RESIZED_SIDE, useful_side), round(typical_side))
    return (channels, side, side)


def _deep_colours(image: Image.Image, content: Any, shape: Sequence[int]) -> NDArray[np.float32]:
    """Pillow would cut these to 8 bits."""
    import imagecodecs

    values = np.asarray(imagecodecs.png_decode(content) if image.format == "PNG" else imagecodecs.tiff_decode(content))
    is_planar = image.format == "TIFF" and image.getexif().get(_PLANES_TAG) == 2
    bands = (values if is_planar else values.transpose(2, 0, 1)).astype(np.float32)
    if image.has_transparency_data and len(bands) in (2, 4):
        bands = 65535 + (bands[:-1] - 65535) * (bands[-1] / 65535)  # on white
    bands = np.broadcast_to(bands[:3], (3, *bands.shape[1:]))
    if shape[0] == 1:
        bands = np.tensordot(np.array([[0.299, 0.587, 0.114]], np.float32), bands, 1)

    def resized(band: NDArray[np.float32]) -> Image.Image:
        plane = Image.fromarray(band)
        plane.getexif()[_ORIENTATION_TAG] = image.getexif().get(_ORIENTATION_TAG, 1)
        return ImageOps.exif_transpose(plane).resize((shape[2], shape[1]), Image.Resampling.BILINEAR)

    return np.array([*map(resized, bands)], np.float32)


def _pixels(picture: Picture, shape: Sequence[int], divisor: int | None) -> NDArray[Any]:
    image, (channels, height, width) = _open(picture), shape
    if divisor and divisor != _GREY_DIVISOR and _depth(image) == "deep colour":
        return _deep_colours(image, picture.read(), shape) / divisor
    least = 2 * max(height, width)
    image.draft(None, (least, least))  # JPEG decodes far faster at a fraction of its size
    image.load()
    if image.getexif().get(_ORIENTATION_TAG, 1) != 1:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" and divisor != 1:
        raise ValueError("floating-point pixels have no scale in common with those of 8 bits")
    if divisor and _depth(image) == "deep":
        if not np.isfinite(values := np.asarray(image, np.float32) / divisor).all():
            raise ValueError("some pixels are not finite")
        resized = Image.fromarray(values).resize((width, height), Image.Resampling.BILINEAR)
        return np.broadcast_to(np.asarray(resized), shape)
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
