"""The files in which well-known image sets are published: idx, CIFAR's binary version and SVHN's .mat."""

import gzip
import math
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused
from fedley.data import labels
from fedley.data.assembly import assemble
from fedley.data.dataset import Dataset
from fedley.data.division import divide

IDX_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


def read_idx_set(name: str, files: Sequence[Path], classes: Sequence[str] | None) -> Dataset:
    """`files` are in the order of `IDX_FILES`."""
    x_train, y_train, x_test, y_test = map(_read_idx, files, (3, 1, 3, 1))
    return _official_set(name, [(x_train[:, None], y_train), (x_test[:, None], y_test)], classes)


def _read_idx(path: Path, axes: int) -> NDArray[np.uint8]:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{axes + 1}I", content)
        values = np.frombuffer(content, np.uint8, offset=4 * (axes + 1))
        if magic == 0x800 + axes and len(values) == math.prod(shape):
            return values.reshape(shape)
    except (gzip.BadGzipFile, zlib.error, EOFError, struct.error):
        pass
    raise Refused(f"{path} is not a whole idx file. Download it again.")


def _official_set(
    name: str, splits: Sequence[tuple[NDArray[Any], NDArray[Any]]], classes: Sequence[str] | None
) -> Dataset:
    """`splits` holds the training images and labels, then the test ones if there are any."""
    if any(len(x) != len(y) or x.shape[1:] != splits[0][0].shape[1:] for x, y in splits):
        raise Refused(f"The images and labels of {name} do not match. Download the files again.")
    values = np.concatenate([y for _, y in splits])
    coded = labels.from_indices(values, classes) if classes else labels.from_values(values)
    division = divide(coded, is_test=np.arange(len(values)) >= len(splits[0][1]))
    return assemble(name, np.concatenate([x for x, _ in splits]), division)
