"""FedAvg's memory against rounds and cohort size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness.errors import Failed
from benchmarks.harness.fedley_cli import rounds_done
from benchmarks.harness.figures import MEGABYTES, Figure
from benchmarks.harness.memory import MEGABYTE, NOISE_MEGABYTES, PeakMemory, proportional_bytes
from benchmarks.scale.bench import Bench

CLIENTS = 500
# Few, since mapped samples enter memory as they are first read, which would look like growth.
SAMPLES_A_CLIENT = 4
IMAGE_SHAPE = (70, 70)
"""Makes `mlp` a 4 MB model."""


class MemoryByRound:
    """A watcher that reads the PSS as soon as each of some rounds has ended."""

    def __init__(self, out: Path, marks: list[int], last_round: int) -> None:
        self._out, self._marks, self._last_round = out, marks, last_round
        self.readings: list[tuple[int, float]] = []
        """The rounds done, and megabytes."""

    def __call__(self, family: list[psutil.Process], elapsed: float) -> None:
        if len(self.readings) == len(self._marks):
            return
        done = rounds_done(self._out)
        if done >= self._marks[len(self.readings)]:
            size = proportional_bytes(family)
            if rounds_done(self._out) < self._last_round:  # after it, the workers may be gone
                self.readings.append((done, size / MEGABYTE))


def _settings(bench: Bench) -> dict[str, Any]:
    return {"data": bench.noise_file(CLIENTS * SAMPLES_A_CLIENT, IMAGE_SHAPE), "clients": CLIENTS}


def rounds(bench: Bench) -> Iterator[Figure]:
    """Keeping a model for each client visited would add a gigabyte by round 50."""
    out, marks, last_round = bench.folder / "run", [5, 50, 250], 300
    memory = MemoryByRound(out, marks, last_round)
    bench.run_on_noise(out, {**_settings(bench), "participation": 10 / CLIENTS, "rounds": last_round}, memory)
    if len(memory.readings) < len(marks):
        raise Failed(f"The run ended before its memory had been read after each of rounds {marks}.")
    early, middle, late = memory.readings
    yield _growth(early, middle, at_most=100)
    yield _growth(middle, late, at_most=NOISE_MEGABYTES)


def _growth(before: tuple[int, float], after: tuple[int, float], at_most: float) -> Figure:
    return Figure(
        f"memory added from round {before[0]} to {after[0]}",
        after[1] - before[1],
        MEGABYTES,
        at_most=at_most,
        detail=f"{before[1]:,.0f} to {after[1]:,.0f} MB; a 4 MB model, 10 of {CLIENTS} clients a round",
    )


def cohort(bench: Bench) -> Iterator[Figure]:
    """Holding all of a round's updates would add nearly 2 GB."""
    settings, peaks = _settings(bench), []
    for size, usual_rounds in ((50, 50), (CLIENTS, 5)):  # the same work, so that both are watched as long
        peak = PeakMemory()
        changes = {"participation": size / CLIENTS, "rounds": bench.rounds(usual_rounds)}
        bench.run_on_noise(bench.folder / str(size), settings | changes, peak)
        peaks.append(peak.bytes / MEGABYTE)
    yield Figure(
        f"memory added from 50 clients a round to {CLIENTS}",
        peaks[1] - peaks[0],
        MEGABYTES,
        at_most=NOISE_MEGABYTES,
        detail=f"peaks {peaks[0]:,.0f} and {peaks[1]:,.0f} MB; a 4 MB model",
    )
