"""Downloads into the cache. A file counts only once it matches its checksum."""

import atexit
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fedley.core.errors import Refused, first_line
from fedley.core.files import write_json
from fedley.core.places import cache_folder

ATTEMPTS = 2
TIMEOUT_SECONDS = 30
_RECEIPT = ".receipt.json"


def downloaded(name: str, fetch: Callable[[Path], list[Path]]) -> tuple[Path, list[Path]]:
    """A download's folder and files. `fetch` fills or mends the folder, unless nothing has touched it."""
    folder = (cache_folder() / "downloads" / name).absolute()
    if files := _intact_files(folder):
        return folder, files

    from filelock import FileLock

    lock = FileLock(folder / ".lock", fallback_to_soft=False)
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


def download_checksummed(
    name: str, mirrors: Sequence[str], checksums: Mapping[str, str], remedy: str
) -> tuple[Path, list[Path]]:
    def fetch(folder: Path) -> list[Path]:
        for file, checksum in checksums.items():
            _download([mirror + file for mirror in mirrors], folder / file, checksum, remedy)
        return [folder / file for file in checksums]

    return downloaded(name, fetch)


def _download(urls: Sequence[str], target: Path, checksum: str, remedy: str) -> None:
    import pooch

    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=1 << 16, timeout=TIMEOUT_SECONDS)
    for url in [*urls] * ATTEMPTS:
        try:
            pooch.retrieve(url, checksum, target.name, target.parent, downloader=downloader)
            return
        except OSError as error:
            failure = f"{url}: {first_line(error)}"
        except ValueError:
            failure = f"{url}: it does not match its checksum"
    raise Refused(f"Cannot download {failure}. {remedy}")
