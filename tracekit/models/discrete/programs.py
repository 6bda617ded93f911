"""Two passes over a model's traced terms: what each depends on, and a gradient without NaN."""

import functools
from collections.abc import Callable, Collection, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tracekit.models.interface import Values
from tracekit.models.interpreter import CALLS, Interpreter, Value, bind
from tracekit.models.jax_private import JaxprEqn, repeat_equation

Terms = Callable[[Values], Values]
"""Takes a position, and returns arrays whose elements add up to the log density."""

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "min", "max", "clamp", "select_n"),
    *("and", "or", "xor", "not", "eq", "ne", "lt", "le", "gt", "ge", "is_finite"),
    *("floor", "ceil", "round", "convert_element_type", "copy", "stop_gradient"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "logistic"),
    *("sin", "cos", "tan", "tanh", "atan2", "erf", "erfc", "erf_inv", "lgamma", "digamma"),
    *("igamma", "igammac", "regularized_incomplete_beta"),
}
_REARRANGING = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile"),
    *("slice", "split", "concatenate", "stack", "pad"),
}
_REDUCING = {"argmax", "argmin", *(f"reduce_{f}" for f in ("and", "or", "min", "max", "sum"))}
_SINGULAR = {"div", "exp", "lgamma", "log", "log1p", "mul", "pow", "rsqrt", "sqrt"}


