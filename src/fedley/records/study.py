"""A study folder's index: which runs belong to it, and what each stands for."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from fedley.core.errors import Refused
from fedley.core.files import read_json, write_json

STUDY_FORMAT = 1

STUDY = "study.json"
RESULTS = "results.csv"
CLAIMS = "claims.json"


class StudyRun(BaseModel):
    """One cell of the grid, for one seed."""

    #: The arm's label: the method's name, unless the user gave another.
    arm: str
    seed: int
    #: The value of each varied setting.
    point: dict[str, Any]
    #: The run folder, relative to the study's.
    folder: str
    #: Why the run has no summary, if it was tried and failed.
    error: str | None = None


class Tuned(BaseModel):
    """What tuning chose for one arm at one point of the grid."""

    arm: str
    point: dict[str, Any]
    chosen: dict[str, Any]
    #: Each candidate's `settings` and its validation `score` (null if it diverged or failed).
    trials: list[dict[str, Any]]


class StudyIndex(BaseModel):
    format: int = STUDY_FORMAT
    #: Labels, in the order given.
    arms: list[str]
    #: The arm that paired differences are taken from.
    baseline: str
    #: The values of each varied setting, in the order given.
    varied: dict[str, list[Any]]
    runs: list[StudyRun]
    tuned: list[Tuned] = []
    #: The score for "rounds to reach"; the report picks one if this is null.
    target: float | None = None

    def save(self, folder: Path) -> None:
        write_json(folder / STUDY, self.model_dump(mode="json"))

    @classmethod
    def load(cls, folder: Path) -> "StudyIndex":
        try:
            return cls.model_validate(read_json(folder / STUDY, STUDY_FORMAT))
        except ValidationError:
            raise Refused(f"{folder / STUDY} is damaged. Repeat the study's command to rebuild it.") from None


class ClaimResult(BaseModel):
    """An entry of `claims` in claims.json."""

    claim: str
    published: str
    #: The rule that gave the verdict, in words.
    rule: str
    measured: float | None
    interval: tuple[float, float] | None
    verdict: Literal["held", "not held", "unclear", "not tested"]
    note: str = ""
