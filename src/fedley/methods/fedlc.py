"""FedLC (Zhang et al., 2022): the cross-entropy of z_c − τ·n_c^(−1/4), where n_c counts a client's class c.

Departure: the true class stays in the softmax's denominator, since training is reported to collapse without it.
"""

from pydantic import Field
from torch import Tensor

from fedley.methods.logit_adjust import OffsetLogits

#: Stands for a count of 0, and in effect masks the class.
ABSENT = 1e-8


class FedLC(OffsetLogits):
    """Gives a client's rare classes a wider margin in training."""

    name = "fedlc"

    tau: float = Field(1.0, ge=0, description="The calibration's strength; 0 is FedAvg.")

    def _offsets(self, counts: Tensor) -> Tensor:
        return -self.tau * counts.clamp(min=ABSENT).pow(-0.25)
