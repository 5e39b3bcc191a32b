"""Strata, the groups of rows that are dealt out as one: a class, or where there are domains a class in a domain."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Domains:
    names: tuple[str, ...]
    #: For each training row, an index into `names`.
    of_row: Indices
    #: The same for the test rows, if a run is to be scored.
    of_test_row: Indices | None = None
    #: Whether their order means something, as that of years does. If not, the seed shuffles it.
    ordered: bool = True
    #: What is known of each, for stream.json.
    facts: list[dict[str, Any]] | None = None


def strata_of(labels: Indices, classes: int, domains: Indices | None) -> Indices:
    """Each row's stratum. They count through the first domain's classes, then the second's, and so on."""
    return labels if domains is None else domains * classes + labels


def stratify(labels: Indices, classes: int, domains: Domains | None) -> list[Indices]:
    """Each stratum's training rows."""
    if domains is None:
        return rows_by_class(labels, classes)
    return rows_by_class(strata_of(labels, classes, domains.of_row), len(domains.names) * classes)


def rows_by_class(labels: Indices, classes: int) -> list[Indices]:
    ends = np.cumsum(np.bincount(labels, minlength=classes))
    return np.split(np.argsort(labels, kind="stable"), ends[:-1])
