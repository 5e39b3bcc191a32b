"""What this machine permits."""

import contextlib
import math
import os
from pathlib import Path


def permitted_cores() -> int:
    """The cores that this process may use, under its affinity mask and any container quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        # A missing file, "max" and -1 all mean no quota.
        with contextlib.suppress(OSError, ValueError):
            words = " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files).split()
            quota, period = map(int, words)
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores
