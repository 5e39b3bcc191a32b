"""Maximum likelihood by Newton steps on summed gradients and Hessians, as in GLORE (Wu et al., 2012).

    minimise  Σ_k −log L_k(β) + n·λ/2·‖β‖²

The penalty is on standardised terms, and spares the intercept. Each site is a stratum of a Cox model, so no risk set
spans two sites. The result is left in the weights of the model `linear`.
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor
from torch.nn.functional import pad

from fedley.core.errors import Refused, RunFailed
from fedley.core.sums import add_to
from fedley.methods.glm import likelihoods
from fedley.methods.glm.fit import Fit
from fedley.methods.glm.terms import check_references, scaling
from fedley.methods.shared.requirements import classifier
from fedley.parts.client import Client
from fedley.parts.context import Context
from fedley.parts.from_sums import FitFromSums
from fedley.parts.server import Server
from fedley.parts.state import Message
from fedley.records.coefficients import Coefficients
from fedley.targets.regression import Regression

LIKELIHOODS = {"regression": likelihoods.linear, "multiclass": likelihoods.logistic, "survival": likelihoods.cox}
#: A Hessian then takes 50 MB.
MOST_WEIGHTS = 2500
#: With fewer multiplications in a step, handing it to workers would take longer than it does.
_QUICK = 1e9
#: So many rows stay in the processor's cache.
_ROWS_AT_ONCE = 4096


class _Lost(Exception):
    """A client stopped answering, so its sums are no longer those of the steps before."""


class GLM(FitFromSums):
    """Fits a linear, logistic or Cox model exactly, with the intervals of its coefficients."""

    ridge: float = Field(0.0, ge=0, le=1e6, description="λ, the penalty a row on the standardised coefficients.")
    reference: str = Field("", description="Categories to compare with in place of the first, as ward=red;sex=M.")

    @field_validator("reference")
    @classmethod
    def _check_pairs(cls, reference: str) -> str:
        if reference and not all("=" in pair for pair in reference.split(";")):
            raise ValueError("it should be COLUMN=CATEGORY, or several such joined by ;")
        return reference

    @property
    def _references(self) -> dict[str, str]:
        pairs = (pair.partition("=") for pair in self.reference.split(";") if pair)
        return {column.strip(): level.strip() for column, _, level in pairs}

    def assumptions(self) -> dict[str, str]:
        return {"extra_uploads": "In place of weights, each client sends a gradient and a Hessian for each step."}

    def reveals(self) -> str:
        return "sums of its rows' inputs and of their products, which show any row that is alone in a category"

    # On a client.

    def _sums(self, client: Client) -> Message:
        """The loss and its derivatives. If asked, also the products of each person's gradient with itself."""
        weights, samples, target = torch.from_numpy(client.inbox["weights"]), client.samples, client.info.target
        mean, std = torch.from_numpy(scaling(client.info.preprocessor))
        people, person = np.unique(samples.groups(), return_inverse=True)
        by_person = weights.new_zeros(len(people), weights.numel()) if "by_person" in client.inbox else None
        step, sums = len(samples) if target.compares_samples else _ROWS_AT_ONCE, dict[str, Any]()
        for rows in (slice(start, start + step) for start in range(0, len(samples), step)):
            raw, labels = map(torch.from_numpy, samples[rows].unscaled())
            inputs = pad(raw.flatten(1).double().sub_(mean).div_(std), (1, 0), value=1)
            if isinstance(target, Regression):
                labels = (labels - labels.new_tensor(target.mean)) / labels.new_tensor(target.std)
            loss, gradients, hessian = LIKELIHOODS[target.name](inputs, labels, weights)
            own = {"inputs": inputs.sum(0), "loss": loss, "gradient": gradients.sum(0), "hessian": hessian}
            add_to(sums, {name: value.numpy() for name, value in own.items()})
            if by_person is not None:
                by_person.index_add_(0, torch.from_numpy(person[rows]), gradients)
        client.spend(len(samples) * weights.numel() / 3)
        return sums | {"people": len(people)} | ({} if by_person is None else {"products": by_person.T @ by_person})

    # On the server.

    def check(self, server: Server) -> None:
        target, count = server.info.target, math.prod(_shape(server))
        if target.name not in LIKELIHOODS or (len(target.outputs) > 1 and not target.has_classes):
            raise Refused(
                "glm predicts one class, one number or one survival time, but the target is "
                f"{target.name} with {len(target.outputs):,} outputs. Give one column as --label."
            )
        if server.stages > 1 or server.task_of_class.any():
            raise Refused("glm reads all rows in every step, so it takes no stream. Set tasks = 1, or use analytic.")
        if target.compares_samples and not server.sites and len(server.sizes) > 1:
            raise Refused(
                "glm's Cox model has a stratum for each client, and simulated clients are dealt by their events, which "
                "would bias it. Give real sites with --client-column or --sites, or give --clients 1."
            )
        if count > MOST_WEIGHTS:
            raise Refused(
                f"glm fits up to {MOST_WEIGHTS:,} coefficients, but this model has {count:,}. Name columns with many "
                "categories in --ignore-columns, or use fedavg with --model linear."
            )
        check_references(server.info.preprocessor, self._references)

    def round(self, server: Server) -> None:
        clients, shape = list(server.cohort), _shape(server)
        quick = server.sizes.sum() * float(math.prod(shape)) ** 2 < _QUICK

        def ask(weights: Tensor, by_person: bool = False) -> Message:
            offer = {"weights": weights.view(shape).numpy()} | ({"by_person": True} if by_person else {})
            total = server.total(self._sums, clients, offer, quick)
            if total.clients != clients:
                clients[:] = total.clients
                raise _Lost
            return total.sums

        while clients:
            with suppress(_Lost):
                fit = Fit(server.info, shape, self.ridge, self._references, ask)
                break
        else:
            raise RunFailed("Too few clients answered for glm. Resume once the sites are back, or lower dropout.")
        server.state["coefficients"] = fit.table(int(server.sizes.sum())).model_dump_json()
        layer = classifier(server.model, self.name)
        weights = pad(fit.weights.view(shape), (0, 0, layer.out_features - shape[0], 0)).float()
        layer.bias.detach().copy_(weights[:, 0])
        layer.weight.detach().copy_(weights[:, 1:])

    def coefficients(self, state: Message) -> Coefficients:
        return Coefficients.model_validate_json(state["coefficients"])


def _shape(side: Context) -> tuple[int, int]:
    """The outputs that have weights, and the inputs with a constant."""
    target = side.info.target
    return len(target.outputs) - target.has_classes, math.prod(side.input_shape) + 1
