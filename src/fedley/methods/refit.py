"""The last layer, fitted again to all clients' features as a stage ends. It is scored and saved, and never trained on.

From the summed counts n_c, class sums and Gram matrix of the features φ, the server has their mean μ and mean variance
v, the class means μ_c, and the covariance Σ within classes. Linear discriminant analysis then gives

    w_c = (Σ + s·v·I)⁻¹·(μ_c − μ)        b_c = ln n_c − w_cᵀ(μ_c + μ)/2

Each of `passes` further exchanges sums the clients' cross-entropies and gradients, for L-BFGS in the coordinates that
whiten Σ. A client leaves a class of which it has fewer than `FEWEST` samples out of every sum. Sums ignore who holds a
sample, so the head is that of the other samples, pooled, under any skew.

Where there are tasks, the samples that other parts remember take part, and ln n_c is in the end replaced by the log of
all samples that the class has had. Of a stage that was passed over, only the remembered samples are known and counted.
If no client sends some class, the trained head stays.
"""

import contextlib
import logging
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot, pad

from fedley.core.errors import Refused
from fedley.core.sums import FEWEST
from fedley.methods.analytic import MOST_FEATURES
from fedley.methods.shared.gram import gram_triangle, symmetric
from fedley.methods.shared.requirements import classifier
from fedley.parts.client import Client
from fedley.parts.part import Part
from fedley.parts.server import Server, Total
from fedley.parts.state import Message, State, Values
from fedley.training.samples import Indices

log = logging.getLogger(__name__)


def discriminant(gram: Tensor, sums: Tensor, counts: Tensor, shrinkage: float) -> tuple[Tensor, Tensor]:
    """The head, as (features + 1) × class, and the matrix that makes one from a head on whitened features."""
    centre, identity = sums.sum(1) / counts.sum(), torch.eye(len(gram), dtype=gram.dtype)
    means, covariance = sums / counts - centre[:, None], gram / counts.sum() - centre.outer(centre)
    within = covariance - means * counts / counts.sum() @ means.T
    within += (shrinkage * covariance.diagonal().mean() + 1e-9) * identity
    whiten = torch.linalg.solve_triangular(torch.linalg.cholesky(within).T, identity, upper=True)
    basis = torch.block_diag(whiten, identity[:1, :1])
    basis[-1, :-1] = -centre @ whiten
    means = whiten.T @ means
    return basis @ torch.cat([means, (counts.log() - means.square().sum(0) / 2)[None]]), basis


def summable(rows: Indices, labels: Indices, state: State | Values) -> Indices:
    """The places of the rows that may go into their classes' sums. `state` keeps a record of the earlier sums.

    Rows that have been in exactly the same sums form a cell, which no adding or subtracting of those sums can split.
    Rows are left out until every cell has at least `FEWEST`.
    """
    cell_of = dict(zip(*(np.asarray(state.get(key, [])).tolist() for key in ("summed", "cells")), strict=True))
    sizes = np.bincount(np.array([*cell_of.values()], np.int64))
    # Rows that are in no sum yet are grouped by class, under negative numbers.
    cells = np.array([cell_of.get(row, -1 - label) for row, label in zip(rows.tolist(), labels.tolist(), strict=True)])
    allowed = np.zeros(len(rows), bool)
    for new_cell, cell in enumerate(np.unique(cells).tolist(), len(sizes)):
        places = np.flatnonzero(cells == cell)
        if cell >= 0 and len(places) < sizes[cell]:
            places = places[: max(0, sizes[cell] - FEWEST)]
        if len(places) >= FEWEST:
            allowed[places] = True
            cell_of |= dict.fromkeys(rows[places].tolist(), new_cell)
    state["summed"], state["cells"] = np.array([*cell_of], np.int64), np.array([*cell_of.values()], np.int64)
    return np.flatnonzero(allowed)


