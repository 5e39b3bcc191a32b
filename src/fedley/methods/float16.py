"""Half precision. The change is rounded, not the weights, whose small changes would be lost."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedley.parts.client import Client
from fedley.parts.codec import Codec


class Float16(Codec):
    """Sends updates in 16-bit floats."""

    def encode(self, client: Client, values: Tensor, rest: Callable[[Tensor], bytes]) -> bytes:
        return values.half().numpy().astype("<f2").tobytes()

    def decode(self, data: bytes, size: int, rest: Callable[[bytes, int], Tensor]) -> Tensor:
        return torch.from_numpy(np.frombuffer(data, "<f2", size).astype(np.float16)).float()
