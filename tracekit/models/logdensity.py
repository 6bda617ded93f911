"""The front end for a `tracekit.LogDensity`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from tracekit.errors import InputError, ModelError
from tracekit.models.arguments import Call, PyTree, named_arguments
from tracekit.models.interface import Density, HostValues, Inspector, Model, Values
from tracekit.models.variables import named_leaves, sites_of

Function = Callable[..., PyTree]


def load_log_density(fn: Function, initial: PyTree, derived: Function | None, call: Call) -> Model:
    """Return the model with a continuous site for each leaf of `initial`."""
    density = _UsersDensity(fn, initial, derived, call)
    return Model(
        library="jax",
        call=call,
        data=named_arguments(functools.partial(fn, None), call),
        density=density,
        own_inspector=Inspector(density, term="LogDensity.fn"),
    )


class _UsersDensity(Density):
    """Calls the user's functions with a position in the form of `initial`."""

    def __init__(self, fn: Function, initial: PyTree, derived: Function | None, call: Call) -> None:
        self._fn, self._derive, self._structure = fn, derived, jax.tree.structure(initial)
        self._initial = {name: _real(name, leaf) for name, leaf in named_leaves(initial).items()}
        if not self._initial or len(self._initial) != len(jax.tree.leaves(initial)):
            raise InputError("initial needs at least one array, and a distinct path for each.")
        shapes = {name: value.shape for name, value in self._initial.items()}
        super().__init__(sites_of(shapes, lambda position: self._derived(position, call)))

    def log_density(self, position: Values, call: Call) -> jax.Array:
        density = self._fn(self._users_tree(position), *call.args, **call.kwargs)
        if not isinstance(density, jax.Array | np.number | int | float) or jnp.ndim(density):
            found = getattr(density, "shape", type(density).__name__)
            raise ModelError(f"The log density must be one number, not {found}. Sum its terms.")
        return jnp.zeros(()) + density

    def values(self, position: Values, call: Call, key: jax.Array) -> Values:
        return position | self._derived(position, call)

    def start_hint(self, initial_values: HostValues, seed: int, chain: int) -> HostValues:
        return self._initial | initial_values

    def propose_start(self, key: jax.Array, hint: PyTree, call: Call) -> Values:
        return dict(hint)

    def _users_tree(self, position: Values) -> PyTree:
        return jax.tree.unflatten(self._structure, [position[name] for name in self._initial])

    def _derived(self, position: Values, call: Call) -> Values:
        if self._derive is None:
            return {}
        values = self._derive(self._users_tree(position), *call.args, **call.kwargs)
        return named_leaves(values, bare="derived")


def _real(name: str, leaf: object) -> np.ndarray:
    """Return a leaf of `initial` as floats, or raise unless it is finite and real."""
    array = np.asarray(leaf)
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise InputError(f"The initial value of {name!r} must be finite real numbers.")
    return array.astype(jnp.result_type(float))
