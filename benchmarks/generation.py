"""Tunes a language model across eight sites, beside a pooled peft loop on the same number of samples."""

import json
import math
import sys
from pathlib import Path
from statistics import fmean

from benchmarks.harness import fedley_cli, machine, options, process
from benchmarks.harness.errors import Unavailable
from benchmarks.harness.figures import RATIO, SHARE, Figure
from benchmarks.harness.places import SHARED_DATA, scratch_folder
from benchmarks.harness.printing import paragraph, progress, table

MODEL, TEST_ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 40
#: Each side's best of four choices of rate and batch, on training rows that were held out.
OURS = {"rounds": 5, "local_steps": 2, "batch_size": 4, "lr": 0.003}
THEIRS = {"batch_size": 8, "lr": 0.002}
METHOD = (
    f"LoRA of rank 8 on {MODEL}, scored by the loss on the answers of each site's first {TEST_ROWS} test rows. "
    "Fedley's time includes averaging. The loop has one process with a thread a core."
)


def with_fewer_test_rows(folder: Path) -> str:
    if not (SHARED_DATA / "instructions").is_dir():
        raise Unavailable(f"This needs {SHARED_DATA / 'instructions'}.")
    for path in SHARED_DATA.glob("instructions/*/*.jsonl"):
        (own := folder / path.parent.name / path.name).parent.mkdir(exist_ok=True)
        own.write_text("".join(path.read_text().splitlines(True)[: TEST_ROWS if path.stem == "test" else None]))
    return str(folder)


def main() -> bool:
    parser = options.parser_for("generation", __doc__)
    parser.add_argument("--seeds", type=options.positive, default=3, help="how many (%(default)s)")
    arguments, rows = parser.parse_args(), []
    paragraph(f"{machine.describe()} {METHOD}")
    with scratch_folder() as folder:
        common = {"data": with_fewer_test_rows(folder), "sites": "true", "target": "generation", "reserve": 0}
        for seed in range(arguments.seeds):
            progress(f"seed {seed}")
            own = {"model": f"hf:{MODEL}", "seed": seed, "rounds": arguments.rounds or OURS["rounds"]}
            run = fedley_cli.run(common | OURS | own)
            job = {"data": common["data"], "model": MODEL, "samples": run.summary["samples_trained"], "seed": seed}
            command = [
                sys.executable,
                "-m",
                "benchmarks.contenders.peft_loop",
                json.dumps(job | THEIRS | {"before": not seed}),
            ]
            before, after, seconds = json.loads(process.run(command).output.splitlines()[-1])
            rows.append(
                [before or rows[0][0], math.log(run.summary["perplexity"]), after, run.working_seconds, seconds]
            )
            progress(str(rows[-1]))
    before, ours, theirs, our_seconds, their_seconds = map(fmean, zip(*rows, strict=True))
    losses = f"from {before:.3f} to {ours:.3f} and {theirs:.3f}, in {job['samples']} samples; seeds: {len(rows)}"
    figures = [
        Figure("share of the loop's fall in loss", (before - ours) / (before - theirs), SHARE, None, 0.8, losses),
        Figure(
            "speed over the loop",
            their_seconds / our_seconds,
            RATIO,
            None,
            1.5,
            f"{our_seconds:.0f} and {their_seconds:.0f} s",
        ),
    ]
    table([each.row() for each in figures])
    return True


if __name__ == "__main__":
    options.exit_with(main)
