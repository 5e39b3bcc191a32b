"""What a part sees of one client, and of one client's update."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fedley.parts.context import Context, Seconds
from fedley.parts.state import Inbox, Message, State
from fedley.simulation.training_data import TrainingData
from fedley.training.network import Network
from fedley.training.samples import Indices, Origin, Samples

Kept = TypeVar("Kept")


class ClientSide(Protocol):
    """The engine's side of `Client` and `Update`: one client's turn."""

    data: TrainingData
    client: int
    round: int
    stage: int
    reached: Indices
    samples: Samples
    trained_on: Samples
    steps: int
    pull: float
    loss: float | None
    synthetic_samples: int
    other_work: float
    notes: dict[str, float]
    seconds: Seconds
    proxy_logits: Callable[[Samples], Tensor] | None

    @property
    def size(self) -> int: ...
    @property
    def has_local_tensors(self) -> bool: ...
    @property
    def received(self) -> Network: ...
    def remembered_rows(self) -> Indices: ...
    def model(self) -> Network: ...
    def frozen(self, snapshot: Tensor) -> Network: ...
    def fit(self) -> None: ...
    def train_plainly(self, samples: Samples, epochs: int | None, pull: float, lr_factor: float) -> None: ...
    def generate(self, asker: str, label: int, count: int) -> Tensor | None: ...
    def once(self, key: str, make: Callable[[], Kept]) -> Kept: ...


class _TurnContext(Context):
    def __init__(self, turn: ClientSide, name: str) -> None:
        super().__init__(turn.data, name, turn.round, turn.stage, turn.reached, turn.client, turn.seconds)
        self._turn = turn

    @property
    def size(self) -> int:
        """The client's real samples in its current task."""
        return self._turn.size

    @property
    def steps(self) -> int:
        """The local steps taken, once training is over."""
        return self._turn.steps

    @property
    def pull(self) -> float:
        """The sum of all parts' `proximal` strengths, once training has begun."""
        return self._turn.pull

    @property
    def loss(self) -> float | None:
        """The mean training loss, once training is over."""
        return self._turn.loss

    @property
    def model(self) -> Network:
        """The client's model: the global one before training, and its own from then on."""
        return self._turn.model()

    def note(self, name: str, value: float) -> None:
        """Record a number for this client in the round's line of rounds.jsonl."""
        self._turn.notes[f"{self._name}.{name}"] = float(value)


