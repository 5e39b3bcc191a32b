"""FedEAS (Lee, Park and Lee, 2026): each client fills its scarce classes with synthetic samples.

    b = ⌊β·√(N/C)·(1 − H)⌋        G_c = max(0, b − n_c)

A client generates once, when it is first asked, and its weight still counts real samples only.

Departures: the generator is the run's (`gaussian` by default) where the paper has a pretrained DDPM; and in a
continual stream N, C and H are those of the client's current task, so it generates once for each task.
"""

from pydantic import Field

from fedley.methods.budgets import fedeas_level, fill_to
from fedley.parts.client import Client
from fedley.parts.part import Part
from fedley.training.samples import Samples


class FedEAS(Part):
    """Fills a client's scarce classes with synthetic samples, to a level that grows with its skew."""

    name = "fedeas"
    uses_generator = True

    beta: float = Field(12, ge=0, le=10_000, description="Scales every client's budget; 0 is FedAvg.")

    def data(self, client: Client, samples: Samples) -> Samples:
        state = client.state
        if "labels" not in state:
            counts = client.samples.counts()[client.classes]
            wanted = fill_to(fedeas_level(counts, self.beta), counts)
            state["inputs"], state["labels"] = client.generate(
                dict(zip(client.classes.tolist(), wanted.tolist(), strict=True))
            )
        return samples + client.synthetic(state["inputs"], state["labels"])

    def end_task(self, client: Client) -> None:
        client.state.clear()
