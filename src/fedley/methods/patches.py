"""Ridge regression on features of patches, all of it learnt by sums over clients. It needs no pretrained model.

As the first stage begins, the clients' sums give the filters (data/backbones/patches.py), and small trial fits choose
the grid and whether to mirror. Each client then sends, once a task, the Gram matrix of its rows [features, one-hot
label, 1]. Given the filters, the weights are those of the pooled data at any α, ρ and number of clients.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fedley.core.data_settings import PATCHES_PIXELS
from fedley.core.errors import Refused, RunFailed
from fedley.core.sums import Sums, sum_of
from fedley.data.backbones import patches
from fedley.data.backbones.patches import Bank, arranged, batches, sampled
from fedley.methods.shared.gram import fit_ridge, gram_triangle
from fedley.methods.shared.unheard import total_of_unheard
from fedley.parts.client import Client
from fedley.parts.from_sums import FitFromSums
from fedley.parts.server import Server
from fedley.parts.state import CPU, Message
from fedley.training.network import Network
from fedley.training.products import SMALLEST, fast_products
from fedley.training.samples import Indices

#: A client's upload then takes 162 MB.
USUAL_FEATURES = 9000
TRIAL_FEATURES, GRIDS = 1152, (3, 4, 6)
#: Features are rounded to 1/16 of a standard deviation, so that float32 adds some 60,000 products without rounding.
_STEPS, _LIMIT = 16, 8
#: Fitted one-hot labels are near 0 and 1. Times this, their softmax is roughly a probability.
_SHARPNESS = 10
_NOT_OF_THE_BANK = ("gram", "heard", "weights")


def features_of(pictures: Tensor, bank: Bank, rounded: bool = True) -> Tensor:
    """Once the bank has their means and standard deviations, the features are standardised and rounded."""
    with fast_products(CPU, SMALLEST):
        found = patches.patch_features(pictures, bank)
    if "feature_mean" in bank:
        found.sub_(torch.tensor(bank["feature_mean"])).div_(torch.tensor(bank["feature_std"]))
        found.clamp_(-_LIMIT, _LIMIT)
        if rounded:
            found.mul_(_STEPS).round_().div_(_STEPS)
    return found


def _keys(client: Client) -> Indices:
    return patches.keys_of(client.samples.source.raw[row] for row in client.samples.rows)


class Patches(FitFromSums):
    """Learns filters for pictures, and a linear model on their features, from sums alone."""

    needs_one_class = True
    server_only = ("gram", "heard")

    features: int | None = Field(
        None, ge=2, le=16384, description=f"The most features; if unset, 2 a training sample, up to {USUAL_FEATURES:,}."
    )
    patch: int = Field(patches.PATCH, ge=1, le=32, description="A patch's side, in pixels.")
    pixels: int = Field(PATCHES_PIXELS, ge=1, le=256, description="Pictures with a longer side are shrunk to this.")
    grid: int | None = Field(None, ge=1, le=16, description="Cells along each side; chosen from 3, 4 and 6 if unset.")
    mirror: bool | None = Field(None, description="Whether to average with the mirror image; chosen if unset.")
    ridge: float | None = Field(None, ge=1e-3, le=1e6, description="The penalty for each feature; chosen if unset.")

    def assumptions(self) -> dict[str, str]:
        return {
            "extra_uploads": "In place of weights, each client sends sums of patches and of features as the run "
            "begins, and a Gram matrix of its features and labels once a task."
        }

    def reveals(self) -> str:
        return "sums of patches, and a Gram matrix, which shows the features of a client with few samples"

    # On a client.

    def _patch_sums(self, client: Client) -> Message:
        samples = client.samples
        with fast_products(CPU, SMALLEST):
            return patches.patch_sums(client.inbox, _keys(client), lambda places: samples[places].inputs())

    def _moments(self, client: Client) -> Message:
        found = self._features(client, sampled(_keys(client), client.inbox))
        return sum_of(patches.moments(features) for features, _ in found)

    def _trial(self, client: Client) -> Message:
        return self._gram(client, sampled(_keys(client), client.inbox))

    def _statistics(self, client: Client) -> Message:
        return self._gram(client, np.arange(client.size))

    def _gram(self, client: Client, places: Indices) -> Message:
        classes = len(client.task_of_class)
        rows = (
            pad(torch.cat([features, one_hot(labels, classes)], 1), (0, 1), value=1)
            for features, labels in self._features(client, places)
        )
        return {"gram": gram_triangle(rows)}

    def _features(self, client: Client, places: Indices) -> Iterator[tuple[Tensor, Tensor]]:
        for samples in (client.samples[batch] for batch in batches(places, 1024)):
            pieces = batches(np.arange(len(samples)), min(128, samples.source.chunk))
            features = torch.cat([features_of(samples[piece].inputs(), client.inbox) for piece in pieces])
            yield features, torch.tensor(samples.labels, dtype=torch.int64)

    # On the server.

    def check(self, server: Server) -> None:
        if server.takes != "values" or len(server.input_shape) != 3:
            raise Refused(
                "patches learns from pictures, and these inputs are not pictures. Leave any --backbone out, or for "
                "features and tables use analytic."
            )

    def begin_stage(self, server: Server) -> None:
        if "filters" not in server.state:
            server.state.update(self._learn(server))

    def _learn(self, server: Server) -> Bank:
        def total(hook: Callable[[Client], Message], bank: Bank) -> Sums:
            if not (sums := server.total(hook, offer=bank).sums):
                raise RunFailed("No client sent the sums that patches learns its filters from. Run again to go on.")
            return sums

        grids, classes = (self.grid,) if self.grid else GRIDS, len(server.task_of_class)
        width = self.features or min(USUAL_FEATURES, 2 * int(server.sizes.sum()) * server.stages)
        form = server.input_shape, patches.filters_for(width, grids[0]), self.pixels, self.patch, server.seed()
        bank = patches.learn_filters(lambda bank: total(self._patch_sums, bank), *form)

        @cache
        def error(grid: int, mirror: bool) -> float:
            trial = arranged(bank, min(width, TRIAL_FEATURES), grid, mirror)
            return fit_ridge(total(self._trial, trial)["gram"], classes).error

        grid = self.grid or min(grids, key=lambda grid: error(grid, bool(self.mirror)))
        mirror = error(grid, True) < error(grid, False) if self.mirror is None else self.mirror
        bank = arranged(bank, width, grid, mirror)
        mean, std = patches.mean_and_std(total(self._moments, bank))
        for name, value in {"features": len(mean), "grid": grid, "mirror": mirror}.items():
            server.note(name, value)
        # A feature that hardly varies so far may vary in a later task.
        return bank | {"feature_mean": mean, "feature_std": std.clip(min=0.02)}

    def round(self, server: Server) -> None:
        self._gather(server, server.cohort)

    def end_stage(self, server: Server) -> None:
        self._gather(server, np.flatnonzero(server.sizes).tolist())
        if "gram" not in server.state:
            raise RunFailed("No client sent the Gram matrix that patches is fitted to. Run again to go on.")
        fit = fit_ridge(server.state["gram"], len(server.task_of_class), self.ridge)
        server.state["weights"] = fit.weights.numpy()
        server.note("ridge", fit.ridge)

    def _gather(self, server: Server, clients: Iterable[int]) -> None:
        state = server.state
        bank: dict[str, Any] = {key: state[key] for key in state if key not in _NOT_OF_THE_BANK}
        if (sums := total_of_unheard(server, self._statistics, clients, bank)) and "gram" in state:
            state["gram"] += sums["gram"]
        else:
            state.update(sums)

    def predictor(self, model: Network, state: Message, inputs: Tensor) -> Tensor:
        weights = torch.from_numpy(state["weights"])
        # Only sums need rounding, and another runtime would round a few features the other way.
        features = features_of(inputs, state, rounded=False)
        return (_SHARPNESS * torch.addmm(weights[-1], features, weights[:-1])).to(inputs.device)
