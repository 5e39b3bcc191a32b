"""A class for each pixel of a picture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused, some_of
from fedley.core.sums import Sums
from fedley.streams.strata import Indices
from fedley.targets.scoring import Evaluation, Floats, Holdout, Scoring, mean_of_defined, ratio, with_nulls
from fedley.targets.target import LabelColumns, Target

if TYPE_CHECKING:
    from torch import Tensor

Masks = NDArray[np.uint8]
#: In place of a class: a pixel with no label, and one that only pads a picture to the size of the largest.
UNLABELLED, OUTSIDE = 254, 255
#: What the loss is given for both, which PyTorch's own losses skip.
IGNORED = -100


@dataclass(frozen=True)
class Segmentation(Target):
    """A label is a mask, as height × width. The first class is the background.

    The loss takes logits as sample × class × height × width, and the scores take each pixel's likeliest class.
    """

    name, sample_has, per_pixel = "segmentation", "a mask", True
    scores = ("dice", "af", "b10", "client_mean")
    details = (*Target.details, "per_class")
    defaults: ClassVar[dict[str, Any]] = {"model": "unet", "batch_size": 8}
    optimizer = "adam"
    rates: ClassVar[dict[str, float]] = {"adam": 0.003, "sgd": 0.1}

    @classmethod
    def parse(cls, columns: LabelColumns) -> tuple[tuple[str, ...], Masks]:
        raise Refused(
            "--target segmentation needs a mask for each picture. Give a folder that holds images/ and masks/, or "
            "arrays whose labels are (samples, height, width)."
        )

    @staticmethod
    def check(labels: Masks) -> None:
        if np.count_nonzero(pixel_counts(labels).sum(axis=0)) < 2:
            raise Refused(
                "The masks have one value throughout, so there is nothing to learn. Check them and --positive."
            )

    @staticmethod
    def classes_of(labels: Masks, outputs: Sequence[str], known: Masks) -> tuple[Indices, list[str]]:
        """A picture's class is its largest beside the background. With only one such, it is a range of its share."""
        if len(outputs) > 2:
            largest = (pixel_counts(labels)[:, : len(outputs)] * (np.arange(len(outputs)) > 0)).argmax(axis=1)
            return largest, ["only background", *(f"mostly {name}" for name in outputs[1:])]
        codes, ranges = Target.classes_of(100 * foreground(labels), outputs, 100 * foreground(known))
        return codes, [f"{each}% foreground" for each in ranges]

    def describe(self, labels: Masks) -> str:
        counts = pixel_counts(labels).sum(axis=0)
        shares = (f"{name} ({count / counts.sum():.1%})" for name, count in zip(self.outputs, counts, strict=False))
        return f"Masks of {len(self.outputs)} classes: {some_of(shares, 10)}. Dice leaves out {self.outputs[0]}."

    def no_labels(self) -> Masks:
        return np.zeros((0, 1, 1), np.uint8)

    def for_loss(self, labels: Masks) -> Indices:
        return np.where(labels < UNLABELLED, labels.astype(np.int64), IGNORED)

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """Cross-entropy, plus 1 less the batch's soft Dice, without which thin or rare classes are learnt late."""
        import torch

        known, logs = (targets != IGNORED)[:, None], outputs.log_softmax(1)
        truth = targets[:, None] == torch.arange(logs.shape[1], device=logs.device)[:, None, None]
        chances = logs.exp() * known
        overlap, sizes = (each.sum((0, 2, 3))[1:] for each in (chances * truth, chances + truth))
        return 1 - ((2 * overlap + 1) / (sizes + 1)).mean() - (logs * truth).sum() / known.sum().clamp(min=1)

    def constant(self, training_labels: Masks) -> NDArray[np.float32]:
        """The commonest class beside the background, at every pixel."""
        return np.array([1 + pixel_counts(training_labels).sum(axis=0)[1:].argmax()], np.float32)

    def scoring(self, holdout: Holdout) -> Scoring:
        return _MaskScoring(holdout, self)

    def score_sums(self, labels: Masks, outputs: NDArray[np.float32]) -> Sums:
        classes = len(self.outputs)
        table = np.zeros((OUTSIDE + 1) * classes, np.int64)
        for mask, predicted in zip(labels, outputs, strict=True):
            table += np.bincount(
                (mask.astype(np.intp) * classes + predicted.astype(np.uint8)).ravel(), None, len(table)
            )
        table = table.reshape(-1, classes)[:classes]
        return {"right": table.diagonal().copy(), "true": table.sum(axis=1), "predicted": table.sum(axis=0)}

    def scores_from(self, totals: Sums) -> dict[str, Any]:
        """Each class's Dice is over all pixels at once. A class that is neither true nor predicted has none."""
        dice = ratio(2 * totals["right"], totals["true"] + totals["predicted"])
        return {"dice": mean_of_defined(dice[1:]), "per_class": dict(zip(self.outputs, with_nulls(dice), strict=True))}

    def for_metric(self, labels: Masks, predicted: NDArray[Any]) -> tuple[Indices, Indices]:
        return self.for_loss(labels), predicted.astype(np.int64)


class _MaskScoring(Scoring):
    def client_constants(self, constant: Evaluation, of_sites: Mapping[int, Sums] | None = None) -> Floats:
        """A client's commonest class has some Dice, and each of its other classes has 0."""
        true = np.zeros((self.stream.clients, UNLABELLED))
        if of_sites is None:
            np.add.at(true, self.holdout.client_of_row, pixel_counts(self.holdout.labels))
        for client, sums in (of_sites or {}).items():
            true[client, : len(sums["true"])] = sums["true"]
        most = true[:, 1:].max(axis=1)
        return ratio(2 * most, (most + true.sum(axis=1)) * np.count_nonzero(true[:, 1:], axis=1).clip(min=1))


def pixel_counts(masks: Masks) -> Indices:
    """Mask × class, for as many classes as a mask can have."""
    counts = [np.bincount(mask.ravel(), minlength=UNLABELLED)[:UNLABELLED] for mask in masks]
    return np.array(counts, np.int64).reshape(len(masks), UNLABELLED)


def foreground(masks: Masks) -> NDArray[np.float64]:
    """Mask × 1: the share of its labelled pixels that are not background."""
    counts = pixel_counts(masks)
    return np.asarray(1 - counts[:, :1] / counts.sum(axis=1, keepdims=True).clip(min=1))


def sizes_of(masks: Masks) -> Indices:
    """Each picture's own height and width."""
    return np.stack([(masks[:, :, 0] != OUTSIDE).sum(axis=1), (masks[:, 0] != OUTSIDE).sum(axis=1)], axis=1)
