"""How a command ends: 0 done, 1 failed, 2 refused, 130 interrupted."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import typer

from fedley.core.errors import INTERRUPTED, INTERRUPTED_STATUS, NO_ROOM, FedleyError, cannot_write
from fedley.core.text import printable


def with_exit_status(command: Callable[..., None]) -> Callable[..., None]:
    """Any other exception is a fault in Fedley or in the user's code, and keeps its traceback."""

    @functools.wraps(command)
    def wrapped(*arguments: Any, **options: Any) -> None:
        try:
            try:
                command(*arguments, **options)
            except OSError as error:
                if error.errno in NO_ROOM:
                    raise cannot_write(error.filename or "the results", error, "") from None
                raise
        except FedleyError as error:
            print(f"Error: {printable(str(error))}", file=sys.stderr)
            raise typer.Exit(error.exit_status) from None
        except KeyboardInterrupt:
            print(INTERRUPTED, file=sys.stderr)
            raise typer.Exit(INTERRUPTED_STATUS) from None

    return wrapped
