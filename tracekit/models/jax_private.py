"""Every use of JAX's internals and experimental modules, so that one file changes when they move.

tests/project/test_private_apis.py checks each of them.
"""

import contextlib
import dataclasses
import functools
import gc
import math
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import jax
from jax._src import compilation_cache, config, source_info_util
from jax._src.interpreters import mlir
from jax._src.literals import TypedNdArray
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.extend.core import (  # type: ignore[attr-defined]
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    jaxpr_as_fun,
    jaxprs_in_params,
)

from tracekit.models.arguments import PyTree

__all__ = [
    "ClosedJaxpr",
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "Primitive",
    "jaxpr_as_fun",
    "jaxprs_in_params",
]

T = TypeVar("T")

LIBRARY_KERNELS_OPTION = "xla_cpu_experimental_ynn_fusion_type"
"""The option of XLA that chooses which operations YNNPACK runs."""

SAMPLING_OPTIONS: dict[str, str | int] = {
    "xla_disable_hlo_passes": "tree_reduction_rewriter",  # `sums.sum_on_cpu` takes its place.
    "xla_cpu_prefer_vector_width": 512,  # where the processor has it
}
"""XLA's options for the loop that samples on a CPU."""

CACHE_WARNING = "persistent compilation cache"
"""What JAX's warning says when it cannot read or write an entry of its cache."""

CACHE_ENTRIES = "*-cache"
"""The pattern of the files in JAX's cache."""

_COST_OF_AN_OPERATION = 16  # in numbers computed, however few it does compute


@contextlib.contextmanager
def cache_in(folder: Path) -> Iterator[None]:
    """Make a folder this thread's compile cache. JAX's global settings are not changed."""
    with config.compilation_cache_dir(str(folder)):
        reset_cache()  # JAX remembers the folder that it first saw.
        try:
            yield
        finally:
            reset_cache()


def cache_writes(are_allowed: bool) -> contextlib.AbstractContextManager[None]:
    """Return a context in which this thread caches all that it compiles, or nothing."""
    context: contextlib.AbstractContextManager[None]
    context = config.persistent_cache_min_compile_time_secs(0.0 if are_allowed else math.inf)
    return context


@contextlib.contextmanager
def compiling_afresh() -> Iterator[None]:
    """Have this thread neither write to JAX's cache nor find anything there.

    A program that was loaded from there loses its machine code when it is stored again.
    """
    with cache_writes(False), config.compilation_cache_include_metadata_in_key(True):
        yield


def with_this_cache(function: Callable[[], T]) -> Callable[[], T]:
    """Return a function that uses this thread's compile cache in whichever thread it runs."""
    folder = config.compilation_cache_dir.value

    def run() -> T:
        with config.compilation_cache_dir(folder), cache_writes(False):
            return function()

    return run


def lower_with(
    traced: jax.stages.Traced, replacements: Mapping[Primitive, Callable[..., jax.Array]]
) -> jax.stages.Lowered:
    """Lower a program with functions in place of some operations. They may use the originals."""
    rules: Any = tuple((primitive, _as_rule(new)) for primitive, new in replacements.items())
    parameters = mlir.LoweringParameters(override_lowering_rules=rules)
    lowered: jax.stages.Lowered = traced.lower(_private_parameters=parameters)
    return lowered


@functools.cache  # JAX remembers a lowering only if it is given the very same rules.
def _as_rule(function: Callable[..., jax.Array]) -> Callable[..., object]:
    def rule(context: mlir.LoweringRuleContext, *operands: object, **options: object) -> object:
        module = context.module_context
        plain = dataclasses.replace(module.lowering_parameters, override_lowering_rules=None)
        inside = context.replace(module_context=module.replace(lowering_parameters=plain))
        return mlir.lower_fun(function, multiple_results=False)(inside, *operands, **options)

    return rule


def pack(compiled: jax.stages.Compiled, *others: object) -> bytes:
    """Return a compiled program and some other values, compressed as JAX's own entries are."""
    both = serialize_executable.serialize(compiled), others
    return compilation_cache.compress_executable(pickle.dumps(both))


