"""What the checks before a run need to know of the samples that it is scored on."""

import numpy as np
from numpy.typing import NDArray

from fedley.parts.world import World
from fedley.streams.strata import Indices


def scored_targets(world: World) -> NDArray[np.int8] | None:
    """Their targets, if they have those in place of one class."""
    targets = world.scoring.split.targets
    return None if targets is None else np.asarray(targets)[world.scoring.rows]


def scored_tasks(world: World) -> Indices:
    return world.scoring.tasks
