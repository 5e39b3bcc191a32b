"""Residual networks (He et al., 2016) with a 3×3 stem and no early pooling, as suits small images."""

from collections import OrderedDict

from torch import Tensor, nn

from fedley.models.basic import image_shape

#: Each stage's channels and blocks.
STAGES = {
    "resnet8": ((16, 1), (32, 1), (64, 1)),
    "resnet18": ((64, 2), (128, 2), (256, 2), (512, 2)),
    "resnet34": ((64, 3), (128, 4), (256, 6), (512, 3)),
}
#: As in the federated literature since Hsieh et al. (2020).
NORM_GROUPS = 2


def resnet(name: str, norm: str, input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    channels = STAGES[name][0][0]
    stem = nn.Sequential(_normed_conv(image_shape(name, input_shape)[0], channels, 3, 1, norm), nn.ReLU())
    blocks = nn.Sequential()
    for stage, (width, count) in enumerate(STAGES[name]):
        for position in range(count):
            blocks.append(Block(channels, width, 2 if stage and not position else 1, norm))
            channels = width
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(OrderedDict(stem=stem, blocks=blocks, pool=pool, head=nn.Linear(channels, outputs)))


class Block(nn.Module):
    def __init__(self, channels: int, width: int, stride: int, norm: str) -> None:
        super().__init__()
        self.first = _normed_conv(channels, width, 3, stride, norm)
        self.second = _normed_conv(width, width, 3, 1, norm)
        self.shortcut = nn.Identity() if stride == 1 else _normed_conv(channels, width, 1, stride, norm)

    def forward(self, inputs: Tensor) -> Tensor:
        total: Tensor = self.second(self.first(inputs).relu_()) + self.shortcut(inputs)
        return total.relu_()


def _normed_conv(channels: int, width: int, kernel: int, stride: int, norm: str) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(width) if norm == "batch" else nn.GroupNorm(NORM_GROUPS, width),
    )
