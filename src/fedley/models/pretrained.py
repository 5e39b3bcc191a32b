"""A transformers model to fine-tune, whole, by its head or by LoRA adapters, and the classifiers made of one."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from fedley.models.padding import groups_by_length

#: The names of attention's query and value projections, and of the layers that hold all three projections.
_QUERY_AND_VALUE = {
    *("query", "value", "q_proj", "v_proj", "q_lin", "v_lin", "query_proj", "value_proj", "q", "v"),
    *("c_attn", "qkv", "qkv_proj", "Wqkv", "query_key_value"),
}
#: An adapter's product is multiplied by this, which is lora_alpha ÷ rank.
LORA_SCALE = 2


@dataclass(frozen=True)
class Pretrained:
    """Which model is fine-tuned, and how. The model file keeps it."""

    #: A hub id, or a folder's full path.
    name: str
    #: The hub's commit, or a digest of the folder's files.
    revision: str
    trainable: str
    lora_rank: int
    #: For pictures: the side at which the model sees them, and how their values are scaled.
    pixels: int | None = None
    scaling: Any = None

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def sentence(self) -> str:
        trained = {"all": "all its weights", "head": "its head", "lora": f"LoRA adapters of rank {self.lora_rank}"}
        seen = f" It saw each picture at {self.pixels}×{self.pixels} pixels." if self.pixels else ""
        name = Path(self.name).name if self.is_local else self.name
        return (
            f"The pretrained model {name} (revision {self.revision}) is fine-tuned by {trained[self.trainable]}.{seen}"
        )


class FineTuned(nn.Module):
    """One of transformers' models, as `model`. A subclass calls `choose_trainable` once that fits its task."""

    #: As peft names it.
    task_type: str | None = None

    def __init__(self, source: Pretrained, folder: Path, kinds: Any, **options: Any) -> None:
        super().__init__()
        self.source = source
        #: The tensors that its files lack.
        self.model, self.untrained = _load(folder, kinds, options)
        #: The modules that train beside any adapters.
        self.task_modules: list[str] = []

    def choose_trainable(self) -> None:
        self.lora_config = self._add_adapters() if self.source.trainable == "lora" else None
        if self.source.trainable != "all":
            self._freeze_body()

    def name_in_model(self, name: str) -> str:
        """The name under `model` that one of its tensors has for transformers."""
        return name

    def train(self, mode: bool = True) -> Self:
        """A frozen body has no dropout, which is slow on a CPU, and keeps its batch norms' statistics."""
        super().train(mode)
        self.model.train(mode and self.source.trainable == "all")
        return self

    def _add_adapters(self) -> Any:
        from peft import LoraConfig, inject_adapter_in_model
        from transformers.pytorch_utils import Conv1D

        own = tuple(f"{name}." for name in self.task_modules)
        layers = {
            name: layer
            for name, layer in self.model.named_modules()
            if isinstance(layer, nn.Linear | Conv1D)
            and not f"{name}.".startswith(own)
            and layer is not self.model.get_output_embeddings()
        }
        if not layers:
            raise ValueError("its body has no linear layer for LoRA to adapt, so trainable must be head or all")
        names = [name for name in layers if name.rpartition(".")[2] in _QUERY_AND_VALUE] or [*layers]
        rank, transposed = self.source.lora_rank, isinstance(layers[names[0]], Conv1D)
        config = LoraConfig(r=rank, lora_alpha=LORA_SCALE * rank, target_modules=names, fan_in_fan_out=transposed)
        inject_adapter_in_model(config, self.model)
        return config

    def _freeze_body(self) -> None:
        own = tuple(f"{name}." for name in self.task_modules)
        for name, tensor in self.model.named_parameters():
            tensor.requires_grad_(name.startswith(own) or ".lora_" in name)
        # A buffer that is not persistent is frozen too.
        for layer in self.model.base_model.modules():
            for name, buffer in [*layer.named_buffers(recurse=False)]:
                layer.register_buffer(name, buffer, persistent=False)


