"""Building a model once, and finding out by a trial pass how it can be trained."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import group_norm, pad
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fedley.core.errors import FedleyError, Refused
from fedley.core.randomness import frozen_rng, keyed_seed
from fedley.models import ModelFunction
from fedley.models.language import LanguageModel
from fedley.models.pretrained import FineTuned
from fedley.training.base_weights import (
    SMALLEST_BASE,
    Base,
    copy_beside_base,
    find_base,
    free_unused_bases,
    frozen_parameters,
)
from fedley.training.graph_batch import trial_graphs
from fedley.training.hardware import own_randomness
from fedley.training.head import Head, find_head
from fedley.training.samples import Inputs

#: Standardised values, token ids as they are, or molecules' graphs.
Takes = Literal["values", "tokens", "graphs"]

CPU = torch.device("cpu")


@dataclass(frozen=True)
class ModelSpec:
    """A freshly initialised module, which every process copies, and what a trial pass showed."""

    module: nn.Module
    input_shape: tuple[int, ...]
    outputs: int
    #: Whether the outputs are the classes, and so are masked until they are reached.
    has_classes: bool
    #: One more than the largest token id, if the inputs are ids.
    vocabulary: int | None
    takes: Takes
    #: Whether it gives the outputs for each pixel of a picture.
    per_pixel: bool = False
    #: Whether images and kernels are kept channels-last, in which convolutions are faster.
    channels_last: bool = False
    head: Head = field(default_factory=Head)
    #: Multiplications for one sample's forward pass, for dividing work.
    cost: int = 1
    #: The most values that a layer gives for one sample.
    widest: int = 1
    #: Whether a trainable parameter got no gradient.
    has_unused: bool = False
    #: Whether it draws random numbers as it trains, as dropout does.
    draws: bool = False
    #: The tensors and modules that stay on each client.
    local: tuple[str, ...] = ()
    #: The buffers that only the server changes.
    server: tuple[str, ...] = ()
    base: Base | None = None
    #: The buffers, and the parameters without gradients, that the model changes as it trains. Both are state.
    moving: frozenset[str] = frozenset()
    #: What it changes outside its `state_dict`, with no effect on later steps.
    scratch: frozenset[str] = frozenset()

    def copy_of_module(self, device: torch.device = CPU) -> nn.Module:
        return copy_beside_base(self.module, self.base, device)

    @property
    def pretrained(self) -> str | None:
        """A sentence for the report, if the model may know more than the run taught it. Constants do not count."""
        if isinstance(self.module, FineTuned):
            return self.module.source.sentence
        frozen: set[Tensor] = {each for name, each in frozen_parameters(self.module).items() if name not in self.moving}
        frozen.update(map(self.module.get_buffer, self.server))
        if not any(tensor.dim() > 1 for tensor in frozen):
            return None
        return f"The model has {sum(tensor.numel() for tensor in frozen):,} frozen weights, which count as pretrained."

    def logits(self, returned: Any, count: int) -> Tensor:
        """Sample × output, from what the module returns for `count` samples. It may have squeezed either axis."""
        logits = main_output(returned)
        if logits.dim() < 2:
            logits = logits.reshape(1, -1) if count == 1 else logits[:, None]
        # A softmax over (0, z) is the sigmoid of z.
        is_binary = (self.has_classes or self.per_pixel) and (logits.shape[1], self.outputs) == (1, 2)
        return pad(logits, (0, 0) * (logits.dim() - 2) + (1, 0)) if is_binary else logits

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.outputs, *self.input_shape[1:]) if self.per_pixel else (self.outputs,)

    def trial_inputs(self, count: int, device: torch.device) -> Inputs:
        """Fixed noise. A model file keeps the outputs on it, so it must never change."""
        if self.takes == "graphs":
            return trial_graphs(count, device)
        if isinstance(self.module, LanguageModel):
            return self.module.trial_inputs(count).to(device)
        rng, shape = frozen_rng("trial inputs"), (count, *self.input_shape)
        if self.takes == "values":
            return torch.tensor(rng.standard_normal(shape), dtype=torch.float32, device=device)
        ids = rng.randint(0, self.vocabulary, shape)
        # So that an embedding which is too small shows at once.
        ids.flat[0] = (self.vocabulary or 1) - 1
        return torch.tensor(ids, dtype=torch.int64, device=device)

    def check_token_ids(self, inputs: NDArray[Any], what: str) -> None:
        """Refuse ids beyond the training data's, unless the model takes them."""
        if self.takes != "tokens" or (largest := int(inputs.max())) < (self.vocabulary or 0):
            return
        trial = replace(self, vocabulary=largest + 1).trial_inputs(2, CPU)
        try:
            with torch.no_grad():
                self.copy_of_module().eval()(trial)
        except (IndexError, RuntimeError):
            raise Refused(
                f"{what} has the token id {largest}, which is beyond the model's embedding. Give unknown tokens an id "
                f"that the model has, or train one whose embedding has {largest + 1:,} rows."
            ) from None


