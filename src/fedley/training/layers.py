"""Recognising, from a trace, a model of pooled convolutions and then linear layers, with ReLU between all."""

import math
import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import torch

from fedley.training.hardware import own_randomness
from fedley.training.model_spec import CPU
from fedley.training.network import Network
from fedley.training.trace import Call, tracing

#: These keep the values in their order.
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "clone")
_LETTERS = {"convolution": "c", "max_pool2d_with_indices": "p", "relu": "r", "relu_": "r", "addmm": "l"}


class Layer(NamedTuple):
    """As in c/layer.h. A linear layer has kernel 0, and `channels` inputs."""

    kernel: int
    channels: int
    height: int
    width: int
    units: int

    @property
    def taps(self) -> int:
        """The weights of one unit."""
        return self.channels * (self.kernel**2 or 1)

    @property
    def outputs(self) -> int:
        return self.units * math.prod((side - self.kernel + 1) // 2 if side else 1 for side in self[2:4])


def find_layers(network: Network, batch_size: int) -> list[Layer] | None:
    """The model's layers, however it is written, or None unless they are all that it computes."""
    spec, ranks = network.spec, "".join(str(each.dim()) for each in network.module.parameters())
    # This spares other models a trace.
    if spec.takes != "values" or not re.fullmatch("(41)*(21)+", ranks) or any(True for _ in network.module.buffers()):
        return None
    # A model that fails under a trace may still run without one.
    with suppress(Exception), own_randomness(), torch.enable_grad():
        if not (spec.moving or spec.scratch or spec.has_unused or network.is_hooked):
            # A GPU would need aligned copies of the weights, which a trace takes for further layers.
            network = network if network.device == CPU else Network(spec, CPU)
            layers = _traced_layers(network, min(batch_size, 128))
            return layers if layers == _traced_layers(network, 1) else None
    return None


def _traced_layers(network: Network, count: int) -> list[Layer] | None:
    inputs = network.arrange(network.spec.trial_inputs(count, network.device))
    errors = inputs.new_ones(count, network.spec.outputs)
    with tracing(network.module) as trace:
        logits = network.spec.logits(network.module(inputs), count)
        torch.autograd.grad(logits, network.trainable, errors, allow_unused=True)
    chain: list[Call] = []
    value = trace[logits]
    while (call := value.made_by) and _name(call) in (*_RESHAPES, *_LETTERS):
        chain.insert(0, call)
        value = call.args[_name(call) == "addmm"]
    chain = [call for call in chain if _name(call) in _LETTERS]
    letters = "".join(_LETTERS[_name(call)] for call in chain)
    if value.tensor is not inputs or not re.fullmatch("(cpr|crp)*(lr)*l", letters):
        return None
    # Any other call would be a side effect, or a gradient of the model's own.
    convolutions, linear, relus = map(letters.count, "clr")
    backward = {"convolution_backward": convolutions, "max_pool2d_with_indices_backward": convolutions, "sum": linear}
    backward |= {"threshold_backward": relus, "mm": 2 * linear - (not convolutions)}
    called = Counter(_name(call) for call in trace.calls if not call.operator.is_view and _name(call) not in _RESHAPES)
    if called != Counter(map(_name, chain)) + Counter(backward):
        return None

    layers, tensors, shape = [], list[object](), None
    for letter, call in zip(letters, chain, strict=True):
        taken = call.args[letter == "l"].tensor.shape
        if taken[0] != count or (letter in "cp" and taken != (shape or taken)):
            return None
        if letter == "c":
            _, weight, bias, stride, padding, dilation, transposed, _, groups = call.args
            units, _, kernel, across = weight.tensor.shape
            if {*stride, *dilation, groups} != {1} or any(padding) or transposed or kernel != across:
                return None
            layers.append(Layer(kernel, taken[1], taken[2], taken[3], units))
        elif letter == "l":
            bias, _, turned = call.args
            if call.kwargs or not turned.made_by or _name(turned.made_by) != "t":
                return None
            layers.append(Layer(0, math.prod(taken[1:]), 0, 0, len((weight := turned.made_by.args[0]).tensor)))
        elif letter == "p" and (len(call.args) > 3 or {size for sizes in call.args[1:] for size in sizes} != {2}):
            return None
        if letter in "cl":
            tensors += weight.tensor, bias and len(bias.tensor) == layers[-1].units and bias.tensor
        shape = shape if letter == "r" else call.results[0] and call.results[0].tensor.shape
    # Rules out a missing bias, and frozen or tied weights.
    return layers if list(map(id, tensors)) == list(map(id, network.trainable)) else None


def _name(call: Call) -> str:
    name: str = call.operator.overloadpacket.__name__
    return name
