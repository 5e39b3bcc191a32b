"""A part that gives differential privacy, and what the other parts of its method may then do.

Both lists below name what is allowed, so that a new hook or a new view of the clients is refused until it is added.

A client's own state, such as a personal head or the residual of error feedback, does not weaken the guarantee. Whatever
it is, the client adds nothing to a round with probability 1 − q, by a fresh draw, and otherwise a vector no longer than
the clip. The accounting takes the worst such vector in every round.
"""

from typing import Any

from torch import Tensor

from fedley.core.errors import Refused
from fedley.parts.context import Context
from fedley.parts.part import HOOKS, TRAINING_HOOKS, Part
from fedley.parts.server import Server

#: These run on one client, whose update is clipped whatever they do. A message of theirs reaches no part.
_ON_A_CLIENT = (*TRAINING_HOOKS, "report", "upload", "upload_buffers", "before_scoring", "end_task", "generate", "kept")
#: These are shown nothing of the clients but what has had its noise.
_AFTER_THE_NOISE = (
    *("frozen_tensors", "server_tensors"),
    *("local_tensors", "check", "begin_stage", "begin_round", "send", "update", "end_round", "end_stage"),
    *("predictor", "task_predictor", "adapt_model", "scored_model"),
)
#: These tell nothing of any client, on either side.
OF_THE_RUN = {
    *dir(Context),
    *("round", "stage", "reached", "info", "device", "run_seed", "optimizer", "momentum", "batch_size", "epochs"),
}
_PUBLIC = {
    *OF_THE_RUN,
    *("model", "state", "note", "tasks", "participation", "last_round", "private"),
    *("supply", "proxy", "beyond_proxy", "proxy_counts", "stream_digests", "scored"),
}
_BREACHES = {
    "select": "chooses the clients, who must be drawn at random",
    "round": "runs a round of its own, whose messages get no noise",
    "weighting": "weighs each client's update, and the weights must be fixed",
    "rescale": "rescales each client's update on the server",
    "combine": "sees each client's update without noise",
    "receive": "hears from each client without noise",
}


class Private(Part):
    """A part that gives differential privacy. Its run has a secret, and states a guarantee."""

    delta: float

    def guarantee(self, server: Server) -> dict[str, Any]:
        """The `epsilon` and `delta` of the rounds so far, and what they follow from."""
        raise NotImplementedError

    def _refusal_beside(self, other: Part) -> str | None:
        if breach := self._breach(other):
            return f"{self.name} cannot keep its guarantee, since {other.name} {breach}. {self._remedy(other)}"
        return super()._refusal_beside(other)

    def _breach(self, other: Part) -> str | None:
        """What the other part's own assumptions say against any guarantee."""
        assumed = other.assumptions()
        for key, what in (("extra_uploads", "exchanges more than the model"), ("leak", "may leak the clients' data")):
            if key in assumed:
                return f"{what} (“{assumed[key]}”)"
        return None

    def _remedy(self, other: Part) -> str:
        return "Keep one of them."


class Mechanism(Private):
    """The engine scales each update that the server decodes down to `clip`, and shows the sum to this part alone.

    It takes no buffer from a client, and steps in every round, whether anyone answers or not.
    """

    clip: float

    def divisor(self, server: Server) -> float:
        """What the sum of the updates is divided by. It must not depend on who took part."""
        raise NotImplementedError

    def noised(self, server: Server, total: Tensor) -> Tensor:
        """The sum of the clipped changes in the shared parameters, with its noise."""
        raise NotImplementedError

    def _breach(self, other: Part) -> str | None:
        if declared := super()._breach(other):
            return declared
        for hook in HOOKS:
            if other.holds(hook) and hook not in (*_ON_A_CLIENT, *_AFTER_THE_NOISE):
                return _BREACHES.get(hook, f"has the hook {hook!r}, which the accounting does not cover")
        return None

    def _remedy(self, other: Part) -> str:
        if other.holds("generate"):
            return "Use a generator that has seen none of the clients' data, such as --generator held-out."
        return super()._remedy(other)


class PrivateServer(Server):
    """The server, as the other parts of a private method see it."""

    private = True

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name.startswith("_") or name in _PUBLIC:
            return value
        raise Refused(
            f"{self._name} uses server.{name}, which tells of the clients without noise, so differential privacy "
            f"would not hold. Leave out {self._name}, or the privacy."
        )

    def supply(self, *arguments: Any, **named: Any) -> list[int]:
        """Have clients generate, without telling the part who answered."""
        super().supply(*arguments, **named)
        return []
