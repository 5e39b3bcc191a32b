"""What a site says of its own rows in a description. Nothing else is used, so no subtraction can give more."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedley.core.sums import FEWEST
from fedley.data.histograms import Floats
from fedley.data.labels import natural_order
from fedley.data.rows import Features, Rows
from fedley.data.schema import DATE, DURATION, Frozen
from fedley.data.spellings import GAP_WORDS
from fedley.streams.strata import Indices, rows_by_class
from fedley.targets.segmentation import foreground

#: The names under which a column's gaps are counted, and its zeros and other values if it has many.
GAP, ZERO, OTHER = "", "0", "other"
#: Up to this many different numbers are counted like categories.
_MOST_LEVELS = 8
#: A mean and an SD would show a person without whom the sum of squares falls by more than this share.
_DOMINANT = 0.9
_UNITS = {DATE: " (days since 1970)", DURATION: " (seconds)"}

Count = Annotated[int, Field(ge=0, le=10**12)]
Number = Annotated[float, Field(ge=-1e120, le=1e120)]


class ColumnSummary(Frozen):
    name: str
    is_label: bool = False
    #: Whether each different value is counted, and not only the zeros.
    has_levels: bool = True
    #: The least and the most rows that a value may have, and the most for any value that is not listed.
    counts: dict[str, tuple[Count, Count]]
    unlisted: Count = 0
    mean: Number | None = None
    sd: Number | None = None
    #: They cut the values into equal parts, whose number is a multiple of 4. The two ends are not among them.
    quantiles: tuple[Number, ...] = ()

    def count(self, value: str) -> tuple[int, int]:
        return self.counts.get(value, (0, self.unlisted))


class SiteSummary(Frozen):
    name: str
    rows: Annotated[Count, Field(ge=1)]
    #: The number of persons, where rows are grouped.
    groups: Count | None = None
    columns: tuple[ColumnSummary, ...]


def summarise(rows: Rows, owners: Indices, names: Sequence[str]) -> list[SiteSummary]:
    """`owners` has each row's place in `names`, or -1. A site of very few persons says nothing."""
    columns, found = [*_columns(rows)], []
    for name, own in zip(names, rows_by_class(owners + 1, len(names) + 1)[1:], strict=True):
        site = _Site(None if rows.groups is None else rows.groups.codes[own])
        if (persons := site.persons(np.ones(len(own), bool))) >= FEWEST:
            summaries = [
                site.summary(values[own], texts).but(name=title, is_label=is_label)
                for title, is_label, values, texts in columns
            ]
            found.append(SiteSummary(name=name, rows=len(own), groups=rows.groups and persons, columns=summaries))
    return found


def _columns(rows: Rows) -> Iterator[tuple[str, bool, NDArray[Any], Sequence[str] | None]]:
    """Each column's title, whether it is a label, and its numbers or else its codes and their texts."""
    schema, target = rows.schema, rows.target
    named = [*schema.named("label"), *schema.named("event")]
    if target.has_classes:
        yield (*named, "label")[0], True, rows.labels, target.outputs
    elif schema.generates:
        yield "characters of the answer", True, rows.labels[:, 0], None
    elif schema.has_masks:
        yield "foreground (%)", True, 100 * foreground(rows.labels)[:, 0], None
    elif rows.labels.ndim == 2 and target.label_width in (None, len(named)):
        for name, values in zip(named if target.label_width else target.outputs, rows.labels.T, strict=False):
            yield name, True, np.where(values < 0, np.nan, values) if target.assays else values.astype(float), None
    if not isinstance(rows.inputs, Features):
        return
    numbers, words = iter(rows.inputs.numbers.T), iter(rows.inputs.words)
    inputs = {x.name: [next(numbers if x.kind == "number" else words) for _ in range(x.width)] for x in schema.features}
    for column in schema.columns:
        for at, part in enumerate(inputs.get(column.name, ()), 1):
            if isinstance(part, np.ndarray):
                yield column.name + _UNITS.get(column.form, f" (number {at})" * (column.width > 1)), False, part, None
            else:
                texts = [GAP if text in GAP_WORDS and not text.isalpha() else text for text in part.texts]
                distinct, codes = np.unique(np.array(texts, object), return_inverse=True)
                yield column.name, False, codes[part.codes], distinct.tolist()


