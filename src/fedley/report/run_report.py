"""A run's report.html."""

import math
from itertools import pairwise
from pathlib import Path

import numpy as np

from fedley.core.text import counted, format_seconds
from fedley.records.run import REPORT, STREAM, Run
from fedley.report import run_facts
from fedley.report.page import Block, Figure, Folded, Paragraph, Section, Tiles, write_page
from fedley.report.run_weights import weight_blocks
from fedley.report.stream_facts import CLASS_OF_A_MOLECULE, StreamFacts
from fedley.report.svg_charts import FULL_WIDTH, HALF_WIDTH, evenly_spaced, heat_map, line_chart, ranked_bars
from fedley.report.table import Table
from fedley.report.wording import ACCURACY, flattened, percent, setting_value, tracked_score

# Of more clients a heat map shows a sample: averaging them would hide the very skew it is there to show.
_MOST_CLIENTS_DRAWN = 160
_MOST_STAGES_MARKED = 30


def write_run_report(run: Run) -> Path:
    """Write the self-contained page of a finished, diverged or unfinished run."""
    notices = [Paragraph(notice, "notice") for notice in run_facts.run_notices(run)]
    scores = run_facts.score_facts(run)
    aware = [Paragraph(f"{name}: {text}") for name, text in run_facts.task_aware_facts(run)]
    sections = [
        Section("", [*notices, *([Tiles(scores)] if scores else []), *aware]),
        Section("Learning", _curves(run)),
    ]
    subtitle = f"Model {run.config.get('model', 'unnamed')}, seed {run.config.get('seed', 0)}"
    # A run killed as it began has no stream yet.
    if (run.folder / STREAM).is_file():
        stream = StreamFacts(run.stream)
        subtitle += f"; {stream.shape}"
        sections += [
            Section(f"Spread over clients and {'assays' if stream.of_assays else 'classes'}", _spread(run, stream)),
            Section("The clients’ weights", weight_blocks(run, stream)),
            Section("Tasks", _tasks(run, stream)),
            Section("Who holds what", [_holdings(stream), *_domain_holdings(stream), Table((), stream.facts())]),
        ]
    sections += [
        Section("Costs", _costs(run)),
        Section("What the method assumes", _assumptions(run)),
        Section("Data", _data(run)),
        Section("Settings", _settings(run)),
    ]
    return write_page(run.folder / REPORT, run_facts.run_title(run), subtitle, sections)


def _curves(run: Run) -> list[Block]:
    ends = [one["round"] for one, following in pairwise(run.rounds) if one["stage"] != following["stage"]]
    ends = ends if len(ends) <= _MOST_STAGES_MARKED else []
    figures: list[Block] = []
    score = next((found for one in run.rounds if (found := tracked_score(one)) is not ACCURACY), ACCURACY)
    curve = [(one["round"], 100 * one[score.key]) for one in run.rounds if one.get(score.key) is not None]
    y_title, top = f"{score.title} (%)", 100 if score is ACCURACY else None
    if curve:
        caption = f"{score.title} on all held-out samples"
        caption += ", of every task. Dashed lines end stages." if ends else "."
        chance = run_facts.summary_so_far(run).get(f"{score.key}_chance")
        level = [] if chance is None else [(0, 100 * chance), (curve[-1][0], 100 * chance)]
        caption += " The level line is chance." if level else ""
        figures.append(Figure(line_chart(curve, y_title, stage_ends=ends, top=top, beside=level), caption, wide=False))
    if loss := [(one["round"], one["loss"]) for one in run.rounds if one.get("loss") is not None]:
        caption = "Local training loss, averaged over the clients whose update was accepted."
        figures.append(Figure(line_chart(loss, "Training loss", stage_ends=ends), caption, wide=False))
    clock = {one["round"]: float(one["simulated_seconds"]) for one in run.rounds if "simulated_seconds" in one}
    if curve and clock:
        chart = line_chart(
            [(clock[number], value) for number, value in curve],
            y_title,
            stage_ends=[clock[end] for end in ends],
            top=top,
            x_title="Simulated time (s)",
        )
        caption = f"{score.title} by the simulated clock of the clients’ links and compute."
        figures.append(Figure(chart, caption, wide=False))
    return figures


def _spread(run: Run, stream: StreamFacts) -> list[Block]:
    summary = run_facts.summary_so_far(run)
    figures: list[Block] = []
    per_client = enumerate(summary.get("per_client") or ())
    if clients := [(stream.client_name(client), score) for client, score in per_client if score is not None]:
        worst = math.ceil(len(clients) / 10)
        chart = ranked_bars(clients, f"{counted(len(clients), 'client')}, worst first", "Score (%)", worst=worst)
        caption = f"Scores run {_extremes(clients)}. B10 averages the clients left of the dashed line."
        figures.append(Figure(chart, caption, wide=False))
    if classes := [(name, recall) for name, recall in (summary.get("per_class") or {}).items() if recall is not None]:
        chart = ranked_bars(classes, f"{counted(len(classes), 'class', 'classes')}, worst first", "Recall (%)")
        figures.append(Figure(chart, f"Recall runs {_extremes(classes)}.", wide=False))
    if assays := [(name, score) for name, score in (summary.get("per_assay") or {}).items() if score is not None]:
        chart = ranked_bars(assays, f"{counted(len(assays), 'assay')}, worst first", "Pooled AP (%)")
        figures.append(Figure(chart, f"AP runs {_extremes(assays)}.", wide=False))
    return figures


def _extremes(scores: list[tuple[str, float]]) -> str:
    low, high = (pick(scores, key=lambda entry: entry[1]) for pick in (min, max))
    return f"from {percent(low[1])} at “{low[0]}” to {percent(high[1])} at “{high[0]}”"


