"""The settings that say which data to read, and how."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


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
