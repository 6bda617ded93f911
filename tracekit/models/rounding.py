"""Measuring how far rounding to float32 moves a model's log density.

Two things are rounded. The data are, if they arrive in float32 or the model runs in it. That
matters where the density curves noticeably within one float32 step of a value. And in float32 the
position and the arithmetic are, which is measured by running the same operations in float64.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tracekit.errors import warn
from tracekit.format.run_record import MAX_ROUNDING
from tracekit.models.arguments import Arguments, Call, Data, PyTree
from tracekit.models.checks import may_fail
from tracekit.models.compiling import compile_for_few_runs
from tracekit.models.data_flow import DataFlow, named_arrays
from tracekit.models.interface import Model
from tracekit.models.interpreter import Interpreter, Value, bind, is_opaque
from tracekit.models.jax_private import ClosedJaxpr, JaxprEqn, jaxpr_as_fun, plain_program

REMEDY = (
    "Give the model float64 arrays, which jnp.array does not make unless x64 is on, and let it run "
    "in float64. Or centre and rescale the data first."
)

_GROSS_SHARE = 0.1
_NEARBY_POSITIONS = 5
_WIDER = {np.dtype("float32"): np.dtype("float64"), np.dtype("complex64"): np.dtype("complex128")}


class Rounding(NamedTuple):
    """The largest effect of rounding at one position."""

    error: float = 0.0
    """It matters in the posterior if it is above `MAX_ROUNDING`."""
    share: float = 0.0
    """Its share of the whole log density."""
    subject: str = ""
    """What is rounded."""

    def matters(self, *, at_start: bool) -> bool:
        """A start may be far from the posterior, where every number is large, and every error."""
        return self.error > MAX_ROUNDING and (self.share > _GROSS_SHARE or not at_start)

    def __str__(self) -> str:
        return f"Rounding {self.subject} to float32 moves the log density by about {self.error:.2g}"


def may_be_rounded(flow: DataFlow | None) -> bool:
    """Return whether a traced model has anything to check: float32 arithmetic, or such data."""
    return not jax.enable_x64.value or (
        flow is not None and any(map(_is_rounded, flow.fixed_arrays))
    )


def _is_rounded(array: PyTree) -> bool:
    """Return whether an array has floats that are, or will be, narrower than float64."""
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return bool(is_float and jax.dtypes.canonicalize_dtype(array.dtype) != "float64")


class RoundingCheck:
    """Compiles what measures the rounding of a log density at positions like `example`."""

    def __init__(
        self,
        model: Model,
        arguments: Arguments,
        density: Callable[[PyTree, Call], jax.Array],
        example: PyTree,
        data: Data,
    ) -> None:
        def run(position: PyTree, data: Data) -> jax.Array:
            return density(position, arguments.with_arrays(data))

        self._model, self._program = model, plain_program(jax.jit(run).trace(example, data))
        self._fixed = [*self._program.consts, *data]
        self._rounded = [
            i for i, array in enumerate(self._fixed) if _is_rounded(array) and array.size
        ]
        self._measures: list[Callable[[list[np.ndarray]], Rounding]] = []
        leaves = jax.tree.leaves(example)
        wanted = [self._compile_for_data] if self._rounded else []
        wanted += [] if jax.enable_x64.value else [self._compile_for_arithmetic]
        for compile_measure in wanted:
            with may_fail("Preparing to measure the rounding"):
                self._measures.append(compile_measure(leaves))
        if len(self._measures) < len(wanted):
            warn(
                "JAX cannot tell how this model responds to its rounding to float32, so that goes "
                "unchecked. Give it float64 data, and let it run in float64."
            )

    def measure(self, position: PyTree) -> Rounding:
        """Return the largest effect of rounding at a position."""
        leaves = list(map(np.asarray, jax.tree.leaves(position)))
        return max((measure(leaves) for measure in self._measures), default=Rounding())

    def _density(self, leaves: Sequence[PyTree], fixed: Sequence[PyTree]) -> jax.Array:
        count = len(self._program.consts)
        program = ClosedJaxpr(self._program.jaxpr, list(fixed[:count]))
        density: jax.Array = jaxpr_as_fun(program)(*leaves, *fixed[count:])[0]
        return density

    def _compile_for_data(self, example: list[PyTree]) -> Callable[[list[np.ndarray]], Rounding]:
        def curvatures(leaves: list[jax.Array], fixed: list[jax.Array]) -> PyTree:
            def density(rounded: list[jax.Array]) -> jax.Array:
                changed = dict(zip(self._rounded, rounded, strict=True))
                return self._density(leaves, [changed.get(i, a) for i, a in enumerate(fixed)])

            given = [fixed[place] for place in self._rounded]
            stepped = [_one_step_away(array, salt) for salt, array in enumerate(given)]
            (value, before), after = jax.value_and_grad(density)(given), jax.grad(density)(stepped)
            found = []
            for old, new, old_slope, new_slope in zip(given, stepped, before, after, strict=True):
                curvature = jnp.atleast_1d((new - old) * (new_slope - old_slope)).astype(float)
                curvature = jnp.where(jnp.isfinite(curvature), curvature, 0)
                # The signs of the steps are scrambled, so that the effects of pairs cancel.
                found.append((abs(curvature.mean(0)).max() ** 0.5, abs(curvature.sum() / value)))
            return found

        program = compile_for_few_runs(jax.jit(curvatures).trace(example, self._fixed))

        def measure(leaves: list[np.ndarray]) -> Rounding:
            found = jax.device_get(program(leaves, self._fixed))
            (error, share), place = max(zip(found, self._rounded, strict=True))
            subject = self._name_of(self._fixed[place]) if error > MAX_ROUNDING else "the data"
            return Rounding(float(error), float(share), subject)

        return measure

    def _compile_for_arithmetic(
        self, example: list[PyTree]
    ) -> Callable[[list[np.ndarray]], Rounding]:
        count, fixed = len(self._program.consts), jax.device_put(self._fixed)

        def both(own: list[jax.Array], nearby: list[jax.Array], fixed: list[jax.Array]) -> PyTree:
            values = list(map(Value, fixed))
            inputs = [*(Value(leaf, is_latent=True) for leaf in nearby), *values[count:]]
            (wide,) = _InFloat64().run_with(self._program.jaxpr, values[:count], inputs)
            return self._density(own, fixed), wide.array

        with jax.enable_x64(True):
            wide = [jax.ShapeDtypeStruct(a.shape, _WIDER.get(a.dtype, a.dtype)) for a in example]
            program = compile_for_few_runs(jax.jit(both).trace(example, wide, fixed))

        def measure(leaves: list[np.ndarray]) -> Rounding:
            random = np.random.default_rng(0)
            with jax.enable_x64(True):
                pairs = [
                    program(leaves, [_rounding_to(leaf, random) for leaf in leaves], fixed)
                    for _ in range(_NEARBY_POSITIONS)
                ]
            own, exact = np.array(jax.device_get(pairs), float).T
            if not np.isfinite([own, exact]).all():
                return Rounding()
            error = float(np.median(abs(own - exact)))
            return Rounding(error, error / max(abs(own[0]), 1), "the parameters and the arithmetic")

        return measure

    def _name_of(self, array: PyTree) -> str:
        for name, given in named_arrays(self._model.data).items():
            if np.array_equal(given.astype(array.dtype), array, equal_nan=True):
                return f"the data {name!r}"
        return "an array that the model holds"


class _InFloat64(Interpreter):
    """Widens each operation that depends on a latent site. The others only add a constant error."""

    def apply(self, equation: JaxprEqn, operands: Sequence[Value]) -> Sequence[jax.Array]:
        is_fixed = is_opaque(equation) or equation.primitive.name == "bitcast_convert_type"
        if is_fixed or not any(operand.is_latent for operand in operands):
            pairs = zip(operands, equation.invars, strict=True)
            return bind(equation, [_cast(value.array, var.aval.dtype) for value, var in pairs])  # type: ignore[attr-defined]
        dtypes = {
            name: _WIDER[value]
            for name, value in equation.params.items()
            if isinstance(value, np.dtype) and value in _WIDER
        }
        return bind(equation, [self.carried(v.array, v.array) for v in operands], **dtypes)

    def carried(self, array: jax.Array, like: PyTree) -> jax.Array:
        return _cast(array, _WIDER.get(like.dtype, like.dtype))


def _cast(array: jax.Array, dtype: np.dtype) -> jax.Array:
    return array if array.dtype == dtype else jnp.asarray(array).astype(dtype)


def _one_step_away(array: jax.Array, salt: int) -> jax.Array:
    """Move each value to the next above or below that float32, or its narrower type, has."""
    narrow = array.astype("float32") if array.dtype.itemsize > 4 else array
    places = jnp.arange(array.size, dtype="uint32").reshape(array.shape) + np.uint32(salt << 20)
    scrambled = places * np.uint32(2654435761)
    is_upwards = (scrambled ^ (scrambled >> 15)) * np.uint32(2246822519) >> 31 == 1
    towards = jnp.where(is_upwards, jnp.inf, -jnp.inf).astype(narrow.dtype)
    return array + (jnp.nextafter(narrow, towards) - narrow)


def _rounding_to(leaf: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return random float64 values that round to these float32 ones."""
    if leaf.dtype != "float32":
        return leaf
    return np.asarray(leaf + np.spacing(leaf) * random.uniform(-0.5, 0.5, leaf.shape), float)
