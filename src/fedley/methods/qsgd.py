"""QSGD (Alistarh et al., 2017): each entry is rounded at random to one of a few levels, so that its mean is right.

    in each bucket b of 128 entries:    send ‖b‖₂, and s·vᵢ/‖b‖₂ rounded at random,    s = 2^(bits − 1) − 1

Departure: every level takes the same number of bits, where the paper gives small ones a shorter Elias code.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedley.parts.client import Client
from fedley.parts.codec import Codec

_BUCKET = 128


class QSGD(Codec):
    """Rounds updates at random to a few bits, without bias."""

    bits: int = Field(8, ge=2, le=8, description="Bits for each entry, its sign included.")

    @property
    def _levels(self) -> int:
        return int(2 ** (self.bits - 1) - 1)

    def _why_no_feedback(self) -> str | None:
        # An entry's variance is at most a quarter of a level squared.
        if 4 * self._levels**2 > _BUCKET:
            return None
        return f"At {self.bits} bits, qsgd's error can exceed the update. Set qsgd.bits to 4 or more"

    def encode(self, client: Client, values: Tensor, rest: Callable[[Tensor], bytes]) -> bytes:
        buckets = _in_buckets(values)
        norms = torch.linalg.vector_norm(buckets, dim=1, keepdim=True, dtype=torch.float64).float()
        draws = torch.from_numpy(client.rng().random(buckets.shape, dtype=np.float32))
        levels = (buckets / norms).nan_to_num_(0).mul_(self._levels).add_(draws).floor_()
        codes = levels.clamp_(-self._levels, self._levels).add_(self._levels).to(torch.uint8).flatten()[: len(values)]
        return rest(norms.flatten()) + _packed(codes, self.bits)

    def decode(self, data: bytes, size: int, rest: Callable[[bytes, int], Tensor]) -> Tensor:
        start = len(data) - math.ceil(size * self.bits / 8)
        norms = rest(data[:start], math.ceil(size / _BUCKET))
        levels = _unpacked(data[start:], self.bits, size).float() - self._levels
        return (_in_buckets(levels) / self._levels * norms[:, None]).flatten()[:size]


def _in_buckets(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, -len(values) % _BUCKET)).view(-1, _BUCKET)


# Eight codes fill `bits` whole bytes, so they are packed as one 64-bit number. That is many times faster than by bit.
def _packed(codes: Tensor, bits: int) -> bytes:
    eights = torch.nn.functional.pad(codes, (0, -len(codes) % 8)).view(-1, 8).long()
    words = (eights << bits * torch.arange(8)).sum(dim=1).numpy().astype("<i8")
    return words.view(np.uint8).reshape(-1, 8)[:, :bits].tobytes()[: math.ceil(len(codes) * bits / 8)]


def _unpacked(data: bytes, bits: int, size: int) -> Tensor:
    rows = np.frombuffer(data + bytes(-len(data) % bits), np.uint8).reshape(-1, bits)
    words = torch.from_numpy(np.pad(rows, ((0, 0), (0, 8 - bits))).view("<i8"))
    return (words >> bits * torch.arange(8)).bitwise_and(2**bits - 1).flatten()[:size]
