"""Tables and plots' data with an entry for each method in each setting."""

from collections.abc import Callable, Iterable

from fedley.report.blocks import Row
from fedley.report.comparison import ArmResults, Comparison, Setting
from fedley.report.formatting import NO_VALUE, setting_name, setting_value
from fedley.report.table import ReportTable

#: An arm's row, by the columns' titles. A text is empty where there is nothing to say.
Cells = dict[str, str]


def table_by_arm(
    comparison: Comparison, name: str, cells_of: Callable[[Setting, ArmResults], Cells], caption: str
) -> ReportTable:
    """A row for each arm, grouped by setting, without empty rows or columns. A single run gets pairs instead."""
    arms = [(setting, arm.label, cells_of(setting, arm)) for setting in comparison.settings for arm in setting.arms]
    if comparison.single:
        return ReportTable((), [(title, text) for title, text in arms[0][2].items() if text], caption)
    titles = dict.fromkeys(title for *_, cells in arms for title in cells)
    shown = [title for title in titles if any(cells.get(title) for *_, cells in arms)]
    varied, mixed, rows = comparison.index.varied, comparison.mixes_protocols, []
    for setting, label, cells in arms:
        if any(cells.values()):
            names = [*(setting_value(setting.point.get(key)) for key in varied), *[setting.protocol] * mixed]
            rows.append([*names, label, *(cells.get(title) or NO_VALUE for title in shown)])
    header, leading = [*map(setting_name, varied), *["Protocol"] * mixed, "Method", *shown], len(varied) + mixed
    return ReportTable(header, rows, caption, range(leading + 1, len(header)), name=name).grouped(leading)


def data_by_arm(comparison: Comparison, rows_of: Callable[[Setting, ArmResults], Iterable[Row]]) -> list[Row]:
    """A plot's data, from the rows of each arm that has results."""
    return [
        {"setting": setting.label, "method": arm.label, **row}
        for setting in comparison.plotted
        for arm in setting.arms
        if arm.shown
        for row in rows_of(setting, arm)
    ]


def joined(*labels: str) -> str:
    """A panel's title, from those labels that are not empty."""
    return "; ".join(filter(None, labels))
