"""This process's share of the machine: its cores, and the memory that it has freed."""

import ctypes
import os
from contextvars import ContextVar

# glibc keeps what is freed in an arena for each thread. Other C libraries have no such call.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


core_limit: ContextVar[int | None] = ContextVar("core_limit", default=None)
"""Set where a process shares its machine, as a Dask worker does."""


def cores() -> int:
    return min(all_cores(), core_limit.get() or all_cores())


def all_cores() -> int:
    """A scheduler often grants fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def release_free_memory() -> None:
    """Compiling leaves over 100 MiB behind, and a library's threads each a copy of its buffers."""
    if _malloc_trim is not None:
        _malloc_trim(0)
