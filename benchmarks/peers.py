"""Times Fedley beside a plain PyTorch loop, pfl-research and Flower, on the same clients and cohorts."""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from benchmarks.contenders.job import Job
from benchmarks.harness import fashion, fedley_cli, machine, options
from benchmarks.harness.errors import Failed, Unavailable
from benchmarks.harness.figures import RATIO, Figure
from benchmarks.harness.jobs import job_like
from benchmarks.harness.launch import FLOWER, PEERS, PFL, PFL_TORCHRUN, PLAIN, Peer
from benchmarks.harness.memory import MEGABYTE, PeakMemory
from benchmarks.harness.printing import milliseconds, paragraph, progress, table, times
from benchmarks.harness.workloads import WORKLOADS, Workload

FEDLEY = "fedley"
UNCOMPILED = "fedley, no C compiler"
RIVALS = (PLAIN.name, PFL.name, PFL_TORCHRUN.name)
"""The target is set against the fastest of these."""
ACCURACY_TOLERANCE = 0.03
METHOD = (
    "Figures are means over seeds. A round's time includes the first round, and Fedley's checkpoints, but no "
    "evaluation. The peers are handed standardised arrays; Fedley starts from its cache. Memory is the peak "
    "proportional set size of all processes. The matmul share counts the products of textbook SGD."
)


@dataclass(frozen=True)
class Measurement:
    round_seconds: float
    median_round_seconds: float
    process_seconds: float
    peak_bytes: int
    accuracy: float
    samples_a_round: float
    versions: dict[str, str]


Results = dict[str, dict[int, Measurement]]
"""By contender, then seed."""


def measure_fedley(workload: Workload, seed: int, data: Path, compiled: bool = True) -> tuple[Measurement, Job]:
    peak = PeakMemory()
    run = fedley_cli.run(workload.settings(seed=seed), peak, None if compiled else {"FEDLEY_NATIVE": "0"})
    job = job_like(run, data)
    measurement = Measurement(
        round_seconds=run.mean_round_seconds,
        median_round_seconds=run.median_round_seconds,
        process_seconds=run.process_seconds,
        peak_bytes=peak.bytes,
        accuracy=run.summary["accuracy"],
        samples_a_round=job.samples_trained / workload.rounds,
        versions=run.summary["versions"],
    )
    return measurement, job


def measure_peer(peer: Peer, job: Job) -> Measurement:
    peak = PeakMemory()
    outcome, process_seconds = peer.run(job, peak)
    return Measurement(
        round_seconds=outcome.mean_round_seconds,
        median_round_seconds=outcome.median_round_seconds,
        process_seconds=process_seconds,
        peak_bytes=peak.bytes,
        accuracy=outcome.accuracy,
        samples_a_round=job.samples_trained / len(job.cohorts),
        versions=outcome.versions,
    )


def race(workload: Workload, seeds: int, peer_seeds: dict[Peer, int], data: Path) -> tuple[Results, list[str]]:
    """Runs all contenders on one seed before the next, so that the machine's drift hits them alike."""
    results: Results = defaultdict(dict)
    failures = []
    for seed in range(seeds):
        progress(f"{workload.name}, seed {seed}: {FEDLEY}")
        results[FEDLEY][seed], job = measure_fedley(workload, seed, data)
        if seed == 0:
            results[UNCOMPILED][seed], _ = measure_fedley(workload, seed, data, compiled=False)
        peers = [peer for peer, count in peer_seeds.items() if seed < count]
        for peer in reversed(peers) if seed % 2 else peers:
            progress(f"{workload.name}, seed {seed}: {peer.name}")
            try:
                results[peer.name][seed] = measure_peer(peer, job)
            except Failed as failure:
                failures.append(f"{peer.name} failed on seed {seed}: {failure}")
    return dict(results), failures


def speedup(results: Results, name: str) -> float:
    """Over the seeds that this contender ran, since cohorts differ in size from seed to seed."""
    theirs = sum(measurement.round_seconds for measurement in results[name].values())
    return theirs / sum(results[FEDLEY][seed].round_seconds for seed in results[name])


