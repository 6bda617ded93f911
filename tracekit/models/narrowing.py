"""Whether the model computes the same from JAX's copies of its arrays as from the user's own.

An array that is passed to a compiled program is narrowed to 32 bits first, and the model's NumPy
arithmetic on it becomes JAX's. Large integers then wrap, and timestamps lose their differences.

So the model is traced both ways, and each trace is cut where values that follow from the data
alone first meet a latent site. If those values agree, and so does all that comes after the cut,
then the two programs agree at every position.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
from jax.extend.core import (  # type: ignore[attr-defined]
    ClosedJaxpr,
    Jaxpr,
    Var,
    jaxpr_as_fun,
    jaxprs_in_params,
)
from numpy.typing import NDArray
from numpyro.infer import init_to_uniform

from tracekit.errors import warn
from tracekit.models.arguments import Arguments
from tracekit.models.numpyro import Problem
from tracekit.models.sites import prototype_trace

ROUNDING = 32
"""Floats count as equal within this many times their type's epsilon."""


class _Cut(NamedTuple):
    """A traced model, cut in two."""

    operations: list[str]
    """The names of the operations that depend on a latent site, in order."""
    operands: list[Any]
    """What those take from the rest of the program."""


def passing_changes_nothing(problem: Problem, arguments: Arguments) -> bool:
    """Return whether these arrays can be passed to the program without changing the model."""
    arrays = arguments.arrays()
    if all(isinstance(array, jax.Array) for array in arrays):
        return True
    if problem.model is None:
        return False
    evaluate = functools.partial(_site_values, problem, arguments)
    fixed = jax.make_jaxpr(functools.partial(evaluate, arrays=arrays))(problem.key)
    passed = jax.make_jaxpr(evaluate)(problem.key, arrays)
    fixed_cut, passed_cut = _cut(fixed.jaxpr), _cut(passed.jaxpr)
    if fixed_cut.operations != passed_cut.operations:
        return False
    if len(fixed_cut.operands) != len(passed_cut.operands):
        return False
    _, *inputs = passed.jaxpr.invars
    computed = _depending_on(passed.jaxpr, inputs) - set(inputs)
    places = [i for i, var in enumerate(passed_cut.operands) if _is_among(var, computed)]
    expected = _compute(fixed, [fixed_cut.operands[i] for i in places], [problem.key])
    found = _compute(passed, [passed_cut.operands[i] for i in places], [problem.key, *arrays])
    return all(map(_agree, map(np.asarray, expected), map(np.asarray, found)))


def warn_of_wrapped_integers(problem: Problem) -> None:
    """Warn if the model itself hands JAX integers that do not fit, as stock NumPyro would not."""
    arguments = Arguments(problem.request.args, problem.request.kwargs, kinds="iu")
    arrays = arguments.arrays()
    for array in arrays if problem.model is not None else ():
        limits = np.iinfo(narrow := jax.dtypes.canonicalize_dtype(array.dtype))
        if narrow == array.dtype or not array.size:
            continue
        if limits.min <= array.min() and array.max() <= limits.max:
            continue
        run = functools.partial(_site_values, problem, arguments, arrays=arrays)
        constants = jax.make_jaxpr(run)(problem.key).consts
        if any(np.array_equal(constant, array.astype(narrow)) for constant in constants):
            warn(
                f"The model gives JAX integers from {array.min():,} to {array.max():,}. They do "
                f"not fit {narrow} and wrap round, so the results are wrong. Convert them to "
                "floats or rescale them first, or sample with precision='float64'."
            )


def operation_names(jaxpr: Jaxpr) -> Iterator[str]:
    """List a program's operations, with those inside its loops and calls."""
    for equation in jaxpr.eqns:
        yield from _names_in(equation)


def _names_in(equation: Any) -> Iterator[str]:
    yield equation.primitive.name
    for inner in jaxprs_in_params(equation.params):
        yield from operation_names(inner)


def _site_values(problem: Problem, arguments: Arguments, key: jax.Array, arrays: Any) -> list[Any]:
    """Run the model at a random position, and return all that a result could depend on."""
    found = []
    trace = prototype_trace(problem.model, key, init_to_uniform, *arguments.with_arrays(arrays))
    with numpyro.validation_enabled(False):
        for site in trace.values():
            if site["type"] == "sample":
                found += [site["fn"], site["scale"]]
                with contextlib.suppress(NotImplementedError):  # a site that is only predicted
                    found.append(site["fn"].log_prob(site["value"]))
            found.append(site["value"])
    kinds = jax.Array | np.ndarray | np.number | int | float
    return [leaf for leaf in jax.tree.leaves(found) if isinstance(leaf, kinds)]


def _cut(jaxpr: Jaxpr) -> _Cut:
    """The program's first input is the key, which every latent site is drawn with."""
    random = _depending_on(jaxpr, jaxpr.invars[:1])
    after = [eqn for eqn in jaxpr.eqns if any(_is_among(var, random) for var in eqn.invars)]
    used = [*(var for equation in after for var in equation.invars), *jaxpr.outvars]
    return _Cut(
        operations=[name for equation in after for name in _names_in(equation)],
        operands=[var for var in used if not _is_among(var, random)],
    )


def _depending_on(jaxpr: Jaxpr, inputs: list[Var]) -> set[Var]:
    found = set(inputs)
    for equation in jaxpr.eqns:
        if any(_is_among(var, found) for var in equation.invars):
            found.update(equation.outvars)
    return found


def _is_among(operand: Any, variables: set[Var]) -> bool:
    return isinstance(operand, Var) and operand in variables  # a literal cannot be hashed


def _compute(program: ClosedJaxpr, wanted: list[Any], inputs: list[Any]) -> list[Any]:
    """Run just those operations that the wanted values need."""
    needed = {var for var in wanted if isinstance(var, Var)}
    equations = []
    for equation in reversed(program.jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            equations.append(equation)
            needed.update(var for var in equation.invars if isinstance(var, Var))
    part = program.jaxpr.replace(eqns=equations[::-1], outvars=wanted)
    return list(jaxpr_as_fun(ClosedJaxpr(part, program.consts))(*inputs))


def _agree(expected: NDArray[Any], found: NDArray[Any]) -> bool:
    if expected.shape != found.shape:
        return False
    if np.array_equal(expected, found, equal_nan=True):
        return True
    if found.dtype.kind != "f" or expected.dtype.kind != "f":
        return False
    # A value near zero is judged by the size of its row or column, whichever is smaller.
    size = np.abs(np.nan_to_num(expected, posinf=0, neginf=0))
    means = [size.mean(axis, keepdims=True) for axis in range(size.ndim)]
    typical = functools.reduce(np.minimum, means) if means else 0
    tolerance = ROUNDING * np.finfo(expected.dtype).eps
    return bool(np.allclose(found, expected, tolerance, tolerance * typical, equal_nan=True))