def _tasks(run: Run, stream: StreamFacts) -> list[Block]:
    if len(stream.tasks) == 1:
        return []
    tasks, stages = range(len(stream.tasks)), [str(stage) for stage in range(stream.stages)]
    blocks: list[Block] = []
    scores = np.array(run_facts.summary_so_far(run).get("task_scores") or (), dtype=float)
    if scores.ndim == 2 and not np.isnan(scores).all():
        titles = ("Task", "After stage", "percent")
        names = [stream.task_name(task) for task in tasks]
        # AP is often a few percent.
        top = 100 * float(np.nanmax(scores)) if stream.of_assays else 100
        chart = heat_map(100 * scores.T, names, stages[: len(scores)], titles=titles, top=top, width=HALF_WIDTH)
        blocks.append(
            Figure(chart, "Each task’s score (%) after each stage. A row that fades is forgotten.", wide=False)
        )
    clients, sampled = _drawn_clients(stream)
    chart = heat_map(
        np.array([stream.orders[client] for client in clients], dtype=float),
        [stream.client_name(client) for client in clients],
        stages,
        titles=("Client", "Stage", "(task)"),
        top=len(tasks) - 1,
        width=HALF_WIDTH,
    )
    blocks.append(Figure(chart, f"Task orders: the task that each client works on in each stage.{sampled}", wide=False))
    members = [(f"Task {task}", stream.task_members(task, 30)) for task in tasks]
    return [*blocks, *_task_precision(run, stream), Folded("What each task holds", [Table((), members)])]


def _task_precision(run: Run, stream: StreamFacts) -> list[Block]:
    summary = run_facts.summary_so_far(run)
    if not summary.get("task_assays"):
        return []
    by_task = zip(summary["task_scores"][-1], summary["task_chance"], summary["task_assays"], strict=True)
    rows = [
        [stream.task_name(task), percent(score), percent(chance), f"{assays:,}"]
        for task, (score, chance, assays) in enumerate(by_task)
    ]
    caption = "An assay is scored in a task if its molecules there have both outcomes. Chance is the positive rate."
    return [Table(["Task", "Final AP", "Chance", "Assays scored"], rows, caption, (1, 2, 3))]


def _holdings(stream: StreamFacts) -> Figure:
    clients, sampled = _drawn_clients(stream)
    classes = stream.classes_by_task
    counts = np.array([stream.counts[client] for client in clients], dtype=float)[:, classes]
    chart = heat_map(
        counts,
        [stream.client_name(client) for client in clients],
        [stream.classes[member] for member in classes],
        titles=("Client", "Class", "samples"),
        top=counts.max(),
        width=FULL_WIDTH,
        dividers=stream.task_starts if len(stream.tasks) <= _MOST_STAGES_MARKED else (),
        root=True,
    )
    grouped = " Classes are in the order of their tasks." if stream.tasks_split_classes else ""
    caption = f"Training samples of each class at each client, shaded by their square root.{grouped}{sampled}"
    caption += f" {CLASS_OF_A_MOLECULE}" * stream.of_assays
    return Figure(chart, caption)


def _domain_holdings(stream: StreamFacts) -> list[Block]:
    if not stream.domains:
        return []
    clients, sampled = _drawn_clients(stream)
    counts = np.array([stream.domain_counts[client] for client in clients], dtype=float)
    names, titles = [stream.client_name(client) for client in clients], ("Client", "Domain", "samples")
    chart = heat_map(counts, names, stream.domains, titles=titles, top=counts.max(), width=FULL_WIDTH, root=True)
    return [Figure(chart, f"The same samples by domain.{sampled}"), *stream.domain_tables()]


def _drawn_clients(stream: StreamFacts) -> tuple[list[int], str]:
    total = len(stream.counts)
    clients = evenly_spaced(total, _MOST_CLIENTS_DRAWN)
    return clients, f" {len(clients)} of the {total:,} clients are shown." if len(clients) < total else ""


def _costs(run: Run) -> list[Block]:
    facts = run_facts.cost_facts(run)
    if (seconds := run_facts.summary_so_far(run).get("eval_seconds")) is not None:
        facts.append(("Evaluation time", format_seconds(seconds)))
    if run.rounds:
        asked, accepted = (sum(len(one[key]) for one in run.rounds) for key in ("selected", "returned"))
        late = sum(len(one.get("late", ())) for one in run.rounds)
        missed = f"; {late:,} missed the deadline" if late else ""
        facts.append(("Updates", f"{accepted:,} accepted of {asked:,} asked for{missed}"))
    return [Table((), facts)] if facts else []


def _assumptions(run: Run) -> list[Block]:
    if not run.ended:
        return []
    facts = run_facts.assumption_facts(run)
    return [Table((), facts) if facts else Paragraph("Nothing beyond what FedAvg needs.")]


def _data(run: Run) -> list[Block]:
    if not run.ended:
        return []
    summary = run.summary
    notes = summary.get("data_notes") or []
    facts = [
        ("Name", summary.get("data")),
        ("Size", f"{summary['train_samples']:,} training and {summary['test_samples']:,} test samples"),
        *(("Note", note) for note in ([notes] if isinstance(notes, str) else notes)),
        ("Data digest", summary.get("data_digest")),
        ("Stream digest", summary.get("stream_digest")),
        (
            "Versions",
            ", ".join(f"{name} {number}" for name, number in (summary.get("versions") or {}).items()),
        ),
    ]
    return [Table((), [(name, value) for name, value in facts if value])]


def _settings(run: Run) -> list[Block]:
    rows = [(key, setting_value(value)) for key, value in flattened(run.config).items() if key != "format"]
    return [Table((), rows, "To repeat this run: fedley run config.toml --out NEW")]
