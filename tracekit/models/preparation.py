"""The block in which a model is traced and compiled, and what its programs share there."""

import contextlib
import gc
import itertools
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np

from tracekit.machine import release_free_memory
from tracekit.models.arguments import PyTree, is_sharded
from tracekit.models.cache import compile_cache
from tracekit.models.hoisting import DistinctArrays
from tracekit.models.interface import Model
from tracekit.models.jax_private import (
    cache_writes,
    forget_converted_arrays,
)

_ALIGNMENT = 64
_TRACING = threading.RLock()  # NumPyro has one stack of handlers for all threads.


@dataclass
class Preparation:
    """What the programs that are compiled in one `preparing` block share."""

    cache: Path | None
    may_cache: bool
    """Whether the model's programs may be stored there."""
    data: DistinctArrays = field(default_factory=DistinctArrays)
    """The arrays that the programs close over."""
    copies: dict[tuple[int, jax.Device], jax.Array] = field(default_factory=dict)
    """The one copy that each device has of each, by its number."""
    lock: threading.Lock = field(default_factory=threading.Lock)

    def on_device(self, array: PyTree, device: jax.Device) -> jax.Array:
        """Return an array's copy on a device."""
        if is_sharded(array):
            return array
        with self.lock:
            if (key := (self.data.add(array), device)) not in self.copies:
                self.copies[key] = own_copy(array, device)
            return self.copies[key]


_collections = itertools.count()
_preparation: ContextVar[Preparation | None] = ContextVar("preparation", default=None)
"""That of the innermost `preparing` block."""


@contextlib.contextmanager
def preparing(model: Model | None = None) -> Iterator[None]:
    """Return the context in which to trace and compile a model. One thread enters at a time.

    Nothing is cached until the model is known: from this argument, or from `cache_programs_of`.
    """
    with (
        _TRACING,
        _collecting_garbage_once(),
        compile_cache() as folder,
        warnings.catch_warnings(),
    ):
        # In float32, JAX says this at each use of an array that was made in float64.
        warnings.filterwarnings("ignore", "Explicitly requested dtype")
        forget_converted_arrays()
        may_cache = model is not None and not _has_lone_numbers(model)
        token = _preparation.set(Preparation(folder, may_cache))
        try:
            with cache_writes(False):
                yield
        finally:
            _preparation.reset(token)
            forget_converted_arrays()
    release_free_memory()


@contextlib.contextmanager
def _collecting_garbage_once() -> Iterator[None]:
    """Collect only at the end. Tracing makes enough objects to set off many full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Tracing leaves cycles, which would pile up from call to call. The first has only its own.
        gc.collect(2 if next(_collections) else 0)
        if was_enabled:
            gc.enable()


def present_preparation() -> Preparation:
    """Return that of the innermost `preparing` block. Outside one, nothing is shared or cached."""
    return _preparation.get() or Preparation(None, may_cache=False)


def cache_programs_of(model: Model) -> None:
    """Let the programs that the present `preparing` block compiles be cached, if that is safe."""
    present_preparation().may_cache = not _has_lone_numbers(model)


def _has_lone_numbers(model: Model) -> bool:
    """Return whether some of a model's data are single numbers, which become part of its code.

    A whole number among its arguments is taken for a size.
    """
    observed = (model.sites[name] for name in model.names("observed"))
    if any(site.shape == () and site.value is not None for site in observed):
        return True
    arrays = jax.Array | np.ndarray | np.floating
    return any(
        not float(leaf).is_integer()
        for leaf in jax.tree.leaves(list(model.data.values()))
        if isinstance(leaf, float)
        or (isinstance(leaf, arrays) and not leaf.ndim and np.issubdtype(leaf.dtype, np.floating))
    )


def own_copy(array: np.ndarray | jax.Array, device: jax.Device | None = None) -> jax.Array:
    """Put an array on a device. It must not share memory that the user can change."""
    if not isinstance(array, jax.Array):
        # A CPU uses aligned memory as it is, and would copy any other a second time.
        memory = np.empty(array.nbytes + _ALIGNMENT, "u1")
        aligned = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
        aligned[...] = array
        array = aligned
    copy: jax.Array = jax.device_put(array, device)
    return copy
