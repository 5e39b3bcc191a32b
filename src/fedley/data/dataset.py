"""What every reader returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Split:
    """Training or test samples.

    `inputs` is (n, channels, height, width) for images and (n, features) for tables, C-contiguous, and
    either uint8 or finite float32. It is not yet standardised, and may be a read-only `np.memmap`.
    """

    inputs: NDArray[Any]
    labels: NDArray[np.int64]
    sites: NDArray[np.int64] | None = None
    domains: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: NDArray[Any]) -> "Split":
        groups = (None if each is None else each[rows] for each in (self.sites, self.domains))
        return Split(self.inputs[rows], self.labels[rows], *groups)


@dataclass(frozen=True)
class Dataset:
    """Labelled samples, ready to be dealt out to clients."""

    name: str
    train: Split
    test: Split
    #: The original labels, as text. `Split.labels` indexes them.
    classes: tuple[str, ...]
    #: Training statistics, one for each entry of an input's first axis (channel or feature). `std` > 0.
    mean: NDArray[np.float32]
    std: NDArray[np.float32]
    #: SHA-256 of the content, whichever file form it came from.
    digest: str
    #: JSON from which `read_unlabelled` turns new files into inputs like these. Its `shape` is before any backbone.
    encoding: dict[str, Any]
    #: The names of real sites, if the data has them. `Split.sites` indexes them.
    sites: tuple[str, ...] | None = None
    #: The names of its domains, if tasks are to be made of those. `Split.domains` indexes them.
    domains: tuple[str, ...] | None = None
    #: A few lines for the user: what was understood, and what was left out.
    notes: tuple[str, ...] = ()
    #: If the inputs are a backbone's features, a sentence that names it and its revision.
    pretrained: str | None = None
    #: Whether the test samples were taken from the rows given, so that `train` no longer lines up with those.
    held_out: bool = False

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.train.inputs.shape[1:])


@dataclass(frozen=True)
class Unlabelled:
    """New samples to predict on."""

    #: In the same raw form as the run's `Split.inputs`.
    inputs: NDArray[Any]
    #: For each input, its row number (from 1) or its file's relative name.
    names: tuple[str, ...]
    notes: tuple[str, ...] = ()


def row_numbers(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(1, count + 1)))
