"""Each sample's own gradient: its length, and the sum of them all once they are clipped.

For one sample, a linear layer's gradient is an outer product, whose length is the product of two lengths. So neither
needs that gradient itself.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

from fedley.targets.target import Target
from fedley.training.network import Network
from fedley.training.optimiser import flat_gradient
from fedley.training.samples import Batch, Samples

#: The most samples in one pass, and the most values that their own gradients take.
_MOST_SAMPLES, _GRADIENT_VALUES = 1024, 1 << 23
#: One sample at a time is as fast as a pass with fewer, or as one in which a layer gives more values.
_FEWEST_SAMPLES, _LAYER_VALUES = 16, 1 << 20
#: Layers in which no sample bears on another.
_APART = (
    *(nn.Sequential, nn.Linear, nn.Conv1d, nn.Conv2d, nn.GroupNorm, nn.LayerNorm, nn.MaxPool1d, nn.MaxPool2d),
    *(nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Flatten, nn.Identity, nn.Dropout),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
)
#: A layer that trains, its inputs, and the loss's gradient at its outputs.
Traced = tuple[nn.Module, Tensor, Tensor]
#: Of logits and labels.
Loss = Callable[[Tensor, Tensor], Tensor]


def squared_gradient_norms(model: Network, samples: Samples) -> Tensor:
    """Each sample's squared gradient norm, in evaluation mode, where no sample bears on another's loss."""
    model.module.eval()
    norms = []
    for batch, traced in _traced_batches(model, samples, partial(cross_entropy, reduction="sum")):
        if traced:
            norms.append(_squared_lengths(traced, _whole(traced)))
        else:
            norms += [_of_one(model, one)[None] for one in samples[batch.positions].batches(1)]
    return torch.cat(norms)


def _of_one(model: Network, one: Batch) -> Tensor:
    loss = cross_entropy(model(one.inputs).logits, one.labels)
    gradients = torch.autograd.grad(loss, model.trainable, materialize_grads=True)
    return torch.stack([gradient.to_dense().square().sum() for gradient in gradients]).sum()


def _sum_of_losses(loss: Loss, logits: Tensor, labels: Tensor) -> Tensor:
    return torch.stack([*map(loss, logits.split(1), labels.split(1))]).sum()


def summed_squared_gradients(model: Network, samples: Samples, loss: Loss) -> Tensor:
    """The sum of the squares of single samples' gradients, as a vector like the model's parameters."""
    total = torch.zeros_like(model.parameters)
    for batch, traced in _traced_batches(model, samples, partial(_sum_of_losses, loss)):
        pieces, whole = iter(model.split(total)), _whole(traced)
        for layer, inputs, slopes in traced:
            if layer in whole:
                for gradients in whole[layer]:
                    next(pieces).add_(gradients.square().sum(0))
                continue
            next(pieces).addmm_(slopes.square().T, inputs.square())
            if layer.bias is not None:
                next(pieces).add_(slopes.square().sum(0))
        for one in () if traced else samples[batch.positions].batches(1):
            total.add_(flat_gradient(model, loss(model(one.inputs).logits, one.labels)).square_())
    return total


def _traced_batches(model: Network, samples: Samples, loss: Loss) -> Iterator[tuple[Batch, list[Traced]]]:
    """Each batch with its trace, which is empty if its samples must go one at a time.

    They need not in a chain of known layers, or in one where only linear layers train, each on one vector a sample.
    """
    known = _known_layers(model)
    size = min(_largest_batch(model, known), _LAYER_VALUES // model.spec.widest)
    known = known if size >= _FEWEST_SAMPLES else []
    stack = list(model.module) if type(model.module) is nn.Sequential else []
    layers = known or [layer for layer in stack if type(layer) is nn.Linear]
    can_trace = _train_alone(model, layers)
    for batch in samples.batches(min(size, model.largest_pass(samples)) if known else None):
        traced = _trace(model, layers, batch, loss) if can_trace else []
        yield batch, traced if known or all(inputs.shape[:-1] == (len(batch),) for _, inputs, _ in traced) else []


def _known_layers(model: Network) -> list[nn.Module]:
    """The layers that train, if the model is a chain in which no sample can bear on another."""
    modules = [module for _, module in model.module.named_modules(remove_duplicate=False)]
    layers = [module for module in modules if [*module.parameters(recurse=False)]]
    known = all(type(each) in _APART and getattr(each, "start_dim", 1) > 0 for each in modules)
    return layers if known and not model.is_hooked and _train_alone(model, layers) else []


def _largest_batch(model: Network, layers: list[nn.Module]) -> int:
    outer, axes = 0, 1 + len(model.spec.input_shape)
    for layer in model.module.modules() if layers else ():
        if isinstance(layer, nn.Flatten):
            axes -= layer.end_dim % axes - layer.start_dim
        elif isinstance(layer, nn.Linear) and axes == 2:
            outer += layer.weight.numel()
    return min(_MOST_SAMPLES, max(1, _GRADIENT_VALUES // max(1, len(model.parameters) - outer)))


def _train_alone(model: Network, layers: list[nn.Module]) -> bool:
    """Whether the model trains these layers' parameters, each once, and no others."""
    return [id(tensor) for layer in layers for tensor in layer.parameters()] == [*map(id, model.trainable)]


def _trace(model: Network, layers: list[nn.Module], batch: Batch, loss: Loss) -> list[Traced]:
    given: list[Tensor] = []
    outputs: list[Tensor] = []
    in_place = any(type(each) not in _APART or getattr(each, "inplace", False) for each in model.module.modules())

    def record(_: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        given.append(arguments[0].detach())
        outputs.append(output)
        return output.clone() if in_place else output

    with ExitStack() as hooks, torch.enable_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record))
        total = loss(model.mask(model.forward(batch.inputs)), batch.labels)
    return list(zip(layers, given, torch.autograd.grad(total, outputs), strict=True))


