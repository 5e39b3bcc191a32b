"""Binding a saved stream to data."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedley.core.errors import Refused
from fedley.core.files import read_json
from fedley.core.stream_settings import FIFTHS, StreamSettings
from fedley.streams.build import recorded_shape
from fedley.streams.strata import Domains, Indices, stratify
from fedley.streams.stream import STREAM_FORMAT, Stream


def is_saved_stream(path: Path) -> bool:
    try:
        return path.is_file() and {"digest", "orders", "owners"} <= read_json(path, STREAM_FORMAT).keys()
    except Refused:
        return False


def saved_domains(path: Path) -> int:
    """How many domains the stream has."""
    names = read_json(path, STREAM_FORMAT).get("domains")
    return len(names) if isinstance(names, list) else 0


def saved_fold(path: Path) -> dict[str, Any]:
    """The settings `folds` and `fold` of the training rows that the stream deals out."""
    document = read_json(path, STREAM_FORMAT)
    folds, fold = document.get("folds"), document.get("fold", 0)
    with suppress(ValueError):
        checked = StreamSettings(folds=folds or FIFTHS, fold=fold)
        if checked.fold is not None:
            return {"folds": checked.folds if folds else None, "fold": checked.fold}
    raise _not_as_saved(path)


def saved_settings(path: Path) -> dict[str, Any]:
    """The settings that the stream was built from."""
    with suppress(AttributeError, KeyError, ValueError):
        given = {key: value for key, value in read_json(path, STREAM_FORMAT)["settings"].items() if value is not None}
        return StreamSettings.model_validate(given, strict=True).model_dump(exclude_unset=True)
    raise _not_as_saved(path)


def _not_as_saved(path: Path) -> Refused:
    return Refused(f"{path} is not a stream as Fedley saved it. Build it again with `fedley stream`.")


def load_stream(path: Path, labels: Indices, classes: tuple[str, ...], domains: Domains | None = None) -> Stream:
    document = read_json(path, STREAM_FORMAT)
    try:
        stream = _bind(document, path, labels, classes, domains)
        # The digest does not cover these, yet a run records them as its own.
        settings = StreamSettings(**saved_settings(path))
        shape = recorded_shape(settings, stream.clients, len(stream.tasks), stream.stages, bool(stream.sites))
        intact = (
            stream.digest == document["digest"]
            and stream.counts.tolist() == document["counts"]
            and stream.settings == {"seed": settings.seed, **shape}
        )
    except Refused:
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        intact = False
    if not intact:
        raise _not_as_saved(path)
    return stream


def _bind(
    document: dict[str, Any], path: Path, labels: Indices, classes: tuple[str, ...], domains: Domains | None
) -> Stream:
    if tuple(document["domains"] or ()) != (domains.names if domains else ()):
        raise Refused(
            f"The stream {path} and the data do not have the same domains. Give the --shift, --rotations or "
            "--domain-column that it was built with, if any."
        )
    strata = stratify(labels, len(classes), domains)
    saved_sizes = [len(each) for each in document["owners"]]
    if tuple(document["classes"]) != classes or saved_sizes != [len(rows) for rows in strata]:
        raise Refused(
            f"{path} was built for other data: its {len(document['classes'])} classes with {sum(saved_sizes):,} "
            f"training samples differ in name or size from this data's {len(classes)} with {len(labels):,}. Give "
            "the data that it was built for, or build a new stream."
        )
    owners = np.empty(len(labels), np.int64)
    for rows, saved in zip(strata, document["owners"], strict=True):
        owners[rows] = saved
    return Stream(
        settings=document["settings"],
        classes=classes,
        tasks=tuple(map(tuple, document["tasks"])),
        orders=np.array(document["orders"], np.int64),
        labels=labels,
        owners=owners,
        sites=tuple(document["sites"]) if document["sites"] else None,
        domains=domains,
    )
