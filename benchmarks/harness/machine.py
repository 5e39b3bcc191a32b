"""The hardware, and what it can do."""

import json
import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.harness import process

CORES = len(os.sched_getaffinity(0))
NOTABLE_FEATURES = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "bf16")


@dataclass(frozen=True)
class Arithmetic:
    sample_flops: dict[str, int]
    """For each model, the operations of training on one sample."""
    flops_a_second: float
    """Of float32 matrix products on all cores."""


def measure_arithmetic() -> Arithmetic:
    output = process.run([sys.executable, "-m", "benchmarks.contenders.arithmetic"]).output
    return Arithmetic(**json.loads(output.splitlines()[-1]))


def describe() -> str:
    info = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.+)$", info, re.MULTILINE)
    features = ", ".join(feature for feature in NOTABLE_FEATURES if feature in info.split())
    return (
        f"Hardware: {model[1] if model else platform.machine()} ({features}), {CORES} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB. Python {platform.python_version()}. "
        f"Load average before the start: {os.getloadavg()[0]:.2f}."
    )
