"""The Executor seam: where jobs run. A job takes the global state and its clients' states, and keeps nothing."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from fedley.engine.plan import Plan

Shared = TypeVar("Shared")
Job = TypeVar("Job")
Result = TypeVar("Result")


class Executor(Protocol):
    @property
    def size(self) -> int:
        """How many jobs can run at once."""

    def start(self, workers: int) -> None:
        """Begin to start this many workers, without waiting for them. It may be called before PyTorch is loaded."""
        return

    def bind(self, plan: Plan, warn: Callable[[str], None]) -> None:
        """Get ready for a run's first job. Nothing of the run has been written yet, so it may refuse."""
        return

    def map(
        self, function: Callable[[Plan, Shared, Job], Result], shared: Shared, jobs: Iterable[Job]
    ) -> Iterator[Result]:
        """Yield `function(plan, shared, job)` for each job, in order."""
