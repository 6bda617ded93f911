"""A `LogDensity` as a problem."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tracekit.errors import InputError, ModelError
from tracekit.models.flat import with_flat_model
from tracekit.models.numpyro import Problem, named_arguments
from tracekit.samplers.settings import Request
from tracekit.samplers.states import named_leaves


class DensityProblem(Problem):
    library = "jax"

    def __init__(self, request: Request, *, sampled: bool) -> None:
        self._density = density = request.model
        self._structure: Any = jax.tree.structure(density.initial)
        self._initial = {n: _real(n, leaf) for n, leaf in named_leaves(density.initial).items()}
        if not self._initial or len(self._initial) != len(jax.tree.leaves(density.initial)):
            raise InputError("initial needs at least one array, and a distinct path for each.")
        shapes = {name: value.shape for name, value in self._initial.items()}
        flat = with_flat_model(request, shapes, self._terms, self._derived)
        super().__init__(flat, sampled=sampled)

    def data(self) -> dict[str, Any]:
        function = functools.partial(self._density.fn, None)
        return named_arguments(function, self.request.args, self.request.kwargs)

    def starting_point(self, chain: int) -> dict[str, Any]:
        return self._initial | self.initial_values(chain)

    def _tree(self, position: dict[str, Any]) -> Any:
        return self._structure.unflatten(position[name] for name in self._initial)

    def _terms(self, position: dict[str, Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        density = self._density.fn(self._tree(position), *args, **kwargs)
        if not isinstance(density, jax.Array | np.number | int | float) or jnp.ndim(density):
            found = getattr(density, "shape", type(density).__name__)
            raise ModelError(f"The log density must be one number, not {found}. Sum its terms.")
        return {"LogDensity.fn": density}

    def _derived(self, position: dict[str, Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if self._density.derived is None:
            return {}
        values = self._density.derived(self._tree(position), *args, **kwargs)
        return named_leaves(values, bare="derived")


def _real(name: str, leaf: Any) -> Any:
    array = np.asarray(leaf)
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise InputError(f"The initial value of {name!r} must be finite real numbers.")
    return array.astype(jnp.result_type(float))
