"""What a run cost, as read from its summary."""

from dataclasses import dataclass

from fedley.report.comparison import Comparison
from fedley.report.scores import Summary


@dataclass(frozen=True)
class Cost:
    key: str
    title: str
    unit: str = ""
    #: The fields of the summary that add up to it, if it is not one itself.
    terms: tuple[str, ...] = ()

    def of(self, summary: Summary) -> float | None:
        values = [summary.get(key) for key in self.terms or [self.key]]
        unknown = None in values or (self.unit == "B" and pools(summary))
        return None if unknown else float(sum(filter(None, values)))


TRAFFIC = Cost("traffic", "Traffic, up and down", "B", ("bytes_up", "bytes_down"))
UPLOAD = Cost("bytes_up", "Upload", "B")
CLOCK = Cost("simulated_seconds", "Simulated time (s)")
EPSILON = Cost("epsilon", "Privacy loss ε")
SYNTHETIC = Cost("synthetic_samples", "Synthetic samples")
TRAINING = Cost("train_seconds", "Training time (s)")


def compresses(comparison: Comparison) -> bool:
    """Whether some run uploads far less than it downloads, or a clearly smaller share of it than another run."""
    shares = [one["bytes_up"] / one["bytes_down"] for one in comparison.summaries if one["bytes_down"]]
    return any(0 < share < 0.6 * min(1, max(*shares, 0.5)) for share in shares)


def pools(summary: Summary) -> bool:
    """Whether it takes more than a model from the clients, yet counts no byte, as `central` does."""
    return not summary.get("bytes_up") and "extra_uploads" in (summary.get("assumes") or {})
