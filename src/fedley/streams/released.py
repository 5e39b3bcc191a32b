"""The released HERO-style streams. A name means one stream for ever: a change needs a new version.

A family, such as cifar100-easy-v1, has a stream for each seed, such as cifar100-easy-v1-s3.
"""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from fedley.core.errors import Refused
from fedley.core.stream_settings import StreamSettings

_CATALOGUE = Path(__file__).with_name("released.toml")


@dataclass(frozen=True)
class Released:
    name: str
    family: str
    seed: int
    digest: str
    #: The settings that name its data, and those that it is built from.
    data: dict[str, Any]
    shape: dict[str, Any]
    #: The training samples of each class, in the full data set.
    class_sizes: tuple[int, ...]

    @property
    def settings(self) -> StreamSettings:
        return StreamSettings(seed=self.seed, **self.shape)


@cache
def released_streams() -> tuple[Released, ...]:
    streams = []
    for version, release in tomllib.loads(_CATALOGUE.read_text(encoding="utf-8"))["release"].items():
        sizes = (release["class_size"],) * release["classes"]
        for data in release["data"]:
            for cell, table in release["cell"].items():
                family = f"{data['data']}-{cell}-{version}"
                shape = release["shape"] | {"alpha": table["alpha"], "rho": table["rho"]}
                for seed, digest in enumerate(table["digests"]):
                    streams.append(Released(f"{family}-s{seed}", family, seed, digest, data, shape, sizes))
    return tuple(streams)


def named(name: object) -> list[Released]:
    """The one stream with this name, or all of this family's, or none."""
    return [each for each in released_streams() if name in (each.name, each.family)] if isinstance(name, str) else []


def find_released(name: str, seed: int) -> Released | None:
    """`seed` picks a stream only if `name` is a family's."""
    found = named(name)
    if not found or found[0].name == name:
        return next(iter(found), None)
    if seed >= len(found):
        raise Refused(
            f"{name} is released for the seeds 0 to {len(found) - 1}, not {seed}. Use those, or name one of its "
            f"streams, such as {found[0].name}, to train on it with any seed."
        )
    return found[seed]


def implied_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """The data that goes without saying, if `values` name a released stream."""
    found = named(values.get("stream"))
    return dict(found[0].data) if found else {}


def released_name(digest: str, data: str) -> str | None:
    """A digest tells only class sizes apart, so the data set's name must agree too."""
    return next((each.name for each in released_streams() if (each.digest, each.data["data"]) == (digest, data)), None)
