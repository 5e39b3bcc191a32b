"""FedAvg in Flower's simulation, following its guide "Run simulations": `num_cpus` 1 gives an actor a core.

The guide prefers `flwr run`, which puts a SuperLink service in front of the same runtime. `run_simulation`
spares Flower that cost, and leaves no service behind.
"""

import os
import sys
from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import sample_nodes
from flwr.simulation import run_simulation

from benchmarks.contenders import flower_client
from benchmarks.contenders.job import Job, Outcome, serve, versions_of
from benchmarks.contenders.training import RoundClock, final_accuracy, initial_model


class FixedCohorts(FedAvg):
    """Flower's FedAvg with the job's cohorts in place of its own sampling."""

    def __init__(self, job: Job, nodes: list[int]) -> None:
        super().__init__(fraction_evaluate=0.0)
        self.job, self.nodes = job, nodes

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return [
            Message(
                RecordDict({"arrays": arrays, "config": ConfigRecord({**config, "shard": shard})}),
                self.nodes[shard],
                MessageType.TRAIN,
            )
            for shard in self.job.cohorts[server_round - 1]
        ]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return super().aggregate_train(server_round, without_errors(replies))


def without_errors(replies: Iterable[Message]) -> list[Message]:
    """Flower goes on without a client that failed, which would pass for speed."""
    replies = list(replies)
    for reply in replies:
        if reply.has_error():
            raise RuntimeError(reply.error.reason)
    return replies


def wait_for_actors(grid: Grid, nodes: list[int], config: ConfigRecord) -> None:
    """Keeps the start of Ray, and the actors' imports, out of the first round."""
    actors = len(os.sched_getaffinity(0))
    queries = [Message(RecordDict({"config": config}), node, MessageType.QUERY) for node in nodes[:actors]]
    without_errors(grid.send_and_receive(queries))


def simulate(job: Job) -> Outcome:
    model, clock, server = initial_model(job), RoundClock(), ServerApp()

    @server.main()
    def run_rounds(grid: Grid, context: Context) -> None:
        config = ConfigRecord({"job": sys.argv[1]})
        _, nodes = sample_nodes(grid, min_available_nodes=len(job.shards), sample_size=1)
        wait_for_actors(grid, nodes, config)
        result = FixedCohorts(job, nodes).start(
            grid,
            ArrayRecord(model.state_dict()),
            num_rounds=len(job.cohorts),
            train_config=config,
            evaluate_fn=lambda *_: clock.mark(),  # called before the first round and after each
        )
        model.load_state_dict(result.arrays.to_torch_state_dict())

    resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0.0}}
    run_simulation(server, flower_client.app, num_supernodes=len(job.shards), backend_config=resources)
    return Outcome(clock.round_seconds, final_accuracy(model, job), versions_of("flwr", "ray"))


if __name__ == "__main__":
    serve(simulate)
