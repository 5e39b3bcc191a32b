"""Training alone: every client starts from the same model, takes the same steps as in FedAvg, and sends nothing."""

from fedley.parts.part import Part
from fedley.training.network import Network


class Local(Part):
    """Trains each client alone, as a baseline."""

    def local_tensors(self, model: Network) -> list[str]:
        return [""]
