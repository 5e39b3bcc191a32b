"""Where the samples that a run is scored on stand in its stream."""

import numpy as np
from numpy.typing import NDArray

from fedley.parts.world import World
from fedley.streams.strata import Indices, strata_of


def scored_strata(world: World) -> Indices:
    if world.validating:
        return world.stream.strata[world.scored.rows]
    domains = world.stream.domains
    return strata_of(world.dataset.test.labels, len(world.stream.classes), domains.of_test_row if domains else None)


def scored_targets(world: World) -> NDArray[np.int8] | None:
    """Their outcomes, if the data has assays."""
    targets = (world.dataset.train if world.validating else world.dataset.test).targets
    return None if targets is None else np.asarray(targets)[world.scored.rows]


def scored_tasks(world: World) -> Indices:
    return world.stream.task_of_stratum[scored_strata(world)]


def scored_owners(world: World) -> Indices | None:
    """Each sample's client, where clients differ in more than labels and so are tested on rows of their own."""
    # AP cannot be weighted by a client's mix, as recalls are.
    needed = bool(world.dataset.assays)
    if world.validating and not needed:
        return None
    if (sites := (world.dataset.train if world.validating else world.dataset.test).sites) is not None:
        return sites[world.scored.rows]
    return world.stream.deal(scored_strata(world)) if world.stream.domains or needed else None
