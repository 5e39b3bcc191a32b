"""The Open Graph Benchmark's molecule archives, such as pcba.zip, packed or not.

The graphs are built again from the SMILES, since scaffolds and fingerprints need those anyway.

The SMILES and the outcomes come from mapping/mol.csv.gz, which OGB's own loader does not open. The validation molecules
are left out. The real pcba.zip has never been read: the tests use a mock, from which OGB's loader gets the same graphs,
outcomes and splits.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused
from fedley.core.text import counted
from fedley.data.members import Member
from fedley.data.rows import Rows

_TABLE = ("mapping", "mol.csv.gz")
_SPLITS = ("train", "valid", "test")


def find_archive(members: Sequence[Member]) -> list[Member] | None:
    """Its table, and then the files that list each split's rows."""
    table = next((member for member in members if member.path.parts[-2:] == _TABLE), None)
    if table is None:
        return None
    by_path = {member.path: member for member in members}
    paths = [table.path.parent.parent / "split" / "scaffold" / f"{split}.csv.gz" for split in _SPLITS]
    for path in paths:
        if path not in by_path:
            raise Refused(
                f"This looks like an OGB archive, but it lacks {path}. Give all of it, or {table.path} alone."
            )
    return [table, *(by_path[path] for path in paths)]


def read_archive(name: str, archive: Sequence[Member], settings: DataSettings) -> Rows:
    from fedley.data.molecules.columns import SMILES
    from fedley.data.stacking import CombinedTable, as_molecules
    from fedley.data.table_rows import table_rows
    from fedley.data.tables.cells import listed
    from fedley.data.tables.files import read_tables

    table = read_tables(archive[:1], [SMILES], settings.sheet, encoding=settings.encoding)
    train, valid, test = (_listed_rows(member, np.asarray(table.numbers) - 1) for member in archive[1:])
    if (train.astype(int) + valid + test != 1).any():
        raise Refused(f"The splits of {name} do not list each row of {table.name} once. Download it again.")
    note = f"OGB's scaffold split. Its {counted(int(valid.sum()), 'validation molecule')} are left out."
    ignored = listed(table, settings.ignore_columns, "--ignore-columns")
    read = CombinedTable(table, [], test, test.astype(np.int64), used=~valid, ignored=ignored, notes=[note])
    return table_rows(name, as_molecules(read, table.require(SMILES, "the molecules"), settings), settings)


def _listed_rows(member: Member, numbers: NDArray[np.int64]) -> NDArray[np.bool_]:
    words = member.read().split()
    if not all(word.isdigit() and len(word) < 10 for word in words):
        raise Refused(f"{member.path} should hold a row's number on each line. Download it again.")
    found = np.isin(numbers, [*map(int, words)])
    if found.sum() != len(words):
        raise Refused(f"{member.path} lists rows twice, or rows that the table lacks. Download it again.")
    return found
