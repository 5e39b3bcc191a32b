"""Binding a saved stream to data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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


class SavedStream:
    """A stream's file, which says how the data must be read before it can be bound to that."""

    def __init__(self, path: Path) -> None:
        self.path, self.document = path, read_json(path, STREAM_FORMAT)
        with self._as_saved():
            given = {key: value for key, value in self.document["settings"].items() if value is not None}
            #: The settings that it was built from.
            self.settings = StreamSettings.model_validate(given, strict=True)
            self.domains = tuple(self.document["domains"] or ())
            folds = self.document.get("folds")
            split = StreamSettings(folds=folds or FIFTHS, fold=self.document.get("fold", 0))
            if split.fold is None:
                raise ValueError("no fold")
            #: The settings `folds` and `fold` of the training rows that it deals out.
            self.folds, self.fold = split.folds if folds else None, split.fold

    def bind(self, labels: Indices, classes: tuple[str, ...], domains: Domains | None = None) -> Stream:
        document = self.document
        if self.domains != (domains.names if domains else ()):
            raise Refused(
                f"The stream {self.path} and the data do not have the same domains. Give the --shift, --rotations or "
                "--domain-column that it was built with, if any."
            )
        with self._as_saved():
            strata, sizes = stratify(labels, len(classes), domains), [len(each) for each in document["owners"]]
            if tuple(document["classes"]) != classes or sizes != [len(rows) for rows in strata]:
                raise Refused(
                    f"{self.path} was built for other data: its {len(document['classes'])} classes with "
                    f"{sum(sizes):,} training samples differ in name or size from this data's {len(classes)} with "
                    f"{len(labels):,}. Give the data that it was built for, or build a new stream."
                )
            owners = np.empty(len(labels), np.int64)
            for rows, saved in zip(strata, document["owners"], strict=True):
                owners[rows] = saved
            tasks, orders = tuple(map(tuple, document["tasks"])), np.array(document["orders"], np.int64)
            sites = tuple(document["sites"]) if document["sites"] else None
            stream = Stream(document["settings"], classes, tasks, orders, labels, owners, sites, domains)
            # The digest does not cover these, yet a run records them as its own.
            shape = recorded_shape(self.settings, stream.clients, len(tasks), stream.stages, bool(sites))
            found = stream.digest, stream.counts.tolist(), {"seed": self.settings.seed, **shape}
            if found != (document["digest"], document["counts"], document["settings"]):
                raise ValueError("edited")
        return stream

    @contextmanager
    def _as_saved(self) -> Iterator[None]:
        try:
            yield
        except Refused:
            raise
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            remedy = "Build it again with `fedley stream`."
            raise Refused(f"{self.path} is not a stream as Fedley saved it. {remedy}") from None
