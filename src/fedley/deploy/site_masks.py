"""A site's masks. Whether it masks follows from the app's config, and never from a request. No PyTorch is needed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import TypeAdapter

from fedley.core.files import write_file
from fedley.core.fixed_point import TooLarge
from fedley.core.masks import FEWEST_CLIENTS, Keyring, Party, Unsafe
from fedley.core.sums import Sums
from fedley.deploy.options import SiteOptions
from fedley.deploy.wire import SafeRefusal, pack, unpack
from fedley.runs.request import Request

#: A deployment keeps this part's settings in its config. The method need not name it, so masks make no other run.
SECURE = "secure"
#: The one query before round 1 that is not masked, since only a site knows the names that it counts.
PLAIN_QUERY = "counts"
UNMASKED = "The app's config has it mask this, and the server asked for it unmasked."


def fewest_masked(request: Request) -> int | None:
    """The fewest sites in a masked sum, or None if the app does not mask."""
    table = request.tables.get(SECURE, {})
    if not TypeAdapter(bool).validate_python(table.get("enabled", SECURE in request.parts)):
        return None
    return max(FEWEST_CLIENTS, int(table.get("fewest", 0)))


@dataclass(frozen=True)
class SiteMasks:
    """`folder` is the run's, at the site."""

    folder: Path
    fewest: int

    def answer(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        with self._keyring() as keyring:
            return keyring.answer(asked)

    def mask(self, asked: Mapping[str, Any], message: Sums) -> dict[str, Any]:
        """The entries of a reply that stand for the message."""
        if "mask" not in asked:
            raise SafeRefusal(UNMASKED)
        try:
            with self._keyring() as keyring:
                return {"masked": keyring.mask(asked["mask"], message)}
        except TooLarge as error:
            return {"too_large": error.name}

    @contextmanager
    def _keyring(self) -> Iterator[Keyring]:
        """What a party has acted on is on disk before its reply leaves, so a restart does not make it forget."""
        path = self.folder / "masks.safetensors"
        with FileLock(self.folder / "masks.lock"):
            stored = unpack(path.read_bytes())["parties"] if path.exists() else []
            try:
                yield (keyring := Keyring(self.fewest, [Party(**party) for party in stored]))
            except Unsafe as refusal:
                raise SafeRefusal(str(refusal)) from None
            write_file(path, pack(asdict(keyring)), durable=True, private=True)


def site_masks(request: Request, options: SiteOptions, run: str) -> SiteMasks | None:
    return SiteMasks(options.folder(run), fewest) if (fewest := fewest_masked(request)) else None
