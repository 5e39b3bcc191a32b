"""The model `hf:OWNER/NAME` of a run: finding its files, fitting it to the data, and exporting its adapter."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.torch import save
from torch import Tensor, nn

from fedley.core.data_settings import USUAL_BACKBONE_PIXELS
from fedley.core.errors import Refused, first_line, require_extra
from fedley.core.files import make_private, write_file
from fedley.core.hub_models import HUB_PREFIX
from fedley.core.settings import Settings
from fedley.data import Dataset
from fedley.data.backbones.scaling import scaling_from, stated_scaling, stated_side
from fedley.data.backbones.tokenizer import LANGUAGE_MODEL, TEXT_ENCODER, quiet_transformers
from fedley.data.backbones.weights import find_weights
from fedley.data.inputs import describe_shape
from fedley.data.preprocessor import Preprocessor
from fedley.models import ModelFunction
from fedley.models.language import LanguageModel
from fedley.models.pretrained import FineTuned, PictureClassifier, Pretrained, TextClassifier
from fedley.records.run import ADAPTER, MODEL
from fedley.runs.model_file import SavedModel, load_model


def find_pretrained(settings: Settings, dataset: Dataset) -> Pretrained:
    name, tokenizer, shape = (
        settings.model.removeprefix(HUB_PREFIX),
        dataset.preprocessor.data.tokenizer,
        dataset.input_shape,
    )
    if tokenizer is None and not (len(shape) == 3 and shape[0] in (1, 3)):
        raise Refused(
            f"The model {settings.model} is for text, or pictures of 1 or 3 channels, and {dataset.name} has "
            f"{describe_shape(shape)}. For a table of texts give --text-column, and leave any --backbone out."
        )
    if settings.trainable == "head" and dataset.preprocessor.data.generates:
        raise Refused("For generation the model gets no new head. Leave trainable at lora, or give all.")
    _require_libraries(settings.trainable)
    # The hub may have a newer commit than the one that gave the tokenizer.
    commit = tokenizer.revision if tokenizer and not Path(name).is_absolute() else None
    weights = find_weights(name, commit, bool(tokenizer), "model")
    source = Pretrained(weights.name, weights.revision, settings.trainable, settings.lora_rank)
    if tokenizer:
        return source
    scaling = stated_scaling(weights) or scaling_from({})
    return replace(source, pixels=settings.image_size or stated_side(weights) or USUAL_BACKBONE_PIXELS, scaling=scaling)


def pretrained_model(source: Pretrained, fitted: Preprocessor) -> ModelFunction:
    _require_libraries(source.trainable)
    folder = find_weights(source.name, source.revision, not source.pixels, "model").folder
    build: Callable[[int], FineTuned]
    if (padding := fitted.padding) is not None:
        build = partial(TextClassifier, source, folder, padding=padding)
    else:
        black, white = fitted.black_and_white
        gain, offset = np.array([fitted.std, np.subtract(fitted.mean, black)], np.float32) / (white - black or 1)
        build = partial(PictureClassifier, source, folder, gain=gain, offset=offset)

    def model(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
        try:
            with quiet_transformers():
                return LanguageModel(source, folder) if fitted.data.generates else build(outputs)
        except Exception as error:  # transformers raises errors of many kinds
            example = (
                "facebook/dinov2-small" if source.pixels else LANGUAGE_MODEL if fitted.data.generates else TEXT_ENCODER
            )
            raise Refused(
                f"Cannot fine-tune the model {source.name} ({first_line(error)}). Give one that is part of "
                f"transformers, such as hf:{example}: a repository's own code is never run."
            ) from None

    return model


def recorded_model(saved: SavedModel, place: str | Path | None) -> tuple[ModelFunction, SavedModel]:
    """`place` is where the model's files are now, if they have moved. The tokenizer is then read from there too."""
    source, fitted = Pretrained(**saved.header["pretrained"]), saved.preprocessor
    if place is not None:
        source = replace(source, name=str(place).removeprefix(HUB_PREFIX).partition("@" + source.revision)[0])
        if tokenizer := fitted.data.tokenizer:
            fitted = fitted.but(data=fitted.data.but(tokenizer=tokenizer.but(model=source.name)))
    return pretrained_model(source, fitted), replace(saved, preprocessor=fitted)


def export_adapters(folder: Path, module: nn.Module) -> None:
    """Write a run's adapter, or each client's, from its model file."""
    if not (isinstance(module, FineTuned) and module.lora_config):
        return
    saved = load_model(folder / MODEL)
    if "personal_file" in saved.header:
        (folder / ADAPTER).mkdir(exist_ok=True)
        make_private(folder / ADAPTER)
    for client, own in saved.client_tensors.items():
        _export(folder / ADAPTER / f"client-{client}", module, saved.state_dict | own)
    if not saved.client_tensors:
        _export(folder / ADAPTER, module, saved.state_dict)


def _export(folder: Path, module: FineTuned, tensors: Mapping[str, Tensor]) -> None:
    """`tensors` are named as in the module, and are written as `peft.PeftModel.from_pretrained` reads them."""
    config, source = copy.copy(module.lora_config), module.source
    assert config is not None
    config.base_model_name_or_path, config.revision = source.name, None if source.is_local else source.revision
    config.task_type, config.inference_mode = module.task_type, True
    config.modules_to_save, config.target_modules = module.task_modules or None, sorted(config.target_modules)
    config.save_pretrained(folder)

    def in_peft(name: str) -> str:
        return f"base_model.{module.name_in_model(name).replace('.default.', '.')}"

    content = {in_peft(name): tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_file(folder / "adapter_model.safetensors", save(content, {"format": "pt"}))


def _require_libraries(trainable: str) -> None:
    require_extra("Fine-tuning a pretrained model", "backbones", "transformers", *["peft"] * (trainable == "lora"))
