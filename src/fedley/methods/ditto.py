"""Ditto (Li et al., 2021): beside its update, each client trains a model v of its own, which is the one scored.

    v ← v − η(g + λ(v − x))        x is the global model that the client received

Departure: v starts as the global model of the client's first round, not as the initial model, and until then the
client is scored with the global one. The two agree when everyone takes part in round 1.

v trains on the samples that the other parts chose, replayed ones included, but with none of their terms in its loss.
"""

from pydantic import Field

from fedley.parts.client import Client
from fedley.parts.part import Part


class Ditto(Part):
    """Also trains a personal model, pulled toward the global one."""

    pull: float = Field(0.1, ge=0, description="λ, the pull toward the global model; 0 is training alone.")

    def report(self, client: Client) -> None:
        shared = client.model.snapshot()
        client.model.restore(client.state["model"] if "model" in client.state else client.received.snapshot())
        client.train(client.trained_on, pull=self.pull)
        client.state["model"] = client.model.snapshot()
        client.model.restore(shared)

    def before_scoring(self, client: Client) -> None:
        if "model" in client.state:
            client.model.restore(client.state["model"])
