"""Oort (Lai et al., 2021): asks the clients that have much to teach and are quick, and keeps trying new ones.

    U_k = n·√(mean of squared sample losses)        n is the real samples that a round trains on
    score = (Û_k + √(0.1·ln R / L_k)) · min(1, T/t_k)²

R is the round, L_k the last one in which k was asked, t_k its duration, and Û is U scaled to [0, 1]. T is a
percentile of the durations, which the pacer raises when the utility stalls. The constants are the authors' code's.

Departures: the losses are those of the downloaded model, where the authors gather them during training, and so they
take no simulated time. The server is told each client's size and speed, and whose link is up. No spare clients are
asked. A client that was asked and never heard gets the mean utility. Everything restarts at each stage, since the
clients' data has changed.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from fedley.methods.power_of_choice import draw_by_weight
from fedley.parts.client import Client
from fedley.parts.context import Context
from fedley.parts.part import Part
from fedley.parts.server import Reply, Server
from fedley.parts.state import Message, State
from fedley.training.samples import Indices

Floats = NDArray[np.float64]

FIRST_EXPLORATION, EXPLORATION_DECAY, LEAST_EXPLORATION = 0.9, 0.95, 0.2
#: Tried clients are drawn from those with this share of the best score that misses the cut.
CUT_OFF = 0.7
#: Untried clients are drawn from this many of the best for each place.
WINDOW = 5
CAP_QUANTILE = 0.98
PACER_ROUNDS, PACER_POINTS = 20, 5


class Oort(Part):
    """Asks quick clients with high losses, and explores the rest."""

    needs_sample_losses = True

    penalty_exponent: float = Field(2.0, ge=0, description="How hard a slow client's score is cut; 0 ignores speed.")
    percentile: float = Field(10.0, gt=0, le=100, description="The percentile of durations at first preferred.")

    def assumptions(self) -> dict[str, str]:
        return {"extra_uploads": "Clients send a summary of their losses, and the server knows their sizes and speeds."}

    def begin_stage(self, server: Server) -> None:
        clients = len(server.sizes)
        server.state.update(
            utility=np.full(clients, np.nan),
            last_asked=np.zeros(clients, np.int64),
            duration=server.durations,
            exploited=np.zeros(0, np.int64),
            gains=np.zeros(0),
            percentile=self.percentile,
        )

    def select(self, server: Server) -> list[int]:
        state, rng, wanted = server.state, server.rng(), len(server.cohort)
        round = self._pace(state)
        durations, last = state["duration"], state["last_asked"]
        preferred = float(_quantile(durations[server.sizes > 0], state["percentile"] / 100))
        speed = speed_factors(durations, preferred, self.penalty_exponent)
        available = np.array(server.available, np.int64)
        tried, untried = available[last[available] > 0], available[last[available] == 0]

        places = max(math.floor(wanted * (1 - exploration(round)) + 1e-9), wanted - len(untried))
        scores = score(scaled(state["utility"][tried]), round, last[tried], speed[tried])
        close = scores >= (CUT_OFF * np.sort(scores)[-places - 1] if places < len(tried) else 0)
        state["exploited"] = exploited = draw_by_weight(rng, tried[close], scores[close], places)

        places, promise = wanted - len(exploited), _counted(server, server.sizes[untried]) * speed[untried]
        shuffled = rng.permutation(len(untried))
        best = shuffled[np.argsort(-promise[shuffled], kind="stable")[: WINDOW * places]]
        chosen = [*exploited.tolist(), *draw_by_weight(rng, untried[best], promise[best], places).tolist()]
        last[chosen] = round
        server.note("percentile", state["percentile"])
        return chosen

    def report(self, client: Client) -> Message:
        samples, count = client.samples, int(_counted(client, np.array(client.size)))
        if count < len(samples):
            samples = samples[client.rng().permutation(len(samples))[:count]]
        losses = torch.vmap(client.loss_of)(client.received.logits(samples)[:, None], samples.targets()[:, None])
        return {"utility": count * losses.square().mean().sqrt()}

    def receive(self, server: Server, reply: Reply) -> None:
        server.state["utility"][reply.client] = float(reply.message["utility"])
        server.state["duration"][reply.client] = reply.duration

    def _pace(self, state: State) -> int:
        """Records what the last round's tried clients gave, and returns the round within the stage."""
        utilities = state["utility"][state["exploited"]]
        heard = utilities[~np.isnan(utilities)]
        state["gains"] = np.append(state["gains"], heard.mean() if len(heard) else 0.0)
        state["percentile"] = paced(state["percentile"], state["gains"])
        return len(state["gains"])


def exploration(round: int) -> float:
    return max(LEAST_EXPLORATION, FIRST_EXPLORATION * EXPLORATION_DECAY**round)


def speed_factors(durations: Floats, preferred: float, exponent: float) -> Floats:
    return np.divide(preferred, durations, out=np.ones(len(durations)), where=durations > preferred) ** exponent


def scaled(utilities: Floats) -> Floats:
    """The utilities on a scale from 0 to 1, capped against outliers. NaN stands for the mean."""
    if not len(heard := utilities[~np.isnan(utilities)]):
        return np.zeros(len(utilities))
    capped = np.minimum(np.nan_to_num(utilities, nan=heard.mean()), _quantile(heard, CAP_QUANTILE))
    return np.asarray((capped - heard.min()) / (np.ptp(heard) or 1))


def score(utilities: Floats, round: int, last_asked: Indices, speed: Floats) -> Floats:
    return np.asarray((utilities + np.sqrt(0.1 * math.log(round) / last_asked)) * speed)


def paced(percentile: float, gains: Floats) -> float:
    """Admits slower clients when the utility has stalled, and fewer when it has leapt."""
    if len(gains) < 2 * PACER_ROUNDS or len(gains) % PACER_ROUNDS:
        return percentile
    before, since = gains[-2 * PACER_ROUNDS :].reshape(2, -1).sum(1)
    if abs(since - before) <= 0.1 * before:
        return min(100, percentile + PACER_POINTS)
    return max(min(percentile, PACER_POINTS), percentile - PACER_POINTS) if since >= 6 * before else percentile


def _quantile(values: Floats, share: float) -> np.float64:
    return np.quantile(values, share, method="higher")


def _counted(context: Context, sizes: Indices) -> Indices:
    return np.minimum(sizes, context.local_steps * context.batch_size) if context.local_steps else sizes
