"""The server's proxy set: the reserve or a part of it, perhaps made imperfect. The clients' data never changes."""

import numpy as np

from fedley.core.errors import Refused
from fedley.core.randomness import keyed_rng
from fedley.core.settings import ProxySettings
from fedley.data.dataset import Dataset, Split
from fedley.streams.partition import largest_remainder
from fedley.streams.stream import rows_by_class
from fedley.training.samples import Indices


def choose_rows(settings: ProxySettings, reserve: Indices, labels: Indices, classes: int, evenly: bool) -> Indices:
    """The proxy's rows of the reserve: even over the classes or in proportion, unless `proxy_alpha` skews them."""
    if settings.proxy_size is None and settings.proxy_alpha is None:
        return reserve
    size = settings.proxy_size
    if (size or 1) > len(reserve):
        raise Refused(f"The reserve has {len(reserve):,} samples for the proxy. Raise reserve, or lower proxy_size.")
    rng = keyed_rng(settings.seed, "proxy")
    by_class = [rng.permutation(reserve[places]) for places in rows_by_class(labels[reserve], classes)]
    room = np.array([len(rows) for rows in by_class])
    shares = np.ones(classes) if evenly else room.astype(float)
    if settings.proxy_alpha is not None:
        shares = np.maximum(rng.dirichlet(np.full(classes, settings.proxy_alpha)), 1e-12)
    if size is None:
        counts = np.floor(shares * (room / shares)[room > 0].min() + 1e-9).astype(np.int64)
    else:
        counts = np.zeros_like(room)
        while missing := size - counts.sum():
            counts = np.minimum(room, counts + largest_remainder(shares * (counts < room), int(missing)))
    return np.sort(np.concatenate([rows[:count] for rows, count in zip(by_class, counts, strict=True)]))


def altered(settings: ProxySettings, dataset: Dataset, rows: Indices, other: Dataset | None) -> Split | None:
    """The proxy's samples, if they are not simply those training rows."""
    if other is None and not settings.proxy_brightness:
        return None
    if other is not None and not (dataset.target.has_classes and other.target.has_classes):
        raise Refused("proxy_data stands in class by class, so both data sets need one class a sample. Leave it out.")
    labels = dataset.train.labels[rows]
    inputs = dataset.train.inputs[rows] if other is None else _stand_ins(settings, dataset, labels, other)
    if settings.proxy_brightness:
        if len(dataset.input_shape) != 3:
            raise Refused("proxy_brightness is for images, and these inputs are vectors. Leave it out.")
        low, high = float(dataset.train.inputs.min()), float(dataset.train.inputs.max())
        shifted = np.clip(inputs + settings.proxy_brightness * (high - low), low, high)
        inputs = (shifted.round() if inputs.dtype == np.uint8 else shifted).astype(inputs.dtype)
    targets = None if dataset.train.targets is None else dataset.train.targets[rows]
    return Split(np.ascontiguousarray(inputs), labels, targets=targets)


def _stand_ins(settings: ProxySettings, dataset: Dataset, labels: Indices, other: Dataset) -> np.ndarray:
    """For each label, a training sample of the other data set's class with that number."""
    theirs, ours = ((each.input_shape, each.train.inputs.dtype.name, len(each.classes)) for each in (other, dataset))
    if theirs != ours:
        raise Refused(
            f"The proxy_data {other.name} does not fit {dataset.name}: its shape, type and classes are {theirs}, "
            f"not {ours}. Give a data set that matches."
        )
    if other.digest in (each.source_digest for each in (dataset, *dataset.related)):
        raise Refused("proxy_data is the data itself, so the proxy would hold clients' samples. Leave it out.")
    rng, rows = keyed_rng(settings.seed, "stand-ins"), np.empty_like(labels)
    for label, available in enumerate(rows_by_class(other.train.labels, len(other.classes))):
        wanted = int((labels == label).sum())
        if wanted > len(available):
            raise Refused(
                f"The proxy needs {wanted:,} samples of class {other.classes[label]}, and {other.name} has "
                f"{len(available):,}. Lower proxy_size."
            )
        rows[labels == label] = rng.permutation(available)[:wanted]
    return np.asarray(other.train.inputs[rows])
