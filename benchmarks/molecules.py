"""Times the import of MUV's molecules, and checks that time and memory grow in line with their number."""

import argparse
import gzip
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import fedley_cli, machine, options, process
from benchmarks.harness.errors import Unavailable
from benchmarks.harness.figures import MEGABYTES, RATIO, SECONDS, Figure
from benchmarks.harness.memory import MEGABYTE, PeakMemory
from benchmarks.harness.places import SHARED_DATA, scratch_folder
from benchmarks.harness.printing import paragraph, progress, table

MOLPCBA = 437_929
#: Every so many rows make the smaller table.
STRIDE = 4
#: Quadratic growth would give `STRIDE`.
LINEAR = 1.25
METHOD = (
    "Each figure is of a whole `fedley stream` process with its workers; memory is their peak proportional set size. "
    f"Growth compares the cost of a molecule in the whole table with that in every {STRIDE}th row."
)


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float


def read(data: Path, folder: Path) -> Cost:
    peak, before = PeakMemory(), _cpu_seconds()
    command = fedley_cli.command("stream", {"data": data}, folder / f"{data.name}.json")
    finished = process.run(command, {"FEDLEY_CACHE": str(folder / "cache")}, peak)
    return Cost(finished.seconds, _cpu_seconds() - before, peak.bytes / MEGABYTE)


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def figures(data: Path, folder: Path) -> Iterator[Figure]:
    header, *rows = gzip.decompress(data.read_bytes()).splitlines(keepends=True)
    (fewer := folder / "fewer.csv.gz").write_bytes(gzip.compress(b"".join([header, *rows[::STRIDE]])))
    progress(f"importing {len(rows[::STRIDE]):,} molecules, then {len(rows):,}")
    part, whole, cached = (read(each, folder) for each in (fewer, data, data))

    yield Figure(f"import of {len(rows):,}", whole.seconds, SECONDS, 120, detail=f"{whole.cpu_seconds:.1f} CPU s")
    yield Figure("its peak memory", whole.megabytes, MEGABYTES, 2_000)
    yield Figure("load from the cache", cached.seconds, SECONDS, 3, detail=f"{cached.cpu_seconds:.1f} CPU s")
    for name, small, large, form in (
        ("CPU time", part.cpu_seconds, whole.cpu_seconds, SECONDS),
        ("memory", part.megabytes, whole.megabytes, MEGABYTES),
    ):
        projected = large + (large - small) * (MOLPCBA / len(rows) - 1) / (1 - 1 / STRIDE)
        detail = f"{form.format(small)} and {form.format(large)}; on that line, {form.format(projected)} at {MOLPCBA:,}"
        yield Figure(f"growth in {name} a molecule", large / small / STRIDE, RATIO, LINEAR, detail=detail)


def main() -> bool:
    parser = argparse.ArgumentParser("python -m benchmarks.molecules", description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED_DATA / "molecules" / "muv.csv.gz", help="a gzipped CSV")
    if not (data := parser.parse_args().data.absolute()).is_file():
        raise Unavailable(f"{data} was not found. Name MoleculeNet's muv.csv.gz with --data.")
    paragraph(f"{machine.describe()} {METHOD}")
    with scratch_folder() as folder:
        table([figure.row() for figure in figures(data, folder)])
    return True


if __name__ == "__main__":
    options.exit_with(main)
