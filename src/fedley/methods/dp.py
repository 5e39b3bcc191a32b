"""DP-FedAvg (McMahan et al., 2018): differential privacy for all of one client's data, with a trusted server.

    ask each of the K clients with probability q        x ← x + (Σ Δ_k·min(1, C/‖Δ_k‖) + N(0, z²C²·I)) / (q·K)

K counts the clients without data too, and an update that is lost, late or not finite counts as zero. So neither the
divisor nor the noise depends on the data. The accounting takes no credit for dropout.

The cohorts and the noise come from the run's secret (engine/secret.py).

Departures: all clients weigh the same, and ε comes from privacy loss distributions, which are tighter than the
paper's moments accountant.
"""

from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator
from torch import Tensor

from fedley.core.errors import Refused
from fedley.methods.shared.accounting import MOST_NOISE, check_noise, epsilon_of, noise_for, with_noise
from fedley.parts.mechanism import Mechanism
from fedley.parts.server import Server

USUAL_NOISE = 1.0


class DP(Mechanism):
    """Gives clients differential privacy, by clipping updates and adding noise to their sum."""

    clip: float = Field(0.3, gt=0, le=1e6, description="The largest norm of an update.")
    noise: float | None = Field(
        None,
        ge=0,
        le=MOST_NOISE,
        description=f"The noise's deviation, in units of clip; {USUAL_NOISE:g} unless epsilon is set.",
    )
    epsilon: float | None = Field(None, ge=0.01, le=1000, description="The whole run's ε, in place of noise.")
    delta: float = Field(1e-5, ge=1e-12, lt=1, description="The guarantee's δ. Keep it well under 1 ÷ clients.")

    @model_validator(mode="after")
    def _check_noise(self) -> Self:
        check_noise(self.name, self.noise, self.epsilon)
        return self

    def check(self, server: Server) -> None:
        shared = server.model.names("shared")
        if not shared:
            raise Refused("dp has nothing to protect, since every tensor stays on its client. Leave it out.")
        if statistics := [name for name in shared if name.endswith("running_mean")]:
            raise Refused(
                f"dp adds no noise to a batch norm's statistics, such as {statistics[0]}, so they may not be sent. "
                "Use --norm group or another model without batch norms, or add fedbn, which keeps them on the clients."
            )

    def select(self, server: Server) -> list[int]:
        drawn = server.secret_rng("cohort").random(len(server.sizes)) < server.participation
        return np.flatnonzero(drawn & (server.sizes > 0)).tolist()

    def divisor(self, server: Server) -> float:
        return server.participation * len(server.sizes)

    def noised(self, server: Server, total: Tensor) -> Tensor:
        server.state["secret_rounds"] = server.state.get("secret_rounds", 0) + 1
        return with_noise(total, self._multiplier(server) * self.clip, server.secret_rng)

    def guarantee(self, server: Server) -> dict[str, Any]:
        noise, sampling = self._multiplier(server), server.participation
        seeded = server.round - server.state.get("secret_rounds", 0)
        holds = noise and not seeded
        return {
            "epsilon": epsilon_of(noise, ((sampling, server.round),), self.delta) if holds else None,
            "delta": self.delta if holds else None,
            "seeded_rounds": seeded,
            "noise": noise,
            "clip": self.clip,
            "sampling": sampling,
            "clients": len(server.sizes),
        }

    def _multiplier(self, server: Server) -> float:
        if self.epsilon is None:
            return USUAL_NOISE if self.noise is None else self.noise
        # Kept, so that a run which is resumed under another release of the library still has one noise throughout.
        if "noise" not in server.state:
            server.state["noise"] = noise_for(self.epsilon, ((server.participation, server.last_round),), self.delta)
        return float(server.state["noise"])
