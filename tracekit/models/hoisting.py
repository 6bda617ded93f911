"""Making the arrays that a traced program closes over into inputs of that program.

They are usually the user's data. As inputs they stay out of the compiled code, and so out of the
cache on disk, and other data of the same shapes need no new compilation.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from tracekit.models.arguments import PyTree, is_sharded
from tracekit.models.interpreter import CALLS, scan_arity
from tracekit.models.jax_private import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    call_stack,
    is_series_term,
    plain_program,
    repeat_equation,
)

Program = Jaxpr | ClosedJaxpr

_MIN_VALUES_OF_A_LOOP = 3


class Hoisted(NamedTuple):
    """A program that takes `arrays`, and then the leaves of the original's arguments."""

    traced: jax.stages.Traced
    arrays: list[PyTree]
    """The very objects that the original closes over."""
    is_free_of_data: bool
    """False if an array cannot be made an input, or the model has gone through one in a loop."""


class DistinctArrays:
    """Numbers arrays by their contents. A model may make the same one afresh at each call."""

    def __init__(self) -> None:
        self.arrays: list[PyTree] = []
        self._alike: defaultdict[object, list[int]] = defaultdict(list)

    def find(self, array: PyTree) -> int | None:
        """Return the number of an array with the same shape, dtype and bytes, if there is one."""
        for number in self._alike[_outline(array)]:
            known = self.arrays[number]
            if known is array or np.array_equal(_words(known), _words(array)):
                return number
        return None

    def add(self, array: PyTree) -> int:
        """Return an array's number, which is a new one unless `find` has one."""
        if (number := self.find(array)) is None:
            self._alike[_outline(array)].append(number := len(self.arrays))
            self.arrays.append(array)
        return number


def _outline(array: PyTree) -> object:
    """Return what tells most arrays apart at a glance."""
    values = np.asarray(array)
    return values.shape, values.dtype, values.flat[:: values.size // 64 + 1].tobytes()


def _words(array: PyTree) -> np.ndarray:
    """Return an array's bits as integers, in which a NaN equals itself."""
    values = np.ascontiguousarray(array)
    return values.view(f"u{min(values.itemsize, 8)}")


def hoist(traced: jax.stages.Traced) -> Hoisted:
    """Return a program that computes the same, with its constant arrays as inputs."""
    program = plain_program(traced)
    found = constant_data(program)
    is_unrolled = _has_unrolled_data(program)
    if not found:
        return Hoisted(traced, [], is_free_of_data=not is_unrolled)

    def run(arrays: Sequence[jax.Array], *leaves: jax.Array) -> PyTree:
        results = _evaluate(program, dict(zip(found, arrays, strict=True)), leaves)
        return jax.tree.unflatten(traced.out_tree, results)

    run.__name__ = traced.fun_name
    arrays = list(found.values())
    inputs = jax.tree.leaves(traced.args_info)
    donated = [place for place, each in enumerate(inputs, 1) if each.donated]
    shapes = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
        for aval in jax.tree.leaves(traced.in_avals)
    ]
    hoisted = jax.jit(run, donate_argnums=donated).trace(list(map(_shape_of, arrays)), *shapes)
    is_left = any(map(_may_be_data, _arrays_in(plain_program(hoisted))))
    return Hoisted(hoisted, arrays, is_free_of_data=not is_left and not is_unrolled)


def constant_data(program: Program) -> dict[int, PyTree]:
    """Return, by their ids, those of a program's constants that may be data."""
    return {id(array): array for array in _arrays_in(program) if _may_be_data(array)}


