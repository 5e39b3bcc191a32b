"""A frozen model's features in place of pictures or texts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from fedley.core.data_settings import PATCHES, PATCHES_PIXELS, USUAL_BACKBONE_PIXELS
from fedley.core.errors import Refused
from fedley.data.backbones.extraction import Encode, Features, extract
from fedley.data.backbones.pooling import describe_pooling, stated_pooling
from fedley.data.backbones.scaling import Scaling, scaling_from, stated_scaling
from fedley.data.backbones.weights import BackboneWeights, find_weights
from fedley.data.inputs import describe_shape
from fedley.data.rows import Rows
from fedley.data.saved_arrays import file_for
from fedley.data.schema import Backbone, Schema
from fedley.data.text.vocabulary import cut_notes
from fedley.streams.strata import rows_by_class

#: Raise this whenever the same samples and weights would give other features.
FEATURES_FORMAT = 1
PICTURE_CHUNK, TEXT_CHUNK = 64, 256


def find_backbone(rows: Rows, name: str, pixels: int | None) -> tuple[Backbone, list[str]]:
    """The backbone as a schema records it, and any note."""
    schema = rows.schema
    if name == PATCHES:
        if schema.inputs != "image":
            raise Refused(f"--backbone {PATCHES} is for pictures, and {rows.name} has none. Leave it out.")
        note = "The pictures were replaced by features of patches, whose filters were learnt from the training rows."
        return Backbone(name=name, revision="1", pixels=pixels or PATCHES_PIXELS), [note]
    if schema.inputs == "text":
        weights = find_weights(name, for_text=True)
        return Backbone(name=weights.name, revision=weights.revision, pooling=stated_pooling(weights)), []
    if schema.inputs != "image" or schema.shape[0] not in (1, 3):
        holds = describe_shape(schema.shape) if schema.shape else "a table's columns"
        raise Refused(
            f"--backbone is for pictures of 1 or 3 channels or for texts, and {rows.name} has {holds}. Leave it out."
        )
    stated = stated_scaling(weights := find_weights(name))
    note = "The backbone has no image processor's settings, so pictures were normalised as for ImageNet."
    found = {"pixels": pixels or USUAL_BACKBONE_PIXELS, "scaling": stated or scaling_from({})}
    return Backbone(name=weights.name, revision=weights.revision, **found), [note] * (stated is None)


def describe_backbone(backbone: Backbone, width: int) -> str:
    weights, pixels = _weights(backbone), backbone.pixels
    how = (
        f"which saw each picture at {pixels}×{pixels} pixels" if pixels else f"by {describe_pooling(backbone.pooling)}"
    )
    return f"{weights.describe(width)}, {how}."


def features_of(
    inputs: NDArray[Any], schema: Schema, scale: Sequence[float], notes: list[str], classes: NDArray[np.int64] | None
) -> Features:
    """`scale` is the raw values of black and white. Features are cached only if each sample's class is given."""
    backbone = schema.backbone
    assert backbone is not None
    if not backbone.pixels:
        return _of_texts(inputs.tolist(), backbone, schema, notes, save=classes is not None)
    pictures = np.ascontiguousarray(inputs, np.float32 if inputs.dtype.kind == "f" else None)
    weights, pixels, scaling = _weights(backbone), backbone.pixels, cast(Scaling, backbone.scaling)
    # No chunk spans two classes, so a choice of classes finds the same chunks.
    by_class = [np.arange(len(pictures))] if classes is None else rows_by_class(classes, classes.max() + 1)
    chunks = [chunk for rows in by_class for chunk in _chunks(rows, PICTURE_CHUNK)]

    def file(chunk: NDArray[Any]) -> Path:
        form = [FEATURES_FORMAT, [*map(float, scale)], scaling, chunk.dtype.name, chunk.shape]
        return file_for(f"features/{weights.revision}-{pixels}", form, chunk.data)

    def encoder() -> Encode:
        from fedley.data.backbones.encoder import Encoder

        return Encoder(weights, pixels, scale, scaling)

    files = [] if classes is None else [file(pictures[rows]) for rows in chunks]
    return extract(pictures, chunks, files, encoder, weights.name)


def _of_texts(texts: Sequence[str], backbone: Backbone, schema: Schema, notes: list[str], save: bool) -> Features:
    """Chunks are of texts of like length, so that little is padding."""
    weights, how = _weights(backbone), (backbone.pooling, schema.text_length, bool(schema.window))
    distinct = np.array(sorted(set(texts), key=lambda text: (-len(text), text)), object)
    chunks, folder = _chunks(np.arange(len(distinct)), TEXT_CHUNK), f"features/{weights.revision}-text"
    files = [file_for(folder, [FEATURES_FORMAT, how, distinct[rows].tolist()]) for rows in chunks] if save else []

    def encoder() -> Encode:
        from fedley.data.backbones.text_encoder import TextEncoder

        return TextEncoder(weights, *how)

    row_of = {text: row for row, text in enumerate(distinct)}
    found = extract(distinct, chunks, files, encoder, weights.name)[[row_of[text] for text in texts]]
    cut_at = found[:, -1]
    notes += cut_notes(int((cut_at > 0).sum()), len(texts), int(cut_at.max()))
    return np.ascontiguousarray(found[:, :-1])


def _chunks(rows: NDArray[np.intp], size: int) -> list[NDArray[np.intp]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _weights(backbone: Backbone) -> BackboneWeights:
    return find_weights(backbone.name, backbone.revision, for_text=not backbone.pixels)
