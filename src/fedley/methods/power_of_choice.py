"""Power-of-choice (Cho, Wang and Joshi, 2022): of a few candidates, those on whom the model does worst train.

D candidates are drawn in proportion to their sizes. Each downloads the model and reports its mean loss, and the m
with the highest losses train. Size has had its say in the draw, so their updates count equally.

This is the paper's pow-d, with exact losses. A part that holds `weighting` replaces the equal weights.
"""

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedley.core.errors import Refused
from fedley.parts.client import Client
from fedley.parts.part import Part
from fedley.parts.server import Server
from fedley.parts.state import Message
from fedley.simulation.conditions import count_of
from fedley.training.samples import Indices

#: A training step is a forward pass and two more for the gradients.
FORWARD_SHARE = 1 / 3


def draw_by_weight(rng: np.random.Generator, clients: Indices, weights: NDArray[np.float64], count: int) -> Indices:
    """Draw up to `count` clients without replacement. Those of weight 0 come last."""
    keys = np.log(np.maximum(weights, np.finfo(float).tiny)) + rng.gumbel(size=len(clients))
    return clients[np.argsort(-keys, kind="stable")[:count]]


class PowerOfChoice(Part):
    """Polls candidates, and trains those with the highest loss."""

    counts_updates_equally = True

    candidates: int | None = Field(
        None, ge=1, description="D, the clients polled each round; twice the cohort if unset."
    )

    def assumptions(self) -> dict[str, str]:
        return {"extra_uploads": "Each round's candidates download the model, and send their loss on it."}

    def check(self, server: Server) -> None:
        cohort = count_of(server.participation, int(np.count_nonzero(server.sizes)))
        if self.candidates is not None and self.candidates < cohort:
            raise Refused(
                f"{self.name}.candidates is {self.candidates}, but a round asks {cohort} clients. Raise it, or lower "
                "participation."
            )

    def loss(self, client: Client) -> Message:
        client.spend(FORWARD_SHARE * client.size)
        return {"loss": client.loss_of(client.model.logits(client.samples), client.samples.targets())}

    def select(self, server: Server) -> list[int]:
        holders, wanted = np.flatnonzero(server.sizes), len(server.cohort)
        polled = max(wanted, self.candidates or 2 * wanted)
        drawn = draw_by_weight(server.rng(), holders, server.sizes[holders].astype(float), polled)
        losses = {reply.client: float(reply.message["loss"]) for reply in server.ask(self.loss, drawn)}
        # The sort is stable, so ties go by the draw.
        return sorted(filter(losses.__contains__, drawn.tolist()), key=lambda client: -losses[client])[:wanted]
