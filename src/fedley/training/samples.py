"""Samples as row numbers, which become standardised tensors only when a step needs them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fedley.core.settings import CROPS
from fedley.data.dataset import Split
from fedley.targets.target import Target
from fedley.training.augmentation import Moves, draw_moves, moved
from fedley.training.graph_batch import GraphBatch
from fedley.training.transfer import to_device

Indices = NDArray[np.int64]
#: What a model is called on: a `Tensor`, or a `GraphBatch` if it takes graphs.
Inputs = Any

#: Bounds the memory of one forward pass, and of the inputs that a client prepares at once.
CHUNK_VALUES = 2_000_000


class Origin(IntEnum):
    """Where a sample that a client trains on comes from."""

    REAL = 0
    SYNTHETIC = 1
    REPLAYED = 2


class Standardiser:
    """Maps raw inputs to a model's inputs and back."""

    def __init__(self, mean: ArrayLike, std: ArrayLike, shape: tuple[int, ...], device: torch.device) -> None:
        # A picture's channels come first, and a sequence's last.
        self.shape, by_channel = shape, (-1, 1, 1) if len(shape) == 3 else (-1,)
        self.mean = torch.tensor(mean, dtype=torch.float32, device=device).view(by_channel)
        self.std = torch.tensor(std, dtype=torch.float32, device=device).view(by_channel)
        self.scale = 1 / self.std

    def __call__(self, raw: Tensor) -> Tensor:
        return raw.to(self.mean.device, torch.float32, copy=True).sub_(self.mean).mul_(self.scale)

    def undo(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        raw = inputs * self.std + self.mean
        return raw.round_().clamp_(0, 255).to(dtype) if dtype == torch.uint8 else raw


class SampleSource:
    """A split's inputs. With `resident` they are copied to the device once, and gathered there."""

    def __init__(self, split: Split, standardise: Standardiser, target: Target, classes: int, resident: bool) -> None:
        self.labels, self._targets, self.target = split.labels, split.targets, target
        self.standardise, self.groups = standardise, split.groups
        self.classes = classes
        self.device = standardise.mean.device
        self.shape = tuple(split.inputs.shape[1:])
        self.dtype = torch.uint8 if split.inputs.dtype == np.uint8 else torch.float32
        self.chunk = max(1, CHUNK_VALUES // int(np.prod(standardise.shape)))
        self.raw = np.asarray(split.inputs)
        self._resident = torch.tensor(self.raw, device=self.device) if resident else None

    @property
    def sample_bytes(self) -> float:
        return float(self.raw[0].nbytes)

    def inputs(self, rows: Indices, synthetic_inputs: Tensor | None) -> Inputs:
        """The standardised inputs of these rows. A row ~i stands for row i of `synthetic_inputs`."""
        raw = self.gather(np.maximum(rows, 0))
        if synthetic_inputs is not None:
            raw = raw.to(synthetic_inputs.dtype)
            places = np.flatnonzero(rows < 0)
            raw.index_copy_(0, self.on_device(places), synthetic_inputs.index_select(0, self.on_device(~rows[places])))
        return self.standardise(raw)

    def targets(self, rows: Indices, labels: Indices) -> Tensor:
        values = labels if self._targets is None else np.asarray(self._targets)[rows]
        return self.on_device(self.target.for_loss(values))

    def visits(self, rows: Indices) -> Indices:
        """How often an epoch takes each row."""
        return np.ones_like(rows)

    def draw_moves(self, rng: np.random.Generator, rows: Indices, augment: str) -> Moves | None:
        return draw_moves(rng, len(rows), self.shape, augment) if augment in CROPS else None

    def moved(self, samples: "Samples", positions: Indices, moves: Moves) -> "Batch":
        """`samples.batch`, with each picture moved."""
        batch = samples.batch(positions)
        return replace(batch, inputs=moved(batch.inputs, self.on_device(moves)))

    def gather(self, rows: Indices) -> Tensor:
        if self._resident is None:
            return to_device(torch.from_numpy(self.raw.take(rows, axis=0)), self.device)
        return self._resident[self.on_device(rows)]

    def on_device(self, array: NDArray[Any]) -> Tensor:
        return to_device(torch.tensor(array), self.device)

    def samples(self, rows: Indices, origin: Origin = Origin.REAL) -> "Samples":
        return Samples(self, rows, self.labels[rows], np.full(len(rows), origin, np.int8))

    def everything(self) -> "Samples":
        return self.samples(np.arange(len(self.labels)))

    def synthetic(self, raw: Tensor, labels: Indices) -> "Samples":
        if raw.shape != (len(labels), *self.shape) or raw.dtype != self.dtype:
            raise ValueError(
                f"{len(labels)} synthetic samples should be {self.dtype} of shape {(len(labels), *self.shape)}, "
                f"like the raw data, but are {raw.dtype} of shape {tuple(raw.shape)}."
            )
        if len(labels) and not 0 <= labels.min() <= labels.max() < self.classes:
            raise ValueError(f"The labels of synthetic samples count from 0 to {self.classes - 1}.")
        origins = np.full(len(labels), Origin.SYNTHETIC, np.int8)
        return Samples(self, ~np.arange(len(labels)), labels, origins, raw.to(self.device))


class TokenSource(SampleSource):
    """A split's inputs, for a model that takes token ids."""

    def inputs(self, rows: Indices, synthetic_inputs: Tensor | None) -> Inputs:
        return self.gather(rows).long()


class GraphSource(SampleSource):
    """A split's inputs, for a model that takes graphs."""

    def __init__(self, split: Split, standardise: Standardiser, target: Target, classes: int, resident: bool) -> None:
        super().__init__(split, standardise, target, classes, resident=False)
        assert split.graphs is not None
        self._graphs = split.graphs

    @property
    def sample_bytes(self) -> float:
        return self._graphs.nbytes / len(self._graphs)

    def inputs(self, rows: Indices, synthetic_inputs: Tensor | None) -> Inputs:
        return GraphBatch.of(self._graphs.take(rows), self.device)


#: By what the model takes.
SOURCES = {"values": SampleSource, "tokens": TokenSource, "graphs": GraphSource}


@dataclass(frozen=True)
class Batch:
    """The samples of one step."""

    inputs: Inputs
    #: As `Samples.targets`.
    labels: Tensor
    #: Each sample's `Origin`.
    origins: Tensor
    #: Each sample's place among those that the client trains on.
    positions: Tensor
    _origins_on_host: NDArray[np.int8] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, span: slice) -> "Batch":
        known = None if self._origins_on_host is None else self._origins_on_host[span]
        return Batch(self.inputs[span], self.labels[span], self.origins[span], self.positions[span], known)

    def places_of(self, *origins: Origin) -> Tensor:
        """Where its samples of these origins are. Indexing by a mask would make the step wait for a GPU."""
        known = self.origins.cpu().numpy() if self._origins_on_host is None else self._origins_on_host
        return to_device(torch.from_numpy(np.flatnonzero(np.isin(known, origins))), self.origins.device)


@dataclass(frozen=True, eq=False)
class Samples:
    """Labelled samples. Index them like a NumPy array, and join them with `+`."""

    source: SampleSource
    #: Rows of the training data. A synthetic sample has ~i, for row i of `synthetic_inputs`.
    rows: Indices
    labels: Indices
    origins: NDArray[np.int8]
    synthetic_inputs: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Any) -> "Samples":
        if isinstance(which, Tensor):
            which = which.cpu().numpy()
        rows, labels, origins = (np.atleast_1d(array[which]) for array in (self.rows, self.labels, self.origins))
        return Samples(self.source, rows, labels, origins, self.synthetic_inputs)

    def __add__(self, other: "Samples") -> "Samples":
        return Samples.join([self, other])

    @staticmethod
    def join(groups: "list[Samples]") -> "Samples":
        rows, synthetic_inputs, offset = [], [], 0
        for group in groups:
            if group.synthetic_inputs is None:
                rows.append(group.rows)
            else:
                rows.append(np.where(group.rows < 0, group.rows - offset, group.rows))
                synthetic_inputs.append(group.synthetic_inputs)
                offset += len(group.synthetic_inputs)
        return Samples(
            groups[0].source,
            np.concatenate(rows),
            np.concatenate([group.labels for group in groups]),
            np.concatenate([group.origins for group in groups]),
            torch.cat(synthetic_inputs) if synthetic_inputs else None,
        )

    def counts(self) -> Indices:
        """The samples of each class of the data set."""
        return np.bincount(self.labels, minlength=self.source.classes)

    def inputs(self) -> Inputs:
        """All the inputs, standardised. For many samples, `batches` needs less memory."""
        return self.source.inputs(self.rows, self.synthetic_inputs)

    def targets(self) -> Tensor:
        """What `loss_of` takes: the classes; or sample × label with 1, 0 and NaN; or sample × 1, standardised."""
        return self.source.targets(self.rows, self.labels)

    def unscaled(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Real samples' inputs before they are standardised, and their labels in their own units and precision."""
        source = self.source
        labels = self.labels if source._targets is None else np.asarray(source._targets)[self.rows]
        return source.raw.take(self.rows, axis=0), labels

    def groups(self) -> Indices:
        """For each real sample, a number that it shares with the others of its group, such as one patient's."""
        return self.rows if self.source.groups is None else np.asarray(self.source.groups)[self.rows]

    def batch(self, positions: Indices) -> Batch:
        chosen, on_device = self[positions], self.source.on_device
        return Batch(chosen.inputs(), chosen.targets(), on_device(chosen.origins), on_device(positions), chosen.origins)

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """The samples in order."""
        size = size or self.source.chunk
        for start in range(0, len(self), size):
            yield self.batch(np.arange(start, min(start + size, len(self))))
