"""Samples that are split and preprocessed, and so ready to train on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.data.graphs import Graphs, ScaffoldTree
from fedley.data.preprocessor import Preprocessor
from fedley.targets.target import Target


@dataclass(frozen=True)
class Split:
    """Training or test samples.

    `inputs` is (n, channels, height, width) for images, (n, time, channels) for sequences and (n, features) for
    tables, as uint8 or finite float32; or (n, time) for token ids, as int32 or int64. It is C-contiguous.
    It is not yet standardised, and may be a read-only `np.memmap`.
    """

    inputs: NDArray[Any]
    #: Each sample's class. Where there are `targets`, it only decides how samples are dealt out.
    labels: NDArray[np.int64]
    sites: NDArray[np.int64] | None = None
    domains: NDArray[np.int64] | None = None
    #: Sample × output, in the form that the data set's `Target` states, to be predicted in place of the class.
    targets: NDArray[Any] | None = None
    #: The same samples for a model that takes graphs. `inputs` are then fingerprints.
    graphs: Graphs | None = None
    #: Each molecule's scaffold, as its place in the order that `Dataset.scaffold_tree` cuts.
    scaffolds: NDArray[np.int64] | None = None
    #: Samples with the same number, such as one patient's, are dealt out together.
    groups: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def y_true(self) -> NDArray[Any]:
        """What a model should predict."""
        return self.labels if self.targets is None else self.targets

    def take(self, rows: NDArray[Any]) -> "Split":
        taken: dict[str, Any] = {
            field: value.take(rows) if isinstance(value, Graphs) else value[rows]
            for field, value in vars(self).items()
            if value is not None
        }
        return Split(**taken)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """All that it holds, by name."""
        own = {field: value for field, value in vars(self).items() if isinstance(value, np.ndarray)}
        return own | (vars(self.graphs) if self.graphs else {})

    @staticmethod
    def from_arrays(arrays: dict[str, Any]) -> "Split":
        of_graphs = {field: arrays[field] for field in Graphs.__dataclass_fields__ if field in arrays}
        own = {field: array for field, array in arrays.items() if field not in of_graphs}
        return Split(**own, graphs=Graphs(**of_graphs) if of_graphs else None)


@dataclass(frozen=True)
class DataInfo:
    """What a `Dataset` says of itself, without any of its samples."""

    name: str
    classes: tuple[str, ...]
    target: Target
    digest: str
    preprocessor: Preprocessor
    source_digest: str


@dataclass(frozen=True)
class Dataset:
    """Labelled samples, ready to be dealt out to clients."""

    name: str
    train: Split
    test: Split
    #: The classes' names: the original labels as text, if `target` has classes. `Split.labels` indexes them.
    classes: tuple[str, ...]
    target: Target
    #: SHA-256 of the content, whichever file form it came from.
    digest: str
    preprocessor: Preprocessor
    #: The names of real sites, if the data has them. `Split.sites` indexes them.
    sites: tuple[str, ...] | None = None
    #: The names of its domains, if it has any. `Split.domains` indexes them.
    domains: tuple[str, ...] | None = None
    #: A few lines for the user: what was understood, and what was left out.
    notes: tuple[str, ...] = ()
    #: If the inputs are a backbone's features, a sentence that names it and its revision.
    pretrained: str | None = None
    #: The test samples' places among all that were read, unless the test split was given.
    held_out: Sequence[int] = ()
    #: Whether the seed picks the test samples.
    rotates: bool = False
    #: If this is another fold than the first fifth, the `digest` of that one.
    first_digest: str | None = None
    #: With `proxy_data`, the data before it was shifted, and that of the run that a tuning trial chooses for.
    related: Sequence["Dataset"] = ()
    #: The earlier release whose split this is, if any.
    release: str | None = None
    scaffold_tree: ScaffoldTree | None = None
    #: The column behind `Split.groups`.
    group_column: str | None = None
    #: What makes the scores mislead. Unlike notes, these are shown in a quiet run too.
    warnings: tuple[str, ...] = ()

    @property
    def source_digest(self) -> str:
        """The same for every fold of the data."""
        return self.first_digest or self.digest

    @property
    def mean(self) -> NDArray[np.float32]:
        """Of the training inputs, for each channel or feature."""
        return np.array(self.preprocessor.mean, np.float32)

    @property
    def std(self) -> NDArray[np.float32]:
        return np.array(self.preprocessor.std, np.float32)

    @property
    def info(self) -> DataInfo:
        return DataInfo(self.name, self.classes, self.target, self.digest, self.preprocessor, self.source_digest)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.preprocessor.input_shape
