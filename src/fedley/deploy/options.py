"""What the server's run config and a site's node config hold."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

from pydantic import Field

from fedley.core.config import flatten
from fedley.core.validation import FrozenSettings, validated
from fedley.records import migrations

MOST_SITES = 10_000
#: Under --try, this environment variable names the file in which the server tells the command how it ended.
TRIAL_OUTCOME = "FEDLEY_TRIAL_OUTCOME"


class ServerOptions(FrozenSettings):
    """Flower's config has no null, so empty text stands for no file."""

    out: str = Field(description="The run folder, on the server.")
    sites: int = Field(ge=1, le=MOST_SITES, description="How many sites the run has room for, and waits for at first.")
    timeout: float = Field(600.0, gt=0, le=1e7, description="The seconds that the server waits for a site.")
    min_replies: int = Field(2, ge=1, description="The fewest replies that the server makes a round of.")
    proxy: str = Field("", description="The server's own labelled samples, for a method such as fedlbw.")
    test_data: str = Field("", description="The server's own test set, to score the final model on too.")
    max_reply_mb: float = Field(1000.0, gt=0, description="The largest reply that the server reads, in megabytes.")

    @classmethod
    def read(cls, config: Mapping[str, object]) -> Self:
        return validated(cls, flatten(migrations.server_options(config)))


class SiteOptions(FrozenSettings):
    data: str = Field(description="The site's own data, in any form that Fedley reads.")
    name: str | None = Field(None, description="The site's name; that of its file or folder if unset.")
    test_data: str | None = Field(None, description="Its own test set, in place of a held-out fifth.")
    encoding: str | None = Field(None, description="Its text files' encoding, in place of the config's.")
    state: str = Field("fedley-state", description="The folder for its states and its model.")
    device: str = Field("auto", description="auto, cpu, cuda, cuda:N or mps.")
    consent: str = Field("", description="The parts that may reveal a sample, and rare-classes, separated by commas.")
    epsilon: float | None = Field(None, gt=0, description="The most that the ε of all its runs may add up to.")
    delta: float = Field(1e-4, gt=0, lt=1, description="The same for their δ, if epsilon is set.")

    @classmethod
    def read(cls, config: Mapping[str, object]) -> Self:
        """A node may serve other apps too, so it may have other keys."""
        return validated(cls, {key: value for key, value in flatten(config).items() if key in cls.model_fields})

    def folder(self, name: str) -> Path:
        """Make a private folder in `state`, since what a site keeps may hold samples, such as a replay memory."""
        (folder := Path(self.state).expanduser() / name).mkdir(0o700, parents=True, exist_ok=True)
        return folder
