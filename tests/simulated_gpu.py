"""A GPU that is not there. Tensors are marked as being on it and computed on the CPU, so results keep their bits.

It refuses what a real one would, and counts the times that the host would wait for it. It cannot show speed,
rounding, memory or a fault in a kernel.
"""

import re
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchgen
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

CPU = torch.device("cpu")
#: These read a value on the host, or give a result whose shape depends on the values.
WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"}
WAITS |= {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
#: These take tensors on two devices.
CROSSING = {"copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
#: CUDA's kernels for these may take their weights to start on a 16-byte boundary. The value is the input's place.
ALIGNED = {"addmm": 1} | dict.fromkeys(("linear", "conv1d", "conv2d", "batch_norm", "layer_norm", "group_norm"), 0)
TRAINERS = ("fedley.training.eager", "fedley.training.stacked")
SIMULATED = "on_simulated_gpu"


class DeviceFault(BaseException):
    """Not an `Exception`, so that no fallback in the product can hide it."""


def _unwrapped(tensor):
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    return tensor


def _storage(tensor):
    tensor = _unwrapped(tensor)
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _on_gpu(tensor):
    return hasattr(_storage(tensor), SIMULATED)


def _leaves(value):
    if isinstance(value, list | tuple):
        for each in value:
            yield from _leaves(each)
    else:
        yield value


def _tensors(*values):
    return [each for each in _leaves(values) if isinstance(each, Tensor)]


@cache
def missing_on_mps():
    """The operators that have a CPU kernel and none for MPS, by the installed PyTorch's own table."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = dict(re.findall(r"^- func: ([\w.]+)(.*\n(?:[ #].*\n)*)", table.read_text(), re.M))

    def backends(entry):
        delegate = re.search(r"structured_delegate: (\S+)", entry)
        own = " ".join(re.findall(r"^    (\w[\w, ]*):", entry, re.M)).replace(",", " ").split()
        return {*own, *(backends(entries[delegate[1]]) if delegate else ())}

    found = {name: backends(entry) for name, entry in entries.items()}
    # An operator that CUDA lacks too is the CPU's own way of doing what a GPU does otherwise.
    portable = {"MPS", "CompositeExplicitAutograd", "CompositeImplicitAutograd"}
    return {name for name, has in found.items() if {"CPU", "CUDA"} <= has and not has & portable}


class _MpsOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (name := func.name().removeprefix("aten::")) in missing_on_mps():
            raise DeviceFault(f"MPS has no operator {name}")
        return func(*args, **(kwargs or {}))


class SimulatedGpu(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 0)
        #: The waits within a trainer's local steps, by the line that waited.
        self.waits = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, args, kwargs)
        if name in ("_parse_to", "device"):
            return func(*args, **kwargs)
        tensors = _tensors(args, *kwargs.values())
        there = used = any(map(_on_gpu, tensors))
        # transformers builds a model on the device meta, where nothing is drawn.
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            there, kwargs["device"] = torch.device(kwargs["device"]).type != "cpu", CPU
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if name == "pin_memory":
            return args[0].clone()
        if not (there or used):
            return func(*args, **kwargs)
        if name == "numpy" and kwargs.get("force"):
            return self._moved("cpu", (args[0].detach(),), {}).numpy()
        if name in ("tensor", "as_tensor", "new_tensor") and not (there and _on_device(args[-1])):
            self._wait()
            return self._marked(func(*args, **kwargs).clone(), there)
        self._check(name, args, kwargs, tensors)
        with _MpsOperators() if self.device.type == "mps" else nullcontext():
            result = func(*args, **kwargs)
        if name in RECURRENT:
            self._guard_backward(args, result[0])
        if name == "grad":
            return tuple(self._marked(each, _on_gpu(of)) for each, of in zip(result, _tensors(args[1]), strict=True))
        # What is changed in place stays where it is.
        return result if any(result is each for each in tensors) else self._marked(result, there)

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", None)
        if name not in ("device", "is_cpu", "is_cuda", "is_mps", "grad") or not _on_gpu(tensor):
            return getter(tensor)
        if name == "grad":
            return self._marked(getter(tensor), True)
        return self.device if name == "device" else name == f"is_{self.device.type}"

    def _moved(self, name, args, kwargs):
        tensor, *rest = args
        there = was_there = _on_gpu(tensor)
        options = {key: value for key, value in kwargs.items() if key != "device"}
        for given in ({"cpu": CPU, "cuda": self.device}.get(name), kwargs.get("device"), *rest):
            if isinstance(given, Tensor):
                there, options["dtype"] = _on_gpu(given), given.dtype
            elif isinstance(given, torch.device | str):
                there = torch.device(given).type != "cpu"
            elif isinstance(given, torch.dtype):
                options["dtype"] = given
        if there != was_there:
            options["copy"] = True
            if was_there or not options.get("non_blocking"):
                self._wait()
        return self._marked(tensor.to(**options), there)

    def _check(self, name, args, kwargs, tensors):
        # A number held as a tensor on the CPU goes with any device.
        on_host = [each for each in tensors if each.dim() and not _on_gpu(each)]
        if name in ("numpy", "__array__"):
            raise DeviceFault("A tensor on the GPU cannot become a NumPy array")
        if (generator := kwargs.get("generator")) is not None and generator.device.type == "cpu":
            raise DeviceFault(f"{name} draws on the GPU from a generator of the CPU")
        if name in ALIGNED and self.device.type == "cuda":
            weights = [_unwrapped(each) for place, each in enumerate(tensors) if place != ALIGNED[name]]
            if any(
                each.layout == torch.strided and each.storage_offset() * each.element_size() % 16 for each in weights
            ):
                raise DeviceFault(f"{name} meets a misaligned address")
        if name in ("__getitem__", "__setitem__"):
            self._check_indexing(*args)
        elif name in CROSSING:
            if on_host and name.endswith("copy_") and not kwargs.get("non_blocking"):
                self._wait()
        elif on_host and any(map(_on_gpu, tensors)) and not name.endswith("_like"):
            raise DeviceFault(f"{name} takes tensors on two devices")
        elif name in WAITS or (name == "where" and len(args) == 1):
            self._wait()

    def _check_indexing(self, tensor, index, value=None):
        indices = [each for each in (index if isinstance(index, tuple) else [index]) if _is_array(each)]
        if not _on_gpu(tensor) and any(_on_device(each) and each.dim() for each in indices):
            raise DeviceFault("A tensor on the CPU is indexed by one on the GPU")
        if indices and isinstance(value, Tensor) and value.dim() and _on_gpu(value) != _on_gpu(tensor):
            raise DeviceFault("Indexed assignment takes tensors on two devices")
        if any(not _on_device(each) or each.dtype == torch.bool or not each.dim() for each in indices):
            self._wait()

    def _guard_backward(self, args, output):
        _, training, *_ = (each for each in args if isinstance(each, bool))

        def refuse(_):
            raise DeviceFault("cudnn RNN backward can only be called in training mode")

        if self.device.type == "cuda" and torch.backends.cudnn.enabled and not training and output.requires_grad:
            output.register_hook(refuse)

    def _marked(self, result, there):
        for tensor in _tensors(result) if there else ():
            if tensor.dtype == torch.float64 and self.device.type == "mps":
                raise DeviceFault("MPS has no float64")
            setattr(_storage(tensor), SIMULATED, True)
        return result

    def _wait(self):
        stack = [(frame.f_globals.get("__name__", ""), line) for frame, line in traceback.walk_stack(None)]
        if any(module.startswith(TRAINERS) for module, _ in stack):
            self.waits[next(place for place in stack if place[0].startswith("fedley"))] += 1


def _on_device(value):
    return isinstance(value, Tensor) and _on_gpu(value)


def _is_array(index):
    return isinstance(index, list | np.ndarray) or _on_device(index) or (isinstance(index, Tensor) and index.dim() > 0)


@contextmanager
def simulated_gpu(kind="cuda", memory=2**34, count=1, capability=(9, 0)):
    """`kind` is cuda or mps. Gives the mode, whose `generator` stands for the device's own."""
    gpu = SimulatedGpu(kind)
    gpu.generator = generator = torch.Generator()
    answers = {"synchronize": None, "empty_cache": None, "device_count": count, "is_available": True}
    if kind == "cuda":
        answers |= {"is_initialized": True, "current_device": 0, "mem_get_info": (memory, memory)}
        answers |= {"get_device_capability": capability, "get_device_name": "Simulated GPU"}
        answers |= {"memory_reserved": 0, "memory_allocated": 0, "is_current_stream_capturing": False}
        # A tiny `memory` stands for a GPU that is nearly full.
        properties = SimpleNamespace(total_memory=max(memory, 2**30))
        answers |= {"is_bf16_supported": True, "get_device_properties": properties}
    else:
        answers |= {"recommended_max_memory": memory, "current_allocated_memory": 0, "driver_allocated_memory": 0}
    module = getattr(torch, kind)
    with pytest.MonkeyPatch.context() as patch:
        for name, answer in answers.items():
            patch.setattr(module, name, lambda *_, answer=answer, **__: answer)
        patch.setattr(module, "get_rng_state", lambda *_: generator.get_state())
        patch.setattr(module, "set_rng_state", lambda state, *_: generator.set_state(state))
        patch.setattr(module, "manual_seed_all" if kind == "cuda" else "manual_seed", generator.manual_seed)
        patch.setattr(torch.backends.mps, "is_available", lambda: kind == "mps")
        with gpu:
            yield gpu
