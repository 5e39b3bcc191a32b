"""The compiled trainer for any model: its step is traced, and PyTorch's compiler builds that for a full batch."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fedley.core.errors import FedleyError, first_line
from fedley.core.randomness import keyed_rng
from fedley.training import inductor
from fedley.training.compiler import IN_BFLOAT16, NO_COMPILER, native_library
from fedley.training.eager import EagerTrainer, training_batches
from fedley.training.hardware import own_randomness
from fedley.training.model_spec import CPU
from fedley.training.network import Network
from fedley.training.optimiser import FlatOptimiser, Gradients, fresh_moments, step_sizes, take_step
from fedley.training.products import fast_products
from fedley.training.samples import Batch
from fedley.training.step_loss import take_gradients
from fedley.training.trace import Call, HashedDropout, Uncompilable, Value, as_function, aten, tracing
from fedley.training.trainer import LocalWork, Pull, StepHooks, Workload

#: The steps from which a build repays its time, if a few runs share it.
FEWEST_STEPS = 10_000
#: A step with more multiplications gains little, and one with more calls takes many minutes to build.
MOST_MULTIPLICATIONS, MOST_CALLS = 1_000_000_000, 10_000


class TracedTrainer(EagerTrainer):
    """The model, loss and optimiser are one build. Where parts act in a step, only the model's two passes are built."""

    name = "compiled"

    @classmethod
    def obstacle(cls, workload: Workload) -> str | None:
        network = workload.network
        if not workload.on_cpu:
            return "the device is not the CPU"
        if network.spec.takes == "graphs":
            return "graphs differ in size"
        if not len(workload.source.labels):
            return "there are no samples to try it on"
        if workload.step_parts and (network.spec.scratch or network.is_hooked):
            return f"{workload.step_parts[0]} may read what the model keeps as it runs"
        if native_library() is None or inductor.cpp_compiler() is None:
            return NO_COMPILER
        return IN_BFLOAT16 if workload.config.bfloat16 else None

    @classmethod
    def is_faster(cls, workload: Workload) -> bool:
        # Inductor's group norm transposes the maps, which makes a step about half as slow again as an eager one.
        if any(isinstance(layer, nn.GroupNorm) for layer in workload.network.module.modules()):
            return False
        small = workload.network.spec.cost * workload.config.batch_size <= MOST_MULTIPLICATIONS
        return small and workload.full_steps >= FEWEST_STEPS

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        network, config, self._pulls = self.network, replace(workload.config, lr=1e-3), workload.pulls
        samples = workload.source.samples(np.resize(np.arange(len(workload.source.labels)), 3 * config.batch_size))
        batches = replace(config, epochs=1, local_steps=None).draw(samples, keyed_rng("trial"), False, once=True)
        start, hidden, network.hidden = network.weights().clone(), network.hidden, None
        pull = Pull(0.1, start.parameters, 0.01 * start.parameters) if self._pulls else Pull(0, start.parameters)
        work, in_steps = LocalWork(start, batches, config, pull, StepHooks()), self._pulls and network.spec.has_unused
        try:
            with own_randomness(), torch.no_grad():
                with HashedDropout():
                    expected = EagerTrainer(workload).train(work), network.snapshot()
                batch = next(iter(batches))
                batch = replace(batch, inputs=batch.inputs.flip(0).contiguous(), labels=batch.labels.flip(0))
                if workload.step_parts or config.user_functions.optimizer or in_steps:
                    self.passes = TracedPasses(network, batch.inputs)
                else:
                    self._trace_step(work, batch)
                network.load(start)
                before, loss = network.snapshot(), self.train(work)
            # Adam turns a gradient that is only rounding into a full step, so a few entries may differ.
            gap, change = ((each - expected[1]).abs().sum() for each in (network.snapshot(), before))
            allowed = 0.05 if config.is_adam or config.user_functions.optimizer else 0.005
            if not (gap <= allowed * change and np.isclose(loss, expected[0], rtol=1e-3)):
                raise Uncompilable("the model computes otherwise once it is traced")
        except (FedleyError, Uncompilable):
            raise
        except Exception as error:
            raise Uncompilable(f"the model cannot be traced ({first_line(error)})") from error
        finally:
            network.load(start)
            network.hidden = hidden

    def _trace_step(self, work: LocalWork, batch: Batch) -> None:
        """The build reads and changes the tensors that are made here, which `take_steps` fills."""
        network, config = self.network, work.config
        self._moments, self._numbers = fresh_moments(config, network.parameters), np.ones(4, np.float32)
        self._pull = [torch.zeros_like(network.parameters) for _ in range(2 * self._pulls)]
        self._total, self._hidden = torch.zeros(()), torch.zeros(network.spec.outputs, dtype=torch.bool)
        network.hidden = self._hidden if network.spec.has_classes else None
        *sizes, strength = torch.from_numpy(self._numbers)
        pieces = [*zip(network.trainable, *map(network.split, (*self._pull, *self._moments)), strict=True)]
        rowwise, self._tables, lookups = FlatOptimiser(network, work).tables, {}, list[Value]()
        with tracing(network.module) as trace:
            objective, _, gradients = take_gradients(network, work, batch)
            self._total.add_(objective, alpha=len(batch))
            self._used, scale = [each is not None for each in gradients], torch.ones(())
            if config.clip_norm is not None:
                squares = torch.stack([each.square().sum() for each in gradients if each is not None])
                scale = (config.clip_norm / squares.sum().sqrt()).clamp(max=1)
            for place, (gradient, (tensor, *rest)) in enumerate(zip(gradients, pieces, strict=True)):
                if gradient is None or (call := trace[gradient].made_by) is None:
                    continue
                if (layer := rowwise.get(place)) and _is_lookup(call, layer):
                    self._tables[place] = layer
                    lookups += call.args[1], call.args[0]
                    continue
                pull = Pull(0, tensor, strength * (tensor - rest[0]) + rest[1] if self._pulls else None)
                moments = rest[len(self._pull) :]
                take_step(replace(config, clip_norm=None), tensor, gradient * scale, moments, sizes, pull)
        self._takes = len(batch), batch.inputs.shape, batch.inputs.dtype
        self._step = _built(trace.calls, [trace[batch.inputs], trace[batch.labels]], lookups)

    @torch.no_grad()
    def take_steps(self, work: LocalWork) -> Tensor:
        if self.passes or work.hooks or (work.pull and not self._pulls) or not self.is_as_built(work):
            return super().take_steps(work)
        network, optimiser, pull = self.network, FlatOptimiser(self.network, work, self._moments), work.pull
        # The build moves the other tables whole, so an eager step cannot know which of their rows have momentum.
        optimiser.tables = self._tables
        self._total.zero_()
        for own, given in zip(
            (self._hidden, *self._pull), (network.hidden, pull.anchor, pull.correction), strict=False
        ):
            own.zero_() if given is None else own.copy_(given)
        for count, batch in enumerate(training_batches(network, work.batches), 1):
            if (len(batch), batch.inputs.shape, batch.inputs.dtype) != self._takes:
                self._total.add_(self.take_step(work, batch, optimiser), alpha=len(batch))
                continue
            self._numbers[:] = *step_sizes(work.config, count), pull.strength
            lookups = self._step(batch.inputs.contiguous(), batch.labels.contiguous())
            optimiser.count(self._used)
            for place, ids, errors in zip(self._tables, lookups[::2], lookups[1::2], strict=True):
                optimiser.move_rows(place, ids, errors)
        return self._total / len(work.batches.order)


