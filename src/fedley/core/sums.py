"""Sums over clients: the one form in which a statistic leaves a client.

A message maps names to float64 arrays, or to counts by name. All that the server learns from is their total.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fedley.core.errors import Refused

#: A client withholds a category, a word or a class's statistics if fewer of its samples have it.
FEWEST = 5

#: Each value is an array, a number, or a mapping from names to counts.
Sums = Mapping[str, Any]

#: A message's names, in order, each with its array's shape.
Shapes = tuple[tuple[str, tuple[int, ...]], ...]

_LARGEST = 1e250


def sum_of(messages: Iterable[Sums]) -> dict[str, Any]:
    """Add up clients' messages in their order. A client withholds a name by leaving it out."""
    totals: dict[str, Any] = {}
    for message in messages:
        add_to(totals, message)
    return totals


def add_to(totals: dict[str, Any], message: Sums) -> None:
    """Add a message in place and in float64, so that memory does not grow with the number of clients."""
    for name, value in message.items():
        if isinstance(value, Mapping):
            totals.setdefault(name, Counter()).update(value)
        elif name not in totals:
            totals[name] = np.array(value, np.float64)[()]
        elif np.shape(value) == np.shape(totals[name]):
            totals[name] += np.asarray(value)
        else:
            raise ValueError(f"Clients sent {name!r} in the shapes {np.shape(totals[name])} and {np.shape(value)}.")


def shapes_of(message: Sums) -> Shapes:
    return tuple((name, tuple(np.shape(message[name]))) for name in sorted(message))


def checked(message: Sums, like: Sums) -> Sums:
    """Refuse a real site's message unless it can be added to others. `like` is the same message from no samples."""
    for name, value in message.items():
        are_counts = isinstance(like.get(name), Mapping)
        array = np.asarray(list(value.values()) if are_counts else value, np.float64)
        fits = (array > 0).all() if are_counts else name in like and array.shape == np.shape(like[name])
        if not (fits and (np.abs(array) < _LARGEST).all()):
            raise Refused("Its sums are not those that it was asked for.")
    return message
