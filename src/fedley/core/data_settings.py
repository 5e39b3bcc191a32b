"""The settings that say which data to read, and how."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedley.core.decoding import check_encoding
from fedley.core.validation import FrozenSettings

#: The side at which most vision models were trained.
USUAL_BACKBONE_PIXELS = 224
#: The backbone that is learnt from the training pictures, and the longest side at which it usually sees them.
PATCHES, PATCHES_PIXELS = "patches", 32
#: The value of `group_column` or `time_column` which says that there is no such column.
NONE = "none"
_HEADER_WORDS = {"auto": "auto", "true": True, "false": False, "yes": True, "no": False}


def names_in(listed: str | None) -> list[str]:
    """The entries of a setting that separates them by commas."""
    return [name.strip() for name in (listed or "").split(",") if name.strip()]


class DataSettings(FrozenSettings):
    data: str = Field("digits", description="A data set's name, a path, or hf:OWNER/NAME.")
    test_data: str | None = Field(None, description="A path to the test set, in place of a held-out split.")
    sites: bool | None = Field(
        None, description="If true, each file, subfolder or mapping entry of data is a client, under its own name."
    )
    label: str | None = Field(None, description="The column to predict, or several separated by commas.")
    target: str = Field(
        "auto",
        description="multiclass, multilabel, regression, survival, generation, segmentation, module:Class, or auto.",
    )
    positive: str | None = Field(
        None, description="The labels that count as yes, separated by commas. The rest are no."
    )
    event_column: str | None = Field(
        None, description="For survival, where the label is a time: the column that says whether the event was seen."
    )
    inputs: Literal["auto", "features", "image", "sequence", "tokens", "text"] = Field(
        "auto", description="What the data holds: features, image, sequence, tokens, text, or auto to tell."
    )
    text_column: str | None = Field(
        None, description="The column to read as text. Several, separated by commas, are joined."
    )
    text_length: int | None = Field(
        None,
        ge=1,
        le=8192,
        description="The tokens that are kept of a text; if unset, all that the longest has and the model takes.",
    )
    client_column: str | None = Field(
        None, description="The column that names each row's site. It replaces the simulated split."
    )
    domain_column: str | None = Field(
        None, description="The column that names each row's domain. Unless skew is domain, tasks are then domains."
    )
    group_column: str | None = Field(
        None,
        description="Rows that share its value stay on one side of every split and on one client. If unset, a "
        "repeated identifier such as patient_id; none turns that off.",
    )
    time_column: str | None = Field(
        None,
        description="The latest fifth of the rows by this column is the test set. row takes the file's own order, "
        "and none splits at random.",
    )
    missing: str | None = Field(
        None,
        description="Values to read as gaps, separated by commas, as in --missing=-200. COLUMN=9 is for one column.",
    )
    numeric_columns: str | None = Field(None, description="Columns to read as numbers, separated by commas.")
    ignore_columns: str | None = Field(None, description="Columns to leave out, separated by commas.")
    categorical_columns: str | None = Field(
        None, description="Columns to read as categories whatever they hold, separated by commas."
    )
    decimal_mark: Literal["point", "comma"] | None = Field(
        None, description="A table's decimal mark, point or comma, where its numbers leave that open."
    )
    header: Literal["auto"] | bool = Field(
        "auto", description="Whether a table's first row names its columns: auto, true, or false for c1 to cN."
    )
    encoding: str | None = Field(None, description="A text file's encoding, such as cp1251, in place of detection.")
    sheet: str | None = Field(None, description="The sheet to read from a workbook.")
    image_size: int | None = Field(
        None, ge=1, le=1024, description="Resize pictures to a square with this many pixels a side."
    )
    classes: int | None = Field(None, ge=2, description="Keep this many classes: a fixed choice, made by their names.")
    shift: Literal["auto", "rotation", "colour", "blur", "noise"] | None = Field(
        None, description="Make four domains by rotation, colour, blur or noise, or auto to suit the data."
    )
    rotations: int | None = Field(None, ge=2, le=360, description="Make this many domains by turning the pictures.")
    rotation_step: float | None = Field(
        None, ge=0.01, description="The degrees between two such domains; 180 ÷ rotations if unset."
    )
    backbone: str | None = Field(
        None,
        description="A Hugging Face model's id or folder, whose frozen features replace the pictures or texts; or "
        "patches, which is learnt from the pictures.",
    )
    backbone_pixels: int | None = Field(
        None,
        ge=1,
        le=1024,
        description=f"The side at which the backbone sees pictures; if unset, {USUAL_BACKBONE_PIXELS}, or up to "
        f"{PATCHES_PIXELS} for patches.",
    )

    @field_validator(
        "label",
        "text_column",
        "ignore_columns",
        "categorical_columns",
        "numeric_columns",
        "missing",
        "positive",
        mode="before",
    )
    @classmethod
    def _join_columns(cls, value: Any) -> Any:
        value = str(value) if isinstance(value, bool) else value
        return ",".join(map(str, value)) or None if isinstance(value, list | tuple) else value

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, value: str | None) -> str | None:
        return None if value is None else check_encoding(value)

    @field_validator("header", mode="before")
    @classmethod
    def _read_header(cls, value: Any) -> Any:
        if (word := str(value).strip().lower()) not in _HEADER_WORDS:
            raise ValueError("it should be auto, true or false")
        return _HEADER_WORDS[word]

    @field_validator("group_column", "time_column", mode="before")
    @classmethod
    def _read_none(cls, value: Any) -> Any:
        return NONE if value is False or (isinstance(value, str) and value.strip().lower() == NONE) else value

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.sites and self.client_column is not None:
            raise ValueError("sites and client_column both make the clients. Keep one.")
        makers = ["rotations"] * bool(self.rotations) + ["domain_column"] * (self.domain_column is not None)
        if self.shift and not (self.rotations and self.shift in ("auto", "rotation")):
            makers.append("shift")
        if len(makers) > 1:
            raise ValueError(f"{makers[0]} and {makers[1]} both make the domains. Keep one.")
        if self.rotation_step and not self.rotations:
            raise ValueError("rotation_step needs rotations, the number of domains. Add that, or leave it out.")
        if self.rotation_step and self.rotations and self.rotation_step * (self.rotations - 1) >= 360:
            raise ValueError(f"{self.rotations} rotations {self.rotation_step:g}° apart go full circle. Lower either.")
        if self.text_column is not None and self.inputs not in ("auto", "text"):
            raise ValueError(f"text_column makes the inputs text, not {self.inputs}. Leave inputs out.")
        if self.backbone_pixels and self.backbone is None:
            raise ValueError("backbone_pixels needs a backbone. Add one, or use image_size to resize pictures.")
        return self
