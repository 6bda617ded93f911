"""From a sampler's position to the values of one draw: latent sites and deterministics."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import handlers

from tracekit.budget import MIB
from tracekit.models.arguments import Arguments, Call
from tracekit.models.numpyro import Problem
from tracekit.models.numpyro_private import constrain_fn
from tracekit.models.rerun import DefaultKey
from tracekit.samplers.kernels import energy_states
from tracekit.samplers.states import named_leaves

_LARGE = 1 * MIB


class Values:
    def __init__(
        self, problem: Problem, kernel: Any, arguments: Arguments, state: Any, position: Any
    ) -> None:
        """`state` and `position`, which is that of one chain, are needed only for their shapes."""
        self._problem, self._kernel, self._arguments = problem, kernel, arguments
        self._unconstrained = [
            name
            for name in problem.names("continuous")
            if any(name in part.z for part in energy_states(state))
        ]
        self.shapes: dict[str, Any] = {}
        self.from_enumerated: set[str] = set()
        self._describe(position)

    def batches(self, names: Collection[str]) -> list[list[str]]:
        """The sets of values to compute for these names, a program for each.

        How XLA rounds one value depends on what else its program computes. So the model alone
        decides the batches: the latents, the small deterministics, and each large one.
        """
        deterministic = set(self._problem.names("deterministic"))
        batches: dict[object, list[str]] = {}
        for name, value in self.shapes.items():
            large = name in deterministic and nbytes(value) > _LARGE
            if name not in self.from_enumerated:
                batches.setdefault(name if large else name in deterministic, []).append(name)
        return [batch for batch in batches.values() if not set(batch).isdisjoint(names)]

    def at(self, position: Any, data: Any, key: Any) -> dict[str, Any]:
        """Every storable value, by name. `key` draws the sites that are summed out."""
        problem, call = self._problem, self._arguments.with_arrays(data)
        if self._unconstrained:
            values = self._replay(position, call, key)
        else:
            values = self._kernel.postprocess_fn(*call)(position)
        if problem.model is None:
            return {name: storable(leaf) for name, leaf in named_leaves(values).items()}
        return {
            name: storable(values[name])
            for name in problem.names("continuous", "discrete", "deterministic")
            if name in values
            and problem.sites[name].shape is not None
            and name not in problem.hidden
        }

    def log_likelihoods(self, position: Any, data: Any) -> dict[str, Any]:
        problem, values = self._problem, self.at(position, data, self._problem.key)
        latents = {name: values[name] for name in problem.latents}
        call = self._arguments.with_arrays(data)
        return problem.log_likelihoods(problem.names("observed"), latents, call, problem.key)

    def _replay(self, position: Any, call: Call, key: Any) -> Any:
        """Run the model: a kernel's cached transforms miss a bound that depends on another site."""
        free = {name: value for name, value in position.items() if name in self._unconstrained}
        rest = {name: value for name, value in position.items() if name not in free}
        model = handlers.substitute(self._problem.model, data=rest)
        if self._problem.names("enumerated"):
            model = handlers.seed(model, key)
        return rest | constrain_fn(DefaultKey(model), *call, free, return_deterministic=True)

    def _describe(self, position: Any) -> None:
        """Find each value's shape and dtype, and which values rest on a site that is summed out."""
        order: list[str] = []

        def in_order(key: Any, position: Any, data: Any) -> list[Any]:
            values = self.at(position, data, key)
            order[:] = values
            return list(values.values())

        trace = jax.make_jaxpr(in_order, return_shape=True)
        traced, shapes = trace(self._problem.key, position, self._arguments.arrays())
        self.shapes = dict(zip(order, shapes, strict=True))
        random = {id(traced.jaxpr.invars[0])}
        for equation in traced.jaxpr.eqns:
            if not random.isdisjoint(map(id, equation.invars)):
                random.update(map(id, equation.outvars))
        outputs = zip(order, traced.jaxpr.outvars, strict=True)
        self.from_enumerated = {name for name, output in outputs if id(output) in random}


def nbytes(value: Any) -> int:
    return int(math.prod(value.shape) * value.dtype.itemsize)


def storable(value: Any) -> Any:
    value = jnp.asarray(value)
    if value.dtype.kind == "V" or value.dtype.name.startswith("float8"):
        # bfloat16 and smaller types fit no store, and widening them loses nothing.
        return value.astype("float32" if jnp.issubdtype(value.dtype, jnp.floating) else "int8")
    return value
