"""Ridge regression from summed statistics, as in Fed3R (Fanì et al., 2024) and, with random features, STSA.

    G = Σ_k Φ_kᵀΦ_k        H = Σ_k Φ_kᵀY_k        (G + λI)·W = H

Φ is the standardised inputs, or ReLU(inputs·R) for one fixed Gaussian R, with a constant 1 for the bias. Y is
one-hot. A sum ignores who holds a term and when it comes, so the final W is that of central training at any α and
ρ. The run's model is not used: give it frozen features as inputs.

Departures: class weights are not scaled to unit length, as Fed3R's are; no backbone is trained on the first task,
as STSA's is; and a client that was not heard in a stage sends its sums as the stage ends.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fedley.core.errors import Refused
from fedley.methods.shared.gram import gram_triangle, symmetric
from fedley.methods.shared.requirements import require_values
from fedley.methods.shared.unheard import total_of_unheard
from fedley.parts.client import Client
from fedley.parts.context import Context
from fedley.parts.part import Part
from fedley.parts.server import Server
from fedley.parts.state import Message
from fedley.training.network import Network

#: G then takes 0.5 GB.
MOST_FEATURES = 8192


def expand(inputs: Tensor, projection: Tensor | None) -> Tensor:
    """Φ, in float64 and on the CPU, since not every GPU has that."""
    features = inputs.flatten(1).cpu().double()
    if projection is not None:
        features = (features @ projection.cpu().double()).relu_()
    return pad(features, (0, 1), value=1)


def solve(gram: Tensor, sums: Tensor, ridge: float) -> Tensor:
    regularised = gram.clone()
    regularised.diagonal().add_(ridge)
    weights: Tensor = torch.linalg.solve(regularised, sums)
    return weights


class Analytic(Part):
    """Solves ridge regression from sums that each client sends once a task."""

    needs_one_class = made_of_sums = True
    server_only = ("gram", "sums", "heard")

    ridge: float = Field(1.0, ge=1e-6, description="λ, the ridge penalty.")
    features: int = Field(0, ge=0, le=MOST_FEATURES, description="Random ReLU features; 0 uses the inputs.")

    def assumptions(self) -> dict[str, str]:
        return {"extra_uploads": "In place of weights, each client sends a Gram matrix and class sums once a task."}

    def reveals(self) -> str:
        return "the sum of each class's inputs, which for a class of one sample is that sample"

    # On a client.

    def _statistics(self, client: Client) -> Message:
        projection, classes = self._projection(client), len(client.task_of_class)
        sums = torch.zeros((self.features or math.prod(client.input_shape)) + 1, classes, dtype=torch.float64)

        def rows() -> Iterator[Tensor]:
            for batch in client.samples.batches(min(1024, client.samples.source.chunk)):
                features = expand(batch.inputs, projection)
                sums.addmm_(features.T, one_hot(batch.labels.cpu(), classes).double())
                yield features

        return {"gram": gram_triangle(rows()), "sums": sums.numpy()}

    def _projection(self, side: Context) -> Tensor | None:
        if not self.features:
            return None
        inputs, draws = math.prod(side.input_shape), torch.Generator().manual_seed(side.seed())
        return torch.randn(inputs, self.features, generator=draws) / math.sqrt(inputs)

    # On the server.

    def check(self, server: Server) -> None:
        require_values(server, self.name, "fits a linear model to the inputs", "Give it features, or use replay")
        if not self.features and (inputs := math.prod(server.input_shape)) > MOST_FEATURES:
            raise Refused(
                f"analytic takes up to {MOST_FEATURES:,} features, but each sample has {inputs:,} values. Use a "
                "backbone, or set analytic.features, such as to 2000."
            )

    def begin_stage(self, server: Server) -> None:
        if "gram" not in server.state:
            width = (self.features or math.prod(server.input_shape)) + 1
            server.state["gram"] = np.zeros((width, width))
            server.state["sums"], server.state["weights"] = np.zeros((2, width, len(server.task_of_class)))
            if self.features:
                server.state["projection"] = self._projection(server)

    def round(self, server: Server) -> None:
        self._gather(server, server.cohort)

    def end_stage(self, server: Server) -> None:
        self._gather(server, np.flatnonzero(server.sizes).tolist())

    def _gather(self, server: Server, clients: list[int]) -> None:
        if totals := total_of_unheard(server, self._statistics, clients):
            state = server.state
            state["gram"] += symmetric(totals["gram"]).numpy()
            state["sums"] += totals["sums"]
            gram, sums = torch.from_numpy(state["gram"]), torch.from_numpy(state["sums"])
            state["weights"] = solve(gram, sums, self.ridge).numpy()

    def predictor(self, model: Network, state: Message, inputs: Tensor) -> Tensor:
        scores = expand(inputs, state.get("projection")) @ torch.from_numpy(state["weights"])
        return scores.float().to(inputs.device)
