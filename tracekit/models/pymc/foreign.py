"""Running the graphs that JAX cannot, by PyTensor's own means, from inside a JAX program."""

import itertools
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from jax import lax
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace

from tracekit.errors import warn
from tracekit.models.interface import HostValues, Values
from tracekit.models.native import ARRAY, ERROR, NativeFunction
from tracekit.models.pymc.pymc_private import WITHOUT_COMPILING, numba_function_of, rewrite_pregrad
from tracekit.validation import describe, listing

_IN_PYTHON = threading.RLock()
"""PyMC gives each chain a process, so neither its functions nor a user's Op expect threads."""


def in_python(
    inputs: Mapping[str, Variable], outputs: Mapping[str, Variable], example: HostValues
) -> Callable[[Values], Values]:
    """Return a function with no gradient, for what is computed about once for each draw.

    Its results must always have the shapes that they have at the `example`.
    """
    function = pytensor.function([*inputs.values()], [*outputs.values()], WITHOUT_COMPILING)

    def run(*arrays: np.ndarray | jax.Array) -> list[np.ndarray]:
        given = [np.array(a, v.dtype) for a, v in zip(arrays, inputs.values(), strict=True)]
        with _IN_PYTHON, np.errstate(all="ignore"):
            results = zip(function(*given), dtypes, strict=True)
            return [np.array(result, dtype) for result, dtype in results]

    dtypes = [jax.dtypes.canonicalize_dtype(graph.dtype) for graph in outputs.values()]
    shapes = [
        jax.ShapeDtypeStruct(a.shape, a.dtype) for a in run(*map(example.__getitem__, inputs))
    ]

    def call(values: Values) -> Values:
        given = lax.stop_gradient([values[name] for name in inputs])
        results = jax.pure_callback(run, shapes, *given, vmap_method="sequential")
        return dict(zip(outputs, results, strict=True))

    return call


class CompiledDensity:
    """A scalar graph with its gradient, as a `NativeFunction`.

    Where an Op has no gradient, differences take its place. NUTS is exact with any gradient that is
    a function of the position, so they can cost it only speed.
    """

    def __init__(
        self, inputs: Mapping[str, Variable], total: Variable, example: HostValues
    ) -> None:
        self._names = list(inputs)
        flat, total = pt.vector("position"), rewrite_pregrad(total)
        ends = itertools.accumulate((example[name].size for name in inputs), initial=0)
        places = dict(zip(inputs, itertools.starmap(range, itertools.pairwise(ends)), strict=True))
        real = {name: each for name, each in inputs.items() if each.dtype.startswith("float")}
        gradients = _gradients(total, real)
        lacking = [name for name in real if name not in gradients]
        self._by_differences = np.array([place for name in lacking for place in places[name]], int)
        if lacking:
            warn(
                f"An Op of the model has no gradient for {listing(lacking)}, so each step "
                f"evaluates it {2 * self._by_differences.size + 1:,} times. Give it one for speed."
            )
        parts = [gradients.get(name, pt.zeros(len(places[name]))).ravel() for name in inputs]
        pieces = {
            each: flat[places[name].start : places[name].stop]
            .reshape(example[name].shape)
            .astype(each.dtype)
            for name, each in inputs.items()
        }
        result = pt.concatenate([total[None], *parts]).astype(flat.dtype)
        start = np.concatenate([np.ravel(example[name]) for name in inputs], dtype=flat.dtype)
        self._native = _compile(flat, graph_replace(result, pieces, strict=False), start)
        self._density = jax.custom_vjp(lambda flat: self._evaluate(flat)[0])
        self._density.defvjp(self._with_gradient, lambda gradient, scale: (scale * gradient,))

    def __call__(self, position: Values) -> jax.Array:
        parts = [jnp.ravel(position[name]) for name in self._names]
        density: jax.Array = self._density(jnp.concatenate(parts, dtype=float))
        return density

    def _evaluate(self, flat: jax.Array) -> jax.Array:
        return self._native([1 + flat.size], flat)[0]

    def _with_gradient(self, flat: jax.Array) -> tuple[jax.Array, jax.Array]:
        def difference(place: jax.Array) -> jax.Array:
            step = np.finfo(flat.dtype).eps ** (1 / 3) * jnp.maximum(abs(flat[place]), 1)
            above, below = (self._evaluate(flat.at[place].add(each))[0] for each in (step, -step))
            return jnp.nan_to_num((above - below) / (2 * step), posinf=0, neginf=0)

        result, places = self._evaluate(flat), self._by_differences
        if places.size:
            result = result.at[1 + places].set(lax.map(difference, places))
        return result[0], result[1:]


def _gradients(total: Variable, inputs: Mapping[str, Variable]) -> dict[str, Variable]:
    """Return the gradient for each input that PyTensor has one for."""
    try:
        found = pytensor.grad(total, list(inputs.values()), disconnected_inputs="ignore")
    except (NotImplementedError, NullTypeGradError):
        known = [
            name for name in inputs if len(inputs) > 1 and _gradients(total, {name: inputs[name]})
        ]
        return _gradients(total, {name: inputs[name] for name in known}) if known else {}
    return dict(zip(inputs, found, strict=True))


def _compile(flat: Variable, result: Variable, start: np.ndarray) -> NativeFunction:
    """Compile a function of a vector with numba or, if a part needs Python, as PyMC would."""
    function: Any
    real, size = np.ctypeslib.as_ctypes_type(start.dtype), start.size

    def at(address: int, count: int) -> np.ndarray:
        return np.frombuffer((real * count).from_address(address), start.dtype)

    def run(position: int, results: int) -> int:
        with _IN_PYTHON, np.errstate(all="ignore"):
            at(results, 1 + size)[:] = function(at(position, size).copy())
        return 0

    def explain(position: int) -> str:
        try:
            with _IN_PYTHON:
                function(at(position, size).copy())
        except Exception as error:
            return describe(error)
        return "an Op raised an exception"

    # numba's cache on disk would keep the data, which are constants of the graph.
    with pytensor.config.change_flags(numba__cache=False), warnings.catch_warnings():
        warnings.filterwarnings("error", "Numba will use object mode")
        try:
            function = pytensor.function([flat], result, "NUMBA")
            return NativeFunction(_as_c_function(function, start), [ARRAY, ARRAY, ERROR], explain)
        except (UserWarning, NotImplementedError, numba.core.errors.NumbaError):
            warnings.filterwarnings("ignore", "Numba will use object mode")
            function = pytensor.function([flat], result, trust_input=True)
            function(start.copy())  # numba compiles at the first call.
            return NativeFunction(run, [ARRAY, ARRAY], explain)


def _as_c_function(function: Any, start: np.ndarray) -> Any:
    """Return a pointer to the code of a function from numba. An error is the failed position."""
    compiled, size = numba_function_of(function), start.size
    vector = numba.types.CPointer(numba.from_dtype(start.dtype))

    def call(position: Any, results: Any, error: Any) -> int:
        try:
            found = compiled(numba.carray(position, size).copy())[0]
        except Exception:
            error[0] = position
            return 1
        for place in range(1 + size):
            results[place] = found[place]
        return 0

    made = numba.cfunc(numba.int32(vector, vector, numba.types.CPointer(vector)))(call)
    made.ctypes.owner = made
    return made.ctypes
