"""A stream, bound to the labels of the data that it deals out."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.files import compact_json, write_json
from fedley.streams.orders import order_distance

STREAM_FORMAT = 1
#: The owner of the samples that the server holds.
RESERVE = -1

Indices = NDArray[np.int64]


def rows_by_class(labels: Indices, classes: int) -> list[Indices]:
    ends = np.cumsum(np.bincount(labels, minlength=classes))
    return np.split(np.argsort(labels, kind="stable"), ends[:-1])


@dataclass(frozen=True, eq=False, repr=False)
class Stream:
    """B(seed, α, ρ): the classes of each task, the owner of each sample, and each client's task order."""

    settings: dict[str, Any]
    classes: tuple[str, ...]
    #: Each task's class indices.
    tasks: tuple[tuple[int, ...], ...]
    #: Client × stage: the task that the client works on.
    orders: Indices
    #: For each training row, its class and its client.
    labels: Indices
    owners: Indices
    #: The clients' names, if they are real sites.
    sites: tuple[str, ...] | None = None

    def __repr__(self) -> str:
        return f"Stream(clients={self.clients}, tasks={len(self.tasks)}, digest={self.digest[:12]!r})"

    @property
    def clients(self) -> int:
        return len(self.orders)

    def name_of(self, client: int) -> str:
        return self.sites[client] if self.sites else f"client {client}"

    def indices(self, client: int, stage: int | None = None) -> list[int]:
        """The training rows that `client` works on in `stage`, or all that it holds."""
        if not 0 <= client < self.clients:
            raise IndexError(f"There is no client {client}: they count from 0 to {self.clients - 1}.")
        tasks = self.orders[client] if stage is None else [self.orders[client, stage]]
        return sorted(row for task in tasks for row in self.rows(client, task).tolist())

    def reserve_indices(self) -> list[int]:
        """The training rows that the server holds."""
        return np.flatnonzero(self.owners == RESERVE).tolist()

    def rows(self, client: int, task: int) -> Indices:
        rows, starts = self._cells
        cell = (client + 1) * len(self.tasks) + task
        return rows[starts[cell] : starts[cell + 1]]

    def sizes(self, stage: int) -> Indices:
        """The samples that each client works on in `stage`."""
        by_task = np.diff(self._cells[1]).reshape(-1, len(self.tasks))[1:]
        return by_task[np.arange(self.clients), self.orders[:, stage]]

    def classes_of(self, tasks: Indices) -> Indices:
        return np.flatnonzero(np.isin(self.task_of_class, tasks))

    def reached(self, stage: int) -> Indices:
        """The classes that any client has come to by `stage`."""
        return self.classes_of(np.unique(self.orders[:, : stage + 1]))

    @cached_property
    def task_of_class(self) -> Indices:
        task_of = np.empty(len(self.classes), np.int64)
        for task, classes in enumerate(self.tasks):
            task_of[list(classes)] = task
        return task_of

    @cached_property
    def counts(self) -> Indices:
        """Client × class."""
        held = self.owners != RESERVE
        cells = self.owners[held] * len(self.classes) + self.labels[held]
        return np.bincount(cells, minlength=self.clients * len(self.classes)).reshape(self.clients, -1)

    @cached_property
    def digest(self) -> str:
        """Depends on class sizes, but not on how the classes' rows are interleaved."""
        owners = self._owners_by_class()
        shape = [self.tasks, self.clients, [len(of_class) for of_class in owners]]
        digest = hashlib.sha256(compact_json(shape).encode())
        for array in (self.orders, *owners):
            digest.update(array.astype("<i4").tobytes())
        return digest.hexdigest()

    def document(self) -> dict[str, Any]:
        """The content of stream.json."""
        return {
            "format": STREAM_FORMAT,
            "digest": self.digest,
            "settings": self.settings,
            "classes": self.classes,
            "sites": self.sites,
            "tasks": self.tasks,
            "order_distance": order_distance(self.orders),
            "reserve": np.bincount(self.labels[self.owners == RESERVE], minlength=len(self.classes)).tolist(),
            "orders": self.orders.tolist(),
            "counts": self.counts.tolist(),
            "owners": [of_class.tolist() for of_class in self._owners_by_class()],
        }

    def save(self, path: str | Path) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_json(Path(path), self.document())

    def _owners_by_class(self) -> list[Indices]:
        return [self.owners[rows] for rows in rows_by_class(self.labels, len(self.classes))]

    @cached_property
    def _cells(self) -> tuple[Indices, Indices]:
        """All rows, sorted by owner (the reserve first) and task, and where each such cell starts."""
        cells = (self.owners + 1) * len(self.tasks) + self.task_of_class[self.labels]
        sizes = np.bincount(cells, minlength=(self.clients + 1) * len(self.tasks))
        rows = np.argsort(cells, kind="stable")
        rows.flags.writeable = False
        return rows, np.concatenate([[0], np.cumsum(sizes)])