def _shape_of(array: PyTree) -> jax.ShapeDtypeStruct:
    """Return an array's shape and dtype as a program sees them, and how it is sharded."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    return jax.ShapeDtypeStruct(
        array.shape, dtype, sharding=array.sharding if is_sharded(array) else None
    )


def _has_unrolled_data(program: Program) -> bool:
    """Return whether one place in the code was reached with several different fractions.

    That is how a Python loop over an array looks, and it makes each value a part of the code.
    """
    numbers: defaultdict[object, set[float]] = defaultdict(set)
    equation_at: dict[object, JaxprEqn] = {}
    for equation in _equations_in(program):
        for operand, var in enumerate(equation.invars):
            if isinstance(var, Literal) and _is_fraction(var.val):
                place = operand, equation.primitive, call_stack(equation)
                numbers[place].add(float(var.val))
                equation_at[place] = equation
    return any(
        len(found) >= _MIN_VALUES_OF_A_LOOP and not is_series_term(equation_at[place])
        for place, found in numbers.items()
    )


def _is_fraction(value: PyTree) -> bool:
    """Return whether a constant is a single finite number that is not whole."""
    number = np.asarray(value)
    return not number.ndim and number.dtype.kind == "f" and 0 < float(number) % 1 < 1


def _equations_in(program: Program) -> Iterator[JaxprEqn]:
    """Yield the operations of a program, and of all that it calls."""
    for equation in program.eqns:
        yield equation
        for inner in _programs_of(equation):
            yield from _equations_in(inner)


def _may_be_data(array: PyTree) -> bool:
    """Return False for a random key, a single number, and indexes that only count up from 0."""
    if not np.ndim(array) or not np.size(array) or not isinstance(array.dtype, np.dtype):
        return False
    if is_sharded(array):
        return True
    flat = np.asarray(array).reshape(-1)
    if flat.dtype.kind in "iu" and flat[-1] == len(flat) - 1:
        return not np.array_equal(flat, np.arange(len(flat)))
    return bool(flat[0] not in (0, 1) or (flat != flat[0]).any())


def _arrays_in(program: Program) -> Iterator[PyTree]:
    """Yield the constant arrays of a program, and of all that it calls."""
    yield from getattr(program, "consts", ())
    for equation in program.eqns:
        yield from (v.val for v in equation.invars if isinstance(v, Literal) and np.ndim(v.val))
        for inner in _programs_of(equation):
            yield from _arrays_in(inner)


def _programs_of(equation: JaxprEqn) -> Iterator[Program]:
    """Yield the programs that an operation runs, with their constants."""
    for value in equation.params.values():
        for each in value if isinstance(value, tuple) else [value]:
            if isinstance(each, Jaxpr | ClosedJaxpr):
                yield each


def _evaluate(
    program: Program, given: Mapping[int, jax.Array], inputs: Sequence[PyTree]
) -> list[PyTree]:
    """Run a program with other values for those of its constants whose ids are `given`."""
    jaxpr = getattr(program, "jaxpr", program)
    constants = [given.get(id(array), array) for array in getattr(program, "consts", ())]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(var: PyTree) -> PyTree:
        return given.get(id(var.val), var.val) if isinstance(var, Literal) else known[var]

    for equation in jaxpr.eqns:
        results = _apply(equation, given, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(
    equation: JaxprEqn, given: Mapping[int, jax.Array], operands: list[PyTree]
) -> Sequence[PyTree]:
    """Run one operation. One that has such a constant inside it is traced again."""
    inner, name, parameters = list(_programs_of(equation)), equation.primitive.name, equation.params
    if not any(id(array) in given for program in inner for array in _arrays_in(program)):
        return repeat_equation(equation, operands)
    if name in CALLS:
        return _evaluate(inner[0], given, operands)
    if name == "cond" and not parameters.get("branches_platforms"):
        branches = [functools.partial(_evaluate, branch, given) for branch in inner]
        return list(lax.switch(operands[0], branches, operands[1:]))
    if name == "while":
        for_test, first = parameters["cond_nconsts"], parameters["body_nconsts"]
        test, body = operands[:for_test], operands[for_test : for_test + first]
        return _repeat_while(
            lambda carry: _evaluate(parameters["cond_jaxpr"], given, [*test, *carry])[0],
            lambda carry: _evaluate(parameters["body_jaxpr"], given, [*body, *carry]),
            operands[for_test + first :],
            is_batched=bool(parameters["cond_jaxpr"].out_avals[0].shape),
        )
    if name == "scan":
        fixed, carries = scan_arity(equation)

        def step(carry: list[PyTree], row: list[PyTree]) -> tuple[list[PyTree], list[PyTree]]:
            results = _evaluate(inner[0], given, [*operands[:fixed], *carry, *row])
            return results[:carries], results[carries:]

        options = {key: parameters[key] for key in ("length", "reverse", "unroll")}
        first_carry, rows = operands[fixed : fixed + carries], operands[fixed + carries :]
        last, stacked = lax.scan(step, first_carry, rows, **options)
        return [*last, *stacked]
    return repeat_equation(equation, operands)


def _repeat_while(
    test: Callable[[list[PyTree]], jax.Array],
    step: Callable[[list[PyTree]], list[PyTree]],
    first: list[PyTree],
    *,
    is_batched: bool,
) -> list[PyTree]:
    """Run a loop. Under `vmap` it has a test for each row, and a row that is done stays."""
    if not is_batched:
        return lax.while_loop(test, step, first)

    def step_unfinished_rows(carry: list[PyTree]) -> list[PyTree]:
        going = test(carry)
        return [
            lax.select(lax.broadcast_in_dim(going, old.shape, range(going.ndim)), new, old)
            for new, old in zip(step(carry), carry, strict=True)
        ]

    return lax.while_loop(lambda carry: test(carry).any(), step_unfinished_rows, first)