def elements_reached(
    terms: Terms, position: Values, site: str
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the first and the last element of a site on which each element of a term may depend.

    Terms that do not use the site are left out. For an element that does not, both are 0. This
    follows the program and evaluates nothing, so it may find too much but never too little.
    """
    program, shapes = jax.make_jaxpr(terms, return_shape=True)(position)
    inputs = {name: Value(position[name], is_latent=True) for name in sorted(position)}
    numbers = np.arange(inputs[site].array.size, dtype=float).reshape(inputs[site].array.shape)
    walk = _Reach({inputs[site]: np.stack([numbers, -numbers])})
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        results = jax.tree.unflatten(
            jax.tree.structure(shapes), walk.run(program, [*inputs.values()])
        )
    found = {name: walk.found[each] for name, each in results.items() if each in walk.found}
    whole = {
        name: np.where(np.isfinite(ends), abs(ends), 0).astype(int) for name, ends in found.items()
    }
    return {name: (ends[0], ends[1]) for name, ends in whole.items()}


class _Reach(Interpreter):
    """Notes the first element that a value depends on, stacked on minus the last one.

    So the minimum joins two of these, and infinity stands for none. A value holds only its shape.
    """

    def __init__(self, found: dict[Value, np.ndarray]) -> None:
        super().__init__()
        self.found = found
        self._siblings: dict[Value, list[Value]] = {}

    def _evaluate(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        if equation.primitive.name in CALLS:
            return super()._evaluate(equation, operands)
        is_latent = any(each.is_latent for each in operands)
        results = [
            Value(var.aval, is_latent, equation=equation, operands=operands)  # type: ignore[arg-type]
            for var in equation.outvars
        ]
        self._siblings |= dict.fromkeys(results, results)
        if any(each in self.found for each in operands):
            for result, ends in zip(results, self._follow(equation, operands), strict=True):
                self.found[result] = _spread(ends, result.array.shape)
        return results

    def _follow(self, equation: JaxprEqn, operands: list[Value]) -> Iterable[np.ndarray]:
        name, parameters = equation.primitive.name, equation.params
        given = [self.found.get(v, _spread(np.full(2, np.inf), v.array.shape)) for v in operands]
        if name in _ELEMENTWISE:
            shape = np.broadcast_shapes(*(each.array.shape for each in operands))
            return [functools.reduce(np.minimum, (_spread(each, shape) for each in given))]
        if name in _REDUCING:
            return [_least(given[0], parameters["axes"])]
        if name in _REARRANGING:
            sides = (bind(equation, [each[side] for each in given]) for side in (0, 1))
            return map(np.stack, zip(*sides, strict=True))
        if name == "gather":
            return [self._gather(equation, operands, *given)]
        if name.startswith("scatter") and not operands[1].is_latent:
            indexes, numbers = self._array(operands[1]), parameters["dimension_numbers"]
            pairs = zip(given[0], given[2], strict=True)
            mode = parameters["mode"]
            return [
                np.stack([lax.scatter_min(a, indexes, b, numbers, mode=mode) for a, b in pairs])
            ]
        whole = np.min([_least(each, range(each.ndim - 1)) for each in given], axis=0)
        return [whole] * len(equation.outvars)

    def _gather(
        self, equation: JaxprEqn, operands: list[Value], table: np.ndarray, indexes: np.ndarray
    ) -> np.ndarray:
        """A result depends on its index, and on each place in the table that that can point to."""
        numbers = equation.params["dimension_numbers"]
        windows = tuple(1 + axis for axis in numbers.offset_dims)
        through_index = np.expand_dims(indexes.min(-1, initial=np.inf), windows)
        if operands[0] not in self.found:
            return through_index
        columns = _columns(operands[1])
        if len(columns) != len(numbers.start_index_map):
            columns = [operands[1]] * len(numbers.start_index_map)
        axes = zip(numbers.start_index_map, columns, strict=True)
        varying = tuple(1 + axis for axis, column in axes if column.is_latent)
        table = np.broadcast_to(table.min(varying, keepdims=True), table.shape)
        clipped = {"mode": lax.GatherScatterMode.CLIP, "fill_value": None}
        taken = [bind(equation, [side, self._array(operands[1])], **clipped)[0] for side in table]
        return np.asarray(np.minimum(np.stack(taken), through_index))

    def _array(self, value: Value) -> jax.Array:
        """Compute an index, with 0 wherever it depends on a latent site."""
        if value.is_latent and len(_columns(value)) == 1:
            return jnp.zeros(value.array.shape, value.array.dtype)
        if value.equation is None:
            return value.array
        results = repeat_equation(value.equation, list(map(self._array, value.operands)))
        return jnp.asarray(results[self._siblings[value].index(value)])


def _columns(indexes: Value) -> list[Value]:
    """Return the arrays that were joined along the last axis of an array of indexes."""
    joining, last = indexes.equation, indexes.array.ndim - 1
    is_joined = joining and joining.primitive.name == "concatenate"
    return (
        [*indexes.operands]
        if is_joined and joining and joining.params["dimension"] == last
        else [indexes]
    )


def _spread(ends: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    missing = range(1, 2 + len(shape) - ends.ndim)
    return np.broadcast_to(np.expand_dims(ends, tuple(missing)), (2, *shape))


def _least(ends: np.ndarray, axes: Iterable[int]) -> np.ndarray:
    return np.asarray(ends.min(tuple(1 + axis for axis in axes), initial=np.inf))


def with_defined_gradient(terms: Terms, sites: Collection[str]) -> Terms:
    """Return the same terms, with a gradient in which 0 times infinity is 0.

    A discrete site often turns a rate off, as in `present * rate`. The logarithm of that has no
    derivative, and would make the whole gradient NaN even where its result is not used.
    """

    def guarded(position: Values) -> Values:
        program, shapes = jax.make_jaxpr(terms, return_shape=True)(position)
        inputs = [Value(position[name], is_latent=name in sites) for name in sorted(position)]
        results = [each.array for each in _Guarding().run(program, inputs)]
        return dict(jax.tree.unflatten(jax.tree.structure(shapes), results))

    return guarded


class _Guarding(Interpreter):
    """Here a value `is_latent` if it depends on a discrete site."""

    def _evaluate(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, arrays = equation.primitive.name, [each.array for each in operands]
        if name in ("jit", "scan", "cond"):
            return super()._evaluate(equation, operands)
        is_latent = any(each.is_latent for each in operands)
        if is_latent and name in _SINGULAR:  # Each element is guarded before they are summed.
            arrays = list(jnp.broadcast_arrays(*arrays))
        if is_latent and (name in _SINGULAR or name in CALLS):
            is_real = functools.partial(jnp.issubdtype, arg2=jnp.floating)
            arrays = [_guard(each) if is_real(each.dtype) else each for each in arrays]
        return [Value(each, is_latent) for each in repeat_equation(equation, arrays)]


@jax.custom_vjp
def _guard(array: jax.Array) -> jax.Array:
    return array


_guard.defvjp(lambda array: (array, None), lambda _, slope: (jnp.where(slope == slope, slope, 0),))
