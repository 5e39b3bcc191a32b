"""The budget policies that FedEAS is compared with.

The paper's exact rules for Uniform and Missing-only are not known here, so these are Fedley's own, as is `by-size`.
The three make just as many samples as FedEAS would, once every client has been asked.
"""

import numpy as np

from fedley.methods.budgets import full_balance
from fedley.methods.filling import Budgeted, Fills
from fedley.parts.client import Client
from fedley.training.samples import Indices


class FullBalance(Fills):
    """Fills every class of a client with synthetic samples, up to its largest."""

    name = "full-balance"

    def _planned(self, client: Client) -> Indices:
        return np.asarray(full_balance(self._held(client)).generate[0])


class Uniform(Budgeted):
    """Spreads FedEAS's total of synthetic samples evenly over all clients and classes."""

    name = policy = "uniform"


class MissingOnly(Budgeted):
    """Spreads FedEAS's total of synthetic samples evenly over the classes that clients lack altogether."""

    name = policy = "missing-only"


class BySize(Budgeted):
    """Shares FedEAS's total of synthetic samples out by client size, and evenly over each client's classes."""

    name = policy = "by-size"
