"""A request's data. Where its arrays could be read in two ways, a model that takes only one of them settles it."""

from dataclasses import replace

from fedley.core.data_settings import USUAL_BACKBONE_PIXELS
from fedley.core.errors import Refused
from fedley.core.hub_models import is_pretrained
from fedley.data import Dataset, load_dataset
from fedley.data.dataset import vocabulary_of
from fedley.data.inputs import overruled_note
from fedley.models import MODELS, SEQUENCE_MODELS, ModelFunction, find_model
from fedley.runs.request import Request


def read_data(request: Request) -> Dataset:
    settings = request.settings
    pretrained = settings.model if is_pretrained(settings.model) else None
    if pretrained and settings.backbone is None:
        # So that pictures keep the detail which the model can use.
        settings = settings.model_copy(update={"backbone_pixels": USUAL_BACKBONE_PIXELS})
    guessed = load_dataset(settings, request.data, request.test_data, pretrained)
    if (kind := guessed.encoding.get("could_be")) is None:
        return guessed

    def otherwise() -> Dataset:
        other = load_dataset(settings.model_copy(update={"inputs": kind}), request.data, request.test_data)
        return replace(other, notes=(*other.notes, overruled_note(kind)))

    if pretrained:
        return otherwise() if kind == "image" else guessed
    if settings.model in MODELS:
        takes_pictures = settings.model == "cnn" or settings.model.startswith("resnet")
        return otherwise() if (takes_pictures if kind == "image" else settings.model in SEQUENCE_MODELS) else guessed
    model = find_model(request.model) if isinstance(request.model, str) else request.model
    if kind == "tokens" and _has_embedding(model, guessed):
        return otherwise()
    if not _fits(model, guessed) and _fits(model, other := otherwise()):
        return other
    return guessed


def _has_embedding(model: ModelFunction, dataset: Dataset) -> bool:
    from torch import nn

    from fedley.training.hardware import own_randomness

    try:
        with own_randomness():
            layers = list(model(dataset.input_shape, len(dataset.target.outputs)).modules())
    except Exception:  # planning builds it again, and words the refusal
        return False
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)


def _fits(model: ModelFunction, dataset: Dataset) -> bool:
    from fedley.training.model_spec import build_model

    target, vocabulary = dataset.target, vocabulary_of(dataset.encoding)
    try:
        build_model(model, dataset.input_shape, len(target.outputs), 0, (), target.has_classes, vocabulary)
    except Refused:
        return False
    return True
