"""Arrays that are slow to make, kept in the cache under a digest of what they were made from.

A file appears by one rename, so processes need no lock.
"""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.files import compact_json, replacing
from fedley.core.places import cache_folder


def file_for(folder: str, key: object, content: memoryview | bytes = b"") -> Path:
    """`key` is JSON."""
    digest = hashlib.sha256(compact_json(key).encode() + content)
    return cache_folder() / folder / f"{digest.hexdigest()[:32]}.npz"


def read_saved(file: Path) -> dict[str, NDArray[Any]]:
    """The arrays, or none if the file is absent or damaged."""
    # The archive's checksum finds any damage, and each of the many errors has the same cure.
    with suppress(Exception), file.open("rb") as content, np.load(content, allow_pickle=False) as archive:
        return dict(archive)
    return {}


def save(file: Path, **arrays: Any) -> None:
    # The data set's own cache entry will say so if the cache cannot be written.
    with suppress(OSError):
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        with replacing(file) as scratch, scratch.open("wb") as content:
            np.savez(content, **arrays)
