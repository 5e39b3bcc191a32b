"""A part that gives differential privacy on each client, and what the other parts of its method may then do.

It alone reads the client's samples. Whatever is worked out from its noised gradients is as private as they are, so
the other parts may correct, compress, weigh and combine updates as they like.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedley.core.errors import Refused
from fedley.core.randomness import SecretRandom
from fedley.core.settings import TrainingSettings
from fedley.parts.client import Client
from fedley.parts.mechanism import OF_THE_RUN, Private
from fedley.parts.part import STEP_HOOKS, Part
from fedley.training.batches import LocalConfig
from fedley.training.samples import Samples

_NEED_SAMPLES = ("data", "local_passes", *STEP_HOOKS, "before_scoring", "kept", "generate", "round")
_PUBLIC = {
    *OF_THE_RUN,
    *("id", "task", "classes", "old_classes", "size", "steps", "pull", "loss"),
    *("state", "inbox", "scratch", "note", "spend", "model", "received", "frozen", "has_local_tensors"),
}


@dataclass(frozen=True)
class Spending:
    """All that one client may do with its samples in a run."""

    noise: float
    #: For each stage, the chance that a step takes a person, and the steps of a round.
    stages: tuple[tuple[float, int], ...]
    #: Of each stage.
    rounds: int


@dataclass(frozen=True)
class PrivateWork:
    """What the mechanism alone is given of a client's turn."""

    samples: Samples
    config: LocalConfig
    spending: Spending
    #: Gives draws that follow from a secret, the round, the client and a purpose.
    secret_rng: Callable[..., SecretRandom]


class LocalMechanism(Private):
    """Clients step on its gradients in place of the loss's own, and report no loss."""

    needs_sample_losses = True

    def spending(self, settings: TrainingSettings, sizes: Sequence[int]) -> Spending:
        """The plan of a client with these samples in each stage. The server works it out too."""
        raise NotImplementedError

    def epsilon_after(self, spending: Spending, round: int) -> float:
        """The ε of a client that has trained in every round up to this one."""
        raise NotImplementedError

    def noised_gradients(self, client: Client, work: PrivateWork) -> Iterator[Tensor]:
        """The flat gradient of each step of the round. The engine steps in between."""
        raise NotImplementedError

    def _breach(self, other: Part) -> str | None:
        if isinstance(other, Private):
            return "gives another, and a run states only one"
        if hook := next(filter(other.holds, _NEED_SAMPLES), None):
            return f"has the hook {hook!r}, which works on a client's samples without noise"
        return super()._breach(other)


class PrivateClient(Client):
    """A client, as every hook of such a method sees it."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in _PUBLIC:
            return super().__getattribute__(name)
        raise Refused(
            f"{self._name} uses client.{name}, which reaches the samples without noise, so differential privacy "
            f"would not hold. Leave out {self._name}, or the privacy."
        )
