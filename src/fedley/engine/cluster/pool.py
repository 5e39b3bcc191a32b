"""The executor for one run on a cluster. The server and all state stay in this process, and every job goes out."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from fedley.engine.cluster.bundles import Bundle, bundled, unbundled
from fedley.engine.cluster.cargo import Cargo, Shipment, Shipper
from fedley.engine.cluster.crew import Crew, Errand
from fedley.engine.cluster.node import NodeWorker
from fedley.engine.pool import JOBS_AHEAD, Job, Result, Shared
from fedley.parts.world import World


class RayPool:
    """Refuses a world that cannot be sent."""

    def __init__(self, crew: Crew, world: World, useful_workers: int) -> None:
        self._crew, self._useful = crew, useful_workers
        self._world = Shipper().ship(world, world)

    @property
    def size(self) -> int:
        return self._crew.size

    def bind(self, world: World, warn: Callable[[str], None]) -> None:
        self._crew.hire(self._useful)
        if self._crew.on_gpus:
            # Or the summary would say that clients trained by compiled code, as they could have here.
            world.native = None

    def map(
        self, function: Callable[[Any, Shared, Job], Result], shared: Shared, jobs: Iterable[Job]
    ) -> Iterator[Result]:
        crew, jobs, cargo = self._crew, iter(jobs), Cargo.of(bundled((function, shared)))
        errands: deque[Errand] = deque()
        try:
            while True:
                for job in islice(jobs, max(0, JOBS_AHEAD * self.size - len(errands))):
                    errands.append(Errand(_run_job, self._world, cargo, bundled(job)))
                    crew.waiting.append(errands[-1])
                if not errands:
                    return
                while errands[0].outcome is None:
                    crew.step()
                yield errands.popleft().result()
        finally:
            # An error, or a reader that stops early, leaves jobs behind.
            for errand in filter(crew.waiting.__contains__, errands):
                crew.waiting.remove(errand)


def _run_job(worker: NodeWorker, shipment: Shipment, cargo: Cargo, job: Bundle) -> Any:
    def settled(_: object) -> World:
        world = worker.on_own_device(worker.receive(shipment))
        world.warm_up()
        return world

    world = worker.holding("world", shipment.content, settled)
    function, shared = worker.holding("shared", cargo, lambda bundle: unbundled(bundle, worker.device))
    return function(world, shared, unbundled(job, worker.device))
