"""Fashion-MNIST for the peers: standardised once, so that none of them pays for it."""

import gzip
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import NDArray

from benchmarks.harness import fedley_cli
from benchmarks.harness.errors import Unavailable
from benchmarks.harness.places import scratch_folder

NAME = "fashion-mnist"
SPLITS = {"train": "train", "test": "t10k"}
IMAGE_HEADER_BYTES, LABEL_HEADER_BYTES = 16, 8


@contextmanager
def prepared() -> Iterator[Path]:
    """Readies the data for every contender, and yields the peers' folder."""
    fedley_cli.fill_cache(NAME)  # first, since it downloads the files if need be
    with scratch_folder() as folder:
        write_standardised(folder)
        yield folder


def write_standardised(folder: Path) -> None:
    images = {split: _read(f"{stem}-images-idx3-ubyte", IMAGE_HEADER_BYTES) for split, stem in SPLITS.items()}
    mean, deviation = float(images["train"].mean()), float(images["train"].std())
    for split, stem in SPLITS.items():
        x = (images[split].reshape(-1, 1, 28, 28).astype(np.float32) - mean) / deviation
        y = _read(f"{stem}-labels-idx1-ubyte", LABEL_HEADER_BYTES).astype(np.int64)
        np.save(folder / f"x_{split}.npy", x)
        np.save(folder / f"y_{split}.npy", y)
    os.sync()  # or the kernel writes them out during the first timed run


def _read(name: str, header_bytes: int) -> NDArray[np.uint8]:
    path = _find(name)
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return np.frombuffer(content, np.uint8, offset=header_bytes)


def _find(name: str) -> Path:
    """Looks where Fedley does, in the same order."""
    cache = os.environ.get("FEDLEY_CACHE") or platformdirs.user_cache_path("fedley")
    for place in filter(None, [os.environ.get("FEDLEY_DATA"), "/usr/share/datasets", cache]):
        for path in Path(place).expanduser().glob(f"**/{NAME}/**/{name}*"):
            if path.name in (name, f"{name}.gz"):
                return path
    raise Unavailable(f"{name} was not found. Put Fashion-MNIST's idx files in $FEDLEY_DATA/{NAME}.")
