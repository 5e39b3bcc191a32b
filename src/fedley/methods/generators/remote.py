"""Generators on a cluster's node, which has neither their files nor the sample cache: both are the driver's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from fedley.core.files import write_file
from fedley.core.places import cache_folder


@runtime_checkable
class ReadsFiles(Protocol):
    def files_read(self) -> tuple[str, dict[str, Path]]:
        """The location in its settings, and the files to send, by their paths in the folder of `NodeFiles.places`."""


class SampleRequest(NamedTuple):
    """A node's request to read a file of the driver's sample cache or, given `content`, to write it."""

    name: str
    content: bytes | None = None

    def answer(self) -> bytes | None:
        path = cache_folder() / "samples" / self.name
        if self.content is not None:
            _write(path, self.content)
            return None
        try:
            return path.read_bytes()
        except OSError:
            return None


@dataclass(frozen=True)
class NodeFiles:
    """The node's side."""

    #: Stands in for the sample cache.
    samples: Path
    #: Has the driver answer.
    ask: Callable[[SampleRequest], bytes | None]
    #: A location on the driver → the folder that its files were sent to.
    places: dict[str, Path] = field(default_factory=dict)

    def fetch(self, path: Path) -> None:
        if not path.exists() and (content := self.ask(SampleRequest(path.relative_to(self.samples).as_posix()))):
            _write(path, content)

    def upload(self, path: Path) -> None:
        self.ask(SampleRequest(path.relative_to(self.samples).as_posix(), path.read_bytes()))


#: Set in a cluster's workers only.
node: NodeFiles | None = None


def sent_folder(location: str) -> Path | None:
    return node.places.get(location) if node else None


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, content)
