"""Progress on standard error: a bar with the time left on a terminal, and plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from fedley.core.text import format_seconds, printable

#: Without a terminal, every step gets a line up to this many; more steps get a line every few seconds.
MOST_LINES = 100
SECONDS_BETWEEN_LINES = 5


class Advance(Protocol):
    def __call__(self, words: str, work: float = 1) -> None:
        """Call after each step, with a few words on it."""


class Display:
    """Shows notes, warnings and progress. With `quiet`, only warnings are shown."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._console = Console(stderr=True, soft_wrap=True, force_jupyter=False)
        #: Takes the lines on a long generation, which a study shows though its runs are quiet.
        self.on_generation: Callable[[str], None] = self.say

    def say(self, text: str) -> None:
        if not self._quiet:
            self._console.print(Text(printable(text)))

    def warn(self, text: str) -> None:
        self._console.print(Text(printable(text), "yellow"))

    @contextmanager
    def progress(self, unit: str, done: int, total: int, work: float | None = None) -> Iterator[Advance]:
        """Where steps differ in length, `work` is that of all those left, and each reports its own."""
        is_live = self._console.is_interactive and not self._quiet
        columns = (TextColumn(unit), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}", markup=False))
        bar = Progress(*columns, console=self._console, transient=True, redirect_stdout=False, refresh_per_second=4)
        task = bar.add_task("", total=total, completed=done)
        first, all_work, worked = done + 1, work or total - done, 0.0
        began = shown = time.monotonic()

        def advance(words: str, work: float = 1) -> None:
            nonlocal done, worked, shown
            done, worked, now = done + 1, worked + work, time.monotonic()
            if done != total:
                words += f"  ({format_seconds((now - began) / worked * (all_work - worked))} left)"
            if is_live:
                # Between its regular redraws, the first step is shown at once.
                bar.update(task, advance=1, description=printable(words), refresh=done == first)
            elif total <= MOST_LINES or done == total or now - shown >= SECONDS_BETWEEN_LINES:
                self.say(f"{unit} {done}/{total}  {words}")
                shown = now

        with bar if is_live else nullcontext():
            yield advance
