"""What a run's data is made of: each column's role and kind, or the arrays' form. It holds no value of any sample."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from fedley.core.data_settings import PATCHES
from fedley.core.errors import some_of
from fedley.data.labels import natural_order
from fedley.data.spellings import name_key
from fedley.targets import Generation, Segmentation

Role = Literal["input", "label", "event", "site", "domain", "group", "time", "unused"]
Kind = Literal["number", "category", "text", "picture", "smiles"]
InputKind = Literal["table", "features", "image", "sequence", "tokens", "text", "molecules"]

#: The forms of a number beside the plain one, which is empty, and templates such as `#kg` and `#/#`.
DURATION, DATE = "h:m:s", "date"
#: Why a column is unused, where other sites may well have values.
NO_VALUES = "no values"


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Column(Frozen):
    name: str
    role: Role
    kind: Kind | None = None
    #: How a number is written. Each # of a template becomes an input.
    form: str = ""
    #: Whether a category's spellings that differ in case are different categories.
    cased: bool = False
    #: Why a column is unused.
    reason: str | None = None

    @property
    def width(self) -> int:
        return max(1, self.form.count("#"))


class Backbone(Frozen):
    """A frozen model whose features replace the pictures or texts."""

    name: str
    revision: str
    pixels: int | None = None
    scaling: dict[str, Any] | None = None
    pooling: Any = None

    @property
    def is_learnt(self) -> bool:
        """Whether it is learnt from the training rows, and not pretrained."""
        return self.name == PATCHES


class ModelTokenizer(Frozen):
    """A pretrained model's tokenizer. `model` is a hub id or a folder's full path."""

    model: str
    revision: str
    padding: int
    size: int
    limit: int


class Schema(Frozen):
    inputs: InputKind
    #: The setting `target`, resolved.
    target: str = "multiclass"

    #: A table's columns in the file's order, and how that file was written.
    columns: tuple[Column, ...] = ()
    #: The columns that are joined into a text, in the order in which they are.
    text_columns: tuple[str, ...] = ()
    has_header: bool = True
    sheet: str | None = None
    delimiter: str | None = None
    decimal_mark: str | None = None
    missing: tuple[str, ...] = ()

    #: One sample's array, before any backbone. With masks it is a crop's, unless the pictures are `resized` to it.
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    #: Whether the arrays were decoded from picture files, and what pixels of over 8 bits were divided by.
    pictures: bool = False
    divisor: int | None = None
    resized: bool = False
    #: What else the arrays could be. A model that takes only that settles it.
    could_be: InputKind | None = None

    #: Whether each text was a file. With a `window`, a text is that many characters and its label is the next one.
    text_files: bool = False
    window: int | None = None
    text_length: int | None = None
    tokenizer: ModelTokenizer | None = None
    backbone: Backbone | None = None

    #: The classes that the setting `classes` kept, and the settings that split a named set of molecules.
    classes: tuple[str, ...] | None = None
    split_by: dict[str, Any] | None = None

    @property
    def generates(self) -> bool:
        """Whether each sample is a conversation, whose answers the model learns to write."""
        return self.target == Generation.name

    @property
    def has_masks(self) -> bool:
        return self.target == Segmentation.name

    def named(self, role: Role) -> list[str]:
        return [column.name for column in self.columns if column.role == role]

    @property
    def features(self) -> list[Column]:
        """The columns of numbers and categories, by name, so that a file's order of columns has no effect."""
        used = [column for column in self.columns if column.role == "input" and column.kind in ("number", "category")]
        return sorted(used, key=lambda column: natural_order(name_key(column.name)))

    def describe(self) -> list[str]:
        """A table's columns by role and kind, for the user to check."""
        roles = {"Label": "label", "Event": "event", "Sites": "site", "Domains": "domain", "Time": "time"}
        named = {title: [x.name for x in self.columns if x.role == role] for title, role in roles.items()}
        lines = [" ".join(f"{title}: {some_of(names)}." for title, names in named.items() if names)]
        kinds = {
            "number": "Numbers",
            "category": "Categories",
            "text": "Text",
            "picture": "Pictures",
            "smiles": "SMILES",
        }
        for kind, title in kinds.items():
            if names := [x.name + f" (as {x.form})" * bool(x.form) for x in self.columns if x.kind == kind]:
                lines.append(f"{title}: {some_of(names, 30)}.")
        unused: dict[str | None, list[str]] = {}
        for column in self.columns:
            if column.role == "unused":
                unused.setdefault(column.reason, []).append(column.name)
        reasons = "; ".join(f"{some_of(names, 12)} ({reason})" for reason, names in unused.items())
        return lines + [f"Left out: {reasons}."] * bool(reasons)
