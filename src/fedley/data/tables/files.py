"""Table files of any kind, and which of several are for training and testing."""

from collections.abc import Collection, Sequence

from fedley.core.errors import Refused, some_of
from fedley.data.members import Member, SplitName, split_named, without_wrappers
from fedley.data.tables.arrow import read_parquet
from fedley.data.tables.delimited import read_delimited
from fedley.data.tables.table import Table, stack


def read_tables(
    members: Sequence[Member],
    expected: Collection[str],
    sheet: str | None = None,
    usual_sheet: str | None = None,
) -> Table:
    """The files as one table. `expected` column names help to find the header and the sheet."""
    return stack([_read(member, expected, sheet, usual_sheet) for member in members])


def _read(member: Member, expected: Collection[str], sheet: str | None, usual_sheet: str | None) -> Table:
    if member.suffix in (".xlsx", ".xlsm"):
        from fedley.data.tables.workbook import read_workbook

        return read_workbook(member, expected, sheet, usual_sheet)
    if sheet is not None:
        raise Refused(f"--sheet is for workbooks, and {member.path} is not one. Leave it out.")
    return read_parquet(member) if member.suffix in (".parquet", ".pq") else read_delimited(member, expected)


def to_predict_on(members: Sequence[Member]) -> tuple[list[Member], list[str]]:
    """The test split's files if there are such, and a note if there was a choice."""
    splits = by_split(members)
    chosen = splits.get("test") or splits.get("validation") or splits["train"]
    return chosen, [f"Using {some_of(member.path for member in chosen)}."] if len(members) > 1 else []


def by_split(members: Sequence[Member]) -> dict[SplitName | None, list[Member]]:
    """Files by the split that their names or folders stand for. A lone split is for training."""
    splits: dict[SplitName | None, list[Member]] = {}
    for member in without_wrappers(members):
        splits.setdefault(split_named(*reversed(member.path.parts)), []).append(member)
    if "train" not in splits:
        splits = {"train": splits.pop(None), **splits} if None in splits else {"train": list(members)}
    return splits