def build_model(
    function: ModelFunction,
    input_shape: tuple[int, ...],
    outputs: int,
    seed: int,
    has_classes: bool = True,
    vocabulary: int | None = None,
    smallest_base: int | None = SMALLEST_BASE,
    per_pixel: bool = False,
) -> ModelSpec:
    """Build and try a model. Token ids reach it as integers if it can take those, or else as standardised values.

    Frozen weights are its base if they take `smallest_base` bytes or more, and always for one that is `FineTuned`.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(keyed_seed(seed, "weights"))
        kinds: list[Takes] = ["tokens", "values"] if vocabulary else ["values"]
        try:
            module = function(input_shape, outputs)
            if not isinstance(module, nn.Module):
                raise TypeError(f"it returned {type(module).__name__}")
            _check_dtypes(module)
            kinds = ["graphs"] if getattr(module, "takes_graphs", False) else kinds
            spec = ModelSpec(module.cpu(), input_shape, outputs, has_classes, vocabulary, kinds[0], per_pixel)
            return _first_that_runs(
                [replace(spec, takes=kind) for kind in kinds], 0 if isinstance(module, FineTuned) else smallest_base
            )
        except FedleyError:
            raise
        except Exception as error:
            shape = f"shape (n, {', '.join(map(str, input_shape))})"
            batch = {"values": shape, "tokens": f"token ids of {shape}, below {vocabulary},", "graphs": "n graphs"}
            raise Refused(
                f"The model does not fit the data ({type(error).__name__}: {error}). It should be a function "
                f"(input_shape, outputs) -> nn.Module, whose module maps a batch of {batch[kinds[0]]} to trainable "
                f"logits of shape (n, {outputs}{', height, width' * per_pixel})."
            ) from error


def _check_dtypes(module: nn.Module) -> None:
    for name, tensor in module.named_parameters():
        if tensor.requires_grad and tensor.dtype != torch.float32:
            raise Refused(
                f"The model's parameter {name} is {tensor.dtype}, and Fedley trains and sends parameters in float32 "
                "only. Build it in float32, with a complex weight as two real ones. For 16-bit arithmetic, give "
                "--precision bfloat16."
            )


def with_repeatable_base(build: Callable[..., ModelSpec]) -> ModelSpec:
    """Build a user's model. It gets no base if it changes its frozen weights, or builds other ones each time."""
    with own_randomness():
        spec = build()
        if (base := spec.base) is None or isinstance(spec.module, FineTuned):
            return spec
        if base.names.isdisjoint(spec.moving) and base.is_unchanged_in(spec.module):
            # So that two bases are never held at once.
            del spec
            free_unused_bases()
            if (spec := build()).base == base:
                return spec
    return build(smallest_base=None)


def _first_that_runs(specs: list[ModelSpec], smallest_base: int | None) -> ModelSpec:
    errors = []
    for spec in specs:
        inputs = spec.trial_inputs(2, CPU)
        try:
            with torch.no_grad():
                # This also gives lazy layers their shapes.
                spec.module.eval()(inputs)
            spec = replace(spec, base=None if smallest_base is None else find_base(spec.module, smallest_base))
            tried = replace(_trial(spec, spec.copy_of_module(), inputs), head=_head(spec, inputs))
        except Exception as error:
            errors.append(error)
        else:
            return replace(tried, channels_last=_runs_channels_last(spec, inputs))
    raise errors[0]


