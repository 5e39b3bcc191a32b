"""Sparing the page faults that glibc's defaults cost a training loop."""

import ctypes
import mmap
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
#: The most that glibc will serve from its heap.
_LARGEST_BLOCK = 32 << 20
_KEPT = 256 << 20
_HUGE_BLOCKS = 5


@cache
def tune_heap() -> None:
    """Keep freed memory, or each step's activations go back to the kernel and are faulted in again for the next."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
    libc.mallopt(_M_TRIM_THRESHOLD, _KEPT)

    # Grow the heap and ask for huge pages there, where the kernel gives them on request. Untouched, they cost nothing.
    libc.malloc.restype = ctypes.c_void_p
    size = _LARGEST_BLOCK - (1 << 20)
    blocks = [block for _ in range(_HUGE_BLOCKS) if (block := libc.malloc(ctypes.c_size_t(size)))]
    for block in blocks:
        start = block - block % mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
