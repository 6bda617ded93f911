"""Tracing and compiling a model's programs: in which precision, for which device, and cached."""

import contextlib
import gc
import os
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from tracekit.machine import release_free_memory
from tracekit.models.arguments import PyTree
from tracekit.models.cache import compile_cache
from tracekit.models.hoisting import hoist
from tracekit.models.interface import Model
from tracekit.models.jax_private import (
    LIBRARY_KERNELS_OPTION,
    cache_writes,
    forget_converted_arrays,
    keep_precision_in_callbacks,
    values_computed,
)

_MAX_UNOPTIMISED_VALUES = 10**10
"""Unoptimised code takes about as long to compute so many numbers as optimising it would."""

REPRODUCIBLE_ON_GPU = {
    # Atomic additions, as in the gradient of `a[group]`, land in another order each time.
    "xla_gpu_exclude_nondeterministic_ops": True,
    # Autotuning chooses kernels by timing them, and they round differently.
    "xla_gpu_autotune_level": 0,
}

_TRACING = threading.RLock()  # NumPyro has one stack of handlers for all threads.
_may_cache: list[bool] = []
"""For each `preparing` block that is open, whether its model's programs may be cached."""


FULL_PRECISION = "highest"


class ProgramMemory(NamedTuple):
    """The bytes that a compiled program needs on its device."""

    scratch: int
    results: int


@dataclass(frozen=True)
class CompiledProgram:
    """A program that is called like the function that was traced."""

    compiled: jax.stages.Compiled
    arrays: list[jax.Array]
    """What that function closed over."""

    def __call__(self, *arguments: PyTree) -> PyTree:
        if not self.arrays:
            return self.compiled(*arguments)
        return self.compiled(self.arrays, *jax.tree.leaves(arguments))


@contextlib.contextmanager
def preparing(model: Model | None = None) -> Iterator[None]:
    """Return the context in which to trace and compile a model. One thread enters at a time.

    Nothing is cached until the model is known: from this argument, or from `cache_programs_of`.
    """
    with _TRACING, compile_cache(), warnings.catch_warnings():
        # In float32, JAX says this at each use of an array that was made in float64.
        warnings.filterwarnings("ignore", "Explicitly requested dtype")
        forget_converted_arrays()
        _may_cache.append(model is not None and not _has_lone_numbers(model))
        try:
            with cache_writes(False):
                yield
        finally:
            _may_cache.pop()
            forget_converted_arrays()
    gc.collect()  # Tracing leaves cycles, which would pile up from call to call.
    release_free_memory()


def cache_programs_of(model: Model) -> None:
    """Let the programs that the present `preparing` block compiles be cached, if that is safe."""
    with _TRACING:
        if _may_cache:
            _may_cache[-1] = not _has_lone_numbers(model)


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


def compile_program(
    traced: jax.stages.Traced, *, optimise: bool = True, reproducible: bool = True
) -> CompiledProgram:
    """Compile a program, without the arrays that it closes over.

    Any Python function that it calls will run in this thread's precision.
    """
    traced, arrays, is_free_of_data = hoist(traced)
    with cache_writes(is_free_of_data and _may_cache[-1:] == [True]):
        compiled = _compile(traced.lower(), optimise, reproducible)
    release_free_memory()
    return CompiledProgram(compiled, arrays)


def _compile(
    lowered: jax.stages.Lowered, optimise: bool, reproducible: bool
) -> jax.stages.Compiled:
    """Compile with tracekit's options for XLA."""
    keep_precision_in_callbacks(lowered)
    options: dict[str, str | int] = {} if optimise else {"xla_backend_optimization_level": 0}
    if reproducible and target_platform() == "gpu":
        options |= REPRODUCIBLE_ON_GPU
    # YNNPACK's sums and products allocate at each call, unseen by memory_analysis(). That
    # fragments glibc's heap, by over 500 MiB for 20,000 normals on one core.
    is_users_choice = LIBRARY_KERNELS_OPTION in os.environ.get("XLA_FLAGS", "")
    without_library = {} if is_users_choice else {LIBRARY_KERNELS_OPTION: ""}
    try:
        return lowered.compile(options | without_library)
    except jax.errors.JaxRuntimeError as error:
        if LIBRARY_KERNELS_OPTION not in str(error):
            raise
        return lowered.compile(options)  # A later XLA may drop the option.


def compile_for_few_runs(traced: jax.stages.Traced, runs: int = 20) -> CompiledProgram:
    """Compile a program that runs about so many times, and optimise it only if that pays."""
    is_heavy = runs * values_computed(traced.jaxpr.jaxpr) > _MAX_UNOPTIMISED_VALUES
    return compile_program(traced, optimise=is_heavy)


def memory_of(program: CompiledProgram) -> ProgramMemory:
    """Return XLA's account of the memory that one call of a program takes."""
    sizes = program.compiled.memory_analysis()
    assert sizes is not None
    return ProgramMemory(sizes.temp_size_in_bytes, sizes.output_size_in_bytes)


def local_devices() -> list[jax.Device]:
    """Return all of JAX's devices on this machine, or only the default if the user has set one."""
    chosen = jax.config.values["jax_default_device"]
    if isinstance(chosen, str):
        return list(jax.local_devices(backend=chosen))
    return [chosen] if chosen else list(jax.local_devices())


def target_platform() -> str:
    """Return the platform that programs are traced and compiled for, such as "cpu" or "gpu"."""
    return str(local_devices()[0].platform)


def runs_on_cpu() -> bool:
    """Return whether this thread's default device is the CPU."""
    return target_platform() == "cpu"


class Arithmetic(NamedTuple):
    """JAX's two settings of precision. This can be pickled, and entered in any thread."""

    x64: bool
    matmul_precision: str | None
    """The user's own setting, if there is one."""

    @classmethod
    def current(cls) -> "Arithmetic":
        """Return this thread's settings."""
        return cls(bool(jax.enable_x64.value), jax.default_matmul_precision.value)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Use these settings in this thread."""
        products = self.matmul_precision or full_precision()
        with jax.enable_x64(self.x64), jax.default_matmul_precision(products):
            yield


def full_precision() -> str | None:
    """Return the `precision` at which this device multiplies matrices without rounding them.

    By default a GPU rounds the factors to 10 bits, which NUTS cannot bear. A CPU never does, and
    asking it for "highest" selects a kernel that is several times slower.
    """
    return None if runs_on_cpu() else FULL_PRECISION
