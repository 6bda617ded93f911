"""From a sampler's position to the values of one draw: latent sites and deterministics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from numpyro import handlers
from numpyro.infer.util import constrain_fn
from numpyro.primitives import Messenger

from tracekit.runner.arguments import Arguments
from tracekit.runner.problem import Call, Problem


@dataclass(frozen=True)
class Values:
    problem: Problem
    kernel: Any
    arguments: Arguments
    unconstrained: Sequence[str]
    """The sites that the kernel holds on an unconstrained scale."""

    def at(self, position: Any, data: Any, key: Any) -> dict[str, Any]:
        """Every storable value, by name. `key` draws the sites that are summed out."""
        problem, call = self.problem, self.arguments.with_arrays(data)
        if problem.model is not None and self.unconstrained:
            values = self._replay(position, call, key)
        else:
            values = self.kernel.postprocess_fn(*call)(position)
        if problem.model is None:
            return {
                jax.tree_util.keystr(path, simple=True, separator=".") or "x": _storable(leaf)
                for path, leaf in jax.tree.leaves_with_path(values)
            }
        return {
            name: _storable(values[name])
            for name in problem.names("continuous", "discrete", "deterministic")
            if name in values and problem.sites[name].shape is not None
        }

    def describe(self, position: Any, data: Any) -> tuple[dict[str, Any], set[str]]:
        """Each value's shape and dtype, and which values rest on a site that is summed out."""
        order: list[str] = []

        def in_order(key: Any, position: Any, data: Any) -> list[Any]:
            values = self.at(position, data, key)
            order[:] = values
            return list(values.values())

        trace = jax.make_jaxpr(in_order, return_shape=True)
        traced, shapes = trace(self.problem.key, position, data)
        random = {id(traced.jaxpr.invars[0])}
        for equation in traced.jaxpr.eqns:
            if not random.isdisjoint(map(id, equation.invars)):
                random.update(map(id, equation.outvars))
        outputs = zip(order, traced.jaxpr.outvars, strict=True)
        return dict(zip(order, shapes, strict=True)), {n for n, v in outputs if id(v) in random}

    def _replay(self, position: Any, call: Call, key: Any) -> Any:
        """Run the model: a kernel's cached transforms miss a bound that depends on another site."""
        free = {name: value for name, value in position.items() if name in self.unconstrained}
        rest = {name: value for name, value in position.items() if name not in free}
        model = _Replay(handlers.substitute(self.problem.model, data=rest))
        if self.problem.names("enumerated"):
            model = handlers.seed(model, key)
        return rest | constrain_fn(model, *call, free, return_deterministic=True)


class _Replay(Messenger):  # type: ignore[misc]
    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)  # as NumPyro does inside the density

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        # XLA may round differently when it fuses across sites, and which sites are stored
        # decides what it fuses.
        if msg["type"] in ("sample", "deterministic") and isinstance(msg["value"], jax.core.Tracer):
            msg["value"] = lax.optimization_barrier(msg["value"])


def _storable(value: Any) -> Any:
    value = jnp.asarray(value)
    if value.dtype.kind == "V" or value.dtype.name.startswith("float8"):
        # bfloat16 and smaller types fit no store, and widening them loses nothing.
        return value.astype("float32" if jnp.issubdtype(value.dtype, jnp.floating) else "int8")
    return value
