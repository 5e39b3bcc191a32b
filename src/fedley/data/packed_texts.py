"""Texts of any length, packed end to end in two arrays that can be mapped from a file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.data.graphs import starts_of


@dataclass(frozen=True)
class Texts:
    utf8: NDArray[np.uint8]
    #: Where each text starts, and where the last one stops.
    text_starts: NDArray[np.int64]

    @staticmethod
    def of(texts: Iterable[str]) -> "Texts":
        encoded = [text.encode(errors="replace") for text in texts]
        return Texts(np.frombuffer(b"".join(encoded), np.uint8), starts_of([*map(len, encoded)]))

    def __iter__(self) -> Iterator[str]:
        content = self.utf8.data
        return (str(content[start:stop], "utf-8") for start, stop in pairwise(self.text_starts.tolist()))

    def take(self, rows: NDArray[Any]) -> "Texts":
        return Texts.of(np.array(list(self), object)[rows])
