"""The columns of a molecule table: its SMILES, its assays, and those that are neither."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused, some_of
from fedley.core.text import counted
from fedley.data.identifiers import names_an_id
from fedley.data.labels import all_numbers
from fedley.data.molecules.parsed import Parsed
from fedley.data.spellings import name_key, tidy
from fedley.data.tables.cells import Cells, listed
from fedley.data.tables.label_columns import GAP, UNPARSED, outcomes_in
from fedley.data.tables.numbers import is_text
from fedley.data.tables.table import Table

SMILES = "smiles"
_ID_NAMES = {"index", "name", "compound", "molecule", "cid", "sid", "pubchemcid", "cas", "casrn", "inchi", "inchikey"}
_SPLIT_FLAG = re.compile(r"(is|in)?(train|training|test|val|valid|validation|holdout|split|fold)(set|split|flag)?")
_CELLS_LOOKED_AT = 50
_MOST_FAULTS_NAMED = 20


def find_smiles(table: Table, ignored: Collection[str] = ()) -> str | None:
    """The column of text named smiles, or else the one with a name like canonical_smiles."""
    alike = [name for name in table.columns if SMILES in name_key(name) and name not in ignored]
    alike = [name for name in alike if _holds_text(table, name)]
    if (exact := table.find(SMILES)) in alike:
        return exact
    if len(alike) > 1:
        raise Refused(
            f"{table.name} has several columns of SMILES: {some_of(alike)}. Rename the molecules' one to smiles, or "
            "in a run name the others in --ignore-columns."
        )
    return next(iter(alike), None)


def _holds_text(table: Table, column: str) -> bool:
    if not is_text(table.columns[column].type):
        return False
    return not all_numbers([cell.strip() for cell in table.columns[column][:_CELLS_LOOKED_AT].to_pylist() if cell])


def read_smiles(table: Table, column: str, rows: NDArray[np.int64]) -> list[str]:
    return [tidy(cell or "") for cell in table.columns[column].take(pa.array(rows)).to_pylist()]


def fault_notes(table: Table, rows: NDArray[np.int64], smiles: Sequence[str], parsed: Parsed) -> list[str]:
    """`smiles` are those of `rows`."""
    if not parsed.faults:
        return []

    def described(at: int, why: str) -> str:
        row, place = f"row {table.numbers[rows[at]]}", table.place(int(rows[at]))
        where = row if place == f"{row} of {table.name}" else f"{row}, {place.removesuffix(f' of {table.name}')}"
        text = smiles[at] if len(smiles[at]) <= 30 else f"{smiles[at][:29]}…"
        return f"{where} ({text!r}: {why})"

    named = [described(*fault) for fault in list(parsed.faults.items())[:_MOST_FAULTS_NAMED]]
    others = [str(table.numbers[rows[at]]) for at in list(parsed.faults)[_MOST_FAULTS_NAMED:]]
    rest = f"; also row{'s' * (len(others) > 1)} {some_of(others, 100)}" if others else ""
    return [f"Left out {counted(len(parsed.faults), 'row')} with an invalid SMILES: {'; '.join(named)}{rest}."]


def molecule_labels(table: Table, smiles: str, settings: DataSettings) -> tuple[list[str], dict[str, str]]:
    """The columns to predict, which unless named are the assays or the only one, and why each other is not."""
    chosen = listed(table, settings.label, "--label")
    roles = ("client", "domain", "group", "time", "event")
    named = [name for role in roles if (name := getattr(settings, f"{role}_column"))]
    taken = {smiles, *chosen, *map(table.find, named), *listed(table, settings.ignore_columns, "--ignore-columns")}
    left_out: dict[str, str] = {}
    assays, others = [], []
    for column in [column for column in table.columns if column not in taken]:
        if names_an_id(column) or name_key(column) in _ID_NAMES:
            left_out[column] = "ids"
        elif chosen:
            left_out[column] = "not named in --label"
        elif _SPLIT_FLAG.fullmatch(name_key(column)):
            left_out[column] = "marks of a split, which only files named train and test can give"
        elif not is_assay(table, column):
            left_out[column] = "not binary"
            others.append(column)
        elif (outcomes_in(Cells(table), column) == GAP).all():
            left_out[column] = "no values"
        else:
            assays.append(column)
    if not chosen:
        chosen = sorted(assays or others) if settings.target in ("auto", "multilabel") else assays + others
        if len(chosen) != 1 and not (assays and settings.target in ("auto", "multilabel")):
            raise Refused(
                f"Name the column to predict with --label. Beside its SMILES, {table.name} has "
                f"{some_of([*assays, *left_out], 12) or 'no column'}."
            )
    return chosen, {column: reason for column, reason in left_out.items() if column not in chosen}


def is_assay(table: Table, column: str) -> bool:
    """One with a few other values counts too, so that it is asked about and not quietly lost."""
    kind = table.columns[column].type
    if pa.types.is_nested(kind) or pa.types.is_binary(kind):
        return False
    outcomes = outcomes_in(Cells(table), column)
    return bool(5 * np.count_nonzero(outcomes == UNPARSED) <= np.count_nonzero(outcomes != GAP))