def unpack(entry: bytes, device: jax.Device) -> tuple[jax.stages.Compiled, tuple[Any, ...]]:
    """Undo `pack`. Like any compiled code, the entry must come from a trusted place."""
    (program, inputs, results), others = pickle.loads(
        compilation_cache.decompress_executable(entry)
    )
    load = serialize_executable.deserialize_and_load
    return load(program, inputs, results, device.client, [device]), others


def keep_precision_in_callbacks(lowered: jax.stages.Lowered) -> None:
    """Have the Python functions that a program calls run in this thread's precision.

    XLA calls them from threads of its own, where JAX would round their arguments to float32.
    """
    lowering: Any = lowered._lowering
    callbacks, in_this_precision = lowering.compile_args["host_callbacks"], jax.enable_x64.value

    def wrap(callback: Callable[..., T]) -> Callable[..., T]:
        def call(*arguments: object) -> T:
            with jax.enable_x64(in_this_precision):
                return callback(*arguments)

        return call

    callbacks[:] = map(wrap, callbacks)


def forget_converted_arrays() -> None:
    """Make JAX convert each NumPy array afresh when it next meets it.

    JAX remembers an array's conversion for as long as any program holds the result, and reuses it
    in the other precision too. So data that the user has traced in float32 would fail in float64,
    and the reverse. A weak reference to the result removes it from that memo, through its callback.
    """
    for converted in [
        each for each in gc.get_referrers(TypedNdArray) if type(each) is TypedNdArray
    ]:
        for reference in weakref.getweakrefs(converted):
            if reference.__callback__ is not None:
                reference.__callback__(reference)


def values_computed(jaxpr: Jaxpr) -> int:
    """Estimate how many numbers a program computes. A `while` loop counts as one iteration."""
    total = 0
    for equation in jaxpr.eqns:
        inside = sum(map(values_computed, jaxprs_in_params(equation.params)))
        own = sum(getattr(var.aval, "size", 0) for var in equation.outvars)
        total += inside * equation.params.get("length", 1) or max(own, _COST_OF_AN_OPERATION)
    return total


def plain_program(traced: jax.stages.Traced) -> ClosedJaxpr:
    """Return a traced program with each compound operation, such as `searchsorted`, spelt out."""
    program: ClosedJaxpr = traced.lojax.jaxpr
    return program


def repeat_equation(equation: JaxprEqn, operands: Sequence[PyTree]) -> list[PyTree]:
    """Trace an operation again, on other operands, under the name that it had."""
    primitive: Any = equation.primitive
    origin = equation.source_info
    names = source_info_util.current_name_stack() + origin.name_stack
    with source_info_util.user_context(origin.traceback, name_stack=names), equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def calling_functions(equation: JaxprEqn) -> list[CodeType]:
    """Return the Python functions that were running when an operation was traced, inner first."""
    traceback = equation.source_info.traceback
    return list(traceback.raw_frames()[0]) if traceback else []


def is_series_term(equation: JaxprEqn) -> bool:
    """Return whether an operation applies a coefficient inside one of JAX's special functions."""
    files = {Path(code.co_filename) for code in calling_functions(equation)}
    is_in_erf = any(file.match("jax/_src/lax/erf.py") for file in files)
    is_in_scipy = any(file.match("jax/_src/scipy/*.py") for file in files)
    if equation.primitive.name == "broadcast_in_dim":  # A table of coefficients is being read.
        return is_in_erf
    is_arithmetic = equation.primitive.name in ("add", "mul", "polynomial", "select_n")
    return is_arithmetic and (is_in_erf or is_in_scipy)


def call_stack(equation: JaxprEqn) -> tuple[tuple[int, int], ...]:
    """Return a key for the very instructions that were running when an operation was traced."""
    traceback = equation.source_info.traceback
    functions, offsets = traceback.raw_frames() if traceback else ((), ())
    return tuple(zip(map(id, functions), offsets, strict=True))


