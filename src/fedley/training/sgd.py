"""Local SGD by autograd, for any module and any hooks. The fast paths are tested against this."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedley.training.network import Network, Outputs
from fedley.training.samples import Batch
from fedley.training.schedule import LocalPlan, Schedule

Loss = Callable[[Batch, Outputs], Tensor]


@dataclass(frozen=True)
class StepHooks:
    objective: Loss | None = None
    penalties: Sequence[Loss] = ()
    gradients: Sequence[Callable[[Tensor], None]] = ()
    after_step: Sequence[Callable[[], None]] = ()


@dataclass(frozen=True)
class Pull:
    """Adds strength·(parameters − anchor) + correction to every gradient."""

    strength: float
    anchor: Tensor
    correction: Tensor | None = None

    def constant_term(self) -> tuple[Tensor | None, float]:
        """strength·anchor − correction, as a vector and its factor."""
        if self.correction is None:
            return self.anchor if self.strength else None, self.strength
        return torch.sub(self.correction, self.anchor, alpha=self.strength), -1.0


def train(network: Network, schedule: Schedule, plan: LocalPlan, pull: Pull, hooks: StepHooks) -> Tensor:
    """Train in place. Returns the objective's mean over the samples, as a tensor so that no step waits."""
    total = torch.zeros((), device=network.device)
    needs_vector = hooks.gradients or pull.strength or pull.correction is not None
    gradient = torch.empty_like(network.parameters) if needs_vector else None
    pieces = [] if gradient is None else network.split(gradient)
    for batch in training_batches(network, schedule):
        with torch.enable_grad(), arithmetic(network, plan):
            outputs = network(batch.inputs)
            if hooks.objective:
                objective = hooks.objective(batch, outputs)
            else:
                objective = cross_entropy(outputs.logits, batch.labels)
            loss = sum((penalty(batch, outputs) for penalty in hooks.penalties), objective)
        gradients = torch.autograd.grad(loss, network.trainable, materialize_grads=True)
        with torch.no_grad():
            total.add_(objective, alpha=len(batch))
            if gradient is None:
                descend(network.trainable, gradients, plan.lr)
            else:
                for piece, values in zip(pieces, gradients, strict=True):
                    piece.copy_(values.to_dense())
                if pull.strength:
                    gradient.add_(network.parameters - pull.anchor, alpha=pull.strength)
                if pull.correction is not None:
                    gradient.add_(pull.correction)
                for correct in hooks.gradients:
                    correct(gradient)
                network.parameters.add_(gradient, alpha=-plan.lr)
            for after_step in hooks.after_step:
                after_step()
    return total / len(schedule.order)


def descend(parameters: Sequence[Tensor], gradients: Sequence[Tensor], lr: float) -> None:
    torch._foreach_add_(list(parameters), list(gradients), alpha=-lr)


def training_batches(network: Network, schedule: Schedule) -> Iterator[Batch]:
    """The schedule's batches, with the module in training mode while they last."""
    network.module.train()
    norms = [layer for layer in network.batch_norms if layer.training]
    for batch in schedule.batches():
        # One sample has no batch statistics, so it takes the running ones.
        for layer in norms:
            layer.training = len(batch) > 1
        yield batch
    network.module.eval()


def arithmetic(network: Network, plan: LocalPlan) -> AbstractContextManager[object]:
    return torch.autocast(network.device.type, torch.bfloat16) if plan.bfloat16 else nullcontext()
