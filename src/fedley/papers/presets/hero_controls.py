"""Two methods as their authors' code has them, for hero.toml's test of the sign of ρ.

That code takes the first columns of the logits for the old classes, and so assumes that every client has met the tasks
in the reference order. At ρ = 0 each is the method that it is made from.
"""

import numpy as np
from torch import Tensor

from fedley.methods.glfc import GLFC
from fedley.methods.lwf import LwF
from fedley.methods.shared.teachers import taught_targets, teacher_logits
from fedley.parts.client import Client
from fedley.training.samples import Indices


def _not_yet_old(client: Client) -> Indices:
    return np.flatnonzero(client.task_of_class >= client.stage)


class SlicedGLFC(GLFC):
    """The teacher's scores replace the labels in the first columns, even those of the client's current task."""

    name = "sliced-glfc"
    follows = "glfc"

    def _targets(self, client: Client) -> Tensor | None:
        return taught_targets(client, _not_yet_old(client))


class SlicedLwF(LwF):
    """Distils the first columns. The cross-entropy keeps to the client's own task, or its labels would lie outside."""

    name = "sliced-lwf"
    follows = "lwf"

    def _teacher_logits(self, client: Client) -> tuple[Tensor, Tensor] | None:
        return teacher_logits(client, _not_yet_old(client))