@dataclass(frozen=True)
class _Site:
    #: Whose each row is, unless each is a person of its own.
    groups: Indices | None

    @cached_property
    def _width(self) -> int:
        return 1 if self.groups is None else int(self.groups.max()) + 1

    def persons(self, among: NDArray[np.bool_]) -> int:
        return int(among.sum()) if self.groups is None else len(np.unique(self.groups[among]))

    def summary(self, values: NDArray[Any], texts: Sequence[str] | None) -> ColumnSummary:
        if texts is not None:
            return self._counted(values, texts)
        known = ~np.isnan(values)
        distinct = np.unique(values[known]) + 0.0
        if len(distinct) > _MOST_LEVELS:
            found = self._counted(np.where(known, values != 0, 2), [ZERO, OTHER, GAP], ZERO).but(has_levels=False)
        else:
            found = self._counted(distinct.searchsorted(values), [*(f"{each:.15g}" for each in distinct), GAP])
        # The mean of a few levels would give their counts away.
        hides = found.unlisted if found.has_levels else self.persons(known & (values != 0)) < FEWEST
        if not len(distinct) or (hides and len(distinct) > 1):
            return found
        # What is given depends on the least number of values that the counts allow, or it would show the true one.
        owners = np.arange(known.sum()) if self.groups is None else self.groups[known]
        return found.but(**_statistics(values[known], distinct, len(values) - found.count(GAP)[1], owners))

    def _counted(self, codes: NDArray[Any], texts: Sequence[str], *usual: str) -> ColumnSummary:
        """Values that few persons have are not named. The largest count becomes a range, or it would give theirs."""
        persons = sizes = np.bincount(codes, minlength=len(texts))
        if self.groups is not None:
            persons = np.bincount(np.unique(codes * self._width + self.groups) // self._width, minlength=len(texts))
        named = {texts[at]: int(sizes[at]) for at in np.flatnonzero(persons >= FEWEST).tolist()}
        present = {*compress(texts, sizes)}
        counts = {text: (0, 0) for text in (GAP, *usual) if text not in present}
        counts |= {text: (named[text], named[text]) for text in sorted(named, key=natural_order)}
        if not (hidden := len(codes) - sum(named.values())):
            return ColumnSummary(name="", counts=counts)
        second, largest = sorted([0, 0, *named.values()])[-2:]
        low = largest + (spare := hidden % FEWEST) - FEWEST + 1
        # All counts in the range must be possible for the largest, or some could be ruled out.
        if low < max(FEWEST, second):
            return ColumnSummary(name="", counts={}, unlisted=len(codes))
        counts[max(named, key=named.__getitem__)] = (low, low + FEWEST - 1)
        return ColumnSummary(name="", counts=counts, unlisted=FEWEST - 1 + (self.groups is not None) * (hidden - spare))


def _statistics(values: Floats, distinct: Floats, least: int, owners: Indices) -> dict[str, Any]:
    def rounded(numbers: Floats, spread: float) -> tuple[float, ...]:
        """More digits would show the number of values, and so a small number of gaps."""
        if not spread:
            return tuple(numbers.tolist())
        places = min(2 - math.floor(math.log10(spread)), math.log10(least) - math.log10(np.diff(distinct).min()))
        return tuple(round(x, math.floor(places)) for x in numbers.tolist())

    def persons_in(among: NDArray[np.bool_] | slice) -> int:
        return int(np.count_nonzero(np.bincount(owners[among])))

    found: dict[str, Any] = {}
    if (persons := min(persons_in(slice(None)), least)) < 2 * FEWEST:
        return found
    sizes, sums, squares = (np.bincount(owners, (values - values.mean()) ** power) for power in range(3))
    if len(distinct) == 1:
        found = {"mean": float(distinct[0]), "sd": 0.0}
    elif (squares + sums**2 / (len(values) - sizes)).max() <= _DOMINANT * squares.sum():
        found["mean"], found["sd"] = rounded(np.array([values.mean(), values.std(ddof=1)]), values.std())
    for parts in range(4 * min(5, persons // (4 * FEWEST)), 0, -4):
        cuts = np.quantile(values, np.arange(1, parts) / parts)
        # One person's rows may fill a whole part, whose end is then the least or the greatest value.
        if min(persons_in(values <= cuts[0]), persons_in(values >= cuts[-1])) >= FEWEST:
            return found | {"quantiles": rounded(cuts, np.ptp(cuts) / 4)}
    return found
