"""The memory of a family of processes, as proportional set size (PSS): shared pages count once in all."""

import time
from collections.abc import Callable
from contextlib import suppress

import psutil

MEGABYTE = 10**6
NOISE_MEGABYTES = 25
"""Allowed for the allocator and the moment of reading, where the target is no growth."""
CORE_SHARE = 0.02
"""The most of one core that reading the PSS may take."""


def proportional_bytes(family: list[psutil.Process]) -> int:
    return _total(family, lambda process: process.memory_full_info().pss)


def _total(family: list[psutil.Process], size: Callable[[psutil.Process], int]) -> int:
    total = 0
    for process in family:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # an exiting process raises either
            total += size(process)
    return total


class PeakMemory:
    """A watcher that finds the peak PSS at little cost.

    Reading the PSS walks every page table, whereas the resident size is nearly free. So half of the time
    allowed goes on routine readings, and the rest is saved for when the resident size reaches a new high.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self._highest_resident = 0
        self._spent = 0.0

    def __call__(self, family: list[psutil.Process], elapsed: float) -> None:
        resident = _total(family, lambda process: process.memory_info().rss)
        at_new_high = resident > 1.01 * self._highest_resident
        if self._spent > CORE_SHARE * elapsed * (1.0 if at_new_high else 0.5):
            return
        start = time.thread_time()
        self.bytes = max(self.bytes, proportional_bytes(family))
        self._highest_resident = max(self._highest_resident, resident)
        self._spent += time.thread_time() - start
