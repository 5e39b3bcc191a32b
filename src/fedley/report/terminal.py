"""Runs, streams and studies as Rich renderables. All text goes in as `Text`, so none is read as markup."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.text import Text

from fedley.core.errors import some_of
from fedley.core.text import counted
from fedley.records.run import Run
from fedley.report import answer, claim_results, run_facts, study_tables
from fedley.report.comparison import Comparison
from fedley.report.outcomes import read_claims, read_studies
from fedley.report.privacy import privacy_facts
from fedley.report.stream_facts import StreamFacts
from fedley.report.table import ReportTable, Strong
from fedley.report.wording import one_line

_MOST_CLIENTS_LISTED = 20
_MOST_TASKS_LISTED = 10
_MOST_ROWS_LISTED = 48
_MOST_PROBLEMS_LISTED = 10


def run_table(run: Run, score: str | None = None) -> RenderableType:
    """A run's scores, costs and assumptions, under whatever qualifies them."""
    facts = rich.table.Table.grid(padding=(0, 2))
    facts.add_column(no_wrap=True)
    facts.add_column(overflow="fold")
    for name, value, meaning in run_facts.score_facts(run, score):
        facts.add_row(_text(name), Text.assemble((value, "bold"), (f"  {meaning}", "dim")))
    for name, text in [*run_facts.task_aware_facts(run), *run_facts.cost_facts(run), *run_facts.assumption_facts(run)]:
        facts.add_row(_text(name), _text(text))
    for name, text in privacy_facts(run_facts.summary_so_far(run)):
        facts.add_row(_text(name), _text(f"{text} The report says what lies outside a guarantee."))
    notices = [_text(notice, "yellow") for notice in run_facts.run_notices(run, score)]
    return Group(_text(run_facts.run_title(run), "bold"), *notices, facts)


def stream_view(stream_document: Mapping[str, Any]) -> RenderableType:
    """Who holds what, and in which order the clients meet the tasks."""
    stream = StreamFacts(stream_document)
    facts = [*stream.facts(), ("Digest", stream_document["digest"])]
    parts = [
        _text(f"A stream of {stream.shape}", "bold"),
        table_view(ReportTable((), facts)),
        Text(),
        _Holdings(stream, stream.groups.title(), stream.classes, stream.counts, stream.classes_by_task),
        *([_text(stream.note_on_groups, "dim")] if stream.note_on_groups else []),
    ]
    if stream.domains:
        parts += [
            Text(),
            _Holdings(stream, "Domains", stream.domains, stream.domain_counts, range(len(stream.domains))),
        ]
    for table in stream.domain_tables():
        parts += [Text(), table_view(table)]
    if len(stream.tasks) > 1:
        parts += [Text(), table_view(_task_members(stream)), Text(), table_view(_task_orders(stream))]
    return Group(*parts)


def study_view(folder: str | Path) -> RenderableType:
    """For each study in the folder, its table, the answer in words and its failed runs; then any claims."""
    parts: list[RenderableType] = []
    for study in read_studies(Path(folder)):
        parts += [*_study(Comparison(study)), Text()]
    if claims := read_claims(Path(folder)):
        parts += [table_view(claim_results.claims_table(claims, brief=True)), Text()]
        parts.append(_text(claim_results.claims_headline(claims), "bold"))
        parts += [_bullets([f"Departure: {departure}" for departure in claims.departures]), Text()]
    return Group(*parts[:-1])


def _study(comparison: Comparison) -> list[RenderableType]:
    title = ", ".join(filter(None, [comparison.study.name, answer.extent(comparison)]))
    table = study_tables.scores_table(comparison, brief=True)
    if len(table.rows) > _MOST_ROWS_LISTED and (leaders := study_tables.leaders_table(comparison)).rows:
        table = leaders if len(comparison.settings) > answer.MOST_SENTENCES else table
    # The answer follows the table, since the end of the output is what stays on the screen.
    parts = [_text(title, "bold"), table_view(_cut(table, _MOST_ROWS_LISTED)), Text()]
    parts += [_text(sentence) for sentence in answer.grounds(comparison)]
    parts += [_text(caution, "yellow") for caution in answer.cautions(comparison)]
    parts += [_text(answer.headline(comparison), "bold"), _bullets(answer.findings(comparison))]
    if (problems := study_tables.problems_table(comparison.study)).rows:
        parts += [Text(), table_view(_cut(problems, _MOST_PROBLEMS_LISTED))]
    return parts


