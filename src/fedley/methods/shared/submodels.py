"""Traceable sub-models: one network in which every weight is tagged with the task that owns it, or is free.

All vectors are laid out like `Network.snapshot()`. A client's state holds:

    weights, tags   the shared weights, and each one's task
    N.uses          the shared weights in task N's sub-model, its own and those that it reuses, as packed bits
    N.private       its biases, normalisation layers and head
    N.classes       the classes that it tells apart
    N.copy          if it has recurred, the retrained copy of its own weights
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from fedley.parts.state import Message, State
from fedley.training.network import Network

#: The tags that are no task's.
FREE, PRIVATE = -1, -2
#: A frozen weight is reused while its score, which starts at the first, is above the second.
FIRST_SCORE, THRESHOLD = 0.01, 0.005


class Mask:
    """One local training: which parameters move, and the learning of which frozen ones to reuse."""

    def __init__(self, movable: Tensor, frozen: Tensor, scores: Tensor | None, lr: float) -> None:
        self._movable, self._frozen, self._scores, self._lr = movable.float(), frozen, scores, lr
        self._moments = [torch.zeros_like(frozen)], [torch.zeros_like(frozen)]
        self._steps = [torch.zeros((), device=frozen.device)]

    def learn(self, gradient: Tensor) -> None:
        """The threshold passes the gradient straight through."""
        if self._scores is not None:
            adam(
                [self._scores], [gradient * self._frozen], *self._moments, [], self._steps, fused=True, amsgrad=False,
                beta1=0.9, beta2=0.999, lr=self._lr, weight_decay=0, eps=1e-8, maximize=False,
            )  # fmt: skip

    def impose(self, parameters: Tensor) -> None:
        """Put the frozen weights back, whatever the optimiser did to them."""
        parameters.mul_(self._movable)
        if self._scores is None:
            parameters.add_(self._frozen)
        else:
            parameters.addcmul_(self._frozen, torch.gt(self._scores, THRESHOLD, out=torch.empty_like(parameters)))


def shared_layers(model: Network, head: Tensor) -> list[slice]:
    """Where the weight matrices and kernels lie, but for the head's."""
    ends = np.cumsum([tensor.numel() for tensor in model.trainable]).tolist()
    return [
        slice(end - tensor.numel(), end)
        for tensor, end in zip(model.trainable, ends, strict=True)
        if tensor.dim() > 1 and tensor is not head
    ]


def tasks_in(state: Message) -> Iterator[int]:
    return (int(key.removesuffix(".uses")) for key in state if key.endswith(".uses"))


def claim(state: State, task: int, initial: Tensor, layers: list[slice]) -> None:
    """Start a sub-model. It owns every free weight, at its initial value, and reuses all the others."""
    if "tags" not in state:
        state["weights"] = torch.zeros_like(initial)
        state["tags"] = torch.full_like(initial, PRIVATE, dtype=torch.int16)
        for layer in layers:
            state["tags"][layer] = FREE
    tags = state["tags"]
    state["weights"] = torch.where(tags == FREE, initial, state["weights"])
    tags.masked_fill_(tags == FREE, task)
    set_uses(state, task, tags >= 0)
    state[f"{task}.private"] = initial[tags == PRIVATE]


def prune(state: State, task: int, layers: list[slice], share: float) -> None:
    """In each layer the task keeps its largest weights, `share` of those that it found free, and frees the rest."""
    for layer in layers:
        tags, weights = state["tags"][layer], state["weights"][layer]
        owned = (tags == task).nonzero()[:, 0]
        keep = round(share * (len(owned) + int((tags == FREE).sum())))
        if keep < len(owned):
            tags[owned[weights[owned].abs().topk(len(owned) - keep, largest=False, sorted=False).indices]] = FREE
    set_uses(state, task, uses(state, task) & (state["tags"] != FREE))


def assemble(state: Message, task: int) -> Tensor:
    """The snapshot of a task's sub-model."""
    tags = state["tags"]
    # Adding 0 turns −0 into 0, so that not even a sign shows of the weights that it leaves out.
    snapshot: Tensor = (state["weights"] * uses(state, task)).add_(0)
    if f"{task}.copy" in state:
        snapshot.masked_scatter_(tags == task, state[f"{task}.copy"])
    return snapshot.masked_scatter_(tags == PRIVATE, state[f"{task}.private"])


@contextmanager
def loaded(model: Network, state: Message, task: int) -> Iterator[None]:
    """Make the model a task's sub-model for a while."""
    before = model.snapshot()
    model.restore(assemble(state, task))
    yield
    model.restore(before)


def store(state: State, task: int, snapshot: Tensor) -> None:
    """Keep what training changed. A task that has recurred leaves the originals to the tasks that reuse them."""
    tags = state["tags"]
    state[f"{task}.private"] = snapshot[tags == PRIVATE]
    if f"{task}.copy" in state:
        state[f"{task}.copy"] = snapshot[tags == task]
    else:
        state["weights"] = torch.where(tags == task, snapshot, state["weights"])


def uses(state: Message, task: int) -> Tensor:
    tags = state["tags"]
    return torch.from_numpy(np.unpackbits(state[f"{task}.uses"], count=len(tags)).view(bool)).to(tags.device)


def set_uses(state: State, task: int, used: Tensor) -> None:
    state[f"{task}.uses"] = np.packbits(used.cpu().numpy())
