"""Two methods as their authors' code has them, as controls for the effect of task order.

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
    """A control: `glfc` as if all clients shared one task order, so the teacher may overrule current labels."""

    follows = "glfc"

    def _targets(self, client: Client) -> Tensor | None:
        return taught_targets(client, _not_yet_old(client))


class SlicedLwF(LwF):
    """A control: `lwf` as if all clients shared one task order, though the cross-entropy keeps to their own task."""

    name = "sliced-lwf"
    follows = "lwf"

    def _teacher_logits(self, client: Client) -> tuple[Tensor, Tensor] | None:
        return teacher_logits(client, _not_yet_old(client))
