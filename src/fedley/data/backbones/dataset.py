"""From a data set of pictures to one of features, and the same step for new data."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused
from fedley.data.assembly import describe_shape, reassemble
from fedley.data.backbones.extraction import Extraction
from fedley.data.backbones.scaling import first_release_scaling, scaling_from, stated_scaling
from fedley.data.backbones.weights import find_weights
from fedley.data.dataset import Dataset


def with_features(dataset: Dataset, backbone: str, pixels: int) -> Dataset:
    shape = dataset.input_shape
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise Refused(
            f"--backbone is for pictures of 1 or 3 channels or for texts, and {dataset.name} has "
            f"{describe_shape(shape)}. Leave it out."
        )
    weights = find_weights(backbone)
    splits = (dataset.train, dataset.test)
    stated = stated_scaling(weights)
    extraction = Extraction(weights, pixels, black_and_white(dataset.encoding), stated or scaling_from({}))
    features = extraction.of_classes([(split.inputs, split.labels) for split in splits])
    train, test = (replace(split, inputs=inputs) for split, inputs in zip(splits, features, strict=True))

    sentence = f"{weights.describe(train.inputs.shape[1])}, which saw each picture at {pixels}×{pixels} pixels."
    recorded = {"name": weights.name, "revision": weights.revision, "pixels": pixels, "scaling": extraction.scaling}
    encoding = dataset.encoding | {"backbone": recorded}
    notes = (*dataset.notes, sentence)
    if stated is None:
        notes += ("The backbone has no image processor's settings, so pictures were normalised as for ImageNet.",)
    return reassemble(dataset, train, test, encoding=encoding, notes=notes, pretrained=sentence)


def features_for_run(pictures: NDArray[Any], encoding: dict[str, Any]) -> NDArray[np.float32]:
    recorded = encoding["backbone"]
    weights = find_weights(recorded["name"], recorded["revision"])
    scaling = recorded.get("scaling") or first_release_scaling(weights)
    return Extraction(weights, recorded["pixels"], black_and_white(encoding), scaling).of(pictures)


def black_and_white(encoding: dict[str, Any]) -> list[float]:
    """Arrays may be on any scale: the digits run to 16."""
    return [0, 255] if encoding.get("pictures") and "deep_divisor" not in encoding else list(encoding["range"])
