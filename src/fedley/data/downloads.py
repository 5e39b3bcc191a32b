"""Downloads into the cache. A file counts only once it matches its checksum."""

import atexit
import hashlib
import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fedley.core.errors import Refused
from fedley.core.files import replacing, write_json
from fedley.core.places import cache_folder

ATTEMPTS = 2
TIMEOUT_SECONDS = 30
_RECEIPT = ".receipt.json"

# A warning is the lowest level that is shown unasked, and a long download must not look like a hang.
log = logging.getLogger(__name__)


def downloaded(name: str, fetch: Callable[[Path], list[Path]]) -> tuple[Path, list[Path]]:
    """A download's folder and files. `fetch` fills or mends the folder, unless nothing has touched it."""
    folder = (cache_folder() / "downloads" / name).absolute()
    if files := _intact_files(folder):
        return folder, files

    from filelock import FileLock

    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except (OSError, NotImplementedError):
        folder = Path(tempfile.mkdtemp(prefix="fedley-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return folder, fetch(folder)
    try:
        if not (files := _intact_files(folder)):
            files = fetch(folder)
            with suppress(OSError):  # without a receipt, the next run checks the files again
                write_json(folder / _RECEIPT, {str(file.relative_to(folder)): _state(file) for file in files})
        return folder, files
    finally:
        lock.release()


def _state(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def _intact_files(folder: Path) -> list[Path]:
    with suppress(OSError, ValueError, AttributeError):
        receipt = json.loads((folder / _RECEIPT).read_bytes())
        if all(_state(folder / name) == state for name, state in receipt.items()):
            return [folder / name for name in receipt]
    return []


def has_checksum(file: Path, algorithm: str, expected: str) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as content:
        found = hashlib.file_digest(content, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return found.hexdigest() == expected


def download_checksummed(
    name: str, mirrors: Sequence[str], checksums: Mapping[str, str], remedy: str, algorithm: str = "md5"
) -> tuple[Path, list[Path]]:
    def fetch(folder: Path) -> list[Path]:
        for file, checksum in checksums.items():
            if not has_checksum(folder / file, algorithm, checksum):
                _download([mirror + file for mirror in mirrors], folder / file, algorithm, checksum, remedy)
        return [folder / file for file in checksums]

    return downloaded(name, fetch)


def _download(urls: Sequence[str], target: Path, algorithm: str, checksum: str, remedy: str) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    for url in [*urls] * ATTEMPTS:
        log.warning("Downloading %s", url)
        try:
            with replacing(target) as scratch:
                with urlopen(url, timeout=TIMEOUT_SECONDS) as response, scratch.open("wb") as file:
                    shutil.copyfileobj(response, file)
                if not has_checksum(scratch, algorithm, checksum):
                    raise OSError("it does not match its checksum")
            return
        except (OSError, HTTPException) as error:
            failure = f"{url}: {getattr(error, 'reason', error)}"
    raise Refused(f"Cannot download {failure}. {remedy}")
