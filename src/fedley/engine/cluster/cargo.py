"""What many jobs share. It is put in Ray's object store once, and Ray brings it to each node once."""

import secrets
from dataclasses import dataclass
from typing import Any

import ray

from fedley.core.errors import Refused
from fedley.engine.cluster.bundles import bundled
from fedley.engine.cluster.own_code import own_sources
from fedley.generators.away import ReadsFiles
from fedley.parts.world import World


@dataclass(frozen=True)
class Cargo:
    #: By which a worker knows what it has unpacked already.
    token: str
    reference: Any

    @classmethod
    def of(cls, value: Any) -> "Cargo":
        return cls(secrets.token_hex(8), ray.put(value))


@dataclass(frozen=True)
class Shipment:
    """A world, or something that holds one, with all that it needs from the driver's disk."""

    content: Cargo
    data: Cargo
    code: Cargo
    #: By the location that a generator knows them under.
    files: dict[str, Cargo]


class Shipper:
    """Runs that share data, code or files share their cargo."""

    def __init__(self) -> None:
        #: Each data set is kept, so that no other gets its id.
        self._data: dict[int, tuple[object, Cargo]] = {}
        self._code: Cargo | None = None
        self._files: dict[str, Cargo] = {}

    def ship(self, value: object, world: World) -> Shipment:
        dataset = world.dataset
        try:
            content = bundled(value, apart=dataset)
        except Exception as error:
            raise Refused(
                f"The model or method cannot be sent to the cluster ({type(error).__name__}: {error}). Keep open "
                "files, locks and the like out of them and of the variables that they use."
            ) from None
        if id(dataset) not in self._data:
            self._data[id(dataset)] = dataset, Cargo.of(bundled(dataset))
        self._code = self._code or Cargo.of(own_sources())
        files = {}
        for part in world.method.parts:
            if isinstance(part, ReadsFiles):
                location, found = part.files_read()
                if location not in self._files:
                    self._files[location] = Cargo.of({name: path.read_bytes() for name, path in found.items()})
                files[location] = self._files[location]
        return Shipment(Cargo.of(content), self._data[id(dataset)][1], self._code, files)
