"""All that sites and server tell each other of the data, beside sums."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedley.data import limits
from fedley.data.mismatches import Content
from fedley.data.preprocessor import Preprocessor
from fedley.data.schema import Schema

MOST_ROWS = 20_000_000
CHANGED = "Its data has changed since it joined the run. Restore the data, or start a new run."

Count = Annotated[int, Field(ge=0, le=MOST_ROWS)]


class Document(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Description(Document):
    """A site's first message."""

    name: str = Field(min_length=1, max_length=200)
    version: str
    #: Of its files, by which the site is known again after a restart.
    digest: str = Field(pattern=r"^[0-9a-f]{64}$")
    #: Its own reading of its data, unless that leaves `questions`, each a finding and a remedy.
    data: Schema | None = None
    contents: dict[str, Content] = {}
    questions: list[tuple[str, str]] = []

    @model_validator(mode="after")
    def _check_reading(self) -> Self:
        if bool(self.data) == bool(self.questions):
            raise ValueError("it should have a schema or questions")
        return self


class Counts(Document):
    """A site's second message, once the schema is agreed."""

    outputs: list[str] = Field(max_length=limits.MAX_CLASSES)
    #: Its samples of each of these classes. Other targets have one class.
    train: list[Count]
    test: list[Count]
    #: Its samples of the classes that are too rare to name.
    withheld: Count

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if sum(self.train) > MOST_ROWS:
            raise ValueError(f"it should train on {MOST_ROWS:,} samples at most")
        return self


class Member(Document):
    """What the server and one site know of that site's place in the run."""

    name: str
    digest: str
    #: Its samples of each of the run's classes.
    train: list[int]
    test: list[int]
    #: The first round that it could take part in.
    joined: int = 1
    #: For `migrations.site_split`, if it joined under an earlier release.
    split: dict[str, Any] | None = None


class Format(Document):
    """What every site's samples become."""

    classes: list[str]
    #: As `Target.document`.
    target: dict[str, Any]
    preprocessor: Preprocessor


class Agreement(Document):
    """All that the server keeps of the sites. A member's place in the list is its number as a client."""

    #: Names the run's folder at each site.
    run: str
    #: The clients that the run has room for.
    places: int
    format: Format
    members: list[Member]
    #: For the report: each message, and what the sites sent in it.
    exchange: list[tuple[str, str]]
    notes: list[str]


class Terms(Document):
    """What one site is told of the run. It comes with every request, and names no other site."""

    run: str
    places: int
    client: int
    member: Member
    format: Format
    #: Whether any site trains on each class.
    trained: list[bool]
