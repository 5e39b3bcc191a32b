from torch import nn

import fedley


def tiny(input_shape, outputs):
    return nn.Sequential(
        nn.Conv2d(input_shape[0], 2, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, outputs)
    )


class RootSize(fedley.Part):
    def weighting(self, update):
        return update.size**0.5
