"""Cutting work into jobs. The cuts depend on the work alone, so sums round alike with any number of workers."""

import numpy as np

from fedley.parts.scene import World
from fedley.training.samples import Indices

#: In forward multiplications: enough to dwarf the cost of handing a job over.
LANE_WORK = 150_000_000
EVALUATION_WORK = 250_000_000
FEWEST_LANES = 2
#: A lane's clients may each carry a few model-sized tensors, there and back.
LANE_BYTES = 32 << 20


def training_lanes(world: World, clients: list[int], sizes: Indices) -> list[list[int]]:
    """Large clients first, so that workers finish together, and like sizes together, so that they step together."""
    work = (world.plan.workload(sizes[clients]) * float(world.blueprint.cost)).tolist()
    target = min(LANE_WORK, sum(work) / FEWEST_LANES)
    most = _most_clients(world)
    lanes: list[list[int]] = []
    filled = target
    for place in np.argsort(np.negative(work), kind="stable").tolist():
        if not lanes or filled + work[place] / 2 > target or len(lanes[-1]) == most:
            lanes.append([])
            filled = 0.0
        lanes[-1].append(clients[place])
        filled += work[place]
    return lanes


def ordered_lanes(world: World, clients: list[int]) -> list[list[int]]:
    """For hooks, whose cost is unknown."""
    size = min(_most_clients(world), len(clients) // 16 + 1)
    return [clients[start : start + size] for start in range(0, len(clients), size)]


def evaluation_spans(world: World) -> list[slice]:
    size = max(world.network.pass_size, EVALUATION_WORK // world.blueprint.cost)
    if world.device.type != "cpu":
        size = len(world.scored)
    return [slice(start, start + size) for start in range(0, len(world.scored), size)]


def _most_clients(world: World) -> int:
    return min(64, max(1, LANE_BYTES // world.network.parameters.nbytes))
