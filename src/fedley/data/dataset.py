"""What every reader returns."""

from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from fedley.data.graphs import Graphs
from fedley.data.packed_texts import Texts
from fedley.targets.target import Target


class ScaffoldTree(TypedDict):
    #: Where the order of scaffolds is cut: once for two domains, also at the second place for three, and so on.
    cuts: list[int]
    #: The SMILES of the commonest scaffold between each two cuts, by its place in that order.
    names: dict[str, str]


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
    #: Texts that are yet to become token ids or features. Until then, `inputs` are their hashes.
    texts: Texts | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def truth(self) -> NDArray[Any]:
        """What a model should predict."""
        return self.labels if self.targets is None else self.targets

    def take(self, rows: NDArray[Any]) -> "Split":
        taken: dict[str, Any] = {
            field: value.take(rows) if isinstance(value, Graphs | Texts) else value[rows]
            for field, value in vars(self).items()
            if value is not None
        }
        return Split(**taken)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """All that it holds, by name."""
        own = {field: value for field, value in vars(self).items() if isinstance(value, np.ndarray)}
        return own | (vars(self.graphs) if self.graphs else {}) | (vars(self.texts) if self.texts else {})

    @staticmethod
    def from_arrays(arrays: dict[str, Any]) -> "Split":
        of_graphs = {field: arrays[field] for field in Graphs.__dataclass_fields__ if field in arrays}
        of_texts = {field: arrays[field] for field in Texts.__dataclass_fields__ if field in arrays}
        own = {field: array for field, array in arrays.items() if field not in of_graphs | of_texts}
        return Split(
            **own, graphs=Graphs(**of_graphs) if of_graphs else None, texts=Texts(**of_texts) if of_texts else None
        )


@dataclass(frozen=True)
class DataInfo:
    """What a `Dataset` says of itself, without any of its samples."""

    name: str
    classes: tuple[str, ...]
    target: Target
    input_shape: tuple[int, ...]
    mean: NDArray[np.float32]
    std: NDArray[np.float32]
    digest: str
    encoding: dict[str, Any]


@dataclass(frozen=True)
class Dataset:
    """Labelled samples, ready to be dealt out to clients."""

    name: str
    train: Split
    test: Split
    #: The classes' names: the original labels as text, if `target` has classes. `Split.labels` indexes them.
    classes: tuple[str, ...]
    target: Target
    #: Training statistics, one for each channel or feature. `std` > 0.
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
    scaffold_tree: ScaffoldTree | None = None
    #: The column behind `Split.groups`.
    group_column: str | None = None
    #: What makes the scores mislead. Unlike notes, these are shown in a quiet run too.
    warnings: tuple[str, ...] = ()

    @property
    def info(self) -> DataInfo:
        return DataInfo(**{field: getattr(self, field) for field in DataInfo.__dataclass_fields__})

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
    graphs: Graphs | None = None
    smiles: tuple[str, ...] | None = None


def row_numbers(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(1, count + 1)))


def vocabulary_of(encoding: dict[str, Any]) -> int | None:
    """One more than the largest id in training, or that a text's tokenizer has, if the inputs are token ids."""
    return int(encoding["range"][1]) + 1 if encoding.get("dtype") in ("int32", "int64") else None


def padding_of(encoding: dict[str, Any]) -> int | None:
    """The id that follows a text's own, if the inputs are the tokens of texts."""
    return int(encoding["tokenizer"]["padding"]) if "tokenizer" in encoding else None
