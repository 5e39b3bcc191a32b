"""Experience replay: each client keeps a few real samples of its earlier tasks, and trains on them with the new.

The memory is filled as a task ends, at random and as evenly over classes as the client's data allows.
"""

import numpy as np
from pydantic import Field

from fedley.parts.client import Client
from fedley.parts.part import Part
from fedley.training.samples import Samples


class Replay(Part):
    """Mixes stored real samples of a client's earlier tasks into its training."""

    name = "replay"

    size: int = Field(200, ge=0, description="The samples that a client keeps; 0 is FedAvg.")

    def assumptions(self) -> dict[str, str]:
        return {"raw_replay": f"Each client keeps up to {self.size:,} real samples of earlier tasks."}

    def data(self, client: Client, samples: Samples) -> Samples:
        return samples + client.recall(client.state["rows"]) if "rows" in client.state else samples

    def end_task(self, client: Client) -> None:
        candidates = self.data(client, client.samples)
        candidates = candidates[client.rng().permutation(len(candidates))]
        # Every class's first sample comes before any class's second.
        turns = np.empty(len(candidates), np.int64)
        for label in np.unique(candidates.labels):
            of_class = candidates.labels == label
            turns[of_class] = np.arange(of_class.sum())
        client.state["rows"] = np.sort(candidates.rows[np.argsort(turns, kind="stable")[: self.size]])
