"""The answer to a prompt, as text that a language model writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedley.core.sums import Sums
from fedley.streams.strata import Indices
from fedley.targets.scoring import Floats
from fedley.targets.target import LabelColumns, Target

if TYPE_CHECKING:
    from torch import Tensor

#: A sample's cross-entropy summed over its answer, that answer's tokens, and 1 if each of them was the likeliest.
OUTPUTS = ("loss", "tokens", "exact")


@dataclass(frozen=True)
class Generation(Target):
    """A label is only the answer's length, by which samples are dealt out. The answer's tokens end the inputs."""

    name, sample_has = "generation", "a text to write"
    scores = ("perplexity", "exact_match", "af", "b10", "client_mean")
    lower_is_better = ("perplexity",)
    label_width, outputs_are_sums = 1, True
    defaults: ClassVar[dict[str, Any]] = {"trainable": "lora", "batch_size": 8}

    @classmethod
    def parse(cls, columns: LabelColumns) -> tuple[tuple[str, ...], Floats]:
        return OUTPUTS, np.array([len(text) or np.nan for text in columns.answers()], np.float64)[:, None]

    @staticmethod
    def classes_of(labels: Floats, outputs: Sequence[str], known: Floats) -> tuple[Indices, list[str]]:
        codes, ranges = Target.classes_of(labels, outputs, known)
        return codes, [f"{each} characters" for each in ranges]

    def describe(self, labels: Floats) -> str:
        return f"Answers of {labels.min():,.0f} to {labels.max():,.0f} characters. Only they count in the loss."

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return outputs[:, 0].sum() / outputs[:, 1].sum()

    def score_sums(self, labels: Floats, outputs: NDArray[np.float32]) -> Sums:
        sums = dict(zip(OUTPUTS, outputs.sum(axis=0, dtype=np.float64), strict=True))
        return sums | {"answers": np.count_nonzero(outputs[:, 1])}

    def scores_from(self, totals: Sums) -> dict[str, Any]:
        """Greedy decoding writes an answer exactly if each of its tokens is the likeliest after those before it."""
        with np.errstate(over="ignore"):
            perplexity = np.exp(np.divide(totals["loss"], totals["tokens"]))
        return {"perplexity": perplexity, "exact_match": np.divide(totals["exact"], totals["answers"])}
