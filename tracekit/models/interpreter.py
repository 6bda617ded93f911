"""Running a traced model one operation at a time, and following where each value comes from.

A subclass changes what some operations do. The whole run can itself be traced and compiled.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tracekit.models.arguments import PyTree
from tracekit.models.jax_private import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    jaxprs_in_params,
    needed_equations,
)

CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
"""These only call another program, which is run in their place."""


@dataclass(frozen=True, eq=False)
class Value:
    """An array of a running program."""

    array: jax.Array
    is_latent: bool = False
    """Whether it may depend on a latent site."""
    sources: frozenset[str] = frozenset()
    """The data whose numbers it is computed from. An index or a condition does not count."""
    equation: JaxprEqn | None = None
    operands: Sequence["Value"] = ()
    """What `equation` computed it from."""


class Interpreter:
    """Runs a program, also inside its calls, scans and branches."""

    def __init__(self, state: PyTree = ()) -> None:
        self.state = state
        """Arrays that `apply` may replace. They are carried through each scan and branch."""
        self.steps: dict[str, jax.Array] = {}
        """For each source that a running scan goes through, the row that it has come to."""
        self.call: JaxprEqn | None = None
        """The innermost call that is running."""

    def apply(self, equation: JaxprEqn, operands: Sequence[Value]) -> Sequence[jax.Array]:
        """Return the results of one operation."""
        return bind(equation, [operand.array for operand in operands])

    def run(self, program: Jaxpr | ClosedJaxpr, inputs: Sequence[Value]) -> list[Value]:
        """Return a program's results. Operations that they do not need are left out."""
        constants = [Value(constant) for constant in getattr(program, "consts", ())]
        return self.run_with(getattr(program, "jaxpr", program), constants, inputs)

    def run_with(
        self, jaxpr: Jaxpr, constants: Sequence[Value], inputs: Sequence[Value]
    ) -> list[Value]:
        """Like `run`, with these values for the program's constants."""
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(var: PyTree) -> Value:
            if isinstance(var, Literal):
                return Value(jnp.asarray(np.asarray(var.val, var.aval.dtype)))  # type: ignore[attr-defined]
            return known[var]

        for equation in needed_equations(jaxpr, jaxpr.outvars):
            results = self._evaluate(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def carried(self, array: jax.Array, like: PyTree) -> jax.Array:
        """Return a value in the one dtype that it has in every step of a scan, or every branch."""
        return array

    def _evaluate(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, parameters = equation.primitive.name, equation.params
        if name == "scan":
            return self._scan(equation, operands)
        if name == "cond":
            return self._branch(equation, operands)
        if name in CALLS:
            outer, self.call = self.call, equation
            results = self.run(parameters.get("jaxpr") or parameters["call_jaxpr"], operands)
            self.call = outer
            return results
        is_latent = any(operand.is_latent for operand in operands)
        sources = frozenset().union(*(each.sources for each in _quantities(equation, operands)))
        return [
            Value(
                array,
                is_latent,
                frozenset() if array.dtype == bool else sources,
                equation,
                operands,
            )
            for array in self.apply(equation, operands)
        ]

    def _scan(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        body, outer_steps = equation.params["jaxpr"], self.steps
        constants, carries = scan_arity(equation)
        unscanned = constants + carries
        fixed, first = operands[:constants], operands[constants:unscanned]
        scanned, results = operands[unscanned:], list[Value]()

        def as_carry(values: Sequence[Value]) -> list[jax.Array]:
            pairs = zip(values, body.out_avals[:carries], strict=True)
            return [self.carried(value.array, like) for value, like in pairs]

        def take_step(carry: PyTree, row: PyTree) -> tuple[PyTree, list[jax.Array]]:
            (self.state, arrays), (step, slices) = carry, row
            self.steps = {name: step for value in scanned for name in value.sources} | outer_steps
            inputs = [
                Value(array, True, was.sources) for array, was in zip(arrays, first, strict=True)
            ]
            inputs += map(_with_array, scanned, slices)
            results[:] = self.run(body, [*fixed, *inputs])
            return (self.state, as_carry(results[:carries])), [r.array for r in results[carries:]]

        rows = jnp.arange(equation.params["length"]), [value.array for value in scanned]
        (self.state, last), stacked = lax.scan(
            take_step, (self.state, as_carry(first)), rows, reverse=equation.params["reverse"]
        )
        self.steps = outer_steps
        return list(map(_with_array, results, [*last, *stacked]))

    def _branch(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        (choice, *inputs), found = operands, list[list[Value]]()

        def take(branch: ClosedJaxpr, state: PyTree) -> tuple[PyTree, list[jax.Array]]:
            self.state = state
            found.append(self.run(branch, inputs))
            pairs = zip(found[-1], branch.out_avals, strict=True)
            return self.state, [self.carried(value.array, like) for value, like in pairs]

        branches = [functools.partial(take, branch) for branch in equation.params["branches"]]
        self.state, arrays = lax.switch(choice.array, branches, self.state)
        return [
            Value(
                array,
                choice.is_latent or any(value.is_latent for value in values),
                frozenset().union(*(value.sources for value in values)),
            )
            for array, *values in zip(arrays, *found, strict=True)
        ]


def bind(equation: JaxprEqn, arrays: Sequence[PyTree], **changes: object) -> list[jax.Array]:
    """Apply an operation to other arrays, with any `changes` to its parameters."""
    results = equation.primitive.bind(*arrays, **equation.params | changes)
    return list(results) if equation.primitive.multiple_results else [results]


def scan_arity(equation: JaxprEqn) -> tuple[int, int]:
    """Return how many of a scan's operands are the same in every step, and how many it carries."""
    body = equation.params["jaxpr"]

    # JAX's versions record these counts differently. What is scanned has one more axis outside.
    def unscanned(outer: Sequence[PyTree], inner: Sequence[PyTree]) -> int:
        return sum(var.aval.ndim == aval.ndim for var, aval in zip(outer, inner, strict=True))

    carries = unscanned(equation.outvars, body.out_avals)
    return unscanned(equation.invars, body.in_avals) - carries, carries


def is_opaque(equation: JaxprEqn) -> bool:
    """Return whether an operation runs code that the interpreter does not enter."""
    return "result_avals" in equation.params or any(jaxprs_in_params(equation.params))


def index_operands(equation: JaxprEqn) -> range:
    """Return the places of those operands of an operation that are indexes into its first."""
    name = equation.primitive.name
    if name.startswith(("gather", "scatter")):
        return range(1, 2)
    first = {"dynamic_slice": 1, "dynamic_update_slice": 2}.get(name, len(equation.invars))
    return range(first, len(equation.invars))


def _quantities(equation: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    """Return the operands whose numbers enter an operation's result."""
    if indexes := index_operands(equation):
        return [operand for place, operand in enumerate(operands) if place not in indexes]
    if is_opaque(equation):  # It may use its integers as indexes.
        return [each for each in operands if not jnp.issubdtype(each.array.dtype, jnp.integer)]
    return list(operands)


def _with_array(value: Value, array: jax.Array) -> Value:
    """Return a value of the same origin, on the other side of a scan's boundary."""
    return dataclasses.replace(value, array=array, equation=None, operands=())
