"""A fast path: many small clients of a linear stack train together, and none gets weights of its own.

After some SGD steps a linear layer's weights are W + DᵀA: A holds the layer's inputs so far, a row a sample,
and D their steps (−lr × the loss's gradient in the layer's output). So the layer maps a new input a to
aWᵀ + b + (aAᵀ + 1)D. The first term is one large product for all the clients, the second is small while they
have seen few samples, and the sum of their updates is again one large product.
"""

from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from fedley.training.network import Network
from fedley.training.samples import Samples
from fedley.training.schedule import Schedule
from fedley.training.stack import Stack, cross_entropy_step, through_relu

#: A client's history costs the square of its length; beyond this, `fused` is faster.
LONGEST_HISTORY = 256


def suits(schedule: Schedule) -> bool:
    return len(schedule.sizes) * schedule.sizes[0] <= LONGEST_HISTORY


class Lockstep:
    """Trains clients from the parameters `start`. Their schedules must come in order of steps, most first."""

    @torch.no_grad()
    def __init__(
        self,
        network: Network,
        stack: Stack,
        start: Tensor,
        schedules: list[Schedule],
        lr: float,
        pulls: list[float],
    ) -> None:
        self._network, self._stack = network, stack
        self._layers = stack.layers(network, start)
        self._lengths = [len(schedule.order) for schedule in schedules]
        self._spans = [slice(*ends) for ends in pairwise([0, *accumulate(self._lengths)])]
        self._samples = Samples.join([schedule.samples[schedule.order] for schedule in schedules])
        self._on_device = self._samples.source.on_device
        self._shared: tuple[Samples, Tensor, Tensor] | None = None
        #: A and D of each layer, with the clients' rows one after another.
        self._inputs: list[Tensor] = [self._samples.inputs().flatten(1)]
        self._steps: list[Tensor] = []
        likelihoods = self._train(schedules, lr, pulls)

        owners = np.repeat(np.arange(len(schedules)), self._lengths)
        # A row's sum is finite only if all of it is, and then 0 times it adds nothing to the loss.
        poison = sum(steps.sum(1) for steps in self._steps) * 0
        totals = np.bincount(owners, (poison - likelihoods).cpu().numpy())
        #: Each client's mean loss: not finite if its update is not.
        self.losses: list[float] = (totals / self._lengths).tolist()

    def add_updates(self, weights: list[float], delta: Tensor) -> None:
        """Add the weighted sum of the clients' changes to `delta`. Weight 0 leaves a client out, NaN and all."""
        factors = self._on_device(np.repeat(np.array(weights, np.float32), self._lengths))[:, None]
        kept = slice(None) if all(weights) else factors[:, 0] != 0
        targets = self._stack.layers(self._network, delta)
        for (weight, bias), inputs, steps in zip(targets, self._inputs, self._steps, strict=True):
            weighted = (steps * factors)[kept]
            weight.addmm_(weighted.T, inputs[kept])
            bias.add_(weighted.sum(0))

    def add_update(self, client: int, parameters: Tensor) -> None:
        span = self._spans[client]
        targets = self._stack.layers(self._network, parameters)
        for (weight, bias), inputs, steps in zip(targets, self._inputs, self._steps, strict=True):
            weight.addmm_(steps[span].T, inputs[span])
            bias.add_(steps[span].sum(0))

    def logits(self, client: int, samples: Samples) -> Tensor:
        """One client's logits. What does not depend on the client is kept for the next call."""
        if self._shared is None or self._shared[0] is not samples:
            inputs = samples.inputs().flatten(1)
            weight, bias = self._layers[0]
            kernel = (self._inputs[0] @ inputs.T).add_(1)
            self._shared = samples, torch.addmm(bias, inputs, weight.T), kernel
        _, shared, kernel = self._shared
        span = self._spans[client]
        outputs = torch.addmm(shared, kernel[span].T, self._steps[0][span])
        for (weight, bias), inputs, steps in zip(self._layers[1:], self._inputs[1:], self._steps[1:], strict=True):
            trained = torch.addmm(weight, steps[span].T, inputs[span])
            outputs = torch.addmm(bias + steps[span].sum(0), outputs.relu_(), trained.T)
        return self._network.mask(outputs)

    def _train(self, schedules: list[Schedule], lr: float, pulls: list[float]) -> Tensor:
        """Take the steps on a grid of client × slot, where each step has `width` slots and spare ones step by 0."""
        layers, inputs = self._layers, self._inputs[0]
        width = max(schedule.sizes[0] for schedule in schedules)
        step_counts = [len(schedule.sizes) for schedule in schedules]
        sizes = np.zeros((len(schedules), step_counts[0], 1), np.int64)
        for client, schedule in enumerate(schedules):
            sizes[client, : step_counts[client], 0] = schedule.sizes
        filled = (np.arange(width) < sizes).reshape(len(schedules), -1)
        # A spare slot repeats its client's last sample, so that it never holds another client's values.
        row_of_slot = filled.cumsum().reshape(filled.shape) - 1
        grid = (*filled.shape, -1)
        rates = np.repeat(-lr / np.maximum(sizes[..., 0], 1), width, axis=1) * filled
        rates_by_slot = self._on_device(rates.astype(np.float32)).view(grid)
        labels = self._on_device(self._samples.labels[row_of_slot]).view(grid)
        rows = self._on_device(row_of_slot)
        decay = self._on_device((1 - lr * np.array(pulls)).astype(np.float32))[:, None, None] if any(pulls) else None

        first_outputs = torch.addmm(layers[0][1], inputs, layers[0][0].T).index_select(0, rows.view(-1)).view(grid)
        first_kernel = self._first_kernel(schedules, width, row_of_slot)
        seen = [inputs.new_empty(*filled.shape, weight.shape[1]) for weight, _ in layers[1:]]
        stepped = [inputs.new_empty(*filled.shape, len(bias)) for _, bias in layers]
        likelihoods = inputs.new_empty(*filled.shape, 1)
        one = inputs.new_ones(())

        for step in range(step_counts[0]):
            active = sum(count > step for count in step_counts)
            now, past = np.s_[:active, step * width : (step + 1) * width], np.s_[:active, : step * width]
            past_inputs, past_steps = [each[past] for each in seen], [each[past] for each in stepped]

            outputs = first_outputs[now].contiguous()
            if step:
                outputs.baddbmm_(first_kernel[now][..., : step * width], past_steps[0])
            activations = []
            for depth, (weight, bias) in enumerate(layers[1:]):
                activation = outputs.relu_()
                activations.append(activation)
                seen[depth][now] = activation
                outputs = torch.nn.functional.linear(activation, weight, bias)
                if step:
                    outputs.baddbmm_(torch.baddbmm(one, activation, past_inputs[depth].mT), past_steps[depth + 1])

            likelihoods[now], error = cross_entropy_step(outputs, labels[now], self._network.hidden)
            stepped[-1][now] = error.mul_(rates_by_slot[now])
            for depth in reversed(range(len(activations))):
                below = error @ layers[depth + 1][0]
                if step:
                    below.baddbmm_(torch.bmm(error, past_steps[depth + 1].mT), past_inputs[depth])
                stepped[depth][now] = error = through_relu(below, activations[depth])

            if decay is not None and step:
                for earlier in past_steps:
                    earlier.mul_(decay[:active])

        slots = self._on_device(np.flatnonzero(filled))
        self._inputs += [each.flatten(0, 1).index_select(0, slots) for each in seen]
        self._steps += [each.flatten(0, 1).index_select(0, slots) for each in stepped]
        return likelihoods.view(-1)[slots]

    def _first_kernel(self, schedules: list[Schedule], width: int, row_of_slot: np.ndarray) -> Tensor:
        """aAᵀ + 1 for the first layer, whose inputs are all known beforehand: client × slot × earlier slot."""
        inputs = self._inputs[0]
        slots = row_of_slot.shape[1]
        kernel = inputs.new_ones(len(schedules), slots, slots - width)
        for client, (schedule, span) in enumerate(zip(schedules, self._spans, strict=True)):
            earlier = (len(schedule.sizes) - 1) * width
            if earlier == 0:
                break
            if sum(schedule.sizes[:-1]) == earlier:
                own = inputs[span]
            else:
                own = inputs[self._on_device(row_of_slot[client, : earlier + width])]
            kernel[client, width : len(own), :earlier].addmm_(own[width:], own[:earlier].T)
        return kernel
