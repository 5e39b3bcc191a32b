"""All that sites and server tell each other of the data. The server reads a site's word only through these."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, model_validator

from fedley.data import limits

MOST_ROWS = 20_000_000

Count = Annotated[int, Field(ge=0, le=MOST_ROWS)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
#: A column that is `unused` holds ids, dates or free text. One that is `empty` fits any other kind.
ColumnKind = Literal["numbers", "words", "unused", "empty"]


class Document(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Description(Document):
    """A site's first message."""

    name: str = Field(min_length=1, max_length=200)
    version: str
    #: By which the site is known again after a restart.
    digest: Digest
    #: By name, a few words on each thing that must be alike at all sites.
    traits: dict[str, str]
    target: Literal["multiclass", "multilabel", "regression"]
    outputs: list[str] = Field(min_length=1, max_length=limits.MAX_CLASSES)
    #: Its rows by class. Other targets have one class.
    rows: list[Count]
    #: Those of them that are for testing, unless the server is to draw them.
    tested: list[Count] | None
    #: If its inputs are a table's columns, those in the file's order. Otherwise the inputs' `shape`.
    columns: dict[str, ColumnKind] | None = None
    shape: list[Annotated[int, Field(ge=1)]] = Field([], max_length=3)
    #: As `Dataset.encoding`, less all that is learnt from the samples.
    encoding: dict[str, Any]
    pretrained: str | None = None

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        classes = len(self.outputs) if self.target == "multiclass" else 1
        tested = self.tested or [0] * classes
        if not (len(self.rows) == len(tested) == classes and sum(tested) < sum(self.rows) <= MOST_ROWS):
            raise ValueError(f"it should count each class's rows, up to {MOST_ROWS:,} and not all for testing")
        if any(test > rows for test, rows in zip(tested, self.rows, strict=True)):
            raise ValueError("it counts more test rows than rows")
        return self


class Draw(Document):
    """The fifth that a site holds out, as `division.counted_fifth` has it."""

    start: int
    total: int
    #: A bit for each row, in hexadecimal.
    chosen: str


class Member(Document):
    """What the server and one site know of that site's place in the run."""

    name: str
    digest: str
    #: For each of its own classes, the place among the run's.
    classes: list[int]
    draw: Draw | None
    #: Its samples of each of the run's classes.
    train: list[int]
    test: list[int]
    #: The first round that it could take part in.
    joined: int = 1


class Moments(Document):
    """Of each channel, feature or label, over so many samples."""

    count: Count
    mean: list[float]
    variance: list[NonNegativeFloat]


class NumberColumn(Document):
    #: Of the training rows that have a value.
    known: Moments
    #: The two middle values of those, if there are any.
    middle: tuple[float, float] | None
    has_gaps: bool


class Measures(Document):
    """A site's second message, on its training rows."""

    numbers: dict[str, NumberColumn] = {}
    #: By column, the rows in each category.
    categories: dict[str, dict[str, Count]] = {}
    #: Of inputs that are no table's columns.
    inputs: Moments | None = None
    #: Of a label that is a number.
    label: Moments | None = None
    #: Of texts, how often each word occurs that does so more than once.
    words: dict[str, Annotated[int, Field(ge=2)]] = {}


class Middle(Document):
    """A site's third message, for one column with gaps: its values between two bounds, and how many lie below."""

    below: Count
    values: list[tuple[float, Count]]


class Format(Document):
    """What every site's samples become."""

    classes: list[str]
    #: As `Target.document`.
    target: dict[str, Any]
    shape: list[int]
    encoding: dict[str, Any]
    mean: list[float]
    std: list[float]
    pretrained: str | None


class Agreement(Document):
    """All that the server keeps of the sites. A member's place in the list is its number as a client."""

    #: Names the run's folder at each site.
    run: str
    #: The clients that the run has room for.
    places: int
    traits: dict[str, str]
    columns: dict[str, ColumnKind] | None
    format: Format
    members: list[Member]
    #: For the report: each message, and what the sites sent in it.
    exchange: list[tuple[str, str]]
    notes: list[str]


class Terms(Document):
    """What one site is told of the agreement. It comes with every request, and names no other site."""

    run: str
    places: int
    client: int
    member: Member
    format: Format
    #: Whether any site trains on each class.
    trained: list[bool]
