"""Which column says whose row it is. This is the only place that guesses.

A column is a repeated identifier if at least a twentieth of the rows repeat an earlier value, and its name is:

    a word for an individual with a mark (patient_id, subject#), over 5 values or more
    that word alone (subject), over 21 values or more that each have a digit
    any other id (ID, MRN, lesion_id), but not a category's (zip_id), over 21 values or more
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedley.core.errors import Refused, some_of
from fedley.data.labels import Coded, from_indices
from fedley.data.spellings import Words
from fedley.data.tables.numbers import GAP_WORDS, is_text
from fedley.data.tables.table import Table, is_numeric, name_key
from fedley.data.tables.words import read_words
from fedley.streams.groups import parted_groups

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_]|^index$)|[a-z](Id|ID)$")
_WHO = (
    "patient|subject|subj|participant|person|individual|respondent|donor|user|customer|student|speaker|writer|animal"
    "|device"
)
_INDIVIDUAL = re.compile(rf"({_WHO})(?P<mark>u?u?id|identifier|#|no|nr|nbr|num|number)?")
#: Ids that `is_id_name` misses: those in one word, and those that could also name a kind, as device_name may.
_OTHER_ID = re.compile(
    rf"(p|pt|pat|r|e|u|usubj|case|client|.*stay)id|mrn|id({_WHO})|({_WHO})(id)?(code|key|idx|index|name|hash)"
)
_CATEGORY = re.compile(
    "(.*(category|class|type|kind|label|group|genre|status|zip|code|city|county|region|state|country|year|week|day)"
    "|age)u?u?id"
)
#: Fewer values make a category, unless the name leaves no doubt, as patient_id does.
_FEWEST, _FEWEST_INDIVIDUALS = 21, 5
#: The share of rows whose value has come before. Fewer are stray copies.
_REPEATED = 0.05


@dataclass(frozen=True)
class Identifier:
    column: str
    groups: NDArray[np.int64]
    of_individuals: bool
    #: Whether it has too many values for a category. If not, it only gets a note.
    plain: bool


def is_id_name(column: str) -> bool:
    return bool(_ID_NAME.search(column))


def read_groups(words: Words, rows: NDArray[np.int64]) -> Coded:
    """Numbered as they first occur. A row with no value is a group of its own, with no name."""
    known = np.array([text.lower() not in GAP_WORDS for text in words.texts])[words.codes[rows]]
    keys = np.where(known, words.codes[rows], len(words.texts) + np.cumsum(~known) - 1)
    return from_indices(keys, [*words.texts, *[""] * np.count_nonzero(~known)])


def repeated_identifiers(
    table: Table, columns: Iterable[str], sites: NDArray[np.int64], is_test: NDArray[np.bool_]
) -> list[Identifier]:
    """Values must repeat within a site and a given split, since each of those may count its rows from 1."""
    found, rows, parts = [], np.arange(len(table)), 2 * sites + is_test
    for column in columns:
        kind, key = table.columns[column].type, name_key(column)
        who = _INDIVIDUAL.fullmatch(key)
        named = who or _OTHER_ID.fullmatch(key) or (is_id_name(column) and not _CATEGORY.fullmatch(key))
        if not named or not (is_numeric(kind) or is_text(kind) or pa.types.is_dictionary(kind)):
            continue
        groups = read_groups(read_words(table, column), rows)
        values = [name for name in groups.names if name]
        # A plain `subject` or `device` may hold maths and physics, or kinds of phone.
        if who and not who["mark"] and not all(re.fullmatch(r"[^\s.]*\d[^\s.]*(\.0+)?", value) for value in values):
            continue
        enough = len(values) >= (_FEWEST_INDIVIDUALS if who and who["mark"] else _FEWEST)
        if (enough or who) and len(np.unique(parts)) < _pairs(groups.codes, parts) <= (1 - _REPEATED) * len(rows):
            found.append(Identifier(column, groups.codes, bool(who), enough))
    return found


def _pairs(one: NDArray[np.int64], other: NDArray[np.int64]) -> int:
    return len(np.unique(one * (other.max() + 1) + other))


def widest(found: list[Identifier]) -> str | None:
    """The one that keeps the others' groups whole too, as a patient does their visits."""
    found = [each for each in found if each.plain]
    found = [each for each in found if each.of_individuals] or found
    for one in sorted(found, key=lambda each: each.column):
        if not any(parted_groups(other.groups, one.groups) for other in found):
            return one.column
    if found:
        raise Refused(
            f"Several columns look like repeated identifiers: {some_of(each.column for each in found)}. Name the one "
            "whose rows must stay together with --group-column, or give --group-column none."
        )
    return None
