"""Where the benchmarks find things, and where they work."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENTS = ROOT / ".venvs"
REQUIREMENTS = ROOT / "benchmarks" / "requirements"
LOOPBACK = ROOT.parent / "shared" / "tools" / "loopback"
SHARED_DATA = ROOT.parent / "shared" / "data"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fedley-bench-") as folder:
        yield Path(folder)


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
