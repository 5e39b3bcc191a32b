"""Experience replay: each client keeps a few real samples of its earlier tasks, and trains on them with the new.

The memory is filled as a task ends, at random and as evenly over classes as the client's data allows. Where tasks are
domains, a class counts anew in each, or the latest domain would crowd out all earlier ones.

With several labels a sample, its class is its rarest positive label, so the memory holds mostly positives.
"""

import numpy as np
from pydantic import Field

from fedley.methods.shared.memory import ReplayPart, evenly, not_remembered, remembered, task_classes
from fedley.parts.client import Client


class Replay(ReplayPart):
    """Trains on stored samples of earlier tasks too."""

    size: int | None = Field(None, ge=0, description="The samples kept; memory if unset.")

    def end_task(self, client: Client) -> None:
        candidates = not_remembered(client) + remembered(client)
        candidates = candidates[client.rng().permutation(len(candidates))]
        chosen = evenly(task_classes(client, candidates), client.memory if self.size is None else self.size)
        client.state["rows"] = np.sort(candidates.rows[chosen])
