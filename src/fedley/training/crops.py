"""Pictures with masks, which train as crops and are scored whole."""

from collections.abc import Callable
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from fedley.data.dataset import Split
from fedley.targets.segmentation import sizes_of
from fedley.targets.target import Target
from fedley.training.augmentation import Moves
from fedley.training.samples import Batch, Indices, Samples, SampleSource, Standardiser

#: Many models halve a picture's sides five times.
_MULTIPLE = 32
#: A large picture passes in tiles of this side, each with a margin of its neighbours' pixels.
_TILE, _MARGIN = 768, 128


class CropSource(SampleSource):
    """Outside local steps, such as on the server's proxy, a sample is the crop at its picture's middle."""

    def __init__(self, split: Split, standardise: Standardiser, target: Target, classes: int, resident: bool) -> None:
        super().__init__(split, standardise, target, classes, resident=False)
        self._masks = np.asarray(split.y_true)

    @cached_property
    def sizes(self) -> Indices:
        return sizes_of(self._masks)

    @cached_property
    def _crop(self) -> Indices:
        return np.minimum(self.standardise.shape[1:], self.shape[1:])

    def visits(self, rows: Indices) -> Indices:
        """As many crops as have the picture's area."""
        return np.asarray(np.rint(np.maximum(self.sizes[rows] / self._crop, 1).prod(axis=1)).astype(np.int64))

    def draw_moves(self, rng: np.random.Generator, rows: Indices, augment: str) -> Moves:
        """Each crop's top and left, and 1 if it is mirrored. Those past an edge move in, so edges are seen as often."""
        room, over = (self.sizes[rows] - self._crop).clip(min=0), self._crop // 2
        corners = rng.integers(-over, room + over, endpoint=True).clip(0, room)
        return np.column_stack([corners, rng.integers(0, augment == "crop-flip", len(rows), endpoint=True)])

    def moved(self, samples: Samples, positions: Indices, moves: Moves) -> Batch:
        rows, on_device = samples.rows[positions], self.on_device
        inputs = self.standardise(torch.from_numpy(self._cropped(self.raw, rows, moves)))
        masks = on_device(self.target.for_loss(self._cropped(self._masks, rows, moves)))
        return Batch(inputs, masks, on_device(samples.origins[positions]), on_device(positions))

    def inputs(self, rows: Indices, synthetic_inputs: Tensor | None) -> Tensor:
        return self.standardise(torch.from_numpy(self._cropped(self.raw, rows)))

    def targets(self, rows: Indices, labels: Indices) -> Tensor:
        return self.on_device(self.target.for_loss(self._cropped(self._masks, rows)))

    def _cropped(self, array: NDArray[Any], rows: Indices, moves: Moves | None = None) -> NDArray[Any]:
        if moves is None:
            moves = np.pad((self.sizes[rows] - self._crop).clip(min=0) // 2, ((0, 0), (0, 1)))
        (height, width), crops = self._crop, np.empty((len(rows), *array.shape[1:-2], *self._crop), array.dtype)
        for crop, row, (top, left, mirrored) in zip(crops, rows, moves, strict=True):
            crop[...] = array[row, ..., top : top + height, left : left + width][..., :: -1 if mirrored else 1]
        return crops


class WholeSource(CropSource):
    """The pictures that a model is scored on."""

    def outputs(self, rows: Indices, logits: Callable[[Tensor], Tensor]) -> Tensor:
        found = torch.zeros(len(rows), *self.shape[1:])
        for classes, row, (height, width) in zip(found, rows, self.sizes[rows], strict=True):
            picture = self.standardise(torch.tensor(self.raw[row, :, :height, :width]))
            classes[:height, :width] = likeliest_classes(logits, picture, self.standardise.shape)
        return found


def likeliest_classes(logits: Callable[[Tensor], Tensor], picture: Tensor, built_for: tuple[int, ...] = ()) -> Tensor:
    """Each pixel's class, or NaN where its logits are not finite, for a standardised picture of any size."""
    if picture.shape == built_for:  # the model may take no other size
        return _likeliest(logits(picture[None])[0])
    _, height, width = picture.shape
    padded = pad(picture[None], (0, -width % _MULTIPLE, 0, -height % _MULTIPLE), "replicate")
    found = padded.new_empty(padded.shape[2:])
    for top, left in product(range(0, height, _TILE), range(0, width, _TILE)):
        above, before = min(top, _MARGIN), min(left, _MARGIN)
        tile = padded[..., top - above : top + _TILE + _MARGIN, left - before : left + _TILE + _MARGIN]
        inner = logits(tile)[0, :, above : above + _TILE, before : before + _TILE]
        found[top : top + _TILE, left : left + _TILE] = _likeliest(inner)
    return found[:height, :width]


def _likeliest(logits: Tensor) -> Tensor:
    best = logits.max(0)
    return best.indices.where(best.values.isfinite(), torch.nan)