def _whole(traced: list[Traced]) -> dict[nn.Module, list[Tensor]]:
    """Every sample's gradients, in the layers where they are no outer product."""
    return {each[0]: _of_layer(*each) for each in traced if type(each[0]) is not nn.Linear or each[1].dim() > 2}


def _squared_lengths(traced: list[Traced], whole: dict[nn.Module, list[Tensor]]) -> Tensor:
    outer = [(_squares(x) + (layer.bias is not None)) * _squares(y) for layer, x, y in traced if layer not in whole]
    return torch.stack([*outer, *map(_squares, chain(*whole.values()))]).sum(0)


def _squares(by_sample: Tensor) -> Tensor:
    # PyTorch sums pairwise. Its norms do not, and can be off by 0.3% on a large model.
    return by_sample.square().reshape(len(by_sample), -1).sum(1)


class ClippedSum:
    """Adds up samples' gradients, each cut to the length `clip`. One that is not finite counts as zero.

    Only a chain of known layers sees a whole batch. Any other model, and any loss of the user's own, is called on one
    sample at a time, so it cannot let one sample bear on another's gradient.
    """

    def __init__(self, model: Network, target: Target, loss: Callable[..., Tensor] | None, clip: float) -> None:
        self._model, self._target, self._own_loss, self._clip = model, target, loss, clip
        self._layers = _known_layers(model)
        self.largest_batch = _largest_batch(model, self._layers)
        self._vectorises = model.spec.takes != "graphs"

    def add(self, total: Tensor, batch: Batch, weights: Tensor) -> None:
        """Add the batch's clipped gradients, each times its weight, to a vector like the model's parameters."""
        model = self._model
        with model.fast_products(len(batch)):
            if self._layers:
                self._add_by_layer(total, batch, weights)
            elif gradients := self._vectorised(batch):
                self._add_whole(total, gradients, weights)
            else:
                for place in range(len(batch)):
                    self._add_whole(total, self._of_one(batch[place : place + 1]), weights[place : place + 1])

    def _add_by_layer(self, total: Tensor, batch: Batch, weights: Tensor) -> None:
        traced = _trace(self._model, self._layers, batch, self._summed_loss)
        whole = _whole(traced)
        factors = self._factors(_squared_lengths(traced, whole), weights)
        pieces = iter(self._model.split(total))
        for layer, inputs, slopes in traced:
            if layer in whole:
                for gradients in whole[layer]:
                    next(pieces).add_(torch.tensordot(factors, _finite(gradients), 1))
                continue
            slopes = _finite(slopes * factors[:, None])
            next(pieces).addmm_(slopes.T, _finite(inputs))
            if layer.bias is not None:
                next(pieces).add_(slopes.sum(0))

    def _add_whole(self, total: Tensor, by_parameter: list[Tensor], weights: Tensor) -> None:
        factors = self._factors(torch.stack([*map(_squares, by_parameter)]).sum(0), weights)
        for piece, gradients in zip(self._model.split(total), by_parameter, strict=True):
            piece.add_(torch.tensordot(factors, _finite(gradients), 1))

    def _factors(self, squares: Tensor, weights: Tensor) -> Tensor:
        lengths = squares.sqrt_().nan_to_num_(math.inf, math.inf)
        return weights * self._clip / lengths.clamp_(min=self._clip)

    def _summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self._own_loss is None:
            return self._target.batch_losses(logits[:, None], labels[:, None], None).sum()
        return _sum_of_losses(self._own_loss, logits, labels)

    def _vectorised(self, batch: Batch) -> list[Tensor] | None:
        """None for a model that `vmap` cannot follow, such as one that branches on its inputs."""
        model, loss = self._model, self._own_loss or self._target.loss

        def loss_of_one(values: dict[str, Tensor], inputs: Tensor, labels: Tensor) -> Tensor:
            logits = model.spec.logits(functional_call(model.module, values, (inputs[None],)), 1)
            return loss(model.mask(logits.float()), labels[None])

        if self._vectorises:
            # A fault of the model's own shows again in the loop.
            with suppress(Exception), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                values = {name: x.detach().clone() for name, x in model.module.named_parameters() if x.requires_grad}
                of_each = vmap(grad(loss_of_one), (None, 0, 0), randomness="different")
                return [*of_each(values, batch.inputs, batch.labels).values()]
        self._vectorises = False
        return None

    def _of_one(self, one: Batch) -> list[Tensor]:
        model, before = self._model, self._model.weights().clone()
        with torch.enable_grad():
            loss = (self._own_loss or self._target.loss)(model.mask(model.forward(one.inputs)), one.labels)
        gradients = torch.autograd.grad(loss, model.trainable, materialize_grads=True)
        # A pass may leave a trace of its sample in the weights, as an embedding's max_norm does.
        model.load(before)
        return [gradient.to_dense()[None] for gradient in gradients]


def _of_layer(layer: nn.Module, inputs: Tensor, slopes: Tensor) -> list[Tensor]:
    """For each of a layer's parameters, every sample's gradient."""

    def along_slope(values: dict[str, Tensor], one: Tensor, slope: Tensor) -> Tensor:
        return (functional_call(layer, values, (one[None],)) * slope).sum()  # type: ignore[no-any-return]

    values = {name: tensor.detach() for name, tensor in layer.named_parameters()}
    return [*vmap(grad(along_slope), (None, 0, 0))(values, inputs, slopes).values()]


def _finite(values: Tensor) -> Tensor:
    """A factor of 0 would not silence a NaN."""
    return values.nan_to_num(0, 0, 0)
