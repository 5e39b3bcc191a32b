"""Settings under which each registered method and target runs, for the benchmarks that take them all."""

import math
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from torch import nn

from benchmarks.harness import made_up
from benchmarks.harness.places import scratch_folder
from fedley import Refused, Run
from fedley.core.config import gather
from fedley.core.display import Display
from fedley.methods import find_part
from fedley.runs.request import read_request
from fedley.runs.run import execute
from tests import made_up_targets

Settings = dict[str, Any]

#: The settings of a method that has no default for them.
NEEDS: dict[str, Settings] = {"dp-sgd": {"dp-sgd.noise": 1}}
#: A method takes the first of these that it does not refuse.
VARIANTS: tuple[Settings, ...] = (
    {},
    {"model": "benchmarks.catalogue:with_norm"},
    {"model": "benchmarks.catalogue:with_adapter"},
    {"link_speed": 10, "compute_speed": 1000},
)
#: By target: its label columns, given ten scores of each sample, and the settings that name them.
LABELS = {
    "multiclass": (lambda scores: {"y": scores.argmax(1)}, {"label": "y"}),
    "multilabel": (lambda scores: {f"y{n}": (scores[:, n] > 0) * 1 for n in range(3)}, {"label": "y0,y1,y2"}),
    "regression": (lambda scores: {"y": scores[:, 0]}, {"label": "y"}),
    "survival": (
        lambda scores: {"y": np.exp(scores[:, 0] / 4), "seen": (scores[:, 1] > -2) * 1},
        {"label": "y", "event_column": "seen"},
    ),
}


class OutOfTime(BaseException):
    """Not an `Exception`, so that no fallback in Fedley takes it."""


def with_norm(input_shape, outputs):
    channels, height, width = input_shape
    layers = nn.Conv2d(channels, 8, 4, stride=4), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8 * (height // 4) * (width // 4), outputs))


def with_adapter(input_shape, outputs):
    from peft import LoraConfig, inject_adapter_in_model

    layers = nn.Flatten(), nn.Linear(math.prod(input_shape), 200), nn.ReLU(), nn.Linear(200, outputs)
    return inject_adapter_in_model(LoraConfig(target_modules=["1", "3"]), nn.Sequential(*layers))


def method_settings(name: str, common: Settings) -> Iterator[tuple[Settings, Settings]]:
    """Each way to run a method: the settings that it shares with its baseline, and its own."""
    part = find_part(name)
    if part.against_forgetting or part.needs_class_tasks:
        common = common | {"tasks": 2, "rounds": max(1, common["rounds"] // 2)}
    return ((common | variant, {"method": name} | NEEDS.get(name, {})) for variant in VARIANTS)


def first_accepted(name: str, common: Settings, run: Any) -> tuple[Settings, Settings, Any]:
    """The first of `method_settings` that `run` does not refuse, with what it returned."""
    refusals = []
    for shared, own in method_settings(name, common):
        try:
            return shared, own, run(shared | own)
        except Refused as refusal:
            refusals.append(refusal)
    raise refusals[0]


def table_for(target: str, rows: int, folder: Path) -> Settings:
    """Writes a CSV file of 20 numbers and a category, whose rows are at four sites.

    The targets that take no such table get a tiny language model's prompts, or pictures with masks.
    """
    own = {"target": target, "sites": True, "data": str(place := folder / f"{target}-{rows}")}
    if target == "generation":
        made_up_targets.save_instructions(place, (max(16, rows // 100), max(6, rows // 400)))
        return own | {"model": str(made_up_targets.save_language_model(folder / "language-model"))}
    if target == "segmentation":
        made_up_targets.save_pictures(place, counts=(max(6, rows // 400), 5), size=(64, 64))
        return own
    if target not in LABELS:
        raise Refused("It has no line in LABELS, in benchmarks/catalogue.py.")
    (x, scores), (labels, settings) = made_up.signal(rows, 20, made_up.CLASSES), LABELS[target]
    columns = {f"x{place}": column.round(3) for place, column in enumerate(x.T)}
    random = np.random.default_rng(1)
    columns |= {"ward": random.choice([*"abcdef"], rows), "site": random.choice(["n", "e", "s", "w"], rows)}
    pyarrow.csv.write_csv(pa.table(columns | labels(scores)), path := folder / f"{target}-{rows}.csv")
    return {"data": str(path), "target": target, "client_column": "site", **settings}


@contextmanager
def trained(settings: Settings, on_round: Any = None, out: Path | None = None) -> Iterator[Run]:
    """Does what `fedley.run` does, but for the report's figures, which would hide the differences between runs."""
    with scratch_folder() as folder:
        yield execute(read_request(gather(None, settings)), out or folder, _Silent(), on_round, charts=False)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Limits this process's CPU time, which includes waiting for a GPU."""

    def stop(*_: object) -> None:
        raise OutOfTime(f"over {seconds:g} s")

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


class _Silent(Display):
    def say(self, text: str) -> None:
        pass

    warn = say
