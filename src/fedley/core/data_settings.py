"""The settings that say which data to read, and how."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

#: The side at which most vision models were trained.
USUAL_BACKBONE_PIXELS = 224


class DataSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    data: str = Field("digits", description="A data set's name, a path, or hf:OWNER/NAME.")
    label: str | None = Field(None, description="The column to predict.")
    client_column: str | None = Field(
        None, description="The column that names each row's site. It replaces the simulated split."
    )
    ignore_columns: str | None = Field(None, description="Columns to leave out, separated by commas.")
    categorical_columns: str | None = Field(
        None, description="Columns to read as categories whatever they hold, separated by commas."
    )
    decimal_mark: Literal["point", "comma"] | None = Field(
        None, description="A table's decimal mark, point or comma, where its numbers leave that open."
    )
    sheet: str | None = Field(None, description="The sheet to read from a workbook.")
    image_size: int | None = Field(
        None, ge=1, le=1024, description="Resize pictures to a square with this many pixels a side."
    )
    classes: int | None = Field(None, ge=2, description="Keep this many classes: a fixed choice, made by their names.")
    backbone: str | None = Field(
        None, description="A Hugging Face model's id or folder, whose frozen features replace the pictures."
    )
    backbone_pixels: int | None = Field(
        None,
        ge=1,
        le=1024,
        description=f"The side at which the backbone sees pictures; {USUAL_BACKBONE_PIXELS} if unset.",
    )

    @field_validator("ignore_columns", "categorical_columns", mode="before")
    @classmethod
    def _join_columns(cls, value: Any) -> Any:
        return ",".join(map(str, value)) or None if isinstance(value, list | tuple) else value

    @model_validator(mode="after")
    def _check_backbone(self) -> Self:
        if self.backbone_pixels and self.backbone is None:
            raise ValueError("backbone_pixels needs a backbone. Add one, or use image_size to resize pictures.")
        return self
