"""A transformers text model as a function from texts to features."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from threading import Lock

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from fedley.core.errors import Refused, first_line
from fedley.data.backbones.encoder import load_pretrained
from fedley.data.backbones.pooling import Pooling
from fedley.data.backbones.tokenizer import TEXT_ENCODER, Tokenizer
from fedley.data.backbones.weights import BackboneWeights

#: Attention costs the square of the length, so a model's own limit counts only up to this.
USUAL_MOST_TOKENS = 512
_TOKENS_AT_ONCE = 1024


class TextEncoder:
    def __init__(self, weights: BackboneWeights, pooling: Pooling, length: int | None, keep_end: bool) -> None:
        self._tokenizer, self._lock = Tokenizer(weights.folder, weights.name), Lock()
        self._length = length or min(pooling["length"] or USUAL_MOST_TOKENS, USUAL_MOST_TOKENS, self._tokenizer.limit)
        self._pooling, self._keep_end = pooling, keep_end
        try:
            model = load_pretrained(weights, "decoder.")[0]
            self._model = model.get_encoder() if model.config.is_encoder_decoder else model
            if "input_ids" not in inspect.signature(self._model.forward).parameters:
                raise ValueError("it takes no text")
            self._steps = [_step(step, weights.folder) for step in pooling["steps"]]
            self._encode([[self._tokenizer.size - 1] * 2])
        except Exception as error:  # transformers raises errors of many kinds
            raise Refused(
                f"Cannot load the backbone {weights.name} ({first_line(error)}). Give a text encoder that is part of "
                f"transformers, such as {TEXT_ENCODER}: a repository's own code is never run."
            ) from None

    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """The last column is no feature: it has the length at which a text was cut, or 0."""
        texts = [text.lower() for text in texts] if self._pooling["lower_case"] else texts
        with self._lock:  # a tokenizer changes its own settings as it cuts
            ids, cut = zip(*self._tokenizer.ids(texts, self._length, self._keep_end), strict=True)
        order, start, batches = np.argsort([-len(row) for row in ids], kind="stable"), 0, []
        while start < len(order):
            rows = order[start : start + max(1, _TOKENS_AT_ONCE // max(1, len(ids[order[start]])))]
            batches.append(self._encode([ids[row] for row in rows]))
            start += len(rows)
        features = torch.cat(batches).numpy()[np.argsort(order)]
        return np.column_stack([features, np.array(cut, np.float32) * self._length])

    @torch.inference_mode()
    def _encode(self, rows: Sequence[list[int]]) -> Tensor:
        padding = self._tokenizer.padding
        own = [torch.tensor(row or [padding]) for row in rows]
        ids = nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=padding)
        mask = torch.arange(ids.shape[1]) < torch.tensor([*map(len, own)])[:, None]
        states = self._model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        features = torch.cat([_pooled(mode, states, mask) for mode in self._pooling["modes"]], 1)
        for step in self._steps:
            features = step(features)
        return features


def _pooled(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states[torch.arange(len(states)), mask.sum(1) - 1]
    if mode == "max":
        return states.masked_fill(~mask[:, :, None], -torch.inf).amax(1)
    weights = (mask * mask.cumsum(1) if mode == "weightedmean" else mask).float()[:, :, None]
    return (states * weights).sum(1) / weights.sum(1) ** (0.5 if mode == "mean_sqrt_len_tokens" else 1)


def _step(step: dict[str, str], folder: Path) -> Callable[[Tensor], Tensor]:
    if step["kind"] == "Normalize":
        return partial(functional.normalize, dim=1)
    tensors = {name: tensor.float() for name, tensor in load_file(folder / step["path"] / "model.safetensors").items()}
    activation: nn.Module = getattr(nn, step["activation"])()
    return lambda rows: activation(functional.linear(rows, tensors["linear.weight"], tensors.get("linear.bias")))
