"""FedEAS (Lee, Park and Lee, 2026), and its two ablations: each client fills its scarce classes with synthetic samples.

    b = ⌊β·√(N/C)·(1 − H)⌋        G_c = max(0, b − n_c)

A client generates once, when it is first asked, and its weight still counts real samples only.

Departures: the generator is the run's (`gaussian` by default) where the paper has a pretrained DDPM. In a continual
stream N is that of the client's current task, so it generates once for each; C and H are over that task's classes,
or with `classes = "reached"` over all so far, which replays them with no stored sample.

The paper's full text and code were not available, so what they leave open is our choice. That includes the exact rules
of `uniform` and `missing-only`, with which it compares FedEAS, and `by-size` is Fedley's own. The three make just as
many samples as FedEAS would, once every client has been asked.

Two controls take as many local steps as FedEAS does, and so show what else its gain could be from.
"""

import numpy as np

from fedley.methods.budgets import fedeas, full_balance
from fedley.methods.filling import BudgetedPart, FillingPart
from fedley.parts.client import Client
from fedley.parts.server import Server
from fedley.training.samples import Indices, Origin, Samples


class FedEAS(BudgetedPart):
    """Fills a client's scarce classes with synthetic samples, according to its skew."""

    name = policy = "fedeas"


class NoEntropy(BudgetedPart):
    """Is FedEAS without its entropy factor."""

    name = policy = "fedeas-no-entropy"


class LinearSize(BudgetedPart):
    """Is FedEAS with N/C in place of its square root."""

    name = policy = "fedeas-linear"


class FullBalance(FillingPart):
    """Fills each class with synthetic samples, up to the client's largest."""

    def _planned(self, client: Client) -> Indices:
        return np.asarray(full_balance(self._held(client)).generate[0])


class Uniform(BudgetedPart):
    """Spreads FedEAS's synthetic total evenly over clients and classes."""

    name = policy = "uniform"


class MissingOnly(BudgetedPart):
    """Spreads FedEAS's synthetic total over the classes that clients lack."""

    name = policy = "missing-only"


class BySize(BudgetedPart):
    """Shares FedEAS's synthetic total out by client size."""

    name = policy = "by-size"


class EqualSteps(BudgetedPart):
    """Repeats real samples where FedEAS adds synthetic ones."""

    policy = "fedeas"
    uses_generator = False
    needs_one_class = True

    def begin_round(self, server: Server) -> None:
        """Generates nothing."""

    def data(self, client: Client, samples: Samples) -> Samples:
        return samples + _repeated(client, client.samples, int(self._planned(client).sum()))


class SyntheticOnly(BudgetedPart):
    """Trains on FedEAS's synthetic total alone, for as many steps as FedEAS."""

    policy = "by-size"

    def learn_plan(self, client: Client) -> None:
        super().learn_plan(client)
        client.state["added"] = fedeas(self._held(client), client.inbox["beta"]).total

    def data(self, client: Client, samples: Samples) -> Samples:
        others, made = samples[samples.origins != Origin.REAL], self._made(client)
        return others + _repeated(client, made, client.size + client.state["added"]) if len(made) else others


def _repeated(client: Client, samples: Samples, count: int) -> Samples:
    """`count` of the samples in random order, of which none repeats before all are used."""
    return samples[np.resize(client.rng().permutation(len(samples)), count)]
