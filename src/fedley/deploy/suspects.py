"""Finding the site whose message a part could not use.

Only a part knows what its messages should hold. So if the server's side fails right after an exchange, the run goes
back to its checkpoint and leaves out one of that exchange's replies at a time. If it fails without each of them too,
the fault is the part's own.
"""

from collections.abc import Sequence

from fedley.core.errors import first_line

#: The round, and what the sites were asked to do.
Exchange = tuple[int, str]


class Suspects:
    def __init__(self, fewest: int) -> None:
        self._fewest = fewest
        self._last: Exchange | None = None
        self._senders: Sequence[str] = ()
        #: By exchange, the sites that have been left out of it in turn, and why the last one still is.
        self._tried: dict[Exchange, list[str]] = {}
        self._cause: dict[Exchange, str] = {}

    def note(self, exchange: Exchange | None, senders: Sequence[str] = ()) -> None:
        """The replies that the parts are about to be given, or None once they are done with them."""
        self._last, self._senders = exchange, senders

    def try_next(self, error: Exception) -> bool:
        """Whether there is another site to leave out."""
        if (exchange := self._last) is None:
            return False
        tried = self._tried.setdefault(exchange, [])
        # With too few replies the code that failed may be skipped, which would prove nothing.
        enough = tried or len(self._senders) > self._fewest
        untried = [name for name in self._senders if enough and name not in tried]
        tried += untried[:1]
        self._cause[exchange] = f"The method could not use its reply ({type(error).__name__}: {first_line(error)})."
        self.note(None)
        return bool(untried)

    def left_out(self, round: int, task: str) -> dict[str, str]:
        """By site, why."""
        tried = self._tried.get((round, task))
        return {tried[-1]: self._cause[round, task]} if tried else {}

    @property
    def cleared(self) -> set[tuple[int, str, str]]:
        """The round, the site and the task, wherever leaving that site out did not help."""
        return {(round, name, task) for (round, task), names in self._tried.items() for name in names[:-1]}
