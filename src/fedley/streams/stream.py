"""A stream, bound to the labels of the data that it deals out."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedley.core.files import compact_json, write_json
from fedley.core.randomness import frozen_rng
from fedley.streams.orders import Tasks, order_distance
from fedley.streams.partition import deal_alike
from fedley.streams.strata import Domains, Indices, rows_by_class, strata_of, stratify

__all__ = ["RESERVE", "STREAM_FORMAT", "Indices", "Stream", "rows_by_class"]

STREAM_FORMAT = 1
#: The owner of the samples that the server holds.
RESERVE = -1


@dataclass(frozen=True, eq=False, repr=False)
class Stream:
    """B(seed, α, ρ): the classes or domains of each task, the owner of each sample, and each client's task order."""

    #: A setting that does not apply is None.
    settings: dict[str, Any]
    classes: tuple[str, ...]
    #: Each task's class indices, or its domain indices if there are `task_domains`.
    tasks: Tasks
    #: Client × stage: the task that the client works on.
    orders: Indices
    #: For each training row, its class and its client.
    labels: Indices
    owners: Indices
    #: The clients' names, if they are real sites.
    sites: tuple[str, ...] | None = None
    domains: Domains | None = None
    #: The released stream that this is, if any.
    name: str | None = None
    #: The data's target, and how many yes-or-no labels it has. But for multiclass, classes only deal the data out.
    target: str = "multiclass"
    assays: int | None = None
    #: As `Target.own_scores`.
    own_scores: tuple[str, ...] = ()
    molecules: bool = False
    #: For each training row its group, from 0, and the column that they come from.
    groups: Indices | None = None
    group_column: str | None = None
    #: The earlier release whose split it deals out, if any.
    split: str | None = None
    #: The settings `folds` and `fold` of the training rows that it deals out.
    fold: tuple[int | str | None, int | str] = (None, 0)
    #: The rows of the reserve that a method may see, unless it sees them all.
    seen_reserve: Indices | None = None

    def __repr__(self) -> str:
        return f"Stream(clients={self.clients}, tasks={len(self.tasks)}, digest={self.digest[:12]!r})"

    @property
    def clients(self) -> int:
        return len(self.orders)

    @property
    def stages(self) -> int:
        return int(self.orders.shape[1])

    @property
    def task_domains(self) -> Domains | None:
        """The domains, if tasks are made of them. Under domain skew, it is the clients that differ in them."""
        return None if self.settings.get("skew") == "domain" else self.domains

    def name_of(self, client: int) -> str:
        return self.sites[client] if self.sites else f"client {client}"

    def members(self, task: int) -> list[str]:
        """The names of a task's classes or domains."""
        names = self.task_domains.names if self.task_domains else self.classes
        return [names[member] for member in self.tasks[task]]

    def indices(self, client: int, stage: int | None = None) -> list[int]:
        """The training rows that `client` works on in `stage`, or all that it holds."""
        if not 0 <= client < self.clients:
            raise IndexError(f"There is no client {client}: they count from 0 to {self.clients - 1}.")
        tasks = range(len(self.tasks)) if stage is None else [self.orders[client, stage]]
        return sorted(row for task in tasks for row in self.rows(client, task).tolist())

    def reserve_indices(self) -> list[int]:
        """The training rows that the server holds."""
        return np.flatnonzero(self.owners == RESERVE).tolist()

    def rows(self, client: int, task: int) -> Indices:
        rows, starts = self._cells
        cell = (client + 1) * len(self.tasks) + task
        return rows[starts[cell] : starts[cell + 1]]

    def size(self, client: int, stage: int) -> int:
        """How many samples `client` works on in `stage`."""
        return len(self.rows(client, self.orders[client, stage]))

    def sizes(self, stage: int) -> Indices:
        """The samples that each client works on in `stage`."""
        by_task = np.diff(self._cells[1]).reshape(-1, len(self.tasks))[1:]
        return by_task[np.arange(self.clients), self.orders[:, stage]]

    def classes_of(self, tasks: Indices) -> Indices:
        """Less any that only the test split has, which a model is thus never to predict."""
        return np.flatnonzero(np.isin(self._task_grid, tasks).any(axis=0) & self.is_trained)

    def tasks_reached(self, stage: int) -> Indices:
        """The tasks that any client has come to by `stage`."""
        return np.unique(self.orders[:, : stage + 1])

    def reached(self, stage: int) -> Indices:
        """The classes of those tasks."""
        return self.classes_of(self.tasks_reached(stage))

    def deal(self, strata: Indices) -> Indices:
        """Owners for other rows, such as test rows, in the shares in which the clients hold each stratum."""
        # Keyed by the split itself, so that neither the tasks nor the orders can move one of these rows.
        return deal_alike(frozen_rng("other rows", self._split_digest), strata, self.held, len(self.classes))

    @cached_property
    def is_trained(self) -> NDArray[np.bool_]:
        """For each class, whether a training row has it."""
        return self.class_sizes > 0

    @cached_property
    def class_sizes(self) -> Indices:
        """Each class's training rows, with the reserve's."""
        return np.bincount(self.labels, minlength=len(self.classes))

    @cached_property
    def task_classes(self) -> Tasks:
        every = (tuple(range(len(self.classes))),) * len(self.tasks) if self.task_domains else self.tasks
        return tuple(tuple(each for each in classes if self.is_trained[each]) for classes in every)

    @cached_property
    def task_of_class(self) -> Indices:
        """The task that brings each class in. Where tasks are domains, they share every class, so it is the first."""
        return np.asarray(self._task_grid.min(axis=0))

    @cached_property
    def task_of_stratum(self) -> Indices:
        return self._task_grid.ravel()

    @cached_property
    def strata(self) -> Indices:
        """For each training row."""
        return strata_of(self.labels, len(self.classes), self.domains.of_row if self.domains else None)

    @cached_property
    def task_of_row(self) -> Indices:
        return self.task_of_stratum[self.strata]

    @cached_property
    def held(self) -> Indices:
        """Client × stratum."""
        dealt, width = self.owners != RESERVE, len(self.task_of_stratum)
        cells = self.owners[dealt] * width + self.strata[dealt]
        return np.bincount(cells, minlength=self.clients * width).reshape(self.clients, width)

    @cached_property
    def counts(self) -> Indices:
        """Client × class."""
        return self._by_domain().sum(axis=1) if self.domains else self.held

    @cached_property
    def digest(self) -> str:
        """Depends on the strata's sizes, but not on how their rows are interleaved."""
        owners = self._owners_by_stratum()
        shape = [self.tasks, self.clients, [len(each) for each in owners]]
        kind = ["domains" if self.task_domains else "domain skew"] if self.domains else []
        digest = hashlib.sha256(compact_json([*shape, *kind]).encode())
        for array in (self.orders, *owners):
            digest.update(array.astype("<i4").tobytes())
        return digest.hexdigest()

    @property
    def reserve_digest(self) -> str:
        return hashlib.sha256(np.flatnonzero(self.owners == RESERVE).astype("<i8").tobytes()).hexdigest()

    def document(self) -> dict[str, Any]:
        """The content of stream.json."""
        return {
            "format": STREAM_FORMAT,
            "digest": self.digest,
            "name": self.name,
            "settings": self.settings,
            "classes": self.classes,
            "target": self.target,
            "assays": self.assays,
            **({"own_scores": self.own_scores} if self.own_scores else {}),
            "molecules": self.molecules,
            "sites": self.sites,
            "group_column": self.group_column,
            "split": self.split,
            "folds": self.fold[0],
            "fold": self.fold[1],
            "domains": self.domains.names if self.domains else None,
            "tasks": self.tasks,
            "order_distance": order_distance(self.orders[:, : len(self.tasks)]),
            "reserve": np.bincount(self.labels[self.owners == RESERVE], minlength=len(self.classes)).tolist(),
            "orders": self.orders.tolist(),
            "counts": self.counts.tolist(),
            "domain_counts": self._by_domain().sum(axis=2).tolist() if self.domains else None,
            "domain_facts": self.domains.facts if self.domains else None,
            "owners": [each.tolist() for each in self._owners_by_stratum()],
        }

    def save(self, path: str | Path) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_json(Path(path), self.document())

    def _by_domain(self) -> Indices:
        """Client × domain × class."""
        return self.held.reshape(self.clients, -1, len(self.classes))

    def _owners_by_stratum(self) -> list[Indices]:
        return [self.owners[rows] for rows in stratify(self.labels, len(self.classes), self.domains)]

    @cached_property
    def _task_grid(self) -> Indices:
        """Domain × class: the task of each stratum."""
        grid = np.empty((len(self.domains.names) if self.domains else 1, len(self.classes)), np.int64)
        for task, members in enumerate(self.tasks):
            (grid if self.task_domains else grid.T)[list(members)] = task
        return grid

    @cached_property
    def _split_digest(self) -> str:
        return hashlib.sha256(np.concatenate(self._owners_by_stratum()).astype("<i4").tobytes()).hexdigest()

    @cached_property
    def _cells(self) -> tuple[Indices, Indices]:
        """All rows, sorted by owner (the reserve first) and task, and where each such cell starts."""
        cells = (self.owners + 1) * len(self.tasks) + self.task_of_row
        sizes = np.bincount(cells, minlength=(self.clients + 1) * len(self.tasks))
        rows = np.argsort(cells, kind="stable")
        rows.flags.writeable = False
        return rows, np.concatenate([[0], np.cumsum(sizes)])
