"""A small U-Net (Ronneberger et al., 2015), for pictures of any size."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d

from fedley.models.basic import image_shape
from fedley.models.resnet import NormedConvolution

WIDTHS = (16, 32, 64, 128)


class UNet(nn.Module):
    def __init__(self, norm: str, input_shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()

        def block(channels: int, width: int) -> nn.Module:
            return nn.Sequential(*(NormedConvolution(each, width, 3, 1, norm) for each in (channels, width)))

        self.down = nn.ModuleList(block(*pair) for pair in pairwise([image_shape("unet", input_shape)[0], *WIDTHS]))
        self.narrow = nn.ModuleList(nn.Conv2d(*pair, 1) for pair in pairwise(WIDTHS[::-1]))
        self.up = nn.ModuleList(block(2 * width, width) for width in WIDTHS[-2::-1])
        self.head = nn.Conv2d(WIDTHS[0], outputs, 1)

    def forward(self, pictures: Tensor) -> Tensor:
        levels = [self.down[0](pictures)]
        for block in self.down[1:]:
            levels.append(block(max_pool2d(levels[-1], 2, ceil_mode=True)))
        maps = levels.pop()
        for narrow, block, finer in zip(self.narrow, self.up, reversed(levels), strict=True):
            maps = block(torch.cat([finer, interpolate(narrow(maps), finer.shape[2:])], 1))
        logits: Tensor = self.head(maps)
        return logits
