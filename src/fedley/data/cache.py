"""Decoded data sets, kept as mapped arrays so that a source is decoded once.

A source has one slot in the cache, and the slot holds one entry, named after the state of the source's files.
An entry appears by one rename, so reading takes no lock.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedley.core.files import PARTIAL_SUFFIX, flush_to_disk, make_private, write_json
from fedley.core.places import cache_folder
from fedley.core.version import VERSION
from fedley.data.dataset import Dataset, Split
from fedley.data.preprocessor import Preprocessor
from fedley.targets import read_target

#: Raise this whenever a reader's result changes for the same file.
CACHE_FORMAT = 22
_MANIFEST = "dataset.json"
_PATIENCE_SECONDS = 10
_HELD_IN_MEMORY = ("labels", "sites", "domains", "scaffolds", "groups")

log = logging.getLogger(__name__)


def cached(identity: object, files: Iterable[Path], decode: Callable[[], Dataset]) -> Dataset:
    """`identity` is JSON that says what is read and how; `files` are those whose change voids the entry."""
    slot = cache_folder() / "decoded" / _key([CACHE_FORMAT, VERSION, identity])
    entry = slot / _key([_source_state(file) for file in files])
    if dataset := _read(entry):
        return dataset

    from filelock import FileLock, Timeout

    with ExitStack() as held:
        try:
            slot.mkdir(parents=True, exist_ok=True)
            lock = FileLock(slot.with_suffix(".lock"), fallback_to_soft=False)
            try:
                held.enter_context(lock.acquire(_PATIENCE_SECONDS))
            except Timeout:
                log.warning("Waiting for another process that is reading the same data.")
                held.enter_context(lock)
        except (OSError, NotImplementedError) as error:
            return _uncached(decode(), error)
        if dataset := _read(entry):  # another process decoded it while this one waited
            return dataset
        dataset = decode()
        try:
            _write(entry, dataset)
        except OSError as error:
            return _uncached(dataset, error)
        return _read(entry) or dataset


def _key(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def _source_state(file: Path) -> list[object]:
    # The change time also catches an edit that kept the size and restored the modification time.
    status = file.stat()
    return [str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _entry_state(folder: Path) -> dict[str, list[int]]:
    statuses = {file.name: file.stat() for file in folder.glob("*.npy")}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in statuses.items()}


def _uncached(dataset: Dataset, error: Exception) -> Dataset:
    note = f"Not cached ({error}). Point FEDLEY_CACHE at a writable folder to start faster."
    return replace(dataset, notes=(*dataset.notes, note))


def _write(entry: Path, dataset: Dataset) -> None:
    for stale in entry.parent.iterdir():
        shutil.rmtree(stale, ignore_errors=True)
    scratch = entry.with_suffix(PARTIAL_SUFFIX)
    try:
        scratch.mkdir()
        for part, split in (("train", dataset.train), ("test", dataset.test)):
            for field, array in split.arrays().items():
                np.save(scratch / f"{part}-{field}.npy", array, allow_pickle=False)
                flush_to_disk(scratch / f"{part}-{field}.npy")
        facts: dict[str, Any] = {
            field: value for field, value in vars(dataset).items() if not isinstance(value, Split)
        } | {"target": dataset.target.document(), "preprocessor": dataset.preprocessor.model_dump(mode="json")}
        write_json(scratch / _MANIFEST, {"facts": facts, "check": _key(facts), "files": _entry_state(scratch)})
        for path in (scratch, *scratch.iterdir()):
            make_private(path)
        scratch.rename(entry)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _read(entry: Path) -> Dataset | None:
    """The entry's data set, or None if it is absent or anything has touched it."""
    # A damaged array header makes NumPy raise errors of many kinds, and each has the same cure.
    with suppress(Exception):
        manifest = json.loads((entry / _MANIFEST).read_bytes())
        if _key(facts := manifest["facts"]) == manifest["check"] and _entry_state(entry) == manifest["files"]:
            own: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in facts.items()}
            own |= {"target": read_target(facts["target"]), "preprocessor": Preprocessor(**facts["preprocessor"])}
            return Dataset(train=_read_split(entry, "train"), test=_read_split(entry, "test"), **own)
    return None


def _read_split(entry: Path, part: str) -> Split:
    files = {file.stem.removeprefix(f"{part}-"): file for file in entry.glob(f"{part}-*.npy")}
    return Split.from_arrays(
        {field: np.load(file, mmap_mode=None if field in _HELD_IN_MEMORY else "r") for field, file in files.items()}
    )
