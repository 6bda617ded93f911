"""Compiling a model's programs, with a cache on disk and without leaving garbage in memory."""

import contextlib
import gc
import hashlib
import os
import platform
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax

from tracekit.budget import MIB
from tracekit.machine import release_free_memory
from tracekit.models.jax_private import (
    CACHE_ENTRIES,
    CACHE_WARNING,
    LIBRARY_KERNELS_OPTION,
    cache_in,
    forget_converted_arrays,
    keep_precision_in_callbacks,
    values_computed,
)

MAX_CACHE_BYTES = 512 * MIB

_MAX_UNOPTIMISED_VALUES = 10**10
"""Unoptimised code takes about as long to compute so many numbers as optimising it would."""

REPRODUCIBLE_ON_GPU = {
    # Atomic additions, as in the gradient of `a[group]`, land in another order each time.
    "xla_gpu_exclude_nondeterministic_ops": True,
    # Autotuning chooses kernels by timing them, and they round differently.
    "xla_gpu_autotune_level": 0,
}

_TRACING = threading.RLock()  # NumPyro has one stack of handlers for all threads.


class ProgramMemory(NamedTuple):
    """The bytes that a compiled program needs on its device."""

    scratch: int
    results: int


@contextlib.contextmanager
def preparing() -> Iterator[None]:
    """Return the context in which to trace and compile a model. One thread enters at a time."""
    with _TRACING, compile_cache(), warnings.catch_warnings():
        # In float32, JAX says this at each use of an array that was made in float64.
        warnings.filterwarnings("ignore", "Explicitly requested dtype")
        forget_converted_arrays()
        try:
            yield
        finally:
            forget_converted_arrays()
    gc.collect()  # Tracing leaves cycles, which would pile up from call to call.
    release_free_memory()


def compile_program(
    lowered: jax.stages.Lowered, *, optimise: bool = True, reproducible: bool = True
) -> jax.stages.Compiled:
    """Compile a program. Any Python function that it calls will run in this thread's precision."""
    keep_precision_in_callbacks(lowered)
    options: dict[str, str | int] = {} if optimise else {"xla_backend_optimization_level": 0}
    if reproducible and target_platform() == "gpu":
        options |= REPRODUCIBLE_ON_GPU
    # YNNPACK's sums and products allocate at each call, unseen by memory_analysis(). That
    # fragments glibc's heap, by over 500 MiB for 20,000 normals on one core.
    is_users_choice = LIBRARY_KERNELS_OPTION in os.environ.get("XLA_FLAGS", "")
    without_library = {} if is_users_choice else {LIBRARY_KERNELS_OPTION: ""}
    try:
        compiled = lowered.compile(options | without_library)
    except jax.errors.JaxRuntimeError as error:
        if LIBRARY_KERNELS_OPTION not in str(error):
            raise
        compiled = lowered.compile(options)  # A later XLA may drop the option.
    release_free_memory()
    return compiled


def compile_for_few_runs(traced: jax.stages.Traced, runs: int = 20) -> jax.stages.Compiled:
    """Compile a program that runs about so many times, and optimise it only if that pays."""
    is_heavy = runs * values_computed(traced.jaxpr.jaxpr) > _MAX_UNOPTIMISED_VALUES
    return compile_program(traced.lower(), optimise=is_heavy)


def memory_of(program: jax.stages.Compiled) -> ProgramMemory:
    """Return XLA's account of the memory that one call of a program takes."""
    sizes = program.memory_analysis()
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


@contextlib.contextmanager
def compile_cache() -> Iterator[None]:
    """Use tracekit's folder as JAX's cache, unless the user has set one up or turned it off.

    Warnings are shown when the block ends, except JAX's about the cache. Those mean that a kill
    has cut an entry short. JAX would never replace it, so the cache is emptied.
    """
    config = jax.config.values
    is_users = config["jax_compilation_cache_dir"] or not config["jax_enable_compilation_cache"]
    if is_users or (folder := _cache_folder()) is None:
        yield
        return
    caught: list[warnings.WarningMessage] = []
    try:
        with cache_in(folder), warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", f".*{CACHE_WARNING}")
            yield
    finally:
        others = [warning for warning in caught if CACHE_WARNING not in str(warning.message)]
        for warning in others:
            warnings.showwarning(
                warning.message, warning.category, warning.filename, warning.lineno
            )
        with contextlib.suppress(OSError):  # Another process may be trimming it too.
            _trim(folder, MAX_CACHE_BYTES if others == caught else 0)


def processor(field: str = "model name") -> str:
    """Return a field of /proc/cpuinfo, or the machine's architecture where there is none."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    values = (line.partition(":")[2].strip() for line in lines if line.startswith(field))
    return next(values, platform.machine())


def _cache_folder() -> Path | None:
    """Make the cache's folder. Return None if the cache is off or cannot be written."""
    chosen = os.environ.get("TRACEKIT_COMPILE_CACHE")
    if chosen is not None and chosen.lower() in ("", "0", "off"):
        return None
    try:
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        # A home folder may be shared by machines that cannot run each other's code.
        machine = hashlib.sha256((processor("flags") + processor("Features")).encode()).hexdigest()
        folder = Path(chosen or Path(base, "tracekit", "compiled"), machine[:12])
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def _trim(folder: Path, room: int) -> None:
    """Delete empty entries, and the oldest ones beyond `room` bytes."""
    entries = [(path, path.stat()) for path in folder.glob(CACHE_ENTRIES)]
    for path, stat in sorted(entries, key=lambda entry: -entry[1].st_mtime):
        room -= stat.st_size
        if room < 0 or not stat.st_size:
            path.unlink()
