"""Giving freed memory back to the system."""

import ctypes

# glibc keeps what is freed in an arena for each thread. Other C libraries have no such call.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def release_free_memory() -> None:
    """Compiling leaves over 100 MiB behind, and each of XLA's threads a copy of its buffers."""
    if _malloc_trim is not None:
        _malloc_trim(0)
