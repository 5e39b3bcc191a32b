"""The asynchronous schedule: the clients that are at work, and the order in which the server hears of them."""

import heapq
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Dispatch(NamedTuple):
    """One client that has been sent a model."""

    #: When the server hears from it or gives up on it. Until it is sent, this counts from that moment.
    due: float
    #: The round whose model it was sent.
    round: int
    client: int
    #: The steps that the server had taken by then.
    version: int
    #: How long it takes; None if it never answers.
    duration: float | None
    in_time: bool


@dataclass
class InFlight:
    heap: list[Dispatch] = field(default_factory=list)
    #: The steps that the server has taken.
    version: int = 0
    #: The clients whose updates were not finite, since the last one that was.
    rejected: list[int] = field(default_factory=list)

    def advance(self, now: float, queue: Iterable[Dispatch], busy: int, size: int) -> tuple[float, list[Dispatch]]:
        """Keep `busy` clients at work from the queue, until `size` have answered in time or nobody is left.

        Returns the time then, and all that ended on the way.
        """
        waiting, ended = deque(queue), []
        while size and (waiting or self.heap):
            while waiting and len(self.heap) < busy:
                sent = waiting.popleft()
                heapq.heappush(self.heap, sent._replace(due=now + sent.due))
            ended.append(first := heapq.heappop(self.heap))
            now, size = max(now, first.due), size - first.in_time
        return now, ended
