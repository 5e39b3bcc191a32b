"""A moving average of the global model, which is scored and saved in its place. Clients never see it.

    e ← γ·e + (1 − γ)·x        starting at a stage's first aggregate

Float buffers are averaged alike. The average spans about 1/(1 − γ) rounds, and so lags in a short run unless
`window` holds that span to a share of the stage's rounds so far.
"""

from pydantic import Field

from fedley.parts.part import Part
from fedley.parts.server import Server


class EMA(Part):
    """Scores and saves a moving average of the global model."""

    decay: float = Field(0.9, ge=0, lt=1, description="γ, the share that a round keeps; 0 is FedAvg.")
    window: float = Field(0.0, ge=0, le=1, description="The largest share of past rounds to span; 0 is no limit.")

    def begin_stage(self, server: Server) -> None:
        # The last stage's models do not know the new classes.
        server.state.clear()

    def end_round(self, server: Server) -> None:
        state = server.state
        # With its own average out of the way, the scored model is the one that the other parts would score.
        average = state.pop("average", None)
        with server.scored():
            latest = server.model.snapshot()
        state["rounds"] = state.get("rounds", 0) + 1
        share = max(1 - self.decay, min(1, 1 / (self.window * state["rounds"])) if self.window else 0)
        state["average"] = latest if average is None else average.lerp_(latest, share)

    def scored_model(self, server: Server) -> None:
        if "average" in server.state:
            server.model.restore(server.state["average"])