def contender_row(results: Results, name: str, ceiling_samples_a_second: float) -> dict[str, str]:
    runs = results[name].values()
    rounds = [run.round_seconds for run in runs]
    samples_a_second = sum(run.samples_a_round for run in runs) / sum(rounds)
    return {
        "contender": name,
        "seeds": str(len(runs)),
        "round": milliseconds(fmean(rounds)),
        "over seeds": f"{min(rounds) * 1000:,.0f}–{max(rounds) * 1000:,.0f}",
        "÷ Fedley's": times(speedup(results, name)),
        "median round": milliseconds(fmean(run.median_round_seconds for run in runs)),
        "process": f"{fmean(run.process_seconds for run in runs):.1f} s",
        "memory": f"{fmean(run.peak_bytes for run in runs) / MEGABYTE:,.0f} MB",
        "accuracy": f"{fmean(run.accuracy for run in runs):.4f}",
        "matmul share": f"{samples_a_second / ceiling_samples_a_second:.0%}",
    }


def targets(workload: Workload, results: Results) -> list[Figure]:
    figures = []
    if speedups := {name: speedup(results, name) for name in RIVALS if name in results}:
        name = f"speed-up over the fastest of {', '.join(speedups)}"
        figures.append(Figure(name, min(speedups.values()), RATIO, at_least=workload.target_speedup))
    if plain := results.get(PLAIN.name):
        gap = abs(fmean(results[FEDLEY][seed].accuracy - run.accuracy for seed, run in plain.items()))
        figures.append(Figure("mean accuracy's gap to plain", gap, "{:.4f}", at_most=ACCURACY_TOLERANCE))
    return figures


def report(workload: Workload, results: Results, arithmetic: machine.Arithmetic) -> None:
    sample_flops = arithmetic.sample_flops[workload.model]
    paragraph(f"## {workload.name}: {workload}, {workload.rounds} rounds")
    paragraph(
        f"Training takes {sample_flops / 1e6:.2f} MFLOP a sample. "
        f"Float32 matmul reaches {arithmetic.flops_a_second / 1e9:.0f} GFLOP/s."
    )
    table([contender_row(results, name, arithmetic.flops_a_second / sample_flops) for name in results])
    table([figure.row() for figure in targets(workload, results)])
    versions = {
        f"{package} {number}"
        for runs in results.values()
        for run in runs.values()
        for package, number in run.versions.items()
    }
    paragraph(f"Versions: {', '.join(sorted(versions))}.")


def ready_peers(names: Sequence[str], seeds: int, flower_seeds: int) -> dict[Peer, int]:
    """Installs the peers, and gives each one that can run its number of seeds."""
    peer_seeds, lines = {}, []
    for peer in (peer for name, peer in PEERS.items() if name in names):
        try:
            peer.prepare()
        except Unavailable as reason:
            lines.append(f"- {peer.name}: NOT RUN: {reason}")
            continue
        peer_seeds[peer] = min(seeds, flower_seeds) if peer is FLOWER else seeds
        fewer = f"; only {peer_seeds[peer]} of the seeds, as it is slow" if peer_seeds[peer] < seeds else ""
        lines.append(f"- {peer.name}: {peer.description}{fewer}")
    paragraph("\n".join(lines))
    return peer_seeds


def parse_arguments() -> argparse.Namespace:
    parser = options.parser_for("peers", f"{__doc__} Fedley always runs, since it draws them.")
    options.add_selection(parser, "--workloads", WORKLOADS)
    options.add_selection(parser, "--contenders", [FEDLEY, *PEERS])
    parser.add_argument("--seeds", type=options.positive, default=3, help="how many (%(default)s)")
    parser.add_argument(
        "--flower-seeds", type=options.positive, default=1, help="how many of them Flower runs (%(default)s)"
    )
    return parser.parse_args()


def main() -> bool:
    arguments = parse_arguments()
    paragraph(f"{machine.describe()} {METHOD}")
    peer_seeds = ready_peers(arguments.contenders, arguments.seeds, arguments.flower_seeds)
    all_ran = True
    with fashion.prepared() as data:
        for workload in (WORKLOADS[name] for name in arguments.workloads):
            workload = replace(workload, rounds=arguments.rounds or workload.rounds)
            arithmetic = machine.measure_arithmetic()
            results, failures = race(workload, arguments.seeds, peer_seeds, data)
            report(workload, results, arithmetic)
            for message in failures:
                paragraph(message)
                all_ran = False
    return all_ran


if __name__ == "__main__":
    options.exit_with(main)
