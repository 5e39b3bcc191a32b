"""FedPer (Arivazhagan et al., 2019): body and head train together, and only the body is averaged.

The head is the layer that gives the outputs. A client that has not trained yet has the model's first head.
"""

from fedley.core.errors import Refused
from fedley.parts.part import Part
from fedley.training.network import Network


class FedPer(Part):
    """Keeps the last layer on each client."""

    name = "fedper"

    def local_tensors(self, model: Network) -> list[str]:
        if not model.spec.head.names:
            raise Refused(
                f"{self.name} keeps the layer that gives the outputs on the client, and finds none. End the model in "
                "an nn.Linear."
            )
        return list(model.spec.head.names)
