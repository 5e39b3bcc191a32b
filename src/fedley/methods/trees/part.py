"""Gradient boosting (Friedman, 2001) with the Newton steps of XGBoost (Chen and Guestrin, 2016), from sums.

    gain = G_L² / (H_L + λ) + G_R² / (H_R + λ) − G² / (H + λ)        leaf = −rate · G / (H + λ)

G and H are a node's sums of the loss's gradients and Hessians. Clients send them for each bin of each feature, a level
at a time. Each term is first rounded to a multiple of 2⁻²⁰, so the sums are exact, and the trees are the same bit for
bit whoever holds which rows. The run's model is not used.

Departures: a split must gain `min_gain` times Σg² / Σh, which is what a split at random gains, so that the setting
has no units and the trees stop growing on noise. Categories are sorted and cut, as in LightGBM. A gap comes filled
with the median, and a split may send that value's bin to either side. Each stage grows new trees.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from scipy.special import expit, logit, softmax
from torch import Tensor
from torch.nn.functional import pad

from fedley.core.errors import Refused, RunFailed
from fedley.data.histograms import Floats
from fedley.methods.shared.requirements import require_values
from fedley.methods.trees.bins import PASSES, Bins, columns_of, finer_cells, first_cells, gap_keys, keys_of, merged
from fedley.methods.trees.forest import Forest, descend
from fedley.methods.trees.growing import SCALE, VALUES_AT_ONCE, Growth, Histograms, Search, rounded
from fedley.parts.client import Client
from fedley.parts.context import Context
from fedley.parts.from_sums import FitFromSums
from fedley.parts.server import Server
from fedley.parts.state import Message
from fedley.training.network import Network
from fedley.training.samples import Indices, SampleSource

Made = TypeVar("Made")

MOST_FEATURES, MOST_BYTES = 8192, 256 << 20
#: In logits. Where a class is rare, a Newton step overshoots by far.
_LARGEST_STEP = 2.0
_DERIVED: WeakKeyDictionary[SampleSource, dict[tuple[int, str], tuple[object, Any]]] = WeakKeyDictionary()


def _derived(client: Client, make: Callable[[Client], Made], source: str) -> Made:
    """The result of `make`, which follows from the client's samples and `state[source]`. A process may reuse it.

    It is not part of the state, since a checkpoint should hold no copy of the samples.
    """
    kept, key = _DERIVED.setdefault(client.samples.source, {}), (client.id, source)
    version = client.stage, client.state[source].tobytes()
    if key not in kept or kept[key][0] != version:
        kept[key] = version, make(client)
    made: Made = kept[key][1]
    return made


def _read(kind: Callable[..., Made], message: Message) -> Made:
    return kind(*(message[field] for field in kind._fields))  # type: ignore[attr-defined]


def _codes(client: Client) -> NDArray[Any]:
    bins = _read(Bins, client.state)
    kind = np.min_scalar_type(bins.starts[-1])
    return np.concatenate([bins.codes(batch.inputs).numpy().astype(kind) for batch in client.samples.batches()])


def _is_softmax(side: Context) -> bool:
    return side.target == "multiclass" and len(side.info.classes) != 2


def _labels(client: Client) -> Floats:
    """Output × sample, with NaN for a missing label. Two classes share one output."""
    if client.target != "multiclass":
        return np.array(client.samples.targets().cpu().numpy().T, np.float64, order="C")
    classes = np.arange(len(client.info.classes)) if _is_softmax(client) else np.array([1])
    return np.asarray(client.samples.labels == classes[:, None], np.float64)


def _terms(client: Client) -> Histograms:
    """Each gradient plus i times its Hessian, as output × sample."""
    labels, margins = _labels(client), client.state["margins"]
    terms = np.empty(labels.shape, complex)
    if client.target == "regression":
        terms.real, terms.imag = rounded(margins - labels), 1
    else:
        chances = softmax(margins, axis=0) if _is_softmax(client) else expit(margins)
        terms.real, terms.imag = rounded(chances - labels), rounded(chances * (1 - chances))
    terms[np.isnan(labels)] = 0
    return terms


def _histograms(codes: NDArray[Any], terms: Histograms, places: Indices, count: int, width: int) -> Floats:
    """`places` has, as output × sample, which of the `count` histograms each term goes into, or −1 for none."""
    (rows, features), chosen = codes.shape, (places.ravel() >= 0).nonzero()[0]
    sums = np.zeros(count * width, complex)
    for start in range(0, len(chosen), size := VALUES_AT_ONCE // features):
        block = chosen[start : start + size]
        cells = (places.take(block) * width).repeat(features)
        cells += codes.take(block % rows, axis=0).ravel()
        # One pass over complex numbers takes less time than two of bincount.
        np.add.at(sums, cells, terms.take(block).repeat(features))
    return sums.view(np.float64).reshape(count, -1)


class Trees(FitFromSums):
    """Boosts decision trees from summed histograms, which gives the trees of the pooled rows."""

    # A round is a fifth of the steps. After each there is a checkpoint, and a client that was lost may come back.
    run_defaults: ClassVar[Mapping[str, Any]] = {**FitFromSums.run_defaults, "rounds": 5}

    steps: int = Field(100, ge=1, le=10_000, description="The most boosting steps. Each adds a tree for each output.")
    depth: int = Field(5, ge=1, le=16, description="The most levels of splits. Each takes an exchange.")
    rate: float = Field(0.2, gt=0, le=1, description="Multiplies each tree.")
    l2: float = Field(1.0, ge=0, description="λ, which shrinks the values of small leaves.")
    min_gain: float = Field(3.0, ge=0, description="What a split must gain, as a multiple of a random one's gain.")
    min_leaf: int = Field(5, ge=1, description="The fewest samples in a leaf. Those predicted surely count as less.")
    bins: int = Field(64, ge=2, le=1024, description="About how many bins a column of numbers gets.")

    def assumptions(self) -> dict[str, str]:
        return {"extra_uploads": "In place of weights, each client sends histograms for each level of each tree."}

    def reveals(self) -> str:
        return "histograms of its inputs and gradients, in which a bin may hold one sample"

    # On a client. Its state has the bins, its samples' outputs after some steps, and their nodes in the next trees.

    def _counts(self, client: Client) -> Message:
        cells, numbers = client.inbox["cells"], columns_of(client.info.preprocessor)[0]
        keys = (np.sort(keys_of(batch.inputs, numbers), axis=None) for batch in client.samples.batches())
        labels = _labels(client)
        return {
            "counts": sum(np.diff(each.searchsorted(cells)) for each in keys).astype(np.uint32),  # type: ignore[union-attr]
            "labels": np.nansum(rounded(labels), axis=1),
            "known": np.isfinite(labels).sum(axis=1),
        }

    def _catch_up(self, client: Client) -> Message:
        """Begin a round, with all the trees that the client lacks."""
        state, inbox = client.state, client.inbox
        if state.get("stage") != client.stage:
            state.update({field: inbox[field] for field in Bins._fields}, stage=client.stage, steps=0)
            state["margins"] = np.repeat(inbox["base"][:, None], client.size, axis=1)
        forest, codes = _read(Forest, inbox), _derived(client, _codes, "edges")
        if len(new := forest.roots[state["steps"] :]):
            size = max(1, 16 * VALUES_AT_ONCE // new.size)
            for rows in (slice(start, start + size) for start in range(0, len(codes), size)):
                block = torch.from_numpy(codes[rows].astype(np.int64))
                state["margins"][:, rows] += forest._replace(roots=new).outputs(block, self.depth).numpy().T
        state["steps"] = len(forest.roots)
        return self._roots(client)

    def _next_step(self, client: Client) -> Message:
        client.state["margins"] += client.inbox["values"][self._descend(client)[1]]
        client.state["steps"] += 1
        return self._roots(client)

    def _roots(self, client: Client) -> Message:
        codes, terms = _derived(client, _codes, "edges"), _derived(client, _terms, "margins")
        at = np.repeat(np.arange(len(terms))[:, None], client.size, axis=1)
        client.state["at"] = at.astype(np.min_scalar_type(len(terms)))
        histograms = _histograms(codes, terms, at, len(terms), len(client.state["edges"]))
        return {"histograms": histograms, "squares": rounded(np.square(terms.real)).sum(axis=1)}

    def _next_level(self, client: Client) -> Message:
        (codes, at), places, terms = self._descend(client), client.inbox["places"], _derived(client, _terms, "margins")
        client.state["at"] = at.astype(np.min_scalar_type(len(places)))
        return {"histograms": _histograms(codes, terms, places[at], places.max() + 1, len(client.state["edges"]))}

    def _descend(self, client: Client) -> tuple[NDArray[Any], Indices]:
        """The samples' bins, and their nodes after the splits that the server has just made."""
        codes, inbox = _derived(client, _codes, "edges"), client.inbox
        rows, at = np.arange(0, codes.size, codes.shape[1]), client.state["at"].astype(np.int64)
        return codes, descend(at, inbox["nodes"], inbox["sides"], lambda features: codes.take(rows + features))

    # On the server.

    def check(self, server: Server) -> None:
        require_values(server, self.name, "splits samples by their values", "Give it features, or use another method")
        if server.target not in ("multiclass", "multilabel", "regression"):
            raise Refused(
                f"trees predicts classes, yes-or-no labels and numbers, but the target is {server.target}. Use another "
                "method, such as fedavg."
            )
        numbers, categories = columns_of(fitted := server.info.preprocessor)
        if (features := len(numbers) + len(categories)) > MOST_FEATURES:
            raise Refused(
                f"trees takes up to {MOST_FEATURES:,} features, but each sample has {features:,}. Use a backbone, or "
                "fewer columns."
            )
        # The bins are not yet known, but a fingerprint has two values, and no number has more than there are rows.
        each = min(self.bins, 2 if fitted.data.inputs == "molecules" else int(server.stage_sizes.sum()))
        bins, outputs = each * len(numbers) + int((np.diff(categories) + 1).sum()), len(server.info.target.outputs)
        outputs -= server.target == "multiclass" and not _is_softmax(server)
        if (size := 16 * outputs * bins << max(0, self.depth - 2)) > MOST_BYTES:
            raise Refused(
                f"A client's histograms for trees could take {size >> 20:,} MB, and the limit is {MOST_BYTES >> 20}. "
                "Lower trees.bins or trees.depth, or use fewer features."
            )

    def begin_stage(self, server: Server) -> None:
        fitted, state = server.info.preprocessor, server.state
        numbers, categories = columns_of(fitted)
        cells = first_cells(len(numbers))
        for left in reversed(range(PASSES)):
            if not (sums := server.total(self._counts, offer={"cells": cells}, quick=True).sums):
                if server.sizes.any():
                    raise RunFailed("No client sent the counts from which trees makes its bins. Run it again.")
                return
            cells = finer_cells(cells, sums["counts"], self.bins) if left else cells
        gaps = gap_keys(fitted, server.standardise, numbers)
        bins, state["gaps"] = merged(cells, sums["counts"], self.bins, numbers, categories, gaps)
        state["base"] = base = rounded(self._base(server, sums["labels"], sums["known"].clip(1)))
        none = np.zeros((3, 0), np.int64), np.zeros(0, np.uint8), np.zeros(0), np.zeros((0, len(base)), np.int64)
        state.update(bins._asdict() | Forest(*none)._asdict())

    def _base(self, server: Server, labels: Floats, known: Floats) -> Floats:
        """The best constant outputs."""
        if server.target == "regression":
            return labels / known
        shares = labels.clip(0.5, known - 0.5) / known
        return np.asarray(np.log(shares) if _is_softmax(server) else logit(shares))

    def round(self, server: Server) -> None:
        state, rounds, clients = server.state, server.last_round // server.stages, server.cohort
        bins, forest, exchanges = _read(Bins, state), _read(Forest, state), 0
        # A class's Hessian is at most a quarter.
        weight, most = (1, math.inf) if server.target == "regression" else (0.25, _LARGEST_STEP)
        search = Search(bins, state["gaps"], max(self.l2, 1 / SCALE**2), weight * self.min_leaf)

        def ask(hook: Callable[[Client], Message], offer: Message) -> tuple[Message, bool]:
            """The sums, and whether all were heard. A client that is not heard falls behind until the next round."""
            nonlocal clients, exchanges
            total, asked = server.total(hook, clients, offer, quick=True), clients
            clients, exchanges = total.clients, exchanges + 1
            return total.sums, len(clients) == len(asked)

        hook, offer = self._catch_up, {**bins._asdict(), **forest._asdict(), "base": state["base"]}
        while len(forest.roots) * rounds < self.steps * ((server.round - 1) % rounds + 1):
            if not (sums := ask(hook, offer)[0]):
                break
            roots = sums["histograms"].view(complex)
            growth = Growth(search, roots, self.min_gain * sums["squares"] / search.totals(roots).imag.clip(weight))
            for levels_left in reversed(range(self.depth)):
                growth.split()
                grown = growth.forest(self.rate, most)
                offer = grown._asdict()
                if not (levels_left and growth.wanted):
                    break
                places = np.full(len(grown.values), -1)
                places[growth.wanted] = np.arange(len(growth.wanted))
                sums, all_heard = ask(self._next_level, offer | {"places": places})
                if not all_heard:
                    # These sums cannot be subtracted from their parents', so the trees end here.
                    break
                growth.hear(sums["histograms"].view(complex))
            if len(grown.values) == len(roots):
                break
            hook, forest = self._next_step, forest.joined(grown)
        state.update(forest._asdict())
        server.note("steps", len(forest.roots))
        server.note("exchanges", exchanges)

    def predictor(self, model: Network, state: Message, inputs: Tensor) -> Tensor:
        if "base" not in state:
            return inputs.new_zeros(inputs.shape[0], model.spec.outputs)
        outputs = _read(Forest, state).outputs(_read(Bins, state).codes(inputs), self.depth)
        outputs = (outputs + torch.from_numpy(state["base"])).float().to(inputs.device)
        return pad(outputs, (model.spec.outputs - len(state["base"]), 0))
