"""FedRep (Collins et al., 2021): a client trains its own head with the body held still, and then the reverse.

Only the body is averaged. The head is the layer that gives the outputs.
"""

from pydantic import Field

from fedley.methods.fedper import FedPer
from fedley.parts.client import Client


class FedRep(FedPer):
    """Keeps the last layer on each client, and trains it before the rest."""

    name = "fedrep"

    head_passes: int = Field(1, ge=1, description="The head's passes for each of the body's.")

    def local_passes(self, client: Client) -> list[list[str]]:
        return [self.local_tensors(client.model)] * self.head_passes + [client.model.names("shared")]
