"""How a command ends: 0 done, 1 failed, 2 refused, 130 interrupted."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import typer

from fedley.core.errors import FedleyError
from fedley.core.text import printable

INTERRUPTED = 130


def with_exit_status(command: Callable[..., None]) -> Callable[..., None]:
    """Any other exception is a fault in Fedley or in the user's code, and keeps its traceback."""

    @functools.wraps(command)
    def wrapped(*arguments: Any, **options: Any) -> None:
        try:
            command(*arguments, **options)
        except FedleyError as error:
            print(f"Error: {printable(str(error))}", file=sys.stderr)
            raise typer.Exit(error.exit_status) from None
        except KeyboardInterrupt:
            print("\nInterrupted. The same command resumes.", file=sys.stderr)
            raise typer.Exit(INTERRUPTED) from None

    return wrapped
