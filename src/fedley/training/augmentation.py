"""Random crops and flips. A crop is a shift that fills in with the training mean."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

#: For each image: its shift down, its shift across, and 1 if it is mirrored.
Moves = NDArray[np.int64]


def largest_shift(side: int) -> int:
    """4 pixels of 32, as is usual on CIFAR. A side of one pixel would be shifted out of sight."""
    return max(1, side // 8) if side > 1 else 0


def draw_moves(rng: np.random.Generator, count: int, shape: tuple[int, ...], kind: str) -> Moves:
    down, across = map(largest_shift, shape[1:])
    return rng.integers([-down, -across, 0], [down, across, kind == "crop-flip"], (count, 3), endpoint=True)


def moved(images: Tensor, moves: Tensor) -> Tensor:
    count, _, height, width = images.shape
    down, across = largest_shift(height), largest_shift(width)
    rows, columns, each = (torch.arange(length, device=images.device) for length in (height, width, count))
    rows = rows + down - moves[:, :1]
    columns = torch.where(moves[:, 2:] == 1, columns.flip(0), columns) + across - moves[:, 1:2]
    padded = pad(images, (across, across, down, down))
    return padded[each[:, None, None], :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2).contiguous()
