"""The section on the weights that the server gave the clients."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from fedley.records.run import Run
from fedley.report.blocks import Axis, Block, Plot, Row
from fedley.report.by_arm import Cells, data_by_arm, joined, table_by_arm
from fedley.report.comparison import ArmResults, Comparison, Setting
from fedley.report.formatting import decimals
from fedley.report.outcomes import public_rounds
from fedley.report.sections.learning import ROUND, curve_points
from fedley.report.statistics import estimate, evenly_spaced
from fedley.report.stream_summary import StreamSummary

#: Each client of a round, with its share of the round's data and its weight.
Cohort = list[tuple[int, float, float]]

_MOST_CLIENTS_DRAWN = 400
_ROUNDING = 1e-6
_NOTES = {
    "fedlbw.size_concentration": "Concentration by size",
    "fedlbw.concentration": "Concentration",
    "fedlbw.delta": "Loss ratio δ",
    "fedlbw.spearman": "Spearman",
}
_MEANINGS = (
    "Means over the rounds. Concentration is m·Σw² for m weights w, and 1 if all are equal. δ is the smallest proxy "
    "loss over the largest. A noisy or rogue client’s weight is a multiple of its round’s mean. Spearman correlates "
    "the clients’ ranks on the proxy and on clean training data."
)


def weights(comparison: Comparison) -> Iterator[Block]:
    """The weights against the clients' sizes, if they differ from those or some clients are bad."""
    cohorts = {run: [*_cohorts(run)] for one in comparison.settings for arm in one.arms for run in arm.runs}
    reweighted = {run for run in cohorts if any(abs(x - y) > _ROUNDING for one in cohorts[run] for _, x, y in one)}
    if not (reweighted or any(cohorts[run] and _bad_clients(run) for run in cohorts)):
        return

    def points(setting: Setting, arm: ArmResults) -> Iterator[Row]:
        run, heard = arm.runs[0], defaultdict(list)
        title = "" if comparison.single else joined(arm.label, setting.label)
        for cohort in cohorts[run] if comparison.single or run in reweighted else ():
            for client, *pair in cohort:
                heard[client].append(pair)
        clients, kinds = sorted(heard), _bad_clients(run)
        for client in (clients[at] for at in evenly_spaced(len(clients), _MOST_CLIENTS_DRAWN)):
            share, weight = map(fmean, zip(*heard[client], strict=True))
            yield {"panel": title, "kind": kinds.get(client, "sound"), "share": share, "weight": weight}

    def cells(_: Setting, arm: ArmResults) -> Cells:
        runs = [_means(run, cohorts[run]) for run in arm.runs]
        means = {title: estimate(run[title] for run in runs) for title in (runs[0] if runs else ())}
        return {title: decimals(one.mean, 2) if one else "" for title, one in means.items()}

    caption = (
        "Each client’s weight against its share of the round’s data, as means over the rounds of the first seed. "
        f"FedAvg’s weights lie on the grey line. At most {_MOST_CLIENTS_DRAWN} clients are shown."
    )
    data = sorted(data_by_arm(comparison, points), key=lambda row: row["kind"] != "sound")
    x, y = Axis("share", "Share of the data (%)", 100), Axis("weight", "Weight (%)", 100)
    yield Plot("weights", caption, data, x, y, "points", "kind", has_diagonal=True)
    if comparison.single:
        data = [{"note": title, **row} for key, title in _NOTES.items() for row in curve_points([*cohorts], key)]
        yield Plot("fedlbw", "FedLBW’s notes in each round.", data, ROUND, Axis("mean"), series="note")
    yield table_by_arm(comparison, "weights", cells, _MEANINGS)


def _cohorts(run: Run) -> Iterator[Cohort]:
    """Of the rounds with two or more weights."""
    if records := [record for record in public_rounds(run) if len(record.get("weights") or ()) > 1]:
        stream = StreamSummary(run.stream)
        for record in records:
            clients = record["returned"]
            sizes = [stream.task_counts[stream.orders[client][record["stage"]]][client] for client in clients]
            total = sum(sizes) or 1
            yield list(zip(clients, [size / total for size in sizes], record["weights"], strict=True))


def _bad_clients(run: Run) -> dict[int, str]:
    """What is wrong with each. One that is both counts as rogue, since its labels have no effect."""
    bad = (run.ended and run.summary.get("bad_clients")) or {}
    return dict.fromkeys(bad.get("noisy", ()), "noisy labels") | dict.fromkeys(bad.get("rogue", ()), "sends noise")


def _means(run: Run, cohorts: Sequence[Cohort]) -> dict[str, float | None]:
    """A run's entries in the table, as means over its rounds."""
    bad, notes = _bad_clients(run), [record.get("notes", {}) for record in run.rounds]
    values = {
        "Concentration": [len(one) * sum(weight**2 for _, _, weight in one) for one in cohorts],
        "Loss ratio δ": [one.get("fedlbw.delta") for one in notes],
        "Bad clients’ weight": [len(one) * weight for one in cohorts for client, _, weight in one if client in bad],
        "Spearman": [one.get("fedlbw.spearman") for one in notes],
    }
    return {title: found.mean if (found := estimate(own)) else None for title, own in values.items()}
