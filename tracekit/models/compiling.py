"""Compiling, in a way that leaves the process no larger than XLA's own account of it."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator
from typing import Any

import jax

from tracekit.machine import release_free_memory
from tracekit.models.compile_cache import compile_cache

# The YNNPACK kernels for sums and products allocate at each call, unseen by memory_analysis().
# That fragments glibc's heap: by over 500 MiB for 20,000 normals on one core.
_LIBRARY_KERNELS = "xla_cpu_experimental_ynn_fusion_type"

_TRACING = threading.RLock()  # NumPyro's handlers are one stack for all threads


@contextlib.contextmanager
def preparing() -> Iterator[None]:
    """For tracing and compiling a model."""
    with _TRACING, compile_cache():
        yield
    gc.collect()  # tracing leaves cycles, which would pile up from call to call
    release_free_memory()


def compile_program(lowered: Any, *, runs_once: bool = False) -> Any:
    """Optimising a program that `runs_once` for each chain or commit takes longer than it saves."""
    quick = {"xla_backend_optimization_level": 0} if runs_once else {}
    users_choice = _LIBRARY_KERNELS in os.environ.get("XLA_FLAGS", "")
    try:
        compiled = lowered.compile(quick | ({} if users_choice else {_LIBRARY_KERNELS: ""}))
    except jax.errors.JaxRuntimeError as error:
        if _LIBRARY_KERNELS not in str(error):
            raise
        compiled = lowered.compile(quick)  # a later XLA may drop the option
    release_free_memory()
    return compiled
