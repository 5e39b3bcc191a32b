"""The fastest path, for a stack of linear layers on the CPU: a client's whole training is one call of native.c."""

import ctypes
from ctypes import c_double, c_float, c_int64, c_void_p

import numpy as np
import torch
from torch import Tensor

from fedley.training.network import Network
from fedley.training.samples import Source
from fedley.training.schedule import LocalPlan, Schedule
from fedley.training.sgd import Pull
from fedley.training.stack import Stack

#: Beyond this a batch no longer fits the cache, and PyTorch's calls no longer matter.
LARGEST_BATCH = 128
_ERRORS = {
    1: lambda: MemoryError("There is no memory for a batch's activations."),
    2: lambda: IndexError("A sample's row or label is out of range."),
}


class _Model(ctypes.Structure):
    _fields_ = (
        ("layers", c_int64),
        ("widths", c_void_p),
        ("parameters", c_void_p),
        ("data", c_void_p),
        ("data_rows", c_int64),
        ("data_is_bytes", c_int64),
        ("mean", c_void_p),
        ("scale", c_void_p),
    )


def suits(network: Network, stack: Stack, plan: LocalPlan) -> bool:
    on_cpu = network.device.type == "cpu"
    return on_cpu and stack.trunk is None and not plan.bfloat16 and plan.batch_size <= LARGEST_BATCH


class NativeTrainer:
    """Trains `network` on samples of `source`. It holds both, since the compiled code keeps their addresses."""

    def __init__(self, library: ctypes.CDLL, network: Network, stack: Stack, source: Source) -> None:
        self._network, self._source = network, source
        weights = [weight for weight, _ in stack.layers(network, network.parameters)]
        self._widths = np.array([weights[0].shape[1], *map(len, weights)], np.int64)
        self._data = np.ascontiguousarray(source.raw, np.uint8 if source.dtype == torch.uint8 else np.float32)
        standardise = source.standardise
        self._mean, self._scale = (
            each.expand(source.shape).contiguous() for each in (standardise.mean, standardise.scale)
        )
        if self._mean.numel() != self._widths[0]:
            raise ValueError(f"The first layer takes {self._widths[0]} values, but a sample has {self._mean.numel()}.")
        self._model = _Model(
            len(weights),
            self._widths.ctypes.data,
            network.parameters.data_ptr(),
            self._data.ctypes.data,
            len(self._data),
            source.dtype == torch.uint8,
            self._mean.data_ptr(),
            self._scale.data_ptr(),
        )
        self._train = library.train
        self._train.argtypes = (
            *(c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_void_p, c_void_p, c_int64),
            *(c_void_p, c_float, c_float, c_void_p, c_float, c_void_p),
        )

    def train(self, start: Tensor, schedule: Schedule, plan: LocalPlan, pull: Pull) -> float:
        """As `sgd.train` with no hooks, from the parameters `start`, which spares loading them first."""
        samples, hidden, loss = schedule.samples, self._network.hidden, c_double()
        count = len(schedule.order)
        numbers = np.concatenate(
            [samples.rows[schedule.order], samples.labels[schedule.order], schedule.sizes], dtype=np.int64
        )
        made = None if samples.made is None else samples.made.contiguous()
        anchor, share = pull.constant_term()
        address = numbers.ctypes.data
        status = self._train(
            ctypes.addressof(self._model),
            start.data_ptr(),
            *((None, 0) if made is None else (made.data_ptr(), len(made))),
            *(address, address + 8 * count, address + 16 * count, len(schedule.sizes)),
            None if hidden is None else hidden.data_ptr(),
            *(plan.lr, 1 - plan.lr * pull.strength, None if anchor is None else anchor.data_ptr(), plan.lr * share),
            ctypes.addressof(loss),
        )
        if status:
            raise _ERRORS[status]()
        return loss.value / count