def main_output(returned: Any) -> Tensor:
    if isinstance(returned, Mapping) and "logits" in returned:
        returned = returned["logits"]
    elif hasattr(returned, "logits"):
        returned = returned.logits
    elif isinstance(returned, tuple | list) and returned:
        returned = returned[0]
    if not isinstance(returned, Tensor):
        raise TypeError(f"it gave a {type(returned).__name__}, not a tensor, a tuple of them or a mapping with logits")
    return returned


def _trial(spec: ModelSpec, module: nn.Module, inputs: Inputs) -> ModelSpec:
    cost, sizes = 0, [len(inputs)]

    def observe(layer: nn.Module, _: Any, output: Any) -> None:
        nonlocal cost
        if isinstance(layer, nn.RNNBase):
            cost += spec.input_shape[0] * sum(tensor.numel() for tensor in layer.parameters())
        else:
            cost += main_output(output).numel() // len(inputs) * layer.get_parameter("weight")[0].numel()

    def measure(_: nn.Module, __: Any, output: Any) -> None:
        sizes.extend(each.numel() for each in tree_leaves(output) if isinstance(each, Tensor))

    for layer in module.modules():
        if not isinstance(layer, torch.jit.ScriptModule) and layer._parameters:
            layer.register_forward_hook(measure)
        weighted = isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d) and "weight" in layer._parameters
        if weighted or isinstance(layer, nn.RNNBase):
            layer.register_forward_hook(observe)
    before, buffers = torch.get_rng_state(), {name: each.clone() for name, each in module.named_buffers()}
    with torch.enable_grad():
        returned = module.train()(inputs)
        if (logits := spec.logits(returned, len(inputs))).shape != (len(inputs), *spec.output_shape):
            raise ValueError(f"{len(inputs)} samples gave {tuple(main_output(returned).shape)}")
        logits.sum().backward()
    cost = max(cost, sum(parameter.numel() for parameter in module.parameters()))
    unused = any(tensor.requires_grad and tensor.grad is None for tensor in module.parameters())
    dense = ((name, each) for name, each in module.named_buffers() if each.layout == torch.strided)
    moving = frozenset(name for name, each in dense if name in buffers and not torch.equal(each, buffers[name]))
    draws = not torch.equal(before, torch.get_rng_state())
    return replace(spec, cost=cost, widest=max(sizes) // len(inputs), has_unused=unused, moving=moving, draws=draws)


@torch.no_grad()
def _head(spec: ModelSpec, inputs: Inputs) -> Head:
    """The head in training and in evaluation together, since a model may predict by other layers than it trains."""
    if isinstance(spec.module, LanguageModel):  # its last layer takes tokens, and not samples
        return Head()
    module = spec.copy_of_module()
    trained, scored = (find_head(module.train(mode), inputs, main_output) for mode in (True, False))
    names = tuple(sorted({*trained.names, *scored.names}))
    # A map of features for each pixel is no vector for a sample.
    return Head(names) if spec.per_pixel else replace(trained, names=names)


class _GroupNormGuard(TorchFunctionMode):
    """PyTorch 2.13 crashes in the backward pass of a channels-last group norm whose input needs no gradient."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (group_norm, torch.group_norm) and args and result.requires_grad and not args[0].requires_grad:
            raise RuntimeError("a group norm trains on inputs that need no gradient")
        return result


def _runs_channels_last(spec: ModelSpec, inputs: Inputs) -> bool:
    if spec.takes != "values" or inputs.dim() != 4:
        return False
    if not any(isinstance(layer, nn.Conv2d) for layer in spec.module.modules()):
        return False
    try:
        converted = spec.copy_of_module().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        with _GroupNormGuard():
            _trial(spec, converted, inputs.contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        # Such as a view() of a feature map.
        return False
    return True
