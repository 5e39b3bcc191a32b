"""Where Fedley looks for data and keeps its cache."""

import os
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from fedley.core.errors import Refused
from fedley.core.files import make_private

#: The cache's folders, each with the files by which it is told from another program's folder of that name.
_CONTENTS = {
    "decoded": "*/*/dataset.json",
    "downloads": "*/.receipt.json",
    "features": f"*/{'[0-9a-f]' * 32}.npz",
    "molecules": f"{'[0-9a-f]' * 32}.npz",
    "samples": "*/seed-*",
    "native": f"{'[0-9a-f]' * 32}.so",
}
MLFLOW_LOCK = "mlflow.lock"


def cache_folder() -> Path:
    """A folder that only this user can enter, which keeps all that is in it private whatever the umask."""
    named = Path(os.environ.get("FEDLEY_CACHE") or platformdirs.user_cache_path("fedley")).expanduser()
    if os.name != "posix":
        return named
    folder = named
    # Whoever writes to the cache deals with one that cannot be made.
    with suppress(OSError):
        named.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_own(named):
            _close_strays(named)
            folder = named / f"fedley-{os.getuid()}"
            folder.mkdir(0o700, exist_ok=True)
            if folder.lstat().st_uid != os.getuid():
                raise Refused(f"The cache {folder} belongs to another user. Point FEDLEY_CACHE at a folder of yours.")
        make_private(folder)
    return folder


def _is_own(folder: Path) -> bool:
    """Whether it is this user's, and either private or a cache and nothing else. A folder such as /tmp is not."""
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & stat.S_ISVTX:
        return False
    if not status.st_mode & 0o077 or folder == platformdirs.user_cache_path("fedley"):
        return True
    names = {path.name for path in folder.iterdir()}
    return names <= {*_CONTENTS, MLFLOW_LOCK} and any(_cached_in(folder))


@cache
def _close_strays(folder: Path) -> None:
    """Make private what is cached directly in a folder that is used for other things too."""
    for path in _cached_in(folder):
        make_private(path)


def _cached_in(folder: Path) -> list[Path]:
    return [folder / name for name, files in _CONTENTS.items() if any((folder / name).glob(files))]


def data_folder() -> Path | None:
    folder = os.environ.get("FEDLEY_DATA")
    return Path(folder).expanduser() if folder else None
