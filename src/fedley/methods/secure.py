"""Secure aggregation (Bonawitz et al., 2017): the server learns the sum of what clients send, and no term of it.

    y_k = x_k + PRG(b_k) + Σ_{j>k} PRG(s_kj) − Σ_{j<k} PRG(s_jk)        Σ y_k − Σ PRG(b_k) = Σ x_k

core/masks.py has the protocol, and core/fixed_point.py the encoding. The masks cancel exactly, so they change no bit
of a result, although they come from the system's randomness.

Departures: it is the paper's variant for a server that is honest but curious, with no signatures and no consistency
check. The threshold is a majority of the roster, and of `fewest` or more.
"""

from pydantic import Field

from fedley.core.masks import FEWEST_CLIENTS, MOST_CLIENTS
from fedley.parts.masking import Masking


class Secure(Masking):
    """Masks what clients send, so that the server learns only their sum."""

    fewest: int = Field(
        FEWEST_CLIENTS, ge=FEWEST_CLIENTS, le=MOST_CLIENTS, description="The fewest clients whose sum may be unmasked."
    )
    enabled: bool = Field(True, description="False turns the masks off, also where a deployment has them by default.")
