"""Prints, as JSON, each model's operations for a sample, and this machine's float32 matmul rate."""

import json
import os
import time

import torch
from torch import nn

from benchmarks.contenders.models import IMAGE_SHAPE, MODELS

MATRIX_SIZES = (512, 1024, 2048)
SECONDS_A_SIZE = 0.7


def training_flops(model: nn.Module) -> int:
    """Of textbook SGD on one sample: each layer's output, weight gradient and input gradient."""
    forward_flops: list[int] = []
    x = torch.zeros(1, *IMAGE_SHAPE)
    for layer in model.children():
        x = layer(x)
        if isinstance(layer, nn.Linear | nn.Conv2d):
            forward_flops.append(2 * x.numel() * layer.weight[0].numel())
    return 3 * sum(forward_flops) - forward_flops[0]  # the first layer needs no input gradient


def matmul_rate(size: int) -> float:
    a, b, product = torch.randn(3, size, size)
    # The faster of PyTorch's two libraries: on AMD processors its default, MKL, reaches half of oneDNN's rate.
    ways = [lambda: torch.mm(a, b, out=product)]
    if torch.backends.mkldnn.is_available():
        ways.append(lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))
    best = float("inf")
    for multiply in ways:
        deadline = time.perf_counter() + SECONDS_A_SIZE
        while (start := time.perf_counter()) < deadline:
            multiply()
            best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


if __name__ == "__main__":
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    flops = {name: training_flops(build()) for name, build in MODELS.items()}
    print(json.dumps({"sample_flops": flops, "flops_a_second": max(map(matmul_rate, MATRIX_SIZES))}))
