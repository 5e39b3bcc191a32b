"""Many clients."""

from collections.abc import Iterator

from benchmarks.harness import fedley_cli, process
from benchmarks.harness.figures import MEGABYTES, RATIO, SECONDS, Figure
from benchmarks.harness.memory import MEGABYTE, NOISE_MEGABYTES, PeakMemory
from benchmarks.harness.printing import milliseconds
from benchmarks.scale.bench import Bench

SAMPLES_A_CLIENT = 40
COHORT = 100


def clients(bench: Bench) -> Iterator[Figure]:
    """Ten times the clients, with equal samples a client and equal cohorts."""
    seconds, peaks, data = [], [], []
    for count in (1000, 10_000):
        file, peak = bench.noise_file(count * SAMPLES_A_CLIENT, (28, 28)), PeakMemory()
        settings = {
            "data": file,
            "clients": count,
            "participation": COHORT / count,
            "rounds": bench.rounds(100),
        }
        seconds.append(bench.run_on_noise(bench.folder / str(count), settings, peak).mean_round_seconds)
        peaks.append(peak.bytes / MEGABYTE)
        data.append(file.stat().st_size / MEGABYTE)
    yield Figure(
        "round time, 10,000 clients over 1,000",
        seconds[1] / seconds[0],
        RATIO,
        at_most=1.2,
        detail=f"{milliseconds(seconds[1])} and {milliseconds(seconds[0])}",
    )
    yield Figure(
        "their added memory, less their added data",
        (peaks[1] - peaks[0]) - (data[1] - data[0]),
        MEGABYTES,
        at_most=NOISE_MEGABYTES,
        detail=f"peaks {peaks[1]:,.0f} and {peaks[0]:,.0f} MB; data {data[1]:,.0f} and {data[0]:,.0f} MB",
    )


def stream(bench: Bench) -> Iterator[Figure]:
    settings = {"data": bench.noise_file(1_000_000, (4,)), "clients": 100_000, "alpha": 0.3}
    finished = process.run(fedley_cli.command("stream", settings, bench.folder / "stream.json"), bench.env)
    yield Figure(
        "stream of a million samples, 100,000 clients",
        finished.seconds,
        SECONDS,
        at_most=10,
        detail="the whole command",
    )
