"""Scoring each client on its model as its last local training left it, before any averaging.

This is the "local" evaluation in PFLlib's descendants, such as `eval_task` in chickbong221/FCL. The rounds are those of
the method without this part, and a client that has never been heard is scored on the global model.
"""

from fedley.parts.client import Client
from fedley.parts.part import Part


class LastTrained(Part):
    """Scores each client on the model that it last trained."""

    def report(self, client: Client) -> None:
        client.state["model"] = client.model.snapshot()

    def before_scoring(self, client: Client) -> None:
        if "model" in client.state:
            client.model.restore(client.state["model"])
