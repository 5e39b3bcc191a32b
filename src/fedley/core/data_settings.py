"""The settings that say which data to read, and how."""

from pydantic import BaseModel, ConfigDict, Field


class DataSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    data: str = Field("digits", description="A data set's name, a path, or hf:OWNER/NAME.")
    label: str | None = Field(None, description="The column to predict.")
    client_column: str | None = Field(
        None, description="The column that names each row's site. It replaces the simulated split."
    )
