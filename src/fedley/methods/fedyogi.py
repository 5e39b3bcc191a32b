"""FedYogi (Reddi et al., 2021): FedAdam with v ← v − (1 − b₂)·Δ²·sign(v − Δ²), so that v changes gradually.

Departure: v starts at 0, as in the authors' code, where the paper starts it at ε² or more.
"""

from torch import Tensor

from fedley.methods.fedadam import FedAdam


class FedYogi(FedAdam):
    """Applies the mean update with Yogi on the server."""

    name = "fedyogi"

    def _second_moment(self, before: Tensor, square: Tensor) -> Tensor:
        return before - (1 - self.beta2) * square * (before - square).sign()
