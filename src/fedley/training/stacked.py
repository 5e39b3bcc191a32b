"""Training a group of clients as one batched model, so that a step of all of them costs one step's calls."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedley.core.errors import first_line
from fedley.training.base_weights import frozen_parameters
from fedley.training.eager import EagerTrainer
from fedley.training.hardware import memory_budget, seed_globals
from fedley.training.network import Network
from fedley.training.optimiser import fresh_moments, step_sizes, take_step
from fedley.training.samples import Samples
from fedley.training.stacked_batches import Step, stacked_batches
from fedley.training.stacked_linear import StackedLinear
from fedley.training.stacked_model import StackedModel
from fedley.training.stacked_trial import stacking_fault
from fedley.training.step_loss import arithmetic
from fedley.training.trainer import LocalWork, Pull, TrainedGroup, Workload
from fedley.updates.weights import Weights

#: A client's parameters, gradient, two moments, start, correction and a temporary.
VECTORS_A_CLIENT = 7
#: On a CPU, stacking pays only while a step's arithmetic costs less than its calls: in multiplications, and clients.
SMALL_STEP, FEWEST_CLIENTS = 500_000, 32


class StackedTrainer(EagerTrainer):
    """Trains a group of clients at once. Training that a part asks for on one client is the eager trainer's."""

    name = "stacked"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._workload, self._model = workload, StackedModel(workload.network)
        self._linear = StackedLinear.obstacle(workload) is None
        #: Within `train_each`: some samples, and every client's logits on them.
        self._scores: tuple[Samples, Tensor] | None = None

    @classmethod
    def obstacle(cls, workload: Workload) -> str | None:
        if workload.step_parts or workload.config.user_functions.given:
            return workload.beyond_cross_entropy
        if workload.network.spec.takes == "graphs" or workload.network.spec.per_pixel:
            return f"{'pictures with masks' if workload.network.spec.per_pixel else 'graphs'} differ in size"
        if workload.config.weight_decay and workload.network.spec.has_unused:
            return "weight decay must spare the model's unused parameters"
        if not workload.network.spec.moving.isdisjoint(frozen_parameters(workload.network.module)):
            return "the model moves parameters without gradients"
        try:
            return stacking_fault(StackedModel(workload.network), workload.network)
        except Exception as error:
            return f"the model cannot be vectorised ({first_line(error)})"

    @classmethod
    def is_faster(cls, workload: Workload) -> bool:
        network = workload.network
        if not workload.on_cpu:
            return workload.cohort > 1
        small = network.spec.cost * workload.config.batch_size <= SMALL_STEP
        return small and workload.cohort >= FEWEST_CLIENTS and not network.spec.draws

    @cached_property
    def stack_size(self) -> int:
        budget = memory_budget(self.network.device, self._workload.device_share)
        return max(1, budget // bytes_a_client(self._workload))

    def train_group(self, group: Sequence[LocalWork], weights: Sequence[float]) -> TrainedGroup:
        assert group[0].start is not None
        with self._model.watch.training():
            trained, losses = self._train(group)
        changes = trained.parameters.sub_(group[0].start.parameters)
        shares = self._workload.source.on_device(np.array(weights, np.float32) / sum(weights))
        # Summing the buffers' changes keeps a value that all clients share exact.
        buffers = group[0].start.buffers + shares @ (trained.buffers - group[0].start.buffers)
        mean = Weights(shares @ changes, buffers, trained.counters.amax(0))
        # A buffer that is not finite must show too.
        squares = torch.linalg.vector_norm(changes, dim=1).square() + 0 * trained.buffers.sum(1)
        return TrainedGroup(mean, *torch.stack([losses, squares]).tolist())

    def train_each(self, group: Sequence[LocalWork]) -> Iterator[float]:
        with self._model.watch.training():
            trained, losses = self._train(group)
        self._trained, self._scores = trained, None
        for place, loss in enumerate(losses.tolist()):
            self._place = place
            self.network.load(Weights(*(rows[place] for rows in trained)))
            yield loss
        del self._trained

    @torch.no_grad()
    def logits_as_trained(self, samples: Samples) -> Tensor:
        if self._scores is None or self._scores[0] is not samples:
            parameters, floats, counters = self._trained
            tensors = self._model.views(parameters) | self._model.buffers_of(floats, counters)
            # Without gradients, several batches fit where training had one.
            passes = samples.batches(4 * self._workload.config.batch_size)
            logits = [self._model(tensors, each.inputs, None, False, shared=True) for each in passes]
            self._scores = samples, self.network.mask(torch.cat(logits, 1))
        return self._scores[1][self._place]

    @torch.no_grad()
    def _train(self, group: Sequence[LocalWork]) -> tuple[Weights, Tensor]:
        """Each client's weights and loss, in a row of its own."""
        ranks = np.argsort([-len(work.batches.sizes) for work in group], kind="stable")
        group, model, on_device = [group[rank] for rank in ranks], self._model, self._workload.source.on_device
        config, starts = group[0].config, [work.start for work in group if work.start]
        parameters, floats, counters = (_rows(vectors).clone() for vectors in zip(*starts, strict=True))
        buffers, moments = model.buffers_of(floats, counters), fresh_moments(config, parameters)
        (pull, strengths), totals = _joined([work.pull for work in group]), parameters.new_zeros(len(group))
        linear = gradient = None
        if self._linear:
            if not config.is_bare or any(work.pull for work in group):
                gradient = torch.empty_like(parameters)
            linear = StackedLinear(self.network, parameters, gradient, config.lr)

        seed_globals(self.network.device, *group[0].key, "stacked")
        for step in stacked_batches([work.batches for work in group], config.epochs):
            active = len(step.sizes)
            if linear:
                mask = step.mask()[:, :, None]
                shares, real = on_device(np.stack([mask / mask.sum(1, keepdims=True), mask]))
                likelihoods = linear.step(step.inputs.flatten(2), step.targets.unsqueeze(2), shares)
                totals[:active].sub_(likelihoods.mul_(real).sum((1, 2)))
            else:
                gradient, losses = self._by_autograd(parameters[:active], buffers, step)
                totals[:active].add_(losses)
            if gradient is not None:
                rows = [each[:active] for each in (parameters, gradient, *moments)]
                count = on_device(step.counts[:, None].astype(np.float32)) if config.is_adam else 0
                take_step(
                    config, rows[0], rows[1], rows[2:], step_sizes(config, count), _first_rows(pull, strengths, rows[0])
                )

        model.write_back(buffers, floats, counters)
        totals /= on_device(np.array([len(work.batches.order) for work in group], np.float32))
        if (np.diff(ranks) == 1).all():
            return Weights(parameters, floats, counters), totals
        back = on_device(np.argsort(ranks))
        return Weights(parameters[back], floats[back], counters[back]), totals[back]

    def _by_autograd(self, parameters: Tensor, buffers: dict[str, Tensor], step: Step) -> tuple[Tensor, Tensor]:
        """Each client's gradient, and its loss times its samples."""
        source, width = self._workload.source, step.targets.shape[1]
        real = source.on_device(step.mask()) if step.sizes.min() < max(width, 2) else None
        own = parameters.detach().requires_grad_()
        with torch.enable_grad(), arithmetic(self.network, self._workload.config):
            tensors = self._model.views(own) | {name: rows[: len(own)] for name, rows in buffers.items()}
            logits = self.network.mask(self._model(tensors, step.inputs, real, True))
            losses = source.target.batch_losses(logits, step.targets, real)
            (gradient,) = torch.autograd.grad(losses.sum(), own)
        return gradient, losses * (width if real is None else real.sum(1))


def bytes_a_client(workload: Workload) -> int:
    """About what each client of a stack takes while it trains."""
    network = workload.network
    # What a second sample adds leaves out the weights, frozen ones too, which a stack holds only once.
    activations = max(0, _kept_for_backward(network, 2) - _kept_for_backward(network, 1))
    # The gradients of the activations, and the copies that grouping needs, take as much again twice over.
    return VECTORS_A_CLIENT * network.parameters.nbytes + 3 * workload.config.batch_size * activations


def _kept_for_backward(network: Network, samples: int) -> int:
    kept = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), torch.enable_grad():
        network.module.eval()
        network.forward(network.spec.trial_inputs(samples, network.device))
    return sum(kept.values())


def _rows(vectors: Sequence[Tensor]) -> Tensor:
    same = all(vector is vectors[0] for vector in vectors)
    return vectors[0].expand(len(vectors), -1) if same else torch.stack(list(vectors))


def _joined(pulls: Sequence[Pull]) -> tuple[Pull, Tensor | None]:
    """The clients' pulls as one, with a row for each. Strengths that differ come apart, as a column."""
    corrections = [pull.correction for pull in pulls if pull.correction is not None]
    joined = Pull(
        pulls[0].strength, _rows([pull.anchor for pull in pulls]), _rows(corrections) if corrections else None
    )
    if all(pull.strength == joined.strength for pull in pulls):
        return joined, None
    return replace(joined, strength=0.0), joined.anchor.new_tensor([[pull.strength] for pull in pulls])


def _first_rows(pull: Pull, strengths: Tensor | None, parameters: Tensor) -> Pull:
    count = len(parameters)
    correction = None if pull.correction is None else pull.correction[:count]
    if strengths is not None:
        term = (parameters - pull.anchor[:count]).mul_(strengths[:count])
        correction = term if correction is None else term.add_(correction)
    return Pull(pull.strength, pull.anchor[:count] if pull.strength else pull.anchor, correction)