class Classifier(FineTuned):
    """One of transformers' classifiers, with `head` in place of its last layer."""

    def __init__(self, source: Pretrained, folder: Path, outputs: int, kinds: Any, **options: Any) -> None:
        super().__init__(source, folder, kinds, **options)
        body = self.model.base_model
        above = {name: layer for name, layer in self.model.named_children() if layer is not body}
        linear = [name for name, layer in self.model.named_modules() if isinstance(layer, nn.Linear)]
        self._head_name = [name for name in linear if name.partition(".")[0] in above][-1]
        # Those above the body, and a pooler that the files lack.
        self.task_modules += [name for name, layer in above.items() if [*layer.parameters()]]
        for name in sorted(name for name in self.untrained if name.partition(".")[0] not in above):
            if "pooler." not in name:
                raise ValueError(f"its weights lack {name}")
            if (pooler := name.partition("pooler.")[0] + "pooler") not in self.task_modules:
                self.task_modules.append(pooler)

        last = self.model.get_submodule(self._head_name)
        self.head = nn.Linear(last.in_features, outputs, bias=last.bias is not None)
        self.model.set_submodule(self._head_name, nn.Identity())
        self.choose_trainable()

    def name_in_model(self, name: str) -> str:
        return name.replace("head", f"model.{self._head_name}", 1) if name.startswith("head.") else name


class TextClassifier(Classifier):
    """A classifier of token ids that are padded on the right."""

    task_type = "SEQ_CLS"

    def __init__(self, source: Pretrained, folder: Path, outputs: int, padding: int) -> None:
        from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

        super().__init__(source, folder, outputs, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, pad_token_id=padding)
        self.padding = padding

    def forward(self, ids: Tensor) -> Tensor:
        """Texts of like length pass together, cut to their longest. That changes the time, and not the batch."""
        places = torch.arange(1, ids.shape[1] + 1, device=ids.device)
        lengths, order = (places * (ids != self.padding)).amax(1).clamp(min=1).sort(stable=True)
        sizes = lengths.tolist()
        features = [self.head.weight.new_zeros(0, self.head.in_features)]
        for group in groups_by_length(sizes, ids.is_cpu):
            longest = sizes[group.stop - 1]
            mask = places[:longest] <= lengths[group, None]
            features.append(self.model(input_ids=ids[order[group], :longest], attention_mask=mask.long()).logits)
        logits: Tensor = self.head(torch.cat(features)[order.argsort()])
        return logits


class PictureClassifier(Classifier):
    """A classifier of standardised pictures, which `gain` and `offset` take to values from 0 to 1."""

    def __init__(self, source: Pretrained, folder: Path, outputs: int, gain: Any, offset: Any) -> None:
        from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING

        super().__init__(source, folder, outputs, MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING)
        by_channel = {"gain": gain, "offset": offset, "mean": source.scaling["mean"], "std": source.scaling["std"]}
        for name, values in by_channel.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(-1, 1, 1), persistent=False)
        resizable = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizable else {}

    def forward(self, pictures: Tensor) -> Tensor:
        gain, offset, mean, std = map(self.get_buffer, ("gain", "offset", "mean", "std"))
        values = pictures * gain + offset
        if values.shape[2:] != (size := (self.source.pixels or 0,) * 2):
            values = functional.interpolate(values, size, mode="bicubic", antialias=True).clamp(0, 1)
        # Grey pictures gain their three channels here.
        values = (values - mean) / std
        values = values.flip(1) if self.source.scaling["bgr"] else values
        logits: Tensor = self.head(self.model(pixel_values=values, **self._options).logits)
        return logits


def _load(folder: Path, kinds: Any, options: dict[str, Any]) -> tuple[Any, list[str]]:
    """The model, and the tensors that its files lack.

    transformers is handed the tensors and never the folder, where a file could name a pickle or a kernel to fetch.
    """
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if type(config) not in kinds or config.is_encoder_decoder:
        raise ValueError(f"a model of the kind {config.model_type} does not fit this data and target")
    if getattr(config, "quantization_config", None):
        raise ValueError("its weights are quantised")
    config.update(options | {"use_cache": False, "return_dict": True})
    kind = found[0] if isinstance(found := kinds[type(config)], tuple) else found
    files = [*folder.glob("model.safetensors")] or sorted(folder.glob("model-*-of-*.safetensors"))
    # The copies have PyTorch's alignment, on which the bits of a product may depend, and let go of the files.
    tensors = {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=torch.float32,
        use_kernels=False,
        attn_implementation="sdpa" if kind._supports_sdpa else "eager",
        output_loading_info=True,
    )
    return model, report["missing_keys"]
