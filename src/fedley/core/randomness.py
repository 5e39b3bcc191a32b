"""Keyed randomness: every draw follows from what it is for, never from what was drawn before."""

import hashlib
import os
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Key = int | str


def keyed_seed(*key: Key) -> int:
    """A 63-bit seed. Neighbouring keys give unrelated seeds."""
    text = "\x1f".join(map(str, key))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def keyed_rng(*key: Key) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(keyed_seed(*key)))


def rekeyed(rng: np.random.Generator, *key: Key) -> np.random.Generator:
    """Restart a `keyed_rng` from another key, in a tenth of the time that making one takes."""
    digest = hashlib.blake2b("\x1f".join(map(str, key)).encode(), digest_size=32).digest()
    state = {"state": int.from_bytes(digest[:16], "little"), "inc": int.from_bytes(digest[16:], "little") | 1}
    rng.bit_generator.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    return rng


def frozen_rng(*key: Key) -> np.random.RandomState:
    """For draws that are published, such as streams: NumPy never changes what RandomState returns."""
    return np.random.RandomState(divmod(keyed_seed(*key), 2**32))


class SecureRandom:
    """Two of a generator's draws, with every bit from the operating system. No seed could repeat or predict them."""

    def random(self, size: int) -> NDArray[np.float64]:
        return np.asarray((np.frombuffer(os.urandom(8 * size), np.uint64) >> 11) / 2**53)

    def standard_normal(self, size: int, dtype: DTypeLike = np.float64) -> NDArray[Any]:
        """By the Box-Muller transform."""
        radii = np.sqrt(-2 * np.log1p(-self.random(size)))
        return np.asarray(radii * np.cos(2 * np.pi * self.random(size)), dtype)
