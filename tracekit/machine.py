"""This process's share of the machine: its cores, and the memory that it has freed."""

import ctypes
import os
from contextvars import ContextVar

# glibc keeps what is freed in an arena for each thread. Other C libraries have no such call.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # as in malloc.h


core_limit: ContextVar[int | None] = ContextVar("core_limit", default=None)
"""Set where a process shares its machine, as a Dask worker does."""


def cores() -> int:
    """Return how many cores this process should use, within `core_limit`."""
    return min(all_cores(), core_limit.get() or all_cores())


def all_cores() -> int:
    """Return how many cores this process may run on. A scheduler often grants only some."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def stop_keeping_large_blocks() -> None:
    """Have glibc return each block of 1 MiB or more when it is freed, for the rest of the process.

    By default each thread's heap keeps up to 64 MiB, which `release_free_memory` cannot reach.
    """
    if _malloc_trim is not None:  # which shows that this is glibc
        for option in (_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**20)


def release_free_memory() -> None:
    """Return freed memory to the operating system.

    Compiling leaves over 100 MiB behind, and each thread of a library a copy of its buffers.
    """
    if _malloc_trim is not None:
        _malloc_trim(0)
