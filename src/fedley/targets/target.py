"""The Target seam: all that depends on the form of the labels.

A sample's label is what the model should predict. Its class is what the test set, the reserve and the clients' shares
are stratified by. For a classifier the two are the same.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import some_of
from fedley.core.imports import reference_to
from fedley.core.sums import Sums
from fedley.streams.strata import Indices
from fedley.streams.stream import Stream
from fedley.targets.scoring import Holdout, Scoring

if TYPE_CHECKING:
    from torch import Tensor

MOST_RANGES, FEWEST_IN_A_RANGE = 10, 20


class LabelColumns(Protocol):
    """The columns of a table or an array that hold the labels. Each method refuses a cell that it cannot read."""

    #: The columns that the setting `label` names, and the one that `event_column` does.
    names: Sequence[str]
    event: str | None

    def numbers(self, name: str) -> NDArray[np.float64]:
        """Each row's number, or NaN for a gap."""

    def outcomes(self, name: str) -> NDArray[np.int8]:
        """Each row's yes or no as 1 or 0, or -1 for a gap."""

    def classes(self, name: str) -> tuple[tuple[str, ...], Indices]:
        """The classes' names, and each row's index into them, or -1 for a gap."""

    def members(self, name: str) -> tuple[tuple[str, ...], NDArray[np.int8]] | None:
        """If cells list several labels, as in `a|b`, their names and the outcomes as row × label."""

    def answers(self) -> list[str]:
        """Each row's text, or the last answer among its chat messages. A gap is empty."""


