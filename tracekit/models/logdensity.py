"""The `Model` for a `tracekit.LogDensity`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tracekit.errors import InputError, ModelError
from tracekit.models.frontends import LogDensity
from tracekit.models.interface import (
    Call,
    HostValues,
    Model,
    PyTree,
    Values,
    named_arguments,
)
from tracekit.models.variables import named_leaves, sites_of


class LogDensityModel(Model):
    """Each leaf of `initial` is a continuous site, and each derived value is deterministic."""

    library = "jax"

    def __init__(self, density: LogDensity, call: Call) -> None:
        super().__init__(call)
        self._density = density
        self._initial = {n: _real(n, leaf) for n, leaf in named_leaves(density.initial).items()}
        if not self._initial or len(self._initial) != len(jax.tree.leaves(density.initial)):
            raise InputError("initial needs at least one array, and a distinct path for each.")
        shapes = {name: value.shape for name, value in self._initial.items()}
        self.sites = sites_of(shapes, lambda position: self._derived(position, call))

    def data(self) -> dict[str, object]:
        return named_arguments(functools.partial(self._density.fn, None), self.call)

    def values(self, position: Values, call: Call, key: jax.Array) -> Values:
        return position | self._derived(position, call)

    def log_density_terms(
        self, values: Values, call: Call, names: Sequence[str] | None = None
    ) -> Values:
        density = self._density.fn(self._users_tree(values), *call.args, **call.kwargs)
        if not isinstance(density, jax.Array | np.number | int | float) or jnp.ndim(density):
            found = getattr(density, "shape", type(density).__name__)
            raise ModelError(f"The log density must be one number, not {found}. Sum its terms.")
        return {"LogDensity.fn": jnp.asarray(density)}

    def start_hint(self, initial_values: HostValues, seed: int, chain: int) -> HostValues:
        return self._initial | initial_values

    def _users_tree(self, position: Values) -> PyTree:
        leaves = [position[name] for name in self._initial]
        return jax.tree.unflatten(jax.tree.structure(self._density.initial), leaves)

    def _derived(self, position: Values, call: Call) -> Values:
        if self._density.derived is None:
            return {}
        values = self._density.derived(self._users_tree(position), *call.args, **call.kwargs)
        return named_leaves(values, bare="derived")


def _real(name: str, leaf: object) -> np.ndarray:
    """Return a leaf of `initial` as floats, or raise unless it is finite and real."""
    array = np.asarray(leaf)
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise InputError(f"The initial value of {name!r} must be finite real numbers.")
    return array.astype(jnp.result_type(float))
