"""The section on whether the models' probabilities come true as often as they say."""

from collections.abc import Iterator

import numpy as np

from fedley.report.blocks import Axis, Plot, Row
from fedley.report.by_arm import data_by_arm, joined
from fedley.report.comparison import ArmResults, Comparison, Setting


def calibration(comparison: Comparison) -> Iterator[Plot]:
    """The share of forecasts that came true against their probability, with the bins of an arm's runs pooled."""

    def rows(setting: Setting, arm: ArmResults) -> Iterator[Row]:
        # One site's forecasts may be too high and another's too low, which pooling them would hide.
        for site in setting.folds if setting.repeat == "site" else [""]:
            runs = [one.summary.get("calibration") or [] for one in arm.finished if site in ("", one.entry.fold)]
            bins = np.array(sorted((one["predicted"], one["observed"], one["count"]) for run in runs for one in run))
            for own in np.array_split(bins, max(map(len, runs))) if len(bins) else ():
                predicted, observed = np.average(own[:, :2], axis=0, weights=own[:, 2]).tolist()
                yield {"panel": joined(setting.label, str(site)), "predicted": predicted, "observed": observed}

    if not (stream := comparison.stream):
        return
    event = f"“{stream.classes[1]}”" if len(stream.classes) == 2 else "the likeliest class"
    event = "yes" if stream.target == "multilabel" else event
    caption = (
        f"How often {event} was right, against the probability that the model gave it, in bins of equally many test "
        "samples. Calibrated probabilities lie on the diagonal."
    )
    x, y = (Axis(key, f"{key.title()} (%)", 100, is_shared=True) for key in ("predicted", "observed"))
    yield Plot("calibration", caption, data_by_arm(comparison, rows), x, y, "lines", has_diagonal=True)