class SplitProgram(NamedTuple):
    """A traced function of a random key and other inputs, cut where the key begins to matter."""

    program: ClosedJaxpr
    random_operations: list[str]
    """The names of the operations that depend on the key, in order."""
    operands: list[Var | Literal]
    """What those operations, and the results, take from the rest of the program."""
    is_random: list[bool]
    """Whether each result depends on the key."""

    @classmethod
    def of(cls, program: ClosedJaxpr) -> "SplitProgram":
        """Cut a program whose first input is the key."""
        jaxpr = program.jaxpr
        random = _depending_on(jaxpr, jaxpr.invars[:1])
        after = [eqn for eqn in jaxpr.eqns if not random.isdisjoint(map(id, eqn.invars))]
        used = [*(var for equation in after for var in equation.invars), *jaxpr.outvars]
        return cls(
            program,
            random_operations=list(operation_names(after)),
            operands=[var for var in used if id(var) not in random],
            is_random=[id(var) in random for var in jaxpr.outvars],
        )

    def computed_operands(self) -> list[int]:
        """Return the places of the operands that are computed from the other inputs."""
        _, *inputs = self.program.jaxpr.invars
        computed = _depending_on(self.program.jaxpr, inputs) - set(map(id, inputs))
        return [place for place, var in enumerate(self.operands) if id(var) in computed]

    def evaluate(self, places: Sequence[int], *inputs: PyTree) -> list[jax.Array]:
        """Return the operands at these places, running only the operations that they need."""
        wanted = [self.operands[place] for place in places]
        equations = needed_equations(self.program.jaxpr, wanted)
        part = self.program.jaxpr.replace(eqns=equations, outvars=wanted)
        return list(jaxpr_as_fun(ClosedJaxpr(part, self.program.consts))(*inputs))


def needed_equations(jaxpr: Jaxpr, results: Sequence[Var | Literal]) -> list[JaxprEqn]:
    """Return, in order, the operations of a program on which some of its values depend."""
    needed, equations = set(map(id, results)), []
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)):
            equations.append(equation)
            needed.update(map(id, equation.invars))
    return equations[::-1]


def names_that_depend(function: Callable[[PyTree], Mapping[str, PyTree]], on: PyTree) -> set[str]:
    """Trace a function, and return the names of those results that depend on its argument."""
    program, results = jax.make_jaxpr(function, return_shape=True)(on)
    dependent = _depending_on(program.jaxpr, program.jaxpr.invars)
    flags = [id(var) in dependent for var in program.jaxpr.outvars]
    by_name = jax.tree.unflatten(jax.tree.structure(results), flags)
    return {name for name in by_name if any(jax.tree.leaves(by_name[name]))}


def inputs_of_results(traced: jax.stages.Traced) -> PyTree:
    """Return, for each result, the places of the flattened inputs on which it may depend.

    Every result of a call or a loop is taken to depend on all that goes into it.
    """
    jaxpr, none = traced.jaxpr.jaxpr, frozenset[int]()
    inputs = {id(var): frozenset([place]) for place, var in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        used = none.union(*(inputs.get(id(var), none) for var in equation.invars))
        inputs.update(dict.fromkeys(map(id, equation.outvars), used))
    found = [inputs.get(id(var), none) for var in jaxpr.outvars]
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), found)


def _depending_on(jaxpr: Jaxpr, inputs: Sequence[Var]) -> set[int]:
    """Return the ids of the inputs and of all that follows from them. A literal has no hash."""
    found = set(map(id, inputs))
    for equation in jaxpr.eqns:
        if not found.isdisjoint(map(id, equation.invars)):
            found.update(map(id, equation.outvars))
    return found


def operation_names(equations: Sequence[JaxprEqn]) -> Iterator[str]:
    """Yield the names of some operations, and of those inside their loops and calls."""
    for equation in equations:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from operation_names(inner.eqns)
