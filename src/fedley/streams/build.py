"""Building a stream from settings, or binding a saved one to data."""

from pathlib import Path
from typing import Any

import numpy as np

from fedley.core.errors import Refused
from fedley.core.files import read_json
from fedley.core.randomness import frozen_rng
from fedley.core.settings import STREAM_SHAPE, StreamSettings
from fedley.streams.orders import draw_orders, split_tasks
from fedley.streams.partition import client_counts, reserve_counts
from fedley.streams.stream import RESERVE, STREAM_FORMAT, Indices, Stream, rows_by_class

MOST_CELLS = 100_000_000


def build_stream(
    settings: StreamSettings,
    labels: Indices,
    classes: tuple[str, ...],
    sites: tuple[str, ...] | None = None,
    site_of_row: Indices | None = None,
) -> Stream:
    """Tasks, owners and orders each have draws of their own, so changing one setting leaves the others' be."""
    seed = settings.seed if settings.stream_seed is None else settings.stream_seed
    clients = len(sites) if sites else settings.clients
    if settings.tasks > len(classes):
        raise Refused(f"{len(classes)} classes cannot form {settings.tasks} tasks. Lower tasks.")
    if clients * len(classes) > MOST_CELLS:
        raise Refused(
            f"{clients:,} clients × {len(classes):,} classes is over the limit of {MOST_CELLS:,}. Lower clients."
        )

    class_sizes = np.bincount(labels, minlength=len(classes))
    reserved = reserve_counts(class_sizes, settings.reserve)
    dealt = [
        frozen_rng(seed, "samples", label).permutation(rows)[reserved[label] :]
        for label, rows in enumerate(rows_by_class(labels, len(classes)))
    ]
    shape = settings.model_dump(include=set(STREAM_SHAPE)) | {"clients": clients}
    owners = np.full(len(labels), RESERVE, np.int64)
    if site_of_row is None:
        counts = client_counts(seed, class_sizes - reserved, clients, settings.alpha, settings.min_samples)
        for label, rows in enumerate(dealt):
            owners[rows] = np.repeat(np.arange(clients), counts[:, label])
    else:
        shape |= {"alpha": None, "min_samples": None}
        for rows in dealt:
            owners[rows] = site_of_row[rows]

    return Stream(
        settings={"seed": seed, **shape},
        classes=classes,
        tasks=split_tasks(seed, len(classes), settings.tasks),
        orders=draw_orders(seed, clients, settings.tasks, settings.rho),
        labels=labels,
        owners=owners,
        sites=sites,
    )


def is_saved_stream(path: Path) -> bool:
    try:
        return path.is_file() and {"digest", "orders", "owners"} <= read_json(path, STREAM_FORMAT).keys()
    except Refused:
        return False


def load_stream(path: Path, labels: Indices, classes: tuple[str, ...]) -> Stream:
    document = read_json(path, STREAM_FORMAT)
    try:
        stream = _bind(document, path, labels, classes)
        shape = stream.settings
        # The digest does not cover these, yet a run records them as its own.
        StreamSettings.model_validate(
            {key: value for key, value in shape.items() if value is not None or not stream.sites}, strict=True
        )
        intact = (
            stream.digest == document["digest"]
            and stream.counts.tolist() == document["counts"]
            and shape.keys() == {"seed", *STREAM_SHAPE}
            and (shape["clients"], shape["tasks"]) == stream.orders.shape
        )
    except Refused:
        raise
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        intact = False
    if not intact:
        raise Refused(f"{path} is not a stream as Fedley saved it. Build it again with `fedley stream`.")
    return stream


def _bind(document: dict[str, Any], path: Path, labels: Indices, classes: tuple[str, ...]) -> Stream:
    by_class = rows_by_class(labels, len(classes))
    saved_sizes = [len(of_class) for of_class in document["owners"]]
    if tuple(document["classes"]) != classes or saved_sizes != [len(rows) for rows in by_class]:
        raise Refused(
            f"{path} was built for other data: its {len(saved_sizes)} classes with {sum(saved_sizes):,} training "
            f"samples differ in name or size from this data's {len(classes)} with {len(labels):,}. Give the "
            "data that it was built for, or build a new stream."
        )
    owners = np.empty(len(labels), np.int64)
    for rows, of_class in zip(by_class, document["owners"], strict=True):
        owners[rows] = of_class
    return Stream(
        settings=document["settings"],
        classes=classes,
        tasks=tuple(map(tuple, document["tasks"])),
        orders=np.array(document["orders"], np.int64),
        labels=labels,
        owners=owners,
        sites=tuple(document["sites"]) if document["sites"] else None,
    )
