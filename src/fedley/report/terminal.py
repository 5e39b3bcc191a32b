"""Runs, streams and studies as Rich renderables. All text goes in as `Text`, so none is read as markup."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.text import Text

from fedley.core.errors import some_of
from fedley.core.text import counted
from fedley.records.run import Run
from fedley.records.study import Claims
from fedley.report import findings
from fedley.report.blocks import Block, Bullets, Paragraph, Tiles, has_content
from fedley.report.comparison import Comparison
from fedley.report.formatting import assumption_name, one_line
from fedley.report.outcomes import read_run, read_studies
from fedley.report.sections import claims, clients, coefficients, costs, folds, privacy, results
from fedley.report.stream_summary import StreamSummary
from fedley.report.table import ReportTable, Strong

_MOST_CLIENTS = 20
_MOST_SCORE_ROWS = 48
_MOST_OTHER_ROWS = 10
_STYLES = {"": "", "lead": "bold", "notice": "yellow", "caption": "dim"}


def run_table(run: Run, score: str | None = None) -> RenderableType:
    """A run's scores, costs and assumptions, under whatever qualifies them."""
    comparison = Comparison(read_run(run, score))
    summary, rows = comparison.study.outcomes[0].summary, [*costs.costs_table(comparison).rows]
    rows += [(assumption_name(key), text) for key, text in (summary.get("assumes") or {}).items()]
    if guarantee := privacy.guarantee(summary):
        rows.append(("Privacy", f"{guarantee} The report says what lies outside a guarantee."))
    blocks = [Paragraph(findings.title([comparison]), "lead"), *results.opening(comparison)]
    if comparison.stream and comparison.stream.sites:
        blocks.append(clients.client_table(comparison).head(_MOST_OTHER_ROWS))
    blocks += [table.head(_MOST_SCORE_ROWS) for table in coefficients.coefficient_table(comparison)]
    return blocks_view([*blocks, ReportTable((), rows)])


def study_view(folder: str | Path) -> RenderableType:
    """For each study in the folder, its table, its findings and its failed runs; then any claims."""
    parts: list[RenderableType] = []
    for comparison in map(Comparison, read_studies(Path(folder))):
        title = Paragraph(", ".join(filter(None, [comparison.study.name, findings.extent(comparison)])), "lead")
        failures = (table.head(_MOST_OTHER_ROWS) for table in results.failures(comparison))
        # The findings follow the table, since the end of the output is what stays on the screen.
        parts += [blocks_view([title, results.scores_table(comparison, brief=True).head(_MOST_SCORE_ROWS)]), Text()]
        parts += [blocks_view([*folds.site_table(comparison), *results.opening(comparison), *failures]), Text()]
    if verdicts := Claims.find(Path(folder)):
        parts += [blocks_view(claims.verdicts(verdicts, brief=True)), Text()]
    return Group(*parts[:-1])


def stream_view(stream_document: Mapping[str, Any]) -> RenderableType:
    """Which samples each client has, and in which order the clients meet the tasks."""
    stream = StreamSummary(stream_document)
    tables = [_partition(stream, plural, names, counts) for _, plural, names, counts in stream.partitions]
    tables += stream.domain_tables()
    if len(stream.tasks) > 1:
        followers = defaultdict(list)
        for client, order in enumerate(stream.orders):
            followers[" ".join(map(str, order))].append(stream.client_name(client))
        orders = [[order, some_of(names)] for order, names in sorted(followers.items(), key=lambda one: -len(one[1]))]
        tables.append(stream.task_table(6).head(_MOST_OTHER_ROWS))
        tables.append(ReportTable(["Task order", "Clients"], orders).head(_MOST_OTHER_ROWS))
    title, note = Paragraph(f"A stream of {stream.shape}", "lead"), Paragraph(stream.note_on_groups, "caption")
    return Group(blocks_view([title, stream.overview(), note]), *(Group(Text(), table_view(one)) for one in tables))


def _partition(
    stream: StreamSummary, plural: str, names: Mapping[int, str], counts: Sequence[Sequence[int]]
) -> ReportTable:
    """Each client's samples by class or domain if that fits the terminal, or else its largest few."""
    shown, hidden = counts[:_MOST_CLIENTS], len(counts) - _MOST_CLIENTS
    caption = f"… and {counted(hidden, 'more client')}." * (hidden > 0)
    leads = [[one_line(stream.client_name(client), 24), f"{sum(row):,}"] for client, row in enumerate(shown)]
    header = ["Client", "Samples", *(one_line(name, 12 if plural == "classes" else 24) for name in names.values())]
    rows = [[*lead, *(str(row[at] or "·") for at in names)] for lead, row in zip(leads, shown, strict=True)]
    width = sum(max(map(cell_len, column)) + 2 for column in zip(header, *rows, strict=True)) - 2
    if width <= shutil.get_terminal_size().columns:
        return ReportTable(header, rows, caption, numeric=range(1, len(header)))
    for lead, row in zip(leads, shown, strict=True):
        held = +Counter(dict(enumerate(row)))
        shares = (f"{one_line(names[at], 24)} ({count / held.total():.0%})" for at, count in held.most_common(3))
        lead.extend([f"{len(held):,}", ", ".join(shares)])
    return ReportTable(["Client", "Samples", plural.title(), f"Largest {plural}"], leads, caption, numeric=(1, 2))


def blocks_view(blocks: Iterable[Block]) -> RenderableType:
    """Figures and folded blocks are left to the page."""
    parts: list[RenderableType] = []
    for block in filter(has_content, blocks):
        if isinstance(block, Paragraph):
            parts.append(_text(block.text, _STYLES[block.style]))
        elif isinstance(block, Bullets):
            parts.append(table_view(ReportTable((), [("•", item) for item in block.items])))
        elif isinstance(block, Tiles):
            parts.append(table_view(ReportTable((), [(name, Strong(x), *rest) for name, x, *rest in block.items])))
        elif isinstance(block, ReportTable):
            parts.append(table_view(block))
    return Group(*parts)


def table_view(table: ReportTable) -> RenderableType:
    drawn = rich.table.Table(
        box=box.SIMPLE_HEAD if table.header else None,
        show_header=bool(table.header),
        show_edge=False,
        pad_edge=False,
        padding=(0, 1, 0, 0) if table.header else (0, 2, 0, 0),
    )
    for index, title in enumerate(table.header or [""] * max(map(len, table.rows), default=0)):
        numeric = index in table.numeric
        drawn.add_column(_text(title), justify="right" if numeric else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(_text(cell, "bold" if isinstance(cell, Strong) else "") for cell in row))
    return Group(drawn, _text(table.caption, "dim")) if table.caption else drawn


def _text(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)
