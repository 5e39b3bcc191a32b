"""Results on standard output, and in the files that commands are asked to write."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fedley.core.errors import Refused, cannot_write
from fedley.core.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

#: For a pipe or a file, which has no width of its own.
WIDTH = 120


def show(view: "RenderableType") -> None:
    from rich.console import Console

    console = Console()
    (console if console.is_terminal else Console(width=max(WIDTH, console.width))).print(view)


def point_to(what: str, path: Path) -> None:
    print(f"\n{what}: {printable(str(path))}")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise Refused(f"{path} is a folder. Give --out a file's name.")
        yield
    except OSError as error:
        raise cannot_write(path, error, "Choose another --out.") from None
