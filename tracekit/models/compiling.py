"""Compiling a model's programs: in which precision, for which device, and cached."""

import contextlib
import contextvars
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
from jax import lax

from tracekit.machine import release_free_memory
from tracekit.models.arguments import PyTree, is_sharded
from tracekit.models.cache import write_entry
from tracekit.models.checks import may_fail
from tracekit.models.hoisting import hoist
from tracekit.models.jax_private import (
    CACHE_ENTRIES,
    LIBRARY_KERNELS_OPTION,
    SAMPLING_OPTIONS,
    Primitive,
    cache_writes,
    compiling_afresh,
    keep_precision_in_callbacks,
    lower_with,
    pack,
    unpack,
    values_computed,
    with_this_cache,
)
from tracekit.models.preparation import present_preparation
from tracekit.models.recall import Recipe
from tracekit.models.sums import product_on_cpu, scatter_add_in_any_order, sum_on_cpu

T = TypeVar("T")

_MAX_UNOPTIMISED_VALUES = 10**10
"""Unoptimised code takes about as long to compute so many numbers as optimising it would."""

REPRODUCIBLE_ON_GPU: dict[str, str | int] = {
    # Atomic additions, as in the gradient of `a[group]`, land in another order each time.
    "xla_gpu_exclude_nondeterministic_ops": True,
    # Autotuning chooses kernels by timing them, and they round differently.
    "xla_gpu_autotune_level": 0,
}

_SHARDED_CALLS = threading.Lock()  # Two at once could each hold a device that the other waits for.
FULL_PRECISION = "highest"
NATIVE_CALL = "tracekit_native"
"""The name under which XLA knows the handler of `tracekit.models.native`."""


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

    @functools.cached_property
    def is_sharded(self) -> bool:
        """Whether it runs on several devices, as some of those arrays lie on them."""
        return any(map(is_sharded, self.arrays))

    def __call__(self, *arguments: PyTree) -> PyTree:
        if self.arrays:
            arguments = self.arrays, *jax.tree.leaves(arguments)
        if not self.is_sharded:
            return self.compiled(*arguments)
        with _SHARDED_CALLS:
            arguments = jax.device_put(arguments, self.compiled.input_shardings[0])
            return jax.block_until_ready(self.compiled(*arguments))


class _Method(NamedTuple):
    """How a program is compiled."""

    options: dict[str, str | int]
    """Those of XLA."""
    replacements: dict[Primitive, Callable[..., jax.Array]]
    """The functions that take the place of some operations."""


def compile_program(
    program: jax.stages.Traced | Recipe, *, optimise: bool = True, reproducible: bool = True
) -> CompiledProgram:
    """Compile a program, without the arrays that it closes over.

    Any Python function that it calls will run in this thread's precision.
    """
    method = _usual_method(reproducible)
    if not optimise:
        method.options["xla_backend_optimization_level"] = 0
    return _recall_or_lower(program, method)()


def compile_loops(
    loops: Sequence[jax.stages.Traced | Recipe], *, reproducible: bool = True
) -> list[CompiledProgram]:
    """Compile the loops in which a run spends its time.

    Each is traced while XLA compiles those before it. On a GPU, that can take longer than the run.
    """
    method = _usual_method(reproducible)
    if runs_on_cpu():
        method.options.update(SAMPLING_OPTIONS)
        method.replacements.update(
            {lax.reduce_sum_p: sum_on_cpu, lax.dot_general_p: product_on_cpu}
        )
    with ThreadPoolExecutor(thread_name_prefix="tracekit-compile") as beside:
        earlier = [
            beside.submit(for_another_thread(_recall_or_lower(each, method))) for each in loops[:-1]
        ]
        last = _recall_or_lower(loops[-1], method)()
    return [*(future.result() for future in earlier), last]


def for_another_thread(task: Callable[[], T]) -> Callable[[], T]:
    """Return the task bound to this thread's precision, device and compile cache."""
    arithmetic, device = Arithmetic.current(), local_devices()[0]

    def run() -> T:
        with arithmetic.active(), jax.default_device(device):
            return task()

    return functools.partial(contextvars.copy_context().run, with_this_cache(run))


def _usual_method(reproducible: bool) -> _Method:
    if target_platform() != "gpu":
        return _Method({}, {})
    # Adding integers is also the faster way, by over five times for many rows in a few groups.
    options = dict(REPRODUCIBLE_ON_GPU) if reproducible else {}
    return _Method(options, {lax.scatter_add_p: scatter_add_in_any_order})


