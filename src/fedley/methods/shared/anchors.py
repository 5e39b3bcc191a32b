"""Label anchors: a fixed vector for each class, from a user's file of text embeddings or else at random."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedley.core.errors import Refused, some_of

#: As in the embeddings that LANDER's authors released for CIFAR-100: their width, and the root mean square of a
#: value's distance from its mean over the classes. LANDER's radius is a distance on that scale.
WIDTH, SPREAD = 512, 0.2

_REMEDY = 'Give lander.anchors a JSON file with a vector for each class, as in {"cat": [0.1, 0.4], "dog": [0.3, 0.2]}.'


def random_anchors(classes: int, seed: int) -> NDArray[np.float32]:
    return _on_scale(np.random.default_rng(seed).standard_normal((classes, WIDTH)))


def read_anchors(path: Path, classes: Sequence[str]) -> NDArray[np.float32]:
    """A row for each class, matched by name. The file may hold other classes too."""
    try:
        by_name = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Refused(f"Cannot read {path} ({error}). {_REMEDY}") from None
    if absent := [name for name in classes if not isinstance(by_name, dict) or name not in by_name]:
        raise Refused(f"{path} has no vector for {some_of(map(repr, absent))}. {_REMEDY}")
    try:
        vectors = np.array([by_name[name] for name in classes], np.float64)
    except (ValueError, TypeError, OverflowError):
        vectors = np.empty(0)
    if vectors.ndim != 2 or not np.isfinite(vectors).all() or len(np.unique(vectors, axis=0)) < len(classes):
        raise Refused(f"The vectors in {path} must be finite numbers, of one length, and all different. {_REMEDY}")
    return _on_scale(vectors)


def _on_scale(vectors: NDArray[np.float64]) -> NDArray[np.float32]:
    """Embeddings of unit length would otherwise all lie within the radius, where the bound does nothing."""
    centred = vectors - vectors.mean(0)
    return np.asarray(centred * SPREAD / centred.std(), np.float32)
