"""How Fedley uses the cores, and shares them."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.harness import fashion, fedley_cli
from benchmarks.harness.errors import Unavailable
from benchmarks.harness.figures import RATIO, Figure
from benchmarks.harness.machine import CORES
from benchmarks.harness.printing import milliseconds
from benchmarks.harness.workloads import CNN, WORKLOADS
from benchmarks.scale.bench import Bench


def evaluation(bench: Bench) -> Iterator[Figure]:
    if CORES < 2:
        raise Unavailable("it needs two cores")
    fedley_cli.fill_cache(fashion.NAME)
    settings = CNN.settings(**fedley_cli.TINY_RUN) | {"rounds": bench.rounds(4), "eval_every": 1}
    one, two = (fedley_cli.run({**settings, "workers": count}).summary["eval_seconds"] for count in (1, 2))
    detail = f"{one:.2f} and {two:.2f} s"
    yield Figure("evaluation's speed-up from a second worker", one / two, RATIO, at_least=1.5, detail=detail)


def busy_core(bench: Bench) -> Iterator[Figure]:
    fedley_cli.fill_cache(fashion.NAME)
    for workload in WORKLOADS.values():
        settings = workload.settings(rounds=bench.rounds(2 * workload.short_rounds))
        alone = fedley_cli.run(settings).mean_round_seconds
        with _one_core_busy():
            crowded = fedley_cli.run(settings).mean_round_seconds
        yield Figure(
            f"slow-down of {workload.name} with one core busy",
            crowded / alone,
            RATIO,
            at_most=2.2,
            detail=f"{milliseconds(crowded)} and {milliseconds(alone)} a round",
        )


@contextmanager
def _one_core_busy() -> Iterator[None]:
    # It ends by itself if the harness is killed.
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as spinner:
        try:
            os.sched_setaffinity(spinner.pid, {max(os.sched_getaffinity(0))})
            yield
        finally:
            spinner.kill()
