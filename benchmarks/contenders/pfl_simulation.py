"""FedAvg in pfl-research, following its guide "Fast distributed simulations".

The guide says that its own `Dataset` is the fastest when the data fits in memory, and to try more processes
under `torchrun`. This program runs either way; `user_id_to_weight` lets pfl balance the processes.
"""

from dataclasses import replace
from itertools import chain, cycle
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.internal.ops import pytorch_ops
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.contenders.job import Job, Outcome, serve, versions_of
from benchmarks.contenders.training import (
    RoundClock,
    Samples,
    final_accuracy,
    initial_model,
    local_optimiser,
    shard_rows,
)


class Classifier(nn.Module):
    """pfl asks a module for its loss and metrics."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(self.network(x), y)

    def metrics(self, x: Tensor, y: Tensor) -> dict[str, Any]:
        return {}


class UnscoredAveraging(FederatedAveraging):
    """pfl scores each client of the first round twice, whatever the frequency. No other contender does."""

    def get_next_central_contexts(self, *args: Any, **kwargs: Any) -> Any:
        contexts, model, metrics = super().get_next_central_contexts(*args, **kwargs)
        if contexts:
            contexts = tuple(replace(context, do_evaluation=False) for context in contexts)
        return contexts, model, metrics


class Timing(TrainingProcessCallback):
    def __init__(self) -> None:
        self.clock = RoundClock()

    def on_train_begin(self, **_: Any) -> Metrics:
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # another process's start-up is no part of a round
        self.clock.mark()
        return Metrics()

    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
        self.clock.mark()
        return False, Metrics()


def federated_data(job: Job) -> FederatedDataset:
    train, shards = Samples(job, "train"), shard_rows(job)
    # Endless, because pfl draws users ahead of need.
    users = cycle(chain.from_iterable(job.cohorts))
    return FederatedDataset(
        make_dataset_fn=lambda shard: Dataset(train.shuffled(shards[shard])),
        user_sampler=lambda: next(users),
        user_id_to_weight=dict(enumerate(map(len, shards))),
    )


def simulate(job: Job) -> Outcome | None:
    np.random.seed(job.seed)
    (cohort_size,) = set(map(len, job.cohorts))
    data = federated_data(job)  # first, so that its sampler works ahead while the rest starts up
    network, timing = initial_model(job), Timing()
    model = PyTorchModel(
        Classifier(network),
        local_optimizer_create=local_optimiser,
        central_optimizer=torch.optim.SGD(network.parameters(), lr=1.0),
    )
    UnscoredAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=len(job.cohorts),
            evaluation_frequency=len(job.cohorts),
            train_cohort_size=cohort_size,
            val_cohort_size=None,
        ),
        backend=SimulatedBackend(data, val_data=None, postprocessors=[WeightByDatapoints()]),
        model=model,
        model_train_params=NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=job.lr, local_batch_size=job.batch_size
        ),
        callbacks=[timing],
        send_metrics_to_platform=False,
    )
    if pytorch_ops.distributed.global_rank != 0:
        return None
    return Outcome(timing.clock.round_seconds, final_accuracy(network, job), versions_of("pfl"))


if __name__ == "__main__":
    serve(simulate)