def _recall_or_lower(
    program: jax.stages.Traced | Recipe, method: _Method
) -> Callable[[], CompiledProgram]:
    """Do the part of compiling that may call the model. Return a function that does the rest."""
    shared, device = present_preparation(), local_devices()[0]

    def with_arrays(compiled: jax.stages.Compiled, arrays: list[PyTree]) -> CompiledProgram:
        return CompiledProgram(compiled, [shared.on_device(each, device) for each in arrays])

    origin, entry = None, None
    if isinstance(program, Recipe) and (origin := program.origin) and shared.cache:
        digest = origin.compiled_here(device, device.device_kind, target_platform(), method.options)
        entry = shared.cache / CACHE_ENTRIES.replace("*", f"{program.name}-{digest}")
        with may_fail("Recalling a compiled program"):
            compiled, (numbers,) = unpack(entry.read_bytes(), device)
            return functools.partial(
                with_arrays, compiled, [origin.data.arrays[n] for n in numbers]
            )
    traced, arrays, is_free_of_data = hoist(_traced(program))
    lowered = lower_with(traced, method.replacements)
    may_cache = is_free_of_data and shared.may_cache
    numbers = list(map(origin.data.find, arrays)) if origin else []

    def finish() -> CompiledProgram:
        if entry and may_cache and None not in numbers and _stands_alone(lowered):
            with compiling_afresh():
                compiled = _compile(lowered, method.options)
            write_entry(entry, pack(compiled, numbers))
        else:
            with cache_writes(may_cache):
                compiled = _compile(lowered, method.options)
        release_free_memory()
        return with_arrays(compiled, arrays)

    return finish


def _stands_alone(lowered: jax.stages.Lowered) -> bool:
    """Return whether a program can be loaded into a process that has not lowered it.

    A call into Python or LAPACK is set up by lowering. An empty array on a GPU is a call into XLA.
    """
    return not re.search(rf"custom_call @(?!(AllocateBuffer|{NATIVE_CALL})\b)", lowered.as_text())


def _traced(program: jax.stages.Traced | Recipe) -> jax.stages.Traced:
    return program.traced if isinstance(program, Recipe) else program


def _compile(lowered: jax.stages.Lowered, options: dict[str, str | int]) -> jax.stages.Compiled:
    """Compile with these options for XLA, and without its library of kernels."""
    keep_precision_in_callbacks(lowered)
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


def compile_for_few_runs(
    program: jax.stages.Traced | Recipe, runs: int = 20, *, reproducible: bool = True
) -> CompiledProgram:
    """Compile a program that runs about so many times, and optimise it only if that pays."""
    is_heavy = runs * values_computed(_traced(program).jaxpr.jaxpr) > _MAX_UNOPTIMISED_VALUES
    return compile_program(program, optimise=is_heavy, reproducible=reproducible)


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


def computed_once(arrays: T) -> T:
    """Have XLA store some arrays. On the CPU, it would compute them again for each use."""
    stored: T = lax.optimization_barrier(arrays) if runs_on_cpu() else arrays
    return stored


def kernel_ends_at(arrays: T) -> T:
    """Keep an accelerator from computing some arrays in the same kernel as what follows them."""
    stored: T = arrays if runs_on_cpu() else lax.optimization_barrier(arrays)
    return stored


class Arithmetic(NamedTuple):
    """JAX's two settings of precision. This can be pickled, and entered in any thread."""

    x64: bool
    matmul_precision: str | None
    """The user's own setting, if there is one."""
    needs_cpu: bool = False
    """Whether to use the CPU, even on a machine with an accelerator."""

    @classmethod
    def current(cls) -> "Arithmetic":
        """Return this thread's settings."""
        return cls(bool(jax.enable_x64.value), jax.default_matmul_precision.value)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Use these settings in this thread."""
        with contextlib.ExitStack() as stack:
            if self.needs_cpu and not runs_on_cpu():
                stack.enter_context(jax.default_device("cpu"))
            products = self.matmul_precision or full_precision()
            with jax.enable_x64(self.x64), jax.default_matmul_precision(products):
                yield


def full_precision() -> str | None:
    """Return the `precision` at which this device multiplies matrices without rounding them.

    By default a GPU rounds the factors to 10 bits, which NUTS cannot bear. A CPU never does, and
    asking it for "highest" selects a kernel that is several times slower.
    """
    return None if runs_on_cpu() else FULL_PRECISION