class Client(_TurnContext):
    """One client, as one part sees it.

    It shows no test data, no other client's, and no task not yet reached.
    """

    def __init__(self, turn: ClientSide, name: str, stored: Message, offered: Message) -> None:
        super().__init__(turn, name)
        self.id = turn.client
        #: This part's lasting values on this client. They are kept only if the client's upload is accepted.
        self.state = State(stored, self.device)
        #: What this part's `send`, or its `server.ask`, offers.
        self.inbox = Inbox(offered, self.device)
        #: For anything that must last from one hook to the next, within this round only.
        self.scratch: dict[str, Any] = {}

    @property
    def samples(self) -> Samples:
        """Its real samples of its current task."""
        return self._turn.samples

    @property
    def trained_on(self) -> Samples:
        """What `batch.positions` index: the samples that all parts' `data` hooks chose. Set from the first step."""
        return self._turn.trained_on

    @property
    def has_local_tensors(self) -> bool:
        return self._turn.has_local_tensors

    @property
    def task(self) -> int:
        return int(self._data.stream.orders[self.id, self.stage])

    @property
    def classes(self) -> Indices:
        """The classes of its current task, whether it holds samples of them or not."""
        return np.array(self._data.stream.task_classes[self.task])

    @property
    def old_classes(self) -> Indices:
        """The classes of its earlier tasks."""
        return self._data.stream.classes_of(self._data.stream.orders[self.id, : self.stage])

    @property
    def received(self) -> Network:
        """A frozen copy of the model that it began the round with: the global one, with its own local tensors."""
        return self._turn.received

    def frozen(self, snapshot: Tensor) -> Network:
        """A frozen model from a `snapshot()`, such as a teacher. Make it once a round, and keep it in `scratch`."""
        return self._turn.frozen(snapshot)

    def recall(self, rows: ArrayLike) -> Samples:
        """Its own samples again, from `rows` that it kept, marked as replayed."""
        rows = np.asarray(rows, np.int64)
        stream = self._data.stream
        met = stream.orders[self.id, : self.stage + 1]
        allowed = (rows >= 0) & (stream.owners[rows] == self.id)
        if not (allowed & np.isin(stream.task_of_row[rows], met)).all():
            raise ValueError(f"Client {self.id} can recall only its own real samples, of tasks that it has met.")
        return self._data.train.samples(rows, Origin.REPLAYED)

    @property
    def remembered(self) -> Samples:
        """The samples that any part with a `kept` hook has as its `state["rows"]`."""
        return self.recall(self._turn.remembered_rows())

    def tasks_of(self, samples: Samples) -> Indices:
        """The task that each of these real samples of its own belongs to."""
        return self._data.stream.task_of_row[self.recall(samples.rows).rows]

    def generate(self, wanted: Mapping[int, int]) -> tuple[Tensor, Indices]:
        """Raw inputs and labels from the run's generator, for class → count. Unknown classes are left out."""
        source = self._data.train
        inputs, labels = [torch.zeros(0, *source.shape, device=self.device)], []
        for label, count in wanted.items():
            if (made := self._turn.generate(self._name, label, count)) is not None:
                inputs.append(made.to(self.device))
                labels += [label] * len(made)
        self._turn.synthetic_samples += len(labels)
        return source.standardise.undo(torch.cat(inputs), source.dtype), np.array(labels, np.int64)

    def synthetic(self, raw: Tensor, labels: ArrayLike) -> Samples:
        """Samples from raw inputs, such as those of `generate`. They are standardised like real ones."""
        return self._data.train.synthetic(raw, np.asarray(labels, np.int64))

    def fit(self) -> None:
        """Train `model` as in an ordinary round, with every part's hooks. For a holder of `round`."""
        self._turn.fit()

    def train(self, samples: Samples, epochs: int | None = None, pull: float = 0.0, lr_factor: float = 1.0) -> None:
        """Train `model` further on the data's own loss, with no part's hooks, for the run's usual length or `epochs`.

        `pull` adds (pull/2)·‖parameters − received parameters‖² to the loss, and `lr_factor` multiplies the rate.
        """
        self._turn.train_plainly(samples, epochs, pull, lr_factor)

    def spend(self, samples: float) -> None:
        """Put work on the simulated clock, as the samples that it could have trained on in that time.

        Call it from `prepare`, `data`, `report` or a method that `server.ask` runs.
        """
        self._turn.other_work += samples

    def reserve_of(self, label: int) -> Samples:
        """The proxy's samples of a class, as far as they are reached, for a generator that gives real ones."""
        proxy = self._data.reached_by(self.stage, self._data.proxy)
        return proxy[proxy.labels == label]


class Update(_TurnContext):
    """A trained model as the server sees it, for `weighting` and `rescale`."""

    def __init__(self, turn: ClientSide, name: str, stored: Message) -> None:
        super().__init__(turn, name)
        #: A copy of this part's state on the server.
        self.state = State(stored, self.device)
        self.client = turn.client

    @property
    def proxy(self) -> Samples:
        """The server's samples of the classes reached."""
        return self._turn.once("proxy", lambda: self._data.reached_by(self.stage, self._data.proxy))

    @property
    def beyond_proxy(self) -> Samples:
        """The rest of the reserve, if `proxy_size` leaves any."""
        return self._data.reached_by(self.stage, self._data.beyond_proxy)

    def logits(self, samples: Samples) -> Tensor:
        """The trained model's logits on some samples. The proxy's inputs are prepared only once for many updates."""
        if samples is self.proxy and self._turn.proxy_logits:
            return self._turn.proxy_logits(samples)
        if samples is not self.proxy or len(samples) > self.model.largest_pass(samples):
            return self.model.logits(samples)
        return self.model.logits_of(self._turn.once("proxy inputs", samples.inputs))
