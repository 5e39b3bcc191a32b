"""What arrays of numbers stand for: features, pictures, sequences or token ids. All guesses at that are made here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from fedley.core.data_settings import DataSettings
from fedley.core.errors import Refused
from fedley.data import limits

InputKind = Literal["features", "image", "sequence", "tokens", "text"]

#: Even of bytes, a strip narrower than this is no picture.
_NARROWEST_PICTURE = 8
_CALLED = {
    "features": "features",
    "image": "grey pictures",
    "sequence": "sequences (time × channels)",
    "tokens": "token ids",
}


@dataclass(frozen=True)
class Reading:
    kind: InputKind
    #: What else the arrays could be, if `kind` is a guess. A model that takes only that overrules the guess.
    other: InputKind | None = None

    @property
    def notes(self) -> list[str]:
        if self.other is None:
            return []
        return [
            f"The inputs are taken for {_CALLED[self.kind]}. If they are {_CALLED[self.other]}, give --inputs "
            f"{self.other}."
        ]


def read_as(settings: DataSettings, arrays: Sequence[NDArray[Any]], name: str) -> Reading:
    """No statistic tells token ids from counts, so only the setting or the model does."""
    if settings.inputs != "auto":
        return Reading(settings.inputs)
    shape = arrays[0].shape
    if len(shape) <= 2:
        return Reading("features", "tokens" if all(map(_are_ids, arrays)) else None)
    said_to_be_pictures = "images" in name.split()[0] or settings.image_size or settings.backbone or settings.rotations
    if len(shape) > 3 or said_to_be_pictures:
        return Reading("image")
    _, steps, channels = shape
    is_long, is_narrow = steps > 2 * channels, channels < _NARROWEST_PICTURE and steps > channels
    is_sequence = (is_long and is_narrow) if all(map(holds_bytes, arrays)) else (is_long or is_narrow)
    return Reading("sequence", "image") if is_sequence else Reading("image", "sequence")


def overruled_note(kind: InputKind) -> str:
    return f"The inputs are taken for {_CALLED[kind]}, since the model takes those. To choose, give --inputs."


def _are_ids(array: NDArray[Any]) -> bool:
    return bool(array.ndim == 2 and array.dtype.kind in "ui" and 0 <= array.min() <= array.max() <= limits.MAX_TOKEN_ID)


def holds_bytes(array: NDArray[Any]) -> bool:
    return bool(array.dtype.kind != "f" and array.min() >= 0 and array.max() <= 255)


def kind_in_run(encoding: dict[str, Any]) -> InputKind:
    if len(encoding["shape"]) > 1:
        return "image" if len(encoding["shape"]) == 3 else "sequence"
    return "tokens" if encoding.get("dtype") == "int32" else "features"


def require_kind(name: str, asked: str, kind: InputKind) -> None:
    """For a source that can hold nothing else."""
    if asked not in ("auto", kind):
        holds = {"image": "pictures", "text": "texts", "features": "a table's columns"}[kind]
        if asked == "text":
            raise Refused(f"--inputs text is for texts, and {name} holds {holds}. Leave it out.")
        raise Refused(f"--inputs {asked} is for arrays, and {name} holds {holds}. Leave it out, or give an .npz file.")
