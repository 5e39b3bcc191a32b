"""Where the samples that a run is scored on stand in its stream."""

from fedley.parts.world import World
from fedley.streams.strata import Indices, strata_of


def scored_strata(world: World) -> Indices:
    if world.validating:
        return world.stream.strata[world.scored.rows]
    test = world.dataset.test
    return strata_of(test.labels, len(world.stream.classes), test.domains)


def scored_tasks(world: World) -> Indices:
    return world.stream.task_of_stratum[scored_strata(world)]


def scored_owners(world: World) -> Indices | None:
    """Each sample's client, where clients differ in more than labels and so are tested on rows of their own."""
    if world.validating:
        return None
    if world.stream.sites:
        return world.dataset.test.sites
    return world.stream.deal(scored_strata(world)) if world.stream.domains else None
