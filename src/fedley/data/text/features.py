"""Texts as the frozen features of a text encoder, in training and at prediction."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.files import compact_json
from fedley.data.backbones.extraction import FEATURES_FORMAT, Chunk, Features, chunk_file, complete, joined
from fedley.data.backbones.pooling import describe_pooling, stated_pooling
from fedley.data.backbones.weights import BackboneWeights, find_weights
from fedley.data.dataset import Dataset
from fedley.data.text.tokens import cut_notes, texts_of, with_inputs

CHUNK = 256


def with_text_features(dataset: Dataset, backbone: str, length: int | None) -> Dataset:
    weights = find_weights(backbone, for_text=True)
    pooling = stated_pooling(weights)
    recorded = {"name": weights.name, "revision": weights.revision, "length": length, "pooling": pooling}
    encoding = dataset.encoding | {"backbone": recorded}
    features, notes = _extract(texts_of(dataset), weights, encoding, save=True)
    sentence = f"{weights.describe(features.shape[1])}, by {describe_pooling(pooling)}."
    encoding |= {"shape": [features.shape[1]], "dtype": "float32"}
    return with_inputs(dataset, features, encoding, [sentence, *notes], pretrained=sentence)


def text_features(texts: Sequence[str], encoding: dict[str, Any]) -> tuple[Features, list[str]]:
    recorded = encoding["backbone"]
    return _extract(texts, find_weights(recorded["name"], recorded["revision"], for_text=True), encoding, save=False)


def _extract(
    texts: Sequence[str], weights: BackboneWeights, encoding: dict[str, Any], save: bool
) -> tuple[Features, list[str]]:
    """Chunks are of texts of like length. So little is padding, and other labels or splits find the same chunks."""
    pooling, length = encoding["backbone"]["pooling"], encoding["backbone"]["length"]
    how = pooling, length, "window" in encoding["text"]
    distinct = np.array(sorted(set(texts), key=lambda text: (-len(text), text)), object)
    chunks = [Chunk(distinct, rows) for rows in np.split(np.arange(len(distinct)), range(CHUNK, len(distinct), CHUNK))]
    for chunk in chunks if save else ():
        content = compact_json([FEATURES_FORMAT, how, distinct[chunk.rows].tolist()])
        chunk.file = chunk_file(f"{weights.revision}-text", hashlib.sha256(content.encode()).hexdigest())

    def encoder() -> Callable[[Any], NDArray[np.float32]]:
        from fedley.data.backbones.text_encoder import TextEncoder

        return TextEncoder(weights, *how)

    complete(chunks, encoder, weights.name, "texts")
    row_of = {text: row for row, text in enumerate(distinct)}
    found = joined(chunks)[[row_of[text] for text in texts]]
    cut_at = found[:, -1]
    return np.ascontiguousarray(found[:, :-1]), cut_notes(int((cut_at > 0).sum()), len(texts), int(cut_at.max()))
