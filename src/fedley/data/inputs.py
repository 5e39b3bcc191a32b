"""The kinds of input: features, pictures, sequences, token ids and texts, and which of them an array holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.data_settings import USUAL_BACKBONE_PIXELS, DataSettings
from fedley.core.errors import Refused
from fedley.core.text import counted
from fedley.data import limits
from fedley.data.chat import Conversation, answered, prompt_of
from fedley.data.rows import Rows
from fedley.data.schema import InputKind
from fedley.targets import find_target

if TYPE_CHECKING:
    from fedley.data.pictures import Picture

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
    if len(shape) > 3 or said_to_be_pictures or settings.shift in ("rotation", "colour", "blur"):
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


def describe_shape(shape: Sequence[int]) -> str:
    if len(shape) == 2:
        return f"sequences of {counted(shape[0], 'step')} and {counted(shape[1], 'channel')}"
    return counted(shape[0], "feature") if len(shape) == 1 else "×".join(map(str, shape)) + " images"


def with_array(rows: Rows, inputs: NDArray[Any], kind: InputKind, **more: Any) -> Rows:
    """The rows with these inputs, which are in the form that `Split.inputs` describes."""
    dtype = "float32" if inputs.dtype.kind == "f" else inputs.dtype.name
    return replace(
        rows, inputs=inputs, schema=rows.schema.but(inputs=kind, shape=inputs.shape[1:], dtype=dtype, **more)
    )


def with_pictures(rows: Rows, pictures: Sequence["Picture"], settings: DataSettings) -> Rows:
    """The rows whose pictures can be read, with those as inputs."""
    from fedley.data.pictures import decode_pictures

    useful = settings.backbone_pixels or (USUAL_BACKBONE_PIXELS if settings.backbone else None)
    decoded = decode_pictures(pictures, settings.image_size, useful_side=useful)
    rows = with_array(rows.only(decoded.kept), decoded.inputs, "image", pictures=True, divisor=decoded.divisor)
    return rows.noting(*decoded.notes)


def with_texts(rows: Rows, texts: Sequence[str] | NDArray[Any], **more: Any) -> Rows:
    """The rows whose texts are not empty, with those as inputs."""
    if not len(kept := np.flatnonzero([bool(text.strip()) for text in texts])):
        raise Refused(f"Every text in {rows.name} is empty. Check that it is the right data.")
    rows = replace(rows, inputs=np.array(texts, object), schema=rows.schema.but(inputs="text", **more))
    note = f"Left out {counted(len(rows) - len(kept), 'sample')} with no text."
    return rows.only(kept).noting(*[note] * (len(kept) < len(rows)))


def with_conversations(rows: Rows, conversations: Iterable[Conversation]) -> Rows:
    """The rows in which a prompt comes before the last answer, with their messages up to that answer as inputs."""
    said = np.fromiter(map(answered, conversations), object, len(rows))
    if not len(kept := np.flatnonzero([bool(prompt_of(each)) for each in said])):
        raise Refused(f"No answer in {rows.name} has a prompt before it. Check --text-column and --label.")
    note = f"Left out {counted(len(rows) - len(kept), 'sample')} with no prompt."
    return replace(rows, inputs=said).only(kept).noting(*[note] * (len(kept) < len(rows)))


def require_classes(name: str, asked: str) -> None:
    """For a source that can hold nothing else, such as a folder for each class."""
    if asked != "auto" and not find_target(asked).has_classes:
        raise Refused(
            f"--target {asked} does not apply to {name}, which has one class a sample. Leave it out, or give the "
            "samples and their labels as arrays or a table."
        )


def require_kind(name: str, asked: str, kind: InputKind) -> None:
    """For a source that can hold nothing else."""
    if asked not in ("auto", kind):
        holds = {"image": "pictures", "text": "texts", "features": "a table's columns"}[kind]
        if asked == "text":
            raise Refused(f"--inputs text is for texts, and {name} holds {holds}. Leave it out.")
        raise Refused(f"--inputs {asked} is for arrays, and {name} holds {holds}. Leave it out, or give an .npz file.")