class TracedPasses:
    """A model's forward and backward passes, as two builds."""

    def __init__(self, network: Network, inputs: Tensor) -> None:
        self._takes = inputs.shape, inputs.dtype
        with torch.enable_grad(), tracing(network.module) as trace:
            outputs = network(inputs)
            results = [outputs.logits, outputs.features] if network.spec.head.has_features else [outputs.logits]
            network.reclaim()
            forward, errors = len(trace.calls), [torch.ones_like(each) for each in results]
            # The features take no gradient if all before them is frozen.
            backward, moved = len(trace.calls), sum(each.requires_grad for each in results)
            gradients = torch.autograd.grad(results[:moved], network.trainable, errors[:moved], allow_unused=True)
        self._used, self._results = [each is not None for each in gradients], len(results)
        self._zeros = [torch.zeros_like(each) for each in errors]
        given, found = [trace[each] for each in (inputs, *errors)], [trace[x] for x in gradients if x is not None]
        saved = [each for each in as_function(trace.calls[backward:], given, found)[1] if each.made_by]
        self._forward = _built(trace.calls[:forward], given[:1], [*(trace[each] for each in results), *saved])
        self._backward = _built(trace.calls[backward:], given + saved, found)

    def takes(self, inputs: Tensor) -> bool:
        return (inputs.shape, inputs.dtype) == self._takes

    def forward(self, inputs: Tensor) -> Sequence[Tensor]:
        self._inputs = inputs.contiguous()
        self._saved = self._forward(self._inputs)
        return [each.clone() for each in self._saved[: self._results]]

    def backward(self, of_logits: Tensor, of_features: Tensor | None, lr: float | None) -> Gradients:
        pairs = zip(self._zeros, (of_logits, of_features), strict=False)
        errors = [zero if given is None else torch.empty_like(zero).copy_(given) for zero, given in pairs]
        found = iter(self._backward(self._inputs, *errors, *self._saved[self._results :]))
        return [next(found) if used else None for used in self._used]


def _is_lookup(call: Call, layer: nn.Embedding) -> bool:
    """Whether this is the gradient of one lookup, with the layer's own options."""
    options = -1 if layer.padding_idx is None else layer.padding_idx, False
    return call.operator is aten.embedding_dense_backward.default and call.args[3:] == options


def _built(calls: Sequence[Call], given: Sequence[Value], results: Sequence[Value]) -> Callable[..., list[Tensor]]:
    if len(calls) > MOST_CALLS:
        raise Uncompilable(f"a step makes more than {MOST_CALLS:,} calls")
    if any(call.operator is aten.mkldnn_rnn_layer.default for call in calls):
        raise Uncompilable("PyTorch's own LSTM is as fast as a compiled one")
    source, others = as_function(calls, given, results)
    run, tensors = inductor.built(source), [each.tensor for each in others]
    products = [call.args[-2:] for call in calls if call.operator in (aten.mm.default, aten.addmm.default)]
    usual = sum(left.tensor.numel() * right.tensor.shape[1] for left, right in products) // max(1, len(products))
    # Fused attention makes thousands of tiny products, on which oneDNN is ten times as slow.
    usual *= not any("attention" in str(call.operator) for call in calls)

    def step(*inputs: Tensor) -> list[Tensor]:
        with fast_products(CPU, usual):
            return run([*inputs, *tensors])

    return step
