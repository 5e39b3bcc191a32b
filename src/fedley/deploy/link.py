"""The server's end of the network."""

from collections.abc import Collection, Iterable
from typing import Protocol


class Link(Protocol):
    def nodes(self) -> set[int]:
        """Those that are connected. A node that restarts may come back under another number."""

    def send(self, node: int, payload: bytes, lifetime: float) -> str:
        """Returns a ticket for the reply. A request that has waited `lifetime` seconds need not be delivered."""

    def collect(self, tickets: Collection[str]) -> Iterable[tuple[str, bytes | str]]:
        """Each ticket whose reply has come, with that reply, or with the reason why there will be none."""

    def pause(self) -> None:
        """Wait a moment before looking again."""

    def now(self) -> float:
        """In seconds."""
