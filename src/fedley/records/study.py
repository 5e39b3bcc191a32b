"""A study folder's index: which runs belong to it, and what each stands for."""

from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ValidationError

from fedley.core.errors import Refused
from fedley.core.files import read_json, write_json

STUDY_FORMAT = 1

STUDY = "study.json"
RESULTS = "results.csv"
CLAIMS = "claims.json"
STUDIES = "studies.json"
RUNS = "runs"
#: The varied key whose values are the labels of `[[point]]` tables.
NAMED_POINT = "setting"

Unit = Literal["", "points", "%"]
Verdict = Literal["held", "not held", "unclear", "not tested"]


class _Stored(BaseModel):
    file: ClassVar[str]

    format: int = STUDY_FORMAT

    def save(self, folder: Path) -> None:
        write_json(folder / self.file, self.model_dump(mode="json"))

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            return cls.model_validate(read_json(folder / cls.file, STUDY_FORMAT))
        except ValidationError:
            raise Refused(f"{folder / cls.file} is damaged. Repeat the study's command to rebuild it.") from None

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Load the folder's file, if it has one."""
        return cls.load(folder) if (folder / cls.file).is_file() else None


class StudyRun(BaseModel):
    """One cell of the grid, for one seed and fold."""

    #: The arm's label: the method's name, unless the user gave another.
    arm: str
    seed: int
    #: A number or the name of the site that is left out; null without `folds`.
    fold: int | str | None = None
    #: The value of each varied setting.
    point: dict[str, Any]
    #: The run folder, relative to the study's.
    folder: str
    #: Why the run has no summary, if it was tried and failed.
    error: str | None = None
    #: The key that it is ranked on. It is the study's, unless the data varies and calls for another.
    score: str | None = None


class Tuned(BaseModel):
    """What tuning chose for one arm at one point of the grid."""

    arm: str
    point: dict[str, Any]
    chosen: dict[str, Any]
    #: Each candidate's `settings` and its validation `score` (null if it diverged or failed).
    trials: list[dict[str, Any]]
    #: The runs that it is for, which share their test rows. Null stands for all the seeds.
    seeds: list[int] | None = None
    fold: int | str | None = None
    #: The settings whose chosen value is the lowest or the highest number tried.
    at_edge: list[str] = []

    def is_for(self, run: StudyRun) -> bool:
        same = (self.arm, self.point, self.fold) == (run.arm, run.point, run.fold)
        return same and (self.seeds is None or run.seed in self.seeds)


class AutoSeeds(BaseModel):
    """The terms on which seeds are added."""

    #: The numbers of seeds at which the results are looked at. The last is the cap.
    looks: list[int]
    #: The gap that is too small to matter; 0.01 if null, or 1% of a score with units.
    margin: float | None = None


class StudyIndex(_Stored):
    file = STUDY

    #: Labels, in the order given.
    arms: list[str]
    #: The arm that paired differences are taken from.
    baseline: str
    #: The values of each varied setting, in the order given.
    varied: dict[str, list[Any]]
    runs: list[StudyRun]
    tuned: list[Tuned] = []
    #: The score for "rounds to reach"; the report picks one if this is null.
    target_score: float | None = None
    #: The key of summary.json that the study ranks on. If it is null, the report chooses.
    score: str | None = None
    #: Why each such key was chosen, as words to follow "because".
    score_reasons: dict[str, str] = {}
    #: Whether a lower `score` is better, which a user's metric does not say.
    lower_is_better: bool = False
    auto_seeds: AutoSeeds | None = None
    #: For each point of the grid, the arm that is clearly ahead of every other, or null. Empty until training ends.
    winners: list[str | None] = []
    #: The studies that were run into this folder before, the latest first. The report joins them to this one.
    earlier: list["StudyIndex"] = []
    #: What a reader of several joined studies must know.
    notes: list[str] = []


class StudyList(_Stored):
    """The studies in a folder's subfolders, which share the folder's runs."""

    file = STUDIES

    #: What made them, such as a paper's name.
    name: str
    title: str = ""
    studies: list[str]


class ClaimResult(BaseModel):
    """An entry of `claims` in claims.json."""

    claim: str
    published: str
    #: The rule that gave the verdict.
    rule: str
    measured: float | None
    interval: tuple[float, float] | None
    verdict: Verdict
    note: str = ""
    #: How reports show `measured`, which is stored as it is: in hundredths, as points or percent, or else plainly.
    unit: Unit = ""


class Claims(_Stored):
    file = CLAIMS

    scale: str
    departures: list[str] = []
    #: The settings whose values the paper gives, and those that it leaves open.
    published_settings: list[str] = []
    assumed_settings: list[str] = []
    claims: list[ClaimResult]
