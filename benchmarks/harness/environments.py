"""A virtual environment for each peer, made on demand from its pinned requirements."""

import sys
from pathlib import Path

from benchmarks.harness import process
from benchmarks.harness.errors import Failed, Unavailable
from benchmarks.harness.places import ENVIRONMENTS, REQUIREMENTS
from benchmarks.harness.printing import progress


def python_of(name: str) -> Path:
    folder = ENVIRONMENTS / name
    python = folder / "bin" / "python"
    # Written last, so that a broken-off install, like a changed pin, leads to a new one.
    stamp = folder / "installed.txt"
    requirements = REQUIREMENTS / f"{name}.txt"
    pins = _pins(requirements)
    if not (python.exists() and stamp.exists() and stamp.read_text() == pins):
        progress(f"installing {name} into {folder}")
        try:
            process.run([sys.executable, "-m", "venv", "--clear", folder])
            process.run([python, "-m", "pip", "install", "--quiet", "--requirement", requirements])
        except Failed as failure:
            raise Unavailable(f"could not be installed: {failure}") from failure
        stamp.write_text(pins)
    return python


def _pins(requirements: Path) -> str:
    return "".join(
        _pins(requirements.with_name(line.split()[1])) if line.startswith("-r ") else line
        for line in requirements.read_text().splitlines(keepends=True)
        if not line.startswith("#")
    )
