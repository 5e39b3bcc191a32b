"""A careful plain PyTorch loop: tensors in memory, one model, clients in turn, all cores as threads."""

import os

import torch
from torch.nn.functional import cross_entropy

from benchmarks.contenders.job import Job, Outcome, serve, versions_of
from benchmarks.contenders.training import (
    RoundClock,
    Samples,
    final_accuracy,
    initial_model,
    local_optimiser,
    logits,
    shard_rows,
    train_epoch,
)


class PlainLoop:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.model = initial_model(job)
        self.optimiser = local_optimiser(self.model.parameters(), job.lr)
        self.train = Samples(job, "train")
        self.shards = shard_rows(job)
        self.proxy = self.train.shuffled(torch.tensor(job.proxy_rows)) if job.proxy_rows else None
        self.parameters = list(self.model.parameters())
        self.local_weights = [parameter.detach() for parameter in self.parameters]
        self.global_weights = [weights.clone() for weights in self.local_weights]

    def run_round(self, cohort: list[int]) -> None:
        weighted_sum = [torch.zeros_like(weights) for weights in self.global_weights]
        total_weight = 0.0
        for shard in cohort:
            weight = self._train_client(self.shards[shard])
            torch._foreach_add_(weighted_sum, self.local_weights, alpha=weight)
            total_weight += weight
            torch._foreach_copy_(self.local_weights, self.global_weights)
        if cohort:
            torch._foreach_div_(weighted_sum, total_weight)
            torch._foreach_copy_(self.local_weights, weighted_sum)
            self.global_weights = weighted_sum

    def _train_client(self, own_rows: torch.Tensor) -> float:
        """Returns the client's weight in the average."""
        job, rows = self.job, own_rows
        if job.extra_samples:
            rows = torch.cat([own_rows, torch.randint(len(self.train.y), (job.extra_samples,))])
        adjust = self._add_proximal_gradient if job.proximal_mu else None
        train_epoch(self.model, self.optimiser, self.train.shuffled(rows), job.batch_size, adjust)
        if self.proxy is None:
            return len(own_rows)
        x, y = self.proxy
        return 1 / cross_entropy(logits(self.model, x), y).item()

    def _add_proximal_gradient(self) -> None:
        # Much cheaper than sending the penalty through autograd.
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        torch._foreach_add_(gradients, self.local_weights, alpha=self.job.proximal_mu)
        torch._foreach_add_(gradients, self.global_weights, alpha=-self.job.proximal_mu)


def simulate(job: Job) -> Outcome:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    loop, clock = PlainLoop(job), RoundClock()
    clock.mark()
    for cohort in job.cohorts:
        loop.run_round(cohort)
        clock.mark()
    return Outcome(clock.round_seconds, final_accuracy(loop.model, job), versions_of())


if __name__ == "__main__":
    serve(simulate)
