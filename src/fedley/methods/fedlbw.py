"""FedLBW (Kundroo, Singh and Kim, 2026): w_k ∝ 1/L_k, where L_k is client k's model's loss on the server's proxy.

Departures: the proxy is the stream's reserve, held out of the training data, where the authors' code draws
it from the test set; L_k has a floor; and in a continual stream the proxy holds only the classes reached.
"""

import math

import torch
from torch.nn.functional import cross_entropy

from fedley.core.errors import Refused
from fedley.parts.client import Update
from fedley.parts.part import Part
from fedley.parts.server import Server

SMALLEST_LOSS = 1e-12


class FedLBW(Part):
    """Weights each update by the inverse of its loss on a small proxy set, in place of its size."""

    name = "fedlbw"

    def assumptions(self) -> dict[str, str]:
        return {"proxy_data": "The server scores every update on labelled samples of its own."}

    def check(self, server: Server) -> None:
        if not len(server.proxy):
            raise Refused(
                "fedlbw needs proxy samples, but the server's reserve has none of the first stage's classes. Set "
                "reserve above 0, such as 0.01; a class needs 10 training samples to spare one."
            )

    def weighting(self, update: Update) -> float:
        proxy = update.proxy
        loss = cross_entropy(update.logits(proxy), torch.tensor(proxy.labels, device=update.device)).item()
        update.note("proxy_loss", loss)
        return 1 / max(loss, SMALLEST_LOSS) if math.isfinite(loss) else math.nan