class Refit(Part):
    """Fits the last layer again to sums over all clients' features."""

    needs_one_class = needs_whole_model = made_of_sums = True

    shrinkage: float = Field(0.003, gt=0, description="s, the added share of the mean variance.")
    passes: int = Field(10, ge=0, description="Exchanges of the head's gradient; 0 keeps the closed form.")
    samples_per_feature: float = Field(
        0, ge=0, description="A stage with fewer samples for each feature keeps the trained layer."
    )

    def assumptions(self) -> dict[str, str]:
        gradients = f", and then {self.passes} gradients of the last layer" * bool(self.passes)
        enough = f" with at least {self.samples_per_feature:g} samples a feature" * bool(self.samples_per_feature)
        return {
            "extra_uploads": f"As a stage{enough} ends, every client sends the Gram matrix of its features and the "
            f"count and sum of each class{gradients}. These show its label mix. A class of which it has fewer than "
            f"{FEWEST} samples is left out of them all."
        }

    def conflict_with(self, other: Part) -> str | None:
        return f"{other.name} does not predict by the last layer" if other.holds("predictor") else None

    # On a client.

    def _statistics(self, client: Client) -> Message:
        older = client.remembered
        samples = client.samples + older[~np.isin(older.rows, client.samples.rows)]
        # With one stage there is no later sum, and so no record to keep.
        samples = samples[summable(samples.rows, samples.labels, client.state if client.stages > 1 else {})]
        width, places = classifier(client.model, self.name).in_features, np.searchsorted(client.reached, samples.labels)
        found = client.model.features(samples).cpu() if len(samples) else torch.zeros(0, width)
        if self.passes:
            client.state.update(features=found.numpy(), places=places)
        features, members = found.double(), one_hot(torch.from_numpy(places), len(client.reached)).double()
        return {
            "gram": gram_triangle([features]),
            "sums": (features.T @ members).numpy(),
            "counts": members.sum(0).numpy(),
            "new": np.where((new := client.samples.counts()) >= FEWEST, new, 0),
        }

    def _gradient(self, client: Client) -> Message:
        features = pad(torch.from_numpy(client.state["features"]).double(), (0, 1), value=1)
        head = torch.from_numpy(client.inbox["head"]).requires_grad_()
        loss = cross_entropy(features @ head, torch.from_numpy(client.state["places"]), reduction="sum")
        return {"loss": loss.item(), "gradient": torch.autograd.grad(loss, head)[0].numpy()}

    def _forget(self, client: Client) -> Message:
        del client.state["features"], client.state["places"]
        return {}

    # On the server.

    def check(self, server: Server) -> None:
        layer = classifier(server.model, self.name)
        if layer.bias is None or not (layer.weight.requires_grad and layer.bias.requires_grad):
            raise Refused("refit replaces the last layer's weights and bias, so that layer must have and train both.")
        if layer.in_features > MOST_FEATURES:
            raise Refused(
                f"refit takes up to {MOST_FEATURES:,} features, but the last layer has {layer.in_features:,}. Put a "
                "narrower layer before it."
            )

    def end_stage(self, server: Server) -> None:
        state = server.state
        holders = state["holders"] = state.get("holders", False) | (server.sizes > 0)
        if server.sizes.sum() < self.samples_per_feature * classifier(server.model, self.name).in_features:
            return
        with server.scored():
            total = server.total(self._statistics, np.flatnonzero(holders), lossy=True)
        totals, heard = _tensors(total), total.clients
        if heard:
            state["met"] = state.get("met", 0) + totals["new"].numpy()
        if heard and totals["counts"].all():
            head = self._fit(server, totals, heard)
            # A stage that was passed over, or lost clients, was not counted in full.
            head[-1] += (torch.from_numpy(state["met"][server.reached]) / totals["counts"]).clamp(min=1).log()
            state.update(head=head.float(), round=server.round)
        elif server.stage == server.stages - 1:
            log.warning(
                "refit left the last layer as it was trained, since some class has no client that answered with at "
                "least %d samples of it.%s",
                FEWEST,
                " Add replay, so that clients keep samples of earlier tasks." * (server.stages > 1),
            )
        if heard and self.passes:
            server.total(self._forget, heard, quick=True)

    def _fit(self, server: Server, totals: dict[str, Tensor], heard: list[int]) -> Tensor:
        gram, count = symmetric(totals["gram"].numpy()), totals["counts"].sum()
        start, basis = discriminant(gram, totals["sums"], totals["counts"], self.shrinkage)
        change = torch.zeros_like(start)
        tried: dict[Tensor, float] = {}

        def loss() -> Any:
            head = start + basis @ change
            if len(tried) == self.passes:
                raise StopIteration
            sums = _tensors(total := server.total(self._gradient, heard, {"head": head.numpy()}))
            # A real site may fall silent, and losses over different samples cannot be compared.
            if len(total.clients) < len(heard):
                raise StopIteration
            tried[head], change.grad = float(sums["loss"]), basis.T @ sums["gradient"] / count
            return sums["loss"] / count

        # Its line search may go over its own limit on evaluations.
        with contextlib.suppress(StopIteration):
            torch.optim.LBFGS([change], max_iter=self.passes + 1, line_search_fn="strong_wolfe").step(loss)
        return min(tried, key=tried.__getitem__, default=start)

    def scored_model(self, server: Server) -> None:
        if server.state.get("round") == server.round:
            layer, head, classes = classifier(server.model, self.name), server.state["head"], server.reached.tolist()
            layer.weight.data[classes], layer.bias.data[classes] = head[:-1].T, head[-1]


def _tensors(total: Total) -> dict[str, Tensor]:
    return {key: torch.from_numpy(np.asarray(value)) for key, value in total.sums.items()}
