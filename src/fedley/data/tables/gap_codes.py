"""Numbers that may stand for gaps, such as -200 or 999."""

import re

import numpy as np
from numpy.typing import NDArray

from fedley.core.sums import FEWEST
from fedley.data.evidence import Floats
from fedley.data.questions import Question, flag, gap_question
from fedley.data.tables.cells import Cells
from fedley.data.tables.numbers import is_text
from fedley.data.tables.table import is_numeric

_FEW, _MOST_FILES = 10, 20
_USUAL_CODE = re.compile(r"-\d+|9*[789]|9+\.9+|(\d)\1+")
_NINES = [sign * (10.0**digits - 1) for digits in range(3, 10) for sign in (1, -1)]


def gap_code_questions(cells: Cells, name: str, values: Floats, parts: NDArray[np.int64]) -> list[Question]:
    """Ask about a value other than 0 that stands out from all others and fills 2% of the column, or of one site's."""
    sizes = np.bincount(parts)
    large = np.flatnonzero((sizes >= 100) & (sizes < len(parts)))[:_MOST_FILES]
    for own in (values, *(values[parts == part] for part in large)):
        if len(codes := _find_codes(own := own[np.isfinite(own)])):
            texts = [np.format_float_positional(code, trim="-") for code in codes]
            column = f"{name}=" * any(
                _is_ordinary(codes, cells, other) for other in cells.table.columns if other != name
            )
            share, apart = np.isin(values, codes).mean(), "stands out from all other values"
            rest = np.quantile(own[~np.isin(own, codes)], (0, 0.5, 1), method="nearest")
            question = gap_question(
                f"In {name!r}, some cells have a number that {apart}",
                f"In {name!r}, {share:.0%} of the cells are {' or '.join(texts)}, which {apart}",
                ",".join(column + text for text in texts),
                f"If it was measured, give {flag('numeric-columns', name)}.",
                [f"{value:.10g}" for value in np.unique(rest)],
            )
            return [question]
    return []


def _find_codes(values: Floats) -> Floats:
    distinct, counts = np.unique(values, return_counts=True)
    common = (counts >= max(FEWEST, len(values) / 200)) & (distinct != 0) & (distinct != 1)
    for side in (slice(None), slice(None, None, -1)):
        ranked, sizes, may_be = distinct[side], counts[side], common[side]
        # A file may have several codes, such as -9 and -8, and some may be rare.
        for end in range(1, min(4, len(ranked) - 1)):
            codes, rest, gap = ranked[:end], ranked[end:], abs(ranked[end] - ranked[end - 1])
            is_usual = all(_USUAL_CODE.fullmatch(f"{code:.10g}") for code in codes)
            if not (may_be[:end].all() or (may_be[end - 1] and is_usual)) or sizes[:end].sum() < len(values) / 50:
                continue
            if len(rest) >= _FEW:
                spread = np.sqrt(np.cov(rest, fweights=sizes[end:]))
                apart = gap > max(1.5 * spread, 5 * np.ptp(rest) / len(rest)) or codes.max() < 0 <= rest.min()
                # -1 may end a scale.
                apart &= codes.max() != -1 or gap > 1 or 0 not in rest or sizes[end - 1] > 2 * sizes[end]
                apart &= codes.max() != -1 or not rest.min() < 0 < rest.max() <= 1
            else:
                apart = is_usual and gap >= max(2, np.ptp(rest))
                apart &= abs(codes).max() >= 9 or codes.max() < 0 or gap >= 4 * np.ptp(rest)
            if apart:
                return np.asarray(codes[may_be[:end]])
    # Nines may lie among the other values, and are then far commoner than those.
    if len(distinct) > 2 * _FEW:
        others = np.sort(counts[distinct != 0])[-2]
        return np.extract(np.isin(distinct, _NINES) & common & (counts >= max(len(values) / 50, 3 * others)), distinct)
    return np.zeros(0)


def _is_ordinary(codes: Floats, cells: Cells, name: str) -> bool:
    """Whether another column has one of the codes beside values close to it."""
    head = cells.table.columns[name][:1000]
    if not (is_numeric(head.type) or is_text(head.type)):
        return False
    seen = {str(cell).strip().removesuffix(".0") for cell in head.to_pylist()}
    beside = np.setdiff1d([codes - 1, codes + 1], codes)
    return all(any(f"{value:g}" in seen for value in values) for values in (codes, beside))
