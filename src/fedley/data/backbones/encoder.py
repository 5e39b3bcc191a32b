"""A transformers vision model as a function from pictures to features.

Pictures are stretched by bicubic resizing, with no crop. The features are the pooled output, or the first token if the
checkpoint has no trained pooler.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fedley.core.errors import Refused, first_line
from fedley.core.machine import permitted_cores
from fedley.data.backbones.scaling import Scaling
from fedley.data.backbones.tokenizer import quiet_transformers, require_transformers
from fedley.data.backbones.weights import BackboneWeights

_PIXELS_AT_ONCE = 16 * 112**2


class Encoder:
    """`value_range` holds the raw values of black and of white."""

    def __init__(self, weights: BackboneWeights, pixels: int, value_range: Sequence[float], scaling: Scaling) -> None:
        require_transformers()
        self._pixels, (self._black, self._white) = pixels, value_range
        self._mean, self._std = torch.tensor([scaling["mean"], scaling["std"]])[:, :, None, None]
        self._bgr = scaling["bgr"]
        try:
            model, self._has_pooler = load_pretrained(weights)
            self._model = getattr(model, "vision_model", model)
            if "pixel_values" not in (taken := inspect.signature(self._model.forward).parameters):
                raise ValueError("it takes no pictures")
        except Exception as error:  # transformers raises errors of many kinds
            raise Refused(
                f"Cannot load the backbone {weights.name} ({first_line(error)}). Give a vision model that is "
                "part of transformers, such as facebook/dinov2-small: a repository's own code is never run."
            ) from None
        self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in taken else {}
        self._check(weights.name)

    def __call__(self, pictures: NDArray[Any]) -> NDArray[np.float32]:
        size = max(1, _PIXELS_AT_ONCE // self._pixels**2)
        with torch.inference_mode():
            batches = [self._encode(pictures[start : start + size]) for start in range(0, len(pictures), size)]
            return torch.cat(batches).numpy()

    def _encode(self, pictures: NDArray[Any]) -> Tensor:
        values = (torch.tensor(pictures, dtype=torch.float32) - self._black) / (self._white - self._black or 1)
        values = functional.interpolate(values, (self._pixels,) * 2, mode="bicubic", antialias=True).clamp_(0, 1)
        # Grey pictures gain their three channels here.
        values = (values - self._mean) / self._std
        outputs = self._model(pixel_values=values.flip(1) if self._bgr else values, **self._options)
        features: Tensor | None = outputs.get("pooler_output") if self._has_pooler else None
        if features is None:
            hidden = outputs.last_hidden_state
            features = hidden[:, 0] if hidden.dim() == 3 else hidden.mean((2, 3))
        return features.flatten(1).clone()

    def _check(self, name: str) -> None:
        ramp = np.linspace(self._black, self._white, 64).reshape(1, 1, 8, 8)
        try:
            first, second = self(ramp), self(ramp)
        except Exception as error:
            raise Refused(
                f"The backbone {name} gives no features for pictures of {self._pixels} pixels a side "
                f"({first_line(error)}). Change --backbone-pixels, or choose another."
            ) from None
        if not np.allclose(first, second, rtol=1e-3, atol=1e-4):
            raise Refused(f"The backbone {name} gives random or non-finite features. Choose another.")


@contextmanager
def on_every_core() -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map`. Each call runs on one thread, so the number of cores has no bearing on the bits."""
    threads = torch.get_num_threads()
    executor = ThreadPoolExecutor(permitted_cores(), initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield executor.map
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


class _OneDnnLinear(nn.Linear):
    """The same float32 product by oneDNN. PyTorch would use MKL, which leaves AVX-512 unused on AMD processors."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features).to_mkldnn()
        return functional.linear(rows, self.weight, self.bias).to_dense().view(*input.shape[:-1], self.out_features)


def load_pretrained(weights: BackboneWeights, *unused: str) -> tuple[Any, bool]:
    """The model, and whether its pooling was trained. Tensors whose names start as in `unused` may be missing."""
    from transformers import AutoModel

    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        model, report = AutoModel.from_pretrained(
            weights.folder,
            use_safetensors=True,
            trust_remote_code=False,
            # Or transformers would fetch code from the Hub for some layers.
            use_kernels=False,
            local_files_only=True,
            output_loading_info=True,
        )
    # What a checkpoint lacks would be left random. A classifier's lacks the pooler, which can be done without.
    if missing := sorted(key for key in report["missing_keys"] if "pooler." not in key and not key.startswith(unused)):
        raise ValueError(f"its weights lack {missing[0]}")
    if torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = _OneDnnLinear
    return model.float().eval(), not report["missing_keys"]
