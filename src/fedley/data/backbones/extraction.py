"""Extracting features a chunk at a time.

A saved chunk is named after its samples and the backbone, so an interrupted extraction resumes, and data sets that
share a class share its features.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from fedley.core.errors import Refused
from fedley.data.saved_arrays import read_saved, save

Features = NDArray[np.float32]
Encode = Callable[[Any], Features]


def extract(
    samples: NDArray[Any],
    chunks: Sequence[NDArray[np.intp]],
    files: Sequence[Path],
    load_encoder: Callable[[], Encode],
    name: str,
) -> Features:
    """`chunks` are the samples' rows, with a file each or none at all. `name` is the backbone's."""

    def saved(at: int) -> Features | None:
        return read_saved(files[at]).get("features") if files else None

    def computed(at: int) -> Features:
        if (features := saved(at)) is not None:  # another process came to it first
            return features
        if not np.isfinite(features := encode(samples[chunks[at]])).all():
            raise Refused(f"The backbone {name} gives non-finite features. Choose another.")
        if files:
            save(files[at], features=features)
        return features

    found = {at: features for at in range(len(chunks)) if (features := saved(at)) is not None}
    if pending := [at for at in range(len(chunks)) if at not in found]:
        from fedley.data.backbones.encoder import on_every_core

        encode, unit = load_encoder(), " texts" if samples.dtype == object else " pictures"
        pace = {"delay": 1, "mininterval": 0.5 if sys.stderr.isatty() else 15, "smoothing": 0}
        bar = tqdm(desc="Features", unit=unit, initial=sum(map(len, found.values())), total=len(samples), **pace)
        with bar, on_every_core() as in_parallel:
            for at, features in zip(pending, in_parallel(computed, pending), strict=True):
                found[at] = features
                bar.update(len(features))
    return np.concatenate([found[at] for at in range(len(chunks))])[np.argsort(np.concatenate(chunks))]
