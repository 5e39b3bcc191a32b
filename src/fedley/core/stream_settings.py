"""The settings that say who holds which samples, and when."""

import math
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from fedley.core.data_settings import DataSettings
from fedley.core.validation import FrozenSettings

MOST_CLIENTS = 1_000_000
MOST_STAGES = 50_000
MOST_FOLDS = 1_000
#: The folds of a split that the user does not choose.
FIFTHS = 5
#: The value of `folds` that leaves each site out in turn.
BY_SITE = "site"

#: What a saved or released stream fixes, beside its seed.
STREAM_SHAPE = ("clients", "alpha", "skew", "classes_per_client", "tasks", "stages", "rho", "reserve", "min_samples")


class Seeded(FrozenSettings):
    seed: int = Field(
        0, ge=0, lt=2**63, description="Seeds the weights, cohorts, batches and stream, and picks the test fifth."
    )


class StreamSettings(Seeded, DataSettings):
    stream_seed: int | None = Field(
        None, ge=0, lt=2**63, description="Seeds the stream and picks the test fifth, in place of seed."
    )
    stream: str | None = Field(None, description="A saved stream, or a released one's name, in place of building one.")
    folds: int | Literal["site"] | None = Field(
        None, description="Cross-validate on this many folds, or with site, leave each site out in turn."
    )
    fold: int | str | None = Field(
        None, description="The fold to test on: a number from 0, or a site's name. If unset, a study runs them all."
    )
    clients: int = Field(10, ge=1, le=MOST_CLIENTS, description="The number of simulated clients.")
    alpha: float | Literal["iid"] = Field(
        0.5,
        description="The Dirichlet concentration of each class over clients (lower is more skewed), or iid.",
    )
    skew: Literal["label", "quantity", "domain"] = Field(
        "label", description="What alpha skews: label, quantity for the clients' sizes, or domain for their inputs."
    )
    classes_per_client: int | None = Field(
        None, ge=1, description="Give each client this many of each task's classes, in place of alpha."
    )
    tasks: int = Field(
        1, ge=1, description="The tasks that classes or scaffolds are cut into; with domains, one each if unset."
    )
    stages: int | None = Field(
        None, ge=1, le=MOST_STAGES, description="The number of stages; with more than tasks, the tasks recur."
    )
    rho: float = Field(0.0, ge=0, le=1, description="How far task orders differ: 0 is shared, 1 is random.")
    reserve: float = Field(
        0.01,
        ge=0,
        lt=1,
        description="The server's share of the training data; 0 for none. With classes, it has 5 or more of each "
        "class, but at most a tenth.",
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

    @field_validator("folds", mode="before")
    @classmethod
    def _read_folds(cls, value: Any) -> int | str | None:
        if value is None or (word := str(value).strip().lower()) == BY_SITE:
            return value and BY_SITE
        if not (word.isdecimal() and 2 <= int(word) <= MOST_FOLDS):
            raise ValueError(f"it should be a number from 2 to {MOST_FOLDS:,}, or site")
        return int(word)

    @field_validator("fold", mode="before")
    @classmethod
    def _read_fold(cls, value: Any, info: ValidationInfo) -> int | str | None:
        if value is None or (folds := info.data.get("folds")) == BY_SITE:
            return None if value is None else str(value)
        if folds is None:
            raise ValueError("it needs folds too")
        if not (str(value).isdecimal() and int(value) < folds):
            raise ValueError(f"it should be a number from 0 to {folds - 1}")
        return int(value)

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        if self.classes_per_client and self.skew != "label":
            raise ValueError(f"classes_per_client and skew = {self.skew} are two ways to split the data. Keep one.")
        if self.folds and self.stream:
            raise ValueError("A saved or released stream deals out one fixed training set. Leave folds or stream out.")
        return self
