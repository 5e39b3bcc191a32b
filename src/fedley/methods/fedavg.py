"""FedAvg (McMahan et al., 2017): x ← x + Σ p_k·Δ_k, where p_k is a client's share of the round's real samples."""

from fedley.parts.part import Part


class FedAvg(Part):
    """Local SGD, then the mean of the updates weighted by size. Every method starts from this."""

    name = "fedavg"
