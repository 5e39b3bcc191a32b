"""Cells that hold numbers in a fixed form: 71 kg, 120/80, 3:41:07 and dates.

A form is a template in which # stands for each number, such as `#kg` or `#/#`, or else `DURATION` or `DATE`.
"""

import re
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedley.data.evidence import Floats
from fedley.data.schema import DURATION

_NUMBER = r"\d+(?:[.,]\d+)*"
_DURATION = r"^(?:(?P<days>\d+) ?days?,? ?)?(?P<a>\d+):(?P<b>\d\d)(?::(?P<c>\d\d))?(?:[.,](?P<fraction>\d+))?$"
#: Up to three numbers. A hyphen between two marks a code or a telephone number.
_TEMPLATE = re.compile(r"(#[^#@_-]{0,12}){1,3}|#[a-z]{0,24}")
#: A duration with units, as in 1h 44min or PT1H44M.
_SPELT = (
    "^(?:pt?)?"
    + "".join(
        rf"(?:(?P<{unit[0]}>\d+(?:\.\d+)?) ?(?:{unit})[s.]?[t, ]*)?"
        for unit in ("d|day", "h|hr|hour", "m|min|minute", "s|sec|second")
    )
    + "$"
)
#: A currency, or a short word before a fraction, as in pH 7.4. Other words before a number make a code, as in room 12.
_UNIT_FIRST = (
    rf"^(?:([a-z]{{1,2}}\p{{Sc}}|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|brl|sek|rs|kr)\.? ?(-?{_NUMBER})"
    r"|([a-z]{1,4}) (-?\d+(?:[.,]\d+)+))$"
)
_MONTH, _YEAR = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?", r"(?:19|20)\d\d"
_DAY = (
    rf"\d{{4}}[-/.年년] ?\d\d?[-/.月월] ?\d\d?[.日일]?|\d\d?[-/.] ?\d\d?[-/.] ?(?:\d\d){{1,2}}"
    rf"|\d\d?\.?[ -]?{_MONTH}[ -]?\d{{2,4}}|{_MONTH}(?: \d\d?,?)?[ -]\d{{4}}|{_YEAR}[-/][01]\d|[01]?\d/{_YEAR}"
    rf"|\d\d?\.? (?:de )?\pL{{3,10}}\.? (?:de )?{_YEAR}|{_YEAR}[ -]?q[1-4]"
)
_DATE = rf"^(?:\pL{{2,10}}, )?(?P<day>{_DAY})(?:[ t,:]+(?P<time>\d.*))?$"
_EPOCH = datetime(1970, 1, 1)


def share_of_dates(text: pa.ChunkedArray) -> float:
    """`text` is `plain` here and below."""
    return float(pc.mean(pc.match_substring_regex(text, _DATE)).as_py() or 0)