def _cut(table: ReportTable, limit: int) -> ReportTable:
    hidden = len(table.rows) - limit
    if hidden <= 0:
        return table
    caption = f"… and {counted(hidden, 'more row')} in the report. {table.caption}"
    return replace(table, rows=table.rows[:limit], caption=caption)


def _bullets(items: list[str]) -> RenderableType:
    grid = rich.table.Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for item in items:
        grid.add_row("•", _text(item))
    return grid if items else Group()


@dataclass
class _Holdings:
    """Each client's samples by class or domain if that fits the terminal, or else its largest few."""

    stream: StreamFacts
    kind: str
    names: Sequence[str]
    counts: Sequence[Sequence[int]]
    order: Sequence[int]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        stream = self.stream
        clients = range(min(len(stream.counts), _MOST_CLIENTS_LISTED))
        hidden = len(stream.counts) - len(clients)
        caption = f"… and {counted(hidden, 'more client')}." if hidden else ""
        header = [
            "Client",
            "Samples",
            *(one_line(self.names[member], 12 if stream.group == "class" else 24) for member in self.order),
        ]
        leads = [[one_line(stream.client_name(client), 24), f"{stream.sizes[client]:,}"] for client in clients]
        rows = [
            [*lead, *(str(self.counts[client][member] or "·") for member in self.order)]
            for client, lead in enumerate(leads)
        ]
        if _width([header, *rows]) <= options.max_width:
            yield table_view(ReportTable(header, rows, caption, numeric=range(1, len(header))))
        else:
            rows = [[*lead, *self._largest(client)] for client, lead in enumerate(leads)]
            header = ["Client", "Samples", self.kind, f"Largest {self.kind.lower()}"]
            yield table_view(ReportTable(header, rows, caption, numeric=(1, 2)))

    def _largest(self, client: int) -> tuple[str, str]:
        held = +Counter(dict(enumerate(self.counts[client])))
        shares = (
            f"{one_line(self.names[member], 24)} ({count / held.total():.0%})" for member, count in held.most_common(3)
        )
        return f"{len(held):,}", ", ".join(shares)


def _task_members(stream: StreamFacts) -> ReportTable:
    shown = range(min(len(stream.tasks), _MOST_TASKS_LISTED))
    hidden = len(stream.tasks) - len(shown)
    return ReportTable(
        ["Task", "Samples", "Domains" if stream.domains else stream.groups.title()],
        [[str(task), f"{sum(stream.task_counts[task]):,}", stream.task_members(task, 6)] for task in shown],
        f"… and {counted(hidden, 'more task')}." if hidden else "",
        numeric=(1,),
    )


def _task_orders(stream: StreamFacts) -> ReportTable:
    followers: dict[tuple[int, ...], list[str]] = {}
    for client, order in enumerate(stream.orders):
        followers.setdefault(tuple(order), []).append(stream.client_name(client))
    commonest = sorted(followers.items(), key=lambda entry: -len(entry[1]))[:_MOST_TASKS_LISTED]
    hidden = len(followers) - len(commonest)
    return ReportTable(
        ["Task order", "Clients"],
        [[" ".join(map(str, order)), some_of(names)] for order, names in commonest],
        f"… and {counted(hidden, 'more order')}." if hidden else "",
    )


def _width(rows: list[list[str]]) -> int:
    """The terminal columns that `table_view` needs to show these rows unwrapped."""
    return sum(max(map(cell_len, column)) + 2 for column in zip(*rows, strict=True)) - 2


def table_view(table: ReportTable) -> RenderableType:
    drawn = rich.table.Table(
        box=box.SIMPLE_HEAD if table.header else None,
        show_header=bool(table.header),
        show_edge=False,
        pad_edge=False,
        padding=(0, 1, 0, 0) if table.header else (0, 2, 0, 0),
    )
    for index, title in enumerate(table.header or ("", "")):
        numeric = index in table.numeric
        drawn.add_column(_text(title), justify="right" if numeric else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(_text(cell, "bold" if isinstance(cell, Strong) else "") for cell in row))
    return Group(drawn, _text(table.caption, "dim")) if table.caption else drawn


def _text(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)
