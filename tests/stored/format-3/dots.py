from torch import nn


def dots(input_shape, outputs):
    return nn.Sequential(nn.Conv2d(input_shape[0], 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, outputs, 1))
