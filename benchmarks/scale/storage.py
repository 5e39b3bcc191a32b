"""Client state on disk, and checkpoints."""

import resource
from collections.abc import Iterator

from benchmarks.harness import fashion, fedley_cli
from benchmarks.harness.errors import Unavailable
from benchmarks.harness.fedley_cli import FedleyRun
from benchmarks.harness.figures import MEGABYTES, RATIO, SHARE, Figure
from benchmarks.harness.memory import MEGABYTE, PeakMemory
from benchmarks.harness.places import folder_bytes
from benchmarks.harness.workloads import CNN, WORKLOADS
from benchmarks.scale.bench import Bench

BLOCK_BYTES = 512


def scaffold(bench: Bench) -> Iterator[Figure]:
    """The usual rounds visit enough clients that their state could not stay under the limit in memory."""
    fedley_cli.fill_cache(fashion.NAME)
    out, peak = bench.folder / "run", PeakMemory()
    settings = CNN.settings(method="scaffold", clients=2000, participation=0.1, rounds=bench.rounds(12))
    before = _bytes_written_by_children()
    run = fedley_cli.run_into(out, settings, peak)
    written, on_disk = _bytes_written_by_children() - before, folder_bytes(out)
    updates = [client for line in run.rounds for client in line["returned"]]
    yield Figure(
        "SCAFFOLD's memory, 2,000 clients, `cnn`",
        peak.bytes / MEGABYTE,
        MEGABYTES,
        at_most=2000,
        detail=f"{len(set(updates)):,} clients have state; {on_disk / MEGABYTE:,.0f} MB on disk",
    )
    yield _checkpoint_share("that run", run)
    if written < on_disk:
        raise Unavailable("the bytes written, which this file system does not count. Set TMPDIR to a disk.")
    # An update changes one client's variate; a round changes the model and the server's variate.
    changed = (len(updates) + 2 * len(run.rounds)) * (out / "model.safetensors").stat().st_size
    detail = f"{written / MEGABYTE:,.0f} and {changed / MEGABYTE:,.0f} MB"
    yield Figure("bytes written over bytes changed", written / changed, RATIO, at_most=1.2, detail=detail)


def checkpoints(bench: Bench) -> Iterator[Figure]:
    fedley_cli.fill_cache(fashion.NAME)
    for workload in WORKLOADS.values():
        run = fedley_cli.run(workload.settings(rounds=bench.rounds(workload.rounds)))
        yield _checkpoint_share(workload.name, run)


def _checkpoint_share(name: str, run: FedleyRun) -> Figure:
    saving, training = run.summary["checkpoint_seconds"], run.summary["train_seconds"]
    detail = f"{saving:.2f} of {training:.2f} s"
    return Figure(f"checkpoints' share of {name}", saving / training, SHARE, at_most=0.05, detail=detail)


def _bytes_written_by_children() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock * BLOCK_BYTES
