"""FedAvg with fine-tuning: to be scored, each client trains a copy of the global model on its own data.

The copy is then dropped, so the rounds are those of the method without this part. In a continual stream, a client tunes
on its current task alone. Tuning uses the data's own loss, with no other part's terms, and counts as evaluation.

The four quarters of the steps take 1, ¾, ½ and ¼ of the run's first rate, each with a fresh optimiser. At a constant
rate the copy ends wherever its last batches pushed it, which cost 2 to 5 points on Fashion-MNIST's validation data.
"""

import math

import numpy as np
from pydantic import Field

from fedley.parts.client import Client
from fedley.parts.part import Part


class Finetune(Part):
    """Scores each client on its own fine-tuned copy of the global model."""

    epochs: int = Field(1, ge=0, description="Passes over the client's data; 0 scores the global model.")

    def before_scoring(self, client: Client) -> None:
        passes = np.tile(np.arange(client.size), (self.epochs, 1))
        order = client.rng().permuted(passes, axis=1).ravel()
        steps = math.ceil(len(order) / client.batch_size)
        cuts = [client.batch_size * math.ceil(steps * quarter / 4) for quarter in (1, 2, 3)]
        # Batch norm cannot train on a last lone sample.
        for quarter, places in enumerate(np.split(order, [cut for cut in cuts if cut < len(order) - 1])):
            client.train(client.samples[places], epochs=1, lr_factor=1 - quarter / 4)
