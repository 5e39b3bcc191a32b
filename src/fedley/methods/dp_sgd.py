"""DP-SGD (Abadi et al., 2016) on every client: differential privacy for a person, with no trust in the server.

    take each person with probability q        g = (Σ g_p + N(0, z²C²·I)) / (q·n)

The client has n rows, which is taken to be public. q is 1 ÷ the batches of an epoch, and g_p is the mean of the
gradients of a person's rows, each clipped to C. Every round of every stage is counted, whether the client trains in it
or not, so nothing that is lost, late or resumed can go uncounted.

Departures: ε comes from privacy loss distributions, which are tighter than the paper's moments accountant. A person's
rows are clipped before their mean is taken, which bounds the mean as well and needs no gradient for each person.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from fedley.core.errors import Refused, some_of
from fedley.core.settings import TrainingSettings
from fedley.methods.shared.accounting import MOST_NOISE, Spans, check_noise, epsilon_of, noise_for, with_noise
from fedley.methods.shared.gradient_norms import ClippedSum
from fedley.parts.client import Client
from fedley.parts.local_mechanism import LocalMechanism, PrivateWork, Spending
from fedley.parts.server import Server
from fedley.parts.state import Message
from fedley.streams.groups import renumbered
from fedley.training.hardware import seed_globals
from fedley.training.network import Network

USUAL_EPSILON = 3.0
#: Unless the clip is given, it lets a round of SGD add noise of this deviation to a global weight, within these bounds.
_ROUND_NOISE, _LEAST_CLIP, _MOST_CLIP = 0.009, 1e-6, 1.0


class DPSGD(LocalMechanism):
    """Gives each person differential privacy, by clipping gradients and adding noise at every local step."""

    name = "dp-sgd"
    run_defaults: ClassVar[dict[str, Any]] = {"batch_size": 4096}

    clip: float | None = Field(
        None, ge=_LEAST_CLIP, le=1e6, description="The largest norm of a gradient; if unset, 1, or less on little data."
    )
    noise: float | None = Field(
        None, ge=0, le=MOST_NOISE, description="The noise's deviation, in units of clip, in place of epsilon."
    )
    epsilon: float | None = Field(
        None, ge=0.01, le=1000, description=f"The whole run's ε at each client; {USUAL_EPSILON:g} unless noise is set."
    )
    delta: float = Field(1e-5, ge=1e-12, lt=1, description="The guarantee's δ. Keep it well under 1 ÷ persons.")

    @model_validator(mode="after")
    def _check_noise(self) -> Self:
        check_noise(self.name, self.noise, self.epsilon)
        return self

    def check(self, server: Server) -> None:
        self._check_model(server.model)

    def spending(self, settings: TrainingSettings, sizes: Sequence[int]) -> Spending:
        batches = (math.ceil(size / settings.batch_size) for size in sizes)
        stages = tuple(
            (1 / each, settings.local_steps or settings.epochs * each) if each else (0, 0) for each in batches
        )
        planned = Spending(self.noise or 0.0, stages, settings.rounds)
        if self.noise is not None:
            return planned
        whole = _spans(planned, settings.rounds * len(stages))
        return replace(planned, noise=noise_for(self.epsilon or USUAL_EPSILON, whole, self.delta))

    def epsilon_after(self, spending: Spending, round: int) -> float:
        return epsilon_of(spending.noise, _spans(spending, round), self.delta) if spending.noise else math.inf

    def guarantee(self, server: Server) -> dict[str, Any]:
        plans = (
            self.spending(server.settings, sizes) for sizes in np.unique(server.stage_sizes, axis=0) if sizes.any()
        )
        weakest = max(plans, key=lambda plan: self.epsilon_after(plan, server.round))
        spans, holds = _spans(weakest, server.round), weakest.noise > 0
        return {
            "epsilon": self.epsilon_after(weakest, server.round) if holds else None,
            "delta": self.delta if holds else None,
            "unit": "person",
            "group_column": server.group_column,
            "noise": weakest.noise,
            "clip": self._clip(server),
            "sampling": max((sampling for sampling, _ in spans), default=0),
            "steps": sum(steps for _, steps in spans),
        }

    def send(self, server: Server) -> Message | None:
        return None if self.clip else {"clip": self._clip(server)}

    def _clip(self, server: Server) -> float:
        """It follows from the numbers of rows alone, and the guarantee holds for any."""
        if self.clip:
            return self.clip
        variance = 0.0
        for sizes, clients in zip(*np.unique(server.stage_sizes, axis=0, return_counts=True), strict=True):
            if sizes[server.stage]:
                plan = self.spending(server.settings, sizes)
                sampling, steps = plan.stages[server.stage]
                variance += clients * steps * (plan.noise / sampling / server.sizes.sum()) ** 2
        deviation = server.settings.lr * math.sqrt(variance / server.participation)
        return float(f"{max(_LEAST_CLIP, _ROUND_NOISE / max(deviation, _ROUND_NOISE / _MOST_CLIP)):.2g}")

    def noised_gradients(self, client: Client, work: PrivateWork) -> Iterator[Tensor]:
        model, persons, config = client.model, renumbered(work.samples.groups()), work.config
        self._check_model(model)  # A real site takes nothing on the server's word.
        (sampling, steps), rows_of = work.spending.stages[client.stage], np.bincount(persons)
        shares = (1 / rows_of[persons]).astype(np.float32)
        clip = self.clip or min(_MOST_CLIP, max(_LEAST_CLIP, float(client.inbox["clip"])))
        clipped = ClippedSum(model, work.samples.source.target, config.user_functions.loss, clip)
        # The user's own augmentation may mix the samples that it is given.
        size = 1 if config.user_functions.augment else min(model.largest_pass(work.samples), clipped.largest_batch)
        one_pass = replace(config, batch_size=size, epochs=1, local_steps=None, full_batches=False)
        model.module.train()
        for step in range(steps):
            secret, total = work.secret_rng("batch", step), torch.zeros_like(model.parameters)
            taken = np.flatnonzero((secret.random(len(rows_of)) < sampling)[persons])
            # Dropout and crops are drawn row after row. Were they known, one person would shift everyone else's.
            seed_globals(client.device, seed := int(secret.random(1)[0] * 2**53))
            if len(taken):
                # oneDNN compiles code for each new size of batch, so a few rows without weight round the size up.
                padded = np.resize(taken, len(taken) + -len(taken) % 2 ** max(0, len(taken).bit_length() - 5))
                weights = work.samples.source.on_device(shares[padded] * (np.arange(len(padded)) < len(taken)))
                for batch in one_pass.draw(work.samples[padded], np.random.default_rng(seed), False, once=True):
                    clipped.add(total, batch, weights[batch.positions])
            yield with_noise(total, work.spending.noise * clip, work.secret_rng, step).div_(sampling * len(persons))

    def _check_model(self, model: Network) -> None:
        model.module.train()
        mixes = any(layer.training or layer.running_mean is None for layer in model.batch_norms)
        model.module.eval()
        if mixes:
            raise Refused(
                "dp-sgd needs each sample's own gradient, and a batch norm mixes the samples of a batch. Use --norm "
                "group, or another model without batch norms."
            )
        if model.spec.moving:
            raise Refused(
                f"The model changes {some_of(sorted(model.spec.moving))} without gradients as it trains, and dp-sgd "
                "clips and noises only gradients. Use a model without such tensors."
            )


def _spans(spending: Spending, round: int) -> Spans:
    steps = Counter[float]()
    for stage, (sampling, in_a_round) in enumerate(spending.stages):
        steps[sampling] += in_a_round * min(spending.rounds, max(0, round - stage * spending.rounds))
    return tuple(sorted((+steps).items()))
