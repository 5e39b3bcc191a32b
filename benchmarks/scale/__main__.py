"""Measures how Fedley's time and memory grow, each figure against its target."""

from collections.abc import Callable, Iterator

from benchmarks.harness import machine, options
from benchmarks.harness.errors import Failed, Unavailable
from benchmarks.harness.figures import Figure
from benchmarks.harness.memory import NOISE_MEGABYTES
from benchmarks.harness.places import scratch_folder
from benchmarks.harness.printing import paragraph, progress, table
from benchmarks.scale import cores, growth, population, start, storage
from benchmarks.scale.bench import Bench

CHECKS: dict[str, Callable[[Bench], Iterator[Figure]]] = {
    "help": start.help_text,
    "second-start": start.second_start,
    "clients": population.clients,
    "stream": population.stream,
    "rounds": growth.rounds,
    "cohort": growth.cohort,
    "checkpoints": storage.checkpoints,
    "evaluation": cores.evaluation,
    "busy-core": cores.busy_core,
    "scaffold": storage.scaffold,  # last, since it leaves the disk busy
}
METHOD = f"Memory is the proportional set size of all processes; up to {NOISE_MEGABYTES} MB counts as no growth."


def main() -> bool:
    parser = options.parser_for("scale", f"{__doc__} The check `rounds` ignores --rounds.")
    options.add_selection(parser, "--checks", CHECKS)
    arguments = parser.parse_args()
    paragraph(f"{machine.describe()} {METHOD}")
    rows, notes, all_ran = [], [], True
    for name in arguments.checks:
        progress(name)
        try:
            with scratch_folder() as folder:
                for figure in CHECKS[name](Bench(folder, arguments.rounds)):
                    rows.append({"check": name, **figure.row()})
        except Unavailable as reason:
            notes.append(f"{name}: NOT MEASURED: {reason}")
        except Failed as failure:
            notes.append(f"{name} failed: {failure}")
            all_ran = False
    table(rows)
    for note in notes:
        paragraph(note)
    return all_ran


if __name__ == "__main__":
    options.exit_with(main)
