"""The sections on what the runs were given: assumptions, data, tuning and settings."""

from collections import defaultdict
from collections.abc import Iterator

from fedley.core.config import flatten
from fedley.core.settings import EXECUTION_KEYS
from fedley.report.blocks import Axis, Block, Bullets, Paragraph, Plot
from fedley.report.comparison import Comparison
from fedley.report.formatting import NO_VALUE, assumption_name, setting_name, setting_value, settings_text
from fedley.report.merging import agreed
from fedley.report.sections.results import ranked_by
from fedley.report.statistics import evenly_spaced
from fedley.report.stream_summary import StreamSummary
from fedley.report.table import ReportTable

# Of more, a heat map shows a sample: averaging them would hide the very skew that it is there to show.
_MOST_DRAWN = 100
# These change no result, or are shown elsewhere.
_UNSHOWN_SETTINGS = {"format", "method", "seed", *EXECUTION_KEYS} - {"device"}
_SET_BY_A_STREAM_FILE = {"clients", "alpha", "tasks", "rho"}


def assumptions(comparison: Comparison) -> Iterator[Block]:
    """What each method needs beyond FedAvg."""
    assumed: dict[str, dict[tuple[str, str], None]] = defaultdict(dict)
    for outcome in comparison.study.outcomes:
        if "assumes" in outcome.summary:
            assumed[outcome.entry.arm] |= dict.fromkeys((outcome.summary["assumes"] or {}).items())
    rows = [[label, assumption_name(key), text] for label, needs in assumed.items() for key, text in needs]
    caption = "What a method needs beyond FedAvg, as its parts declare it. One that is not listed needs nothing more."
    yield ReportTable(["Method", "Assumes", "In what way"], rows, caption, name="assumptions").grouped(1)
    if assumed and not rows:
        yield Paragraph("Nothing beyond what FedAvg needs.")


def data(comparison: Comparison) -> Iterator[Block]:
    """Each data set, and how the first run spread the samples over clients and tasks."""
    summaries = [outcome.summary for outcome in comparison.study.outcomes if "data_digest" in outcome.summary]
    rows = []
    for one in reversed({summary["data_digest"]: summary for summary in summaries[::-1]}.values()):
        notes = one.get("data_notes") or [f"{one['train_samples']:,} training and {one['test_samples']:,} test samples"]
        rows += [("" if at else str(one["data"]), note) for at, note in enumerate(notes)]
        rows.append(("Data digest", one["data_digest"]))
    yield ReportTable((), rows)
    if stream := comparison.stream:
        if not comparison.single:
            yield Paragraph(f"The first run has {stream.shape}, as follows. Other runs may differ.")
        yield from _partition_plots(stream, with_orders=bool(comparison.single))
        yield from [stream.overview(), *stream.domain_tables()]


def tuning(comparison: Comparison) -> Iterator[Block]:
    """What tuning tried and chose."""
    rows, varied = [], comparison.index.varied
    by_fold = any(tuned.seeds is not None or tuned.fold is not None for tuned in comparison.index.tuned)
    for tuned in comparison.index.tuned:
        score = next(one.score for one in comparison.settings if one.point == tuned.point)
        trials = "; ".join(f"{settings_text(one['settings'])}: {score.text(one['score'])}" for one in tuned.trials)
        point = [setting_value(tuned.point.get(key)) for key in varied]
        seeds = "all seeds" if tuned.seeds is None else f"seed {', '.join(map(str, tuned.seeds))}"
        tested = [seeds if tuned.fold is None else f"fold {tuned.fold}"] * by_fold
        chosen = (settings_text(tuned.chosen) or NO_VALUE) + " (at the edge)" * bool(tuned.at_edge)
        rows.append([*point, tuned.arm, *tested, chosen, trials])
    caption = f"What tuning chose, by {ranked_by(comparison.settings)} on validation data."
    caption += f" {NO_VALUE} marks a trial that diverged or failed."
    header = [*map(setting_name, varied), "Method", *["For"] * by_fold, "Chosen", "Validation scores"]
    yield ReportTable(header, rows, caption, name="tuning")


def settings(comparison: Comparison) -> Iterator[Block]:
    """The settings that all runs share, those that are varied, and each arm's own."""
    index, outcomes = comparison.index, comparison.study.outcomes
    unshown = {*_UNSHOWN_SETTINGS, *index.varied, *(key for tuned in index.tuned for key in tuned.chosen)}
    configs, recipes = defaultdict(list), {}
    for outcome in outcomes:
        if outcome.run:
            config, label = flatten(outcome.run.config), outcome.entry.arm
            hidden = unshown | _SET_BY_A_STREAM_FILE if config.get("stream") else unshown
            configs[label].append({key: value for key, value in config.items() if key not in hidden})
            recipes[label] = outcome.summary.get("method", label)
    if not configs:
        return
    shared = agreed([config for each in configs.values() for config in each])
    yield Bullets([settings_text({key: value}) for key, value in shared.items()], "columns")
    rows = [(f"Varied: {setting_name(key)}", ", ".join(map(setting_value, one))) for key, one in index.varied.items()]
    for label, each in configs.items():
        own = {} if recipes[label] == label else {"method": recipes[label]}
        if own := own | {key: value for key, value in agreed(each).items() if key not in shared}:
            rows.append((label, settings_text(own)))
    versions = (", ".join(map(" ".join, one.summary.get("versions", {}).items())) for one in outcomes)
    rows += [("Versions", text) for text in dict.fromkeys(versions) if text]
    if comparison.single:
        command = "deploy" if "deployment" in comparison.single.summary else "run"
        rows.append(("To repeat this run", f"fedley {command} config.toml --out NEW"))
    yield ReportTable((), rows)


def _partition_plots(stream: StreamSummary, *, with_orders: bool) -> Iterator[Plot]:
    clients = {at: stream.client_name(at) for at in evenly_spaced(len(stream.counts), _MOST_DRAWN)}
    note = f" {len(clients)} of the {len(stream.counts):,} clients are shown." * (len(clients) < len(stream.counts))

    def heat_map(name: str, caption: str, x: str, names: dict[int, str], matrix: list[list[int]], shade: Axis) -> Plot:
        columns = [[*names][at] for at in evenly_spaced(len(names), _MOST_DRAWN)]
        caption += note + f" {len(columns)} of the {len(names):,} columns are shown." * (len(columns) < len(names))
        data = [{"client": clients[row], x: names[at], shade.key: matrix[row][at]} for row in clients for at in columns]
        return Plot(name, caption, data, Axis(x, x.title()), Axis("client", "Client"), shade)

    for word, _, names, counts in stream.partitions:
        caption = f"Training samples of each {word} at each client, shaded by their square root."
        caption += f" {stream.note_on_groups}".rstrip() * (word == stream.group)
        yield heat_map(f"samples-by-{word}", caption, word, names, counts, Axis("samples", "Samples", is_amount=True))
    if with_orders and len(stream.tasks) > 1:
        caption, stages = "The task that each client works on in each stage.", {x: str(x) for x in range(stream.stages)}
        yield heat_map("task-orders", caption, "stage", stages, stream.orders, Axis("task", "Task"))
