"""The settings of a whole study, beside those of its runs."""

from pydantic import Field

from fedley.core.validation import FrozenSettings

MOST_RUNS = 100_000
DEFAULT_CAP = 20
#: The standard error of an accuracy measured on fewer samples is up to 3.5 points and more.
ENOUGH_VALIDATION = 200


class StudySettings(FrozenSettings):
    baseline: str | None = Field(None, description="The arm that differences are taken from; the first if unset.")
    target_score: float | None = Field(None, description="The value of the score to count rounds to, such as 0.8.")
    max_seeds: int | None = Field(
        None, ge=2, le=MOST_RUNS, description=f"With seeds = auto, the most that an arm gets; {DEFAULT_CAP} if unset."
    )
    margin: float | None = Field(
        None, ge=0, description="With seeds = auto, a gap too small to matter; if unset 0.01, or 1% of an error."
    )
    tune_seeds: int | None = Field(
        None,
        ge=1,
        description="The trials of each candidate, each on another fifth of the training rows; if unset, enough for "
        f"{ENOUGH_VALIDATION} validation samples or groups, up to 5.",
    )