def _templates(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Each cell's template, or null for a gap. A unit's plural is its singular."""
    templates = pc.replace_substring_regex(_bare(text), _NUMBER, "#")
    templates = pc.replace_substring_regex(templates, r"^[+-]|\s", "")
    return pc.replace_substring_regex(templates, r"([a-z]{3})(?:en?|es)\.?$|([a-z]{2})s?\.?(#|$)", r"\1\2\3")


def count_forms(text: pa.ChunkedArray) -> Counter[str]:
    """The cells in each form that stands for numbers."""
    clock, templates = pc.match_substring_regex(text, _DURATION), _templates(text)
    counts = Counter({x["values"]: x["counts"] for x in pc.value_counts(templates.drop_null()).to_pylist()})
    cells, spelt = counts.total(), pc.sum(pc.match_substring_regex(text, _SPELT)).as_py() or 0
    if (timed := pc.sum(clock).as_py() or 0) > 0.9 * cells or (spelt > 0.9 * cells and "".join(counts).count("#") > 1):
        return Counter({DURATION: timed + spelt})
    return Counter({form: count for form, count in counts.items() if _TEMPLATE.fullmatch(form)})


def parts_of(text: pa.ChunkedArray, form: str) -> tuple[list[pa.ChunkedArray], NDArray[np.intp]]:
    """Each number of a template as text, and the rows in another form. A single number may lack its unit."""
    count = form.count("#")
    fits = pc.is_in(_templates(text), pa.array([form, "#"] if count == 1 else [form]))
    pattern = r"\D+".join(rf"(?P<n{at}>{'[+-]?' * (at == 0)}{_NUMBER})" for at in range(count))
    found = pc.extract_regex(pc.if_else(fits, _bare(text), None), f"^{pattern}")
    return [pc.struct_field(found, at) for at in range(count)], _unread(text, found)


def seconds_of(text: pa.ChunkedArray) -> tuple[Floats, NDArray[np.intp]]:
    """Durations, and the rows that hold none. Two parts count as minutes and seconds."""
    found, spelt = pc.extract_regex(text, _DURATION), pc.extract_regex(text, _SPELT)

    def part(name: str, prefix: str = "0", of: pa.ChunkedArray = found) -> Floats:
        return np.asarray(pc.binary_join_element_wise(prefix, pc.struct_field(of, name), "").cast(pa.float64()))

    seconds = 60 * part("a") + part("b")
    has_hours = pc.not_equal(pc.struct_field(found, "c"), "").fill_null(False).to_numpy()
    seconds = np.where(has_hours, 60 * seconds + part("c"), seconds) + 86_400 * part("days") + part("fraction", "0.")
    in_units = sum(size * part(unit, of=spelt) for unit, size in zip("dhms", (86_400, 3600, 60, 1), strict=True))
    return np.fmax(seconds, in_units), np.intersect1d(_unread(text, found), _unread(text, spelt))


def date_readings(text: pa.ChunkedArray) -> list[Floats]:
    """Seconds since 1970, with NaN where there is no date. There are two readings if 01/02 could be either month."""
    from dateutil.parser import parse

    for quarter in range(4) if pc.any(pc.match_substring(text[:1000], "q")).as_py() else ():
        text = pc.replace_substring_regex(text, f"[ -]?q{quarter + 1}$", f"-{3 * quarter + 1:02}-01")
    with suppress(pa.ArrowInvalid):
        return [np.asarray(pc.utf8_upper(text).cast(pa.timestamp("us")).cast(pa.int64()).to_numpy() / 1e6)]
    found = pc.extract_regex(pc.replace_substring_regex(text, r"^(\d{4})\D ?(\d+)\D ?(\d+)[.日일]", r"\1-\2-\3"), _DATE)
    days, times = (pc.struct_field(found, name).combine_chunks().dictionary_encode() for name in ("day", "time"))

    def seconds(cells: pa.DictionaryArray, day_first: bool) -> Floats:
        values = np.full(len(cells.dictionary) + 1, np.nan)
        for at, cell in enumerate(cells.dictionary.to_pylist()):
            with suppress(ValueError, OverflowError):
                swap = day_first and not cell[:4].isdigit()
                moment = parse(cell.upper(), default=_EPOCH, dayfirst=swap) if cell else _EPOCH
                first = re.fullmatch(r"(\d\d?)[-/. ]+\d\d?[-/. ]+\d+", cell)
                if first and int(first[1]) != (moment.day if swap else moment.month):
                    continue  # the parser swapped day and month, which would mix the two readings
                values[at] = (moment - _EPOCH.replace(tzinfo=moment.tzinfo and UTC)).total_seconds()
        return np.asarray(values[cells.indices.fill_null(-1).to_numpy()])

    time_of_day = seconds(times, False)
    readings = sorted((seconds(days, first) + time_of_day for first in (False, True)), key=lambda x: np.isnan(x).sum())
    one, other = readings
    return [one] if np.isnan(other).sum() > np.isnan(one).sum() or np.array_equal(one, other, True) else readings


def _bare(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """The power of a unit such as kg/m2 is no number, and a unit that stands first is moved to the end."""
    text = pc.replace_substring_regex(text, _UNIT_FIRST, r"\2\4\1\3")
    return pc.replace_substring_regex(text, r"m\^?[23]$", "m²")


def _unread(text: pa.ChunkedArray, found: pa.ChunkedArray) -> NDArray[np.intp]:
    return np.flatnonzero(pc.and_(pc.is_valid(text), pc.is_null(found)).to_numpy())