@dataclass(frozen=True)
class Target(ABC):
    """What a model predicts: how labels are read, the loss, and scores that are made of sums."""

    #: The name of each of the model's outputs.
    outputs: tuple[str, ...]

    #: The keys of its scores in the summary. The first ranks methods, and scores clients and tasks.
    scores: ClassVar[tuple[str, ...]]
    #: Those of `scores` that are better when lower.
    lower_is_better: ClassVar[tuple[str, ...]] = ()
    #: How many numbers a row's label has, if not one for each output.
    label_width: ClassVar[int | None] = None
    #: Whether the loss compares a batch's samples with each other, so that one sample alone has none.
    compares_samples: ClassVar[bool] = False
    #: The value of the setting `target`. For a target of your own it is always `module:Class`.
    name: ClassVar[str]
    #: For messages: what one sample has.
    sample_has: ClassVar[str] = "a label of another form"
    #: Whether the outputs are the classes, so that those not yet reached are masked and class methods apply.
    has_classes: ClassVar[bool] = False
    #: Whether a model gives the outputs for each pixel, and so trains on crops and is scored on whole pictures.
    per_pixel: ClassVar[bool] = False
    #: Whether the model compares itself with the answer in its inputs, and gives only the sums behind the scores.
    outputs_are_sums: ClassVar[bool] = False
    #: Whether the loss is the plain cross-entropy, whose gradient the fast trainers work out by hand.
    uses_cross_entropy: ClassVar[bool] = False
    #: The summary's keys of the lists and tables behind the scores.
    details: ClassVar[tuple[str, ...]] = ("per_client", "task_scores")
    #: Its defaults for the run's settings.
    defaults: ClassVar[dict[str, Any]] = {}
    #: The optimiser unless another is given, and the learning rate under each that differs from the usual one.
    optimizer: ClassVar[str] = "sgd"
    rates: ClassVar[dict[str, float]] = {}
    #: How many times `statistics` and `updated` are called before training.
    passes: ClassVar[int] = 0

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith("fedley."):
            cls.name = reference_to(cls)

    @classmethod
    @abstractmethod
    def parse(cls, columns: LabelColumns) -> tuple[tuple[str, ...], NDArray[Any]]:
        """The names of the model's outputs, and the labels as row × number. It runs at each site, on its own rows."""

    @abstractmethod
    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """The loss of a batch, from the model's outputs and the labels as `for_loss` gives them."""

    @abstractmethod
    def score_sums(self, labels: NDArray[Any], outputs: NDArray[np.float32]) -> Sums:
        """By name, the sums over one site's test rows that the scores need. There may be no rows."""

    @abstractmethod
    def scores_from(self, totals: Sums) -> dict[str, Any]:
        """Each of `scores`, from the total of the sites' `score_sums`."""

    def predict(self, outputs: NDArray[np.float32]) -> NDArray[Any]:
        """The predictions, as sample × output. They are the outputs themselves unless a target says otherwise."""
        return outputs.astype(np.float64)

    def for_loss(self, labels: NDArray[Any]) -> NDArray[Any]:
        """The labels as `loss` takes them."""
        return labels.astype(np.float32)

    @staticmethod
    def labelled(labels: NDArray[Any]) -> NDArray[np.bool_]:
        """Which of the parsed rows have a label. The others are left out."""
        return np.asarray(np.isfinite(labels).reshape(len(labels), -1).all(axis=1))

    @staticmethod  # noqa: B027
    def check(labels: NDArray[Any]) -> None:
        """Raise `Refused` if there is nothing to learn from these labels."""

    def statistics(self, labels: NDArray[Any]) -> Sums:
        """The sums over one site's training labels that `updated` needs. There may be no rows."""
        return {}

    def updated(self, totals: Sums) -> Self:
        """This target with what it learns from the total of all sites' `statistics`."""
        return self

    def rates_for(self, width: int, linear: bool) -> dict[str, float]:
        """The learning rate under each optimiser, for a model that is `linear` or not, on `width` inputs."""
        return dict(self.rates)

    def describe(self, labels: NDArray[Any]) -> str:
        """The sentence about the labels that is printed before training."""
        return f"The target {self.name} predicts {some_of(self.outputs, 10)}."

    def notes(self, test_labels: NDArray[Any]) -> list[str]:
        """A sentence for each thing that the test rows cannot score."""
        return []

    @staticmethod
    def classes_of(labels: NDArray[Any], outputs: Sequence[str], known: NDArray[Any]) -> tuple[Indices, list[str]]:
        """Each sample's class, and the classes' names. Only the `known` labels may decide what the classes are.

        Unless a target says otherwise, they are ranges of the label's first number that hold equally many samples.
        """
        ranked = np.sort(known[:, 0].astype(np.float64))
        count = min(MOST_RANGES, max(2, len(ranked) // FEWEST_IN_A_RANGE))
        cuts = ranked[np.arange(1, count) * len(ranked) // count]
        # A cut in a run of ties at the bottom moves above them, so that the lowest range is not empty.
        cuts = np.unique(np.maximum(cuts, ranked[ranked > ranked[0]][:1].max(initial=ranked[0])))
        ends = [ranked[0], *cuts, ranked[-1]]
        digits = next((n for n in range(3, 17) if len({f"{end:.{n}g}" for end in ends}) == len(set(ends))), 17)
        shown = [np.format_float_positional(end, digits, fractional=False, trim="-") for end in ends]
        return cuts.searchsorted(labels[:, 0], "right"), [f"{low} to {high}" for low, high in pairwise(shown)]

    def no_labels(self) -> NDArray[Any]:
        """The labels of no rows, which show their shape."""
        return np.zeros((0, self.label_width or len(self.outputs)))

    @property
    def assays(self) -> int | None:
        """How many yes-or-no labels a sample has, if its labels are such."""
        return None

    def batch_losses(self, outputs: "Tensor", targets: "Tensor", real: "Tensor | None") -> "Tensor":
        """The `loss` of each of several batches, along the first axis. `real` is 0 for a sample that only pads."""
        import torch

        kept = [slice(None)] * len(outputs) if real is None else real > 0
        batches = zip(outputs, targets, kept, strict=True)
        return torch.stack([self.loss(given[rows], wanted[rows]) for given, wanted, rows in batches])

    def mislabel(
        self, labels: NDArray[Any], stream: Stream, client: int, rng: np.random.Generator, chance: float
    ) -> None:
        """Spoil, in place, the training labels of a noisy client. A wrong label is that of another of its rows."""
        rows = np.flatnonzero(stream.owners == client)
        wrong = rows[rng.random(len(rows)) < chance]
        labels[wrong] = labels[rng.choice(rows, len(wrong))]

    def constant(self, training_labels: NDArray[Any]) -> NDArray[np.float32]:
        """The outputs of a model that ignores its inputs."""
        return np.zeros(len(self.outputs), np.float32)

    def constant_sums(self, training_labels: NDArray[Any], sums: Sums) -> Sums:
        """A real site's `score_sums` of the constant answer, with what they need of its training labels."""
        return sums

    def values(self, outputs: NDArray[np.float32]) -> NDArray[np.float64] | None:
        """Each sample's predicted number, or its row of numbers. None if `predict` gives probabilities."""
        predicted = np.asarray(self.predict(outputs), np.float64)
        return predicted[:, 0] if len(self.outputs) == 1 else predicted

    def forecasts(self, labels: NDArray[Any], outputs: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]] | None:
        """For a calibration plot: the probabilities that a model gave to events, and whether each came true."""
        return None

    def written(self, values: NDArray[np.float64], column: int) -> list[str]:
        """One output's predicted numbers as text."""
        return [f"{value:.7g}" for value in values]

    def answers(self, outputs: NDArray[np.float32]) -> tuple[str, ...]:
        """Each sample's prediction as text."""
        columns = (self.written(values, column) for column, values in enumerate(self.predict(outputs).T))
        return tuple(map("; ".join, zip(*columns, strict=True)))

    def for_metric(self, labels: NDArray[Any], predicted: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The labels and outputs that a user's metric takes."""
        return labels, predicted

    @classmethod
    def own_scores(cls) -> tuple[str, ...]:
        """The scores of a user's target, each with a `-` before it if lower is better. A report knows all others."""
        return tuple("-" * (key in cls.lower_is_better) + key for key in cls.scores if ":" in cls.name)

    def scoring(self, holdout: Holdout) -> Scoring:
        return Scoring(holdout, self)

    def document(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}
