"""Progress on standard error: a bar with the time left on a terminal, and plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from fedley.core.text import format_seconds, printable

#: Without a terminal, every step gets a line up to this many; more steps get a line every few seconds.
MOST_LINES = 100
SECONDS_BETWEEN_LINES = 5


class Display:
    """With `quiet`, only warnings are shown."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._console = Console(stderr=True, soft_wrap=True, force_jupyter=False)

    def say(self, text: str) -> None:
        if not self._quiet:
            self._console.print(Text(printable(text)))

    def warn(self, text: str) -> None:
        self._console.print(Text(printable(text), "yellow"))

    @contextmanager
    def progress(self, unit: str, done: int, total: int) -> Iterator[Callable[[str], None]]:
        """Yields the function to call after each step, with a few words on it."""
        if self._quiet or not self._console.is_interactive:
            yield self._lines(unit, done, total)
            return
        columns = (
            TextColumn(unit),
            MofNCompleteColumn(),
            BarColumn(),
            TimeRemainingColumn(compact=True),
            TextColumn("left  {task.description}", markup=False),
        )
        options = {"refresh_per_second": 4, "speed_estimate_period": 600}
        with Progress(*columns, console=self._console, transient=True, redirect_stdout=False, **options) as bar:  # type: ignore[arg-type]
            task = bar.add_task("", total=total, completed=done)
            yield lambda words: bar.update(task, advance=1, description=printable(words))

    def _lines(self, unit: str, done_before: int, total: int) -> Callable[[str], None]:
        began = shown = time.monotonic()
        done = done_before

        def advance(words: str) -> None:
            nonlocal done, shown
            done, now = done + 1, time.monotonic()
            if total <= MOST_LINES or done == total or now - shown >= SECONDS_BETWEEN_LINES:
                left = (now - began) / (done - done_before) * (total - done)
                self.say(f"{unit} {done}/{total}  {words}" + (f"  ({format_seconds(left)} left)" if left else ""))
                shown = now

        return advance
