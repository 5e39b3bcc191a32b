"""Other texts, turned into inputs as a run's own were."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from fedley.data.dataset import Dataset
from fedley.data.text.features import text_features
from fedley.data.text.tokens import texts_of, token_ids, with_inputs


def inputs_for_run(texts: Sequence[str], encoding: dict[str, Any]) -> tuple[NDArray[Any], list[str]]:
    return text_features(texts, encoding) if "backbone" in encoding else token_ids(texts, encoding)


def dataset_for_run(dataset: Dataset, encoding: dict[str, Any]) -> Dataset:
    inputs, notes = inputs_for_run(texts_of(dataset), encoding)
    return with_inputs(dataset, inputs, encoding, notes)
