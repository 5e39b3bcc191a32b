"""Who is asked, who answers, and what that costs. All traffic is counted here."""

import math
from dataclasses import dataclass

import numpy as np

from fedley.core.randomness import keyed_rng
from fedley.engine.jobs import Outcome
from fedley.training.samples import Indices


@dataclass(frozen=True)
class Attendance:
    """Drawn from the seed and the round alone, so every method meets the same cohorts and the same dropouts."""

    seed: int
    participation: float
    dropout: float

    def cohort(self, round: int, sizes: Indices) -> list[int]:
        candidates = np.flatnonzero(sizes)
        # The tiny term keeps 0.35 × 10, which is just under 3.5, from rounding down.
        asked = max(1, math.floor(self.participation * len(candidates) + 0.5 + 1e-9))
        return sorted(keyed_rng(self.seed, round, "cohort").permutation(candidates)[:asked].tolist())

    def answering(self, round: int, clients: list[int]) -> list[int]:
        if not (self.dropout and clients):
            return clients
        luck = keyed_rng(self.seed, round, "dropout").random(max(clients) + 1)
        return [client for client in clients if luck[client] >= self.dropout]


@dataclass
class Totals:
    bytes_up: int = 0
    bytes_down: int = 0
    synthetic_samples: int = 0
    samples_trained: int = 0

    def count(self, outcome: Outcome, model_down: int, model_up: int) -> None:
        self.bytes_down += outcome.bytes_down + model_down
        self.bytes_up += outcome.bytes_up + model_up
        self.samples_trained += outcome.samples_trained
        # A rejected client keeps nothing, and generates again when it is next asked.
        self.synthetic_samples += outcome.synthetic_samples if outcome.weight else 0

    def count_unanswered(self, clients: int, model_bytes: int) -> None:
        self.bytes_down += clients * model_bytes
