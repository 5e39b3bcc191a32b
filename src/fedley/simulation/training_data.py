"""All the data that a run may train or select on: the clients' samples and the server's reserve."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from fedley.core.settings import Settings
from fedley.data.dataset import DataInfo, Split
from fedley.simulation.conditions import Conditions
from fedley.simulation.proxy import choose_rows
from fedley.streams.strata import Indices
from fedley.streams.stream import RESERVE, Stream
from fedley.training.crops import CropSource, WholeSource
from fedley.training.samples import SOURCES, Samples, SampleSource, Standardiser
from fedley.training.user_functions import UserFunctions


@dataclass
class TrainingData:
    """Hooks and trainers are given this and never the data set, so nothing in them can reach a test sample."""

    settings: Settings
    info: DataInfo
    split: Split
    stream: Stream
    device: torch.device
    #: What the model takes: a key of `SOURCES`.
    takes: str
    #: Whether the inputs are copied to the device.
    resident: bool
    #: The proxy's samples, where they are not rows of `split`.
    altered_proxy: Split | None
    functions: UserFunctions

    def loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The user's loss, or else the target's."""
        return (self.functions.loss or self.info.target.loss)(outputs, labels)

    @cached_property
    def conditions(self) -> Conditions:
        return Conditions(self.settings, self.stream)

    @cached_property
    def train(self) -> SampleSource:
        return self._source(self.conditions.mislabelled(self.split, self.info.target))

    @cached_property
    def reserve(self) -> Indices:
        """The rows of the reserve that the method may see."""
        seen = self.stream.seen_reserve
        return np.flatnonzero(self.stream.owners == RESERVE) if seen is None else seen

    @cached_property
    def proxy_rows(self) -> Indices:
        evenly = self.info.target.has_classes  # other targets' classes only sort the samples
        return choose_rows(self.settings, self.reserve, self.stream.labels, len(self.info.classes), evenly)

    @cached_property
    def proxy(self) -> Samples:
        if self.altered_proxy is None:
            return self.train.samples(self.proxy_rows)
        return self._source(self.altered_proxy).everything()

    @cached_property
    def beyond_proxy(self) -> Samples:
        """The reserve's samples that are not in the proxy."""
        return self.train.samples(np.setdiff1d(self.reserve, self.proxy_rows))

    def reached_by(self, stage: int, samples: Samples) -> Samples:
        """Keep only the server's samples whose task some client has come to."""
        if stage + 1 >= len(self.stream.tasks):
            return samples
        # An altered proxy's samples stand for these training rows.
        rows = self.proxy_rows if samples is self.proxy else samples.rows
        met = np.isin(self.stream.task_of_row[rows], self.stream.tasks_reached(stage))
        return samples if met.all() else samples[met]

    def source(self, split: Split) -> SampleSource:
        """For samples that a model is scored on."""
        return self._source(split, WholeSource)

    def _source(self, split: Split, with_masks: type[CropSource] = CropSource) -> SampleSource:
        info, fitted = self.info, self.info.preprocessor
        standardise = Standardiser(fitted.mean, fitted.std, fitted.input_shape, self.device)
        kind = with_masks if info.target.per_pixel else SOURCES[self.takes]
        return kind(split, standardise, info.target, len(info.classes), self.resident)
