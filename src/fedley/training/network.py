"""Any `nn.Module`, with its tensors laid in flat vectors so that loading and summing are one operation."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, chain

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedley.core.errors import Refused
from fedley.training.alignment import aligned_copies, unaligned_slots
from fedley.training.backends import cudnn_switches
from fedley.training.crops import WholeSource
from fedley.training.head import FeatureTap
from fedley.training.model_spec import ModelSpec
from fedley.training.products import fast_products
from fedley.training.samples import Indices, Inputs, Samples
from fedley.updates.layout import Layout, Scope, Span
from fedley.updates.weights import Weights, is_finite

#: The logit of a class that nobody has reached. Finite, so that a softmax's 0 times it is 0.
MASKED = -1e9
#: Multiplications in one pass without gradients: few enough for its activations to stay in the cache.
PASS_COST = 300_000_000
#: On a GPU, the most samples in such a pass, and the most float32 values that one layer may give in it.
GPU_PASS_SAMPLES, GPU_PASS_VALUES = 1024, 1 << 25
LARGE_EMBEDDING = 1 << 18
HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


@dataclass(frozen=True)
class Outputs:
    """What a model makes of some inputs."""

    logits: Tensor
    _features: Tensor | None = None

    @property
    def features(self) -> Tensor:
        """The input of the layer that gives the logits."""
        if self._features is None:
            raise ValueError("No layer of the model gives its logits, so it has no features.")
        return self._features


class Network:
    """A model. Call it on inputs for `Outputs`, in which classes not yet reached are masked."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self.spec = spec
        self.device = device
        self.module = spec.copy_of_module(device).eval()
        self.trainable: list[Tensor] = [tensor for tensor in self.module.parameters() if tensor.requires_grad]
        self.batch_norms = [layer for layer in self.module.modules() if isinstance(layer, _BatchNorm)]
        self._recurrent = [layer for layer in self.module.modules() if isinstance(layer, nn.RNNBase)]
        linear = [layer for layer in self.module.modules() if isinstance(layer, nn.Linear)]
        self._largest_linear = max((layer.in_features * layer.out_features for layer in linear), default=0)
        #: By their weights' places in `trainable`, the embeddings whose rows are worth stepping one by one.
        self.large_embeddings = {
            place: layer
            for place, weight in enumerate(self.trainable)
            if device.type == "cpu" and weight.numel() >= LARGE_EMBEDDING
            for layer in self.module.modules()
            if type(layer) is nn.Embedding and layer.weight is weight and not (layer.sparse or layer.scale_grad_by_freq)
        }
        #: True for each class that is masked, or None if there is none.
        self.hidden: Tensor | None = None

        stored = self.module.state_dict().keys()
        buffers = dict(self.module.named_buffers())
        self._unstored = [(tensor, tensor.clone()) for name, tensor in buffers.items() if name not in stored]
        fitting = {name: tensor for name, tensor in buffers.items() if name in stored and fits_vectors(tensor)}
        # A constant such as a mask of −inf stays frozen, since a mean or a difference would make it NaN.
        shared = [tensor for name, tensor in fitting.items() if name in spec.moving or is_finite(tensor)]
        # A parameter that the model moves without gradients is state, as a buffer is.
        moved = {name: tensor for name, tensor in self.module.named_parameters() if not tensor.requires_grad}
        shared += [tensor for name, tensor in moved.items() if name in spec.moving]
        floats = [tensor for tensor in shared if tensor.is_floating_point()]
        self._counters = [tensor for tensor in shared if not tensor.is_floating_point()]
        self._no_counters = torch.zeros(0, dtype=torch.int64, device=device)

        self._values = torch.empty(sum(tensor.numel() for tensor in self.trainable + floats), device=device)
        trained = sum(tensor.numel() for tensor in self.trainable)
        #: The trainable parameters as one vector, which shares their memory.
        self.parameters, self._buffers = self._values[:trained], self._values[trained:]
        views = self.split(self.parameters) + self._views(self._buffers, floats)
        self._homes = list(zip(self.trainable + floats, views, strict=True))
        for tensor, view in self._homes:
            tensor.data = view.copy_(tensor.detach())
        self._unaligned = unaligned_slots(self.module, self.trainable + floats)
        slotted = {*map(id, shared), *(id(tensor) for tensor, _ in self._unstored)}
        self._slots = [
            (holder, name, tensor, name not in layer._non_persistent_buffers_set)
            for layer in self.module.modules()
            for holder in (layer._parameters, layer._buffers)
            for name, tensor in holder.items()
            if tensor is not None and id(tensor) in slotted
        ]
        spans = {
            id(tensor): Span(vector, stop - tensor.numel(), stop)
            for vector, tensors in zip(Weights._fields, (self.trainable, floats, self._counters), strict=True)
            for tensor, stop in zip(tensors, accumulate(each.numel() for each in tensors), strict=True)
        }
        named = self.module.named_parameters(remove_duplicate=False), self.module.named_buffers(remove_duplicate=False)
        self.layout = Layout({name: spans.get(id(tensor)) for name, tensor in chain(*named)}, spec.local, spec.server)

    def __call__(self, inputs: Inputs) -> Outputs:
        seen: list[Tensor] = []
        head = self.spec.head
        tap: AbstractContextManager[object] = FeatureTap(head.call, seen) if head.call else nullcontext()
        if head.linear is not None:
            tap = self.module.get_submodule(head.linear).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        with tap:
            logits = self.forward(inputs)
        # The model may have squeezed a lone sample's axis away.
        return Outputs(self.mask(logits), torch.atleast_2d(seen[-1].float()) if seen else None)

    def forward(self, inputs: Inputs) -> Tensor:
        """The logits, with no class masked."""
        # cuDNN's recurrent layers have no backward pass in evaluation mode, and PyTorch's own have.
        avoids_cudnn = torch.is_grad_enabled() and not all(layer.training for layer in self._recurrent)
        with cudnn_switches(enabled=False) if avoids_cudnn else nullcontext(), self.aligned():
            return self.spec.logits(self.module(self.arrange(inputs)), len(inputs)).float()

    def aligned(self) -> AbstractContextManager[None]:
        """Call a layer of `module` within this, so that a GPU's kernels can read its tensors."""
        return aligned_copies(self._unaligned) if self._unaligned else nullcontext()

    def logits(self, samples: Samples) -> Tensor:
        """The logits of many samples, in evaluation mode and without gradients."""
        if isinstance(samples.source, WholeSource):
            return samples.source.outputs(samples.rows, self.logits_of)
        return self.infer(samples, lambda inputs: self.mask(self.forward(inputs)))

    def features(self, samples: Samples) -> Tensor:
        """The inputs of the last layer for many samples, in evaluation mode and without gradients."""
        return self.infer(samples, lambda inputs: self(inputs).features)

    def names(self, scope: str) -> list[str]:
        """The names of its tensors that are shared, local, frozen or the server's."""
        return [name for name, own in self.layout.scopes.items() if own is Scope(scope)]

    def shared(self, vector: Tensor) -> Tensor:
        """Those entries of a vector like `parameters` that belong to shared tensors, and so may be sent."""
        return self.layout.shared_part(vector)

    def padded(self, shared: Tensor) -> Tensor:
        """The reverse of `shared`, with 0 for each entry of a local tensor."""
        return self.layout.with_zeros(shared)

    def shared_buffers(self) -> Tensor:
        return self.layout.shared_part(self._buffers, "buffers")

    def snapshot(self) -> Tensor:
        """A copy of the parameters and float buffers, to keep in a state or to send."""
        self.reclaim()
        return self._values.clone()

    def restore(self, snapshot: Tensor) -> None:
        self.reclaim()
        self._values.copy_(snapshot)

    @contextmanager
    def moving_only(self, names: Iterable[str]) -> Iterator[tuple[Callable[[Tensor], None], Callable[[], None]]]:
        """Hold all other tensors still, by functions that clear their gradients and undo their decay."""
        still = self.layout.spans_of([""]) - self.layout.spans_of(names)
        held = [slice(start, stop) for vector, start, stop in still if vector == "parameters"]
        before = self.weights().clone()

        def clear(gradient: Tensor) -> None:
            for span in held:
                gradient[span] = 0

        def put_back() -> None:
            for span in held:
                self.parameters[span] = before.parameters[span]

        yield clear, put_back
        after = self.weights()
        for vector, start, stop in still:
            getattr(after, vector)[start:stop] = getattr(before, vector)[start:stop]
        self.load(after)

    def reclaim(self) -> None:
        """Bring back what left the flat vectors by `weight.data = ...` or `self.buffer = ...`, with its values."""
        for holder, name, tensor, is_state in self._slots:
            if (other := holder[name]) is tensor:
                continue
            if other is not None and other.shape == tensor.shape and torch.can_cast(other.dtype, tensor.dtype):
                tensor.data.copy_(other.detach())
                holder[name] = tensor  # type: ignore[assignment]
            elif is_state:
                raise Refused(f"The model gave its buffer {name} another shape or type. Keep those as they began.")
        for tensor, view in self._homes:
            if tensor.data_ptr() != view.data_ptr():
                tensor.data = view.copy_(tensor.detach())

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of a vector like `parameters`, shaped like each of the module's trainable parameters."""
        return self._views(vector, self.trainable)

    @torch.no_grad()
    def infer(self, samples: Samples, function: Callable[[Inputs], Tensor]) -> Tensor:
        training = [layer for layer in self.module.modules() if layer.training]
        self.module.eval()
        size = self.largest_pass(samples)
        with self.fast_products(min(size, len(samples))):
            results = [function(samples[start : start + size].inputs()) for start in range(0, len(samples) or 1, size)]
        for layer in training:
            layer.training = True
        return torch.cat(results)

    @torch.no_grad()
    def logits_of(self, inputs: Inputs) -> Tensor:
        """The logits of inputs that fit one pass, in evaluation mode and without gradients."""
        with self.fast_products(len(inputs)):
            self.module.eval()
            return self.mask(self.forward(inputs))

    def largest_pass(self, samples: Samples) -> int:
        on_gpu = max(1, min(GPU_PASS_SAMPLES, GPU_PASS_VALUES // self.spec.widest))
        return min(samples.source.chunk, self.pass_size if self.device.type == "cpu" else on_gpu)

    def fast_products(self, batch_size: int, bfloat16: bool = False) -> AbstractContextManager[None]:
        return fast_products(self.device, batch_size * self._largest_linear, bfloat16)

    @property
    def is_hooked(self) -> bool:
        return any(
            "forward" in vars(layer) or any(getattr(layer, kind) for kind in HOOKS) for layer in self.module.modules()
        )

    @property
    def pass_size(self) -> int:
        return max(4 if self.spec.per_pixel else 32, PASS_COST // self.spec.cost)

    def weights(self) -> Weights:
        """The live state: its float vectors are not copies."""
        self.reclaim()
        counters = [tensor.flatten().long() for tensor in self._counters]
        joined = torch.cat(counters) if counters else self._no_counters
        return Weights(self.parameters, self._buffers, joined)

    def load(self, weights: Weights) -> None:
        self.load_buffers(weights.buffers, weights.counters)
        self.parameters.copy_(weights.parameters)
        # Or one client's traces would reach the next one on the same worker.
        for tensor, initial in self._unstored:
            tensor.copy_(initial)
        self.clear_gradients()

    def load_buffers(self, floats: Tensor, counters: Tensor) -> None:
        self.reclaim()
        self._buffers.copy_(floats)
        sizes = [tensor.numel() for tensor in self._counters]
        for tensor, values in zip(self._counters, counters.split(sizes), strict=True):
            tensor.copy_(values.view(tensor.shape))

    def clear_gradients(self) -> None:
        for tensor in self.trainable:
            tensor.grad = None

    def reach(self, classes: Indices) -> None:
        """Mask every class but these."""
        self.hidden = None
        if self.spec.has_classes and len(classes) < self.spec.outputs:
            hidden = torch.ones(self.spec.outputs, dtype=torch.bool)
            hidden[classes.tolist()] = False
            self.hidden = hidden.to(self.device)

    def mask(self, logits: Tensor) -> Tensor:
        return logits if self.hidden is None else logits.masked_fill(self.hidden, MASKED)

    def arrange(self, inputs: Inputs) -> Inputs:
        if not self.spec.channels_last:
            return inputs
        # contiguous() would leave one-channel images with strides that read as channels-first.
        return torch.empty_like(inputs, memory_format=torch.channels_last).copy_(inputs)

    def shaped(self, values: Tensor, like: Tensor) -> Tensor:
        """A view of one tensor's values, which lie along the last axis."""
        if like.dim() == 4 and self.spec.channels_last:
            count, channels, height, width = like.shape
            return values.view(*values.shape[:-1], count, height, width, channels).movedim(-1, -3)
        return values.view(values.shape[:-1] + like.shape)

    def _views(self, vector: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        pieces = vector.split([tensor.numel() for tensor in tensors], -1)
        return [self.shaped(values, tensor) for values, tensor in zip(pieces, tensors, strict=True)]


def fits_vectors(tensor: Tensor) -> bool:
    """Whether `Weights` can hold it exactly. Any other tensor keeps its dtype, and must stay as it is."""
    is_whole = not (tensor.is_floating_point() or tensor.is_complex())
    return tensor.layout == torch.strided and (is_whole or tensor.dtype == torch.float32)
