"""Every setting of a run. Each is also a flag and a Python argument."""

import math
import re
from typing import Any, Literal

from pydantic import Field, field_validator

from fedley.core.data_settings import DataSettings

MOST_CLIENTS = 1_000_000

#: What a saved stream fixes, beside its seed.
STREAM_SHAPE = ("clients", "alpha", "tasks", "rho", "reserve", "min_samples")
#: Where and how fast a run goes. These may change on resume.
EXECUTION_KEYS = ("workers", "device", "engine", "checkpoint_every", "tensorboard")


class StreamSettings(DataSettings):
    seed: int = Field(0, ge=0, lt=2**63, description="Seeds the weights, cohorts, batches and the stream.")
    stream_seed: int | None = Field(None, ge=0, lt=2**63, description="Seeds the stream in place of seed.")
    stream: str | None = Field(None, description="A saved stream to use in place of building one.")
    clients: int = Field(10, ge=1, le=MOST_CLIENTS, description="The number of simulated clients.")
    alpha: float | Literal["iid"] = Field(
        0.5,
        description="The Dirichlet concentration of each class over clients (lower is more skewed), or iid.",
    )
    tasks: int = Field(1, ge=1, description="The number of tasks that the classes are cut into.")
    rho: float = Field(0.0, ge=0, le=1, description="How far task orders differ: 0 is shared, 1 is random.")
    reserve: float = Field(
        0.01, ge=0, lt=1, description="The share of training data that the server holds; 0 for none."
    )
    min_samples: int = Field(0, ge=0, description="Redraw the split until each client has this many samples.")

    @field_validator("alpha", mode="before")
    @classmethod
    def _read_alpha(cls, value: Any) -> float | str:
        if isinstance(value, str) and value.strip().lower() == "iid":
            return "iid"
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not 0 < number < math.inf:
            raise ValueError("it should be a number above 0, or iid")
        return number


class Settings(StreamSettings):
    model: str = Field("mlp", description="A model's name, or module:function.")
    norm: Literal["batch", "group"] = Field("batch", description="The ResNets' normalisation: batch or group.")
    method: str = Field("fedavg", description="Parts joined by +, each a name or module:Class.")
    generator: str = Field("gaussian", description="The source of synthetic samples, for parts that use them.")
    memory: int = Field(200, ge=0, description="The real samples that a client may keep, for parts that replay.")

    participation: float = Field(
        1.0, gt=0, le=1, description="The share of the clients with data that are asked each round."
    )
    dropout: float = Field(0.0, ge=0, le=1, description="The chance that an asked client does not answer.")

    rounds: int = Field(20, ge=1, description="Rounds in each stage.")
    epochs: int = Field(1, ge=1, description="Passes over a client's data each round.")
    local_steps: int | None = Field(None, ge=1, description="Steps a client takes each round, in place of epochs.")
    batch_size: int = Field(32, ge=1, description="Samples in a local step.")
    lr: float = Field(0.05, gt=0, le=1e38, description="The learning rate of local SGD.")
    precision: Literal["float32", "bfloat16"] = Field(
        "float32", description="The arithmetic of local training: float32 or bfloat16."
    )
    eval_every: int = Field(1, ge=1, description="Rounds between evaluations. A stage's end always has one.")
    score_on: Literal["test", "validation"] = Field(
        "test", description="test, or validation: half of the reserve, which the method then never sees."
    )

    workers: int | None = Field(None, ge=1, description="Single-threaded workers; every permitted core if unset.")
    device: str = Field("auto", description="auto, cpu, cuda, cuda:N or mps.")
    engine: Literal["local"] = Field("local", description="Where jobs run: local is this machine.")
    checkpoint_every: int | None = Field(
        None, ge=1, description="Rounds between checkpoints; if unset, as often as costs under 3% of the time."
    )
    tensorboard: bool = Field(False, description="Also log each round for TensorBoard, in the run folder.")

    @field_validator("device")
    @classmethod
    def _check_device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", value):
            raise ValueError("it should be a device's name")
        return value
