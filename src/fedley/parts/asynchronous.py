"""Parts that let the server step while other clients are still at work."""

from typing import ClassVar

from fedley.parts.mechanism import Mechanism
from fedley.parts.part import Part

#: The hooks that need a cohort whose clients all start from one model.
_SYNCHRONOUS_HOOKS = {
    "round": "runs a round of its own",
    "select": "chooses a cohort for each round",
    "combine": "compares updates that start from one model",
    "server_tensors": "changes frozen weights, which a stale update would change back",
}


class Asynchronous(Part):
    """A part that has the server step whenever enough updates have arrived.

    A cohort's worth of clients is kept busy. Other parts see `server.cohort` as the clients that are sent this round's
    model, while `receive` hears from those that arrive. A client's `round` and `inbox` are those of its download. Its
    hooks may run twice, and only the second run is kept.
    """

    counts_updates_equally = True
    #: Whether the server moves toward a client's model, and not by its change from the model that it downloaded.
    mixes_models: ClassVar[bool] = False

    def buffer_size(self) -> int:
        """The updates that the server waits for."""
        raise NotImplementedError

    def discount(self, staleness: int) -> float:
        """The factor on an update, given the steps that the server has taken since the client's download."""
        raise NotImplementedError

    def _refusal_beside(self, other: Part) -> str | None:
        if clash := self._clash(other):
            return f"{self.name} steps without waiting for a cohort, and {other.name} {clash}. Keep one."
        return super()._refusal_beside(other)

    def _clash(self, other: Part) -> str | None:
        if isinstance(other, Asynchronous):
            return "does so in another way"
        if isinstance(other, Mechanism):
            return "holds only if the clients are drawn at random, and not by their speed"
        if other.needs_cohort:
            return "needs all of a round's updates to come from its cohort"
        if other.holds("weighting") and self.buffer_size() == 1:
            return "weighs updates against each other, which takes fedbuff with a size of 2 or more"
        return next((reason for hook, reason in _SYNCHRONOUS_HOOKS.items() if other.holds(hook)), None)
