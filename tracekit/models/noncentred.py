"""Finding the location and the scale of a site that the user has non-centred.

In `mu + tau * z` the prior of z says nothing of `mu` and `tau`, so they are read off the traced
density: from z, follow each value that has just one use, for as long as it is only rearranged,
multiplied or added to. Whatever is found gives an exact change of variables, since the result is
never allowed to depend on z.
"""

import collections
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tracekit.models.arguments import Call
from tracekit.models.interface import Hierarchy, Values
from tracekit.models.interpreter import Interpreter, Value
from tracekit.models.jax_private import JaxprEqn, repeat_equation

_KEEP_THE_ORDER = ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze")
_REARRANGE = ("dynamic_slice", "gather", "slice", "transpose")


class Affine(NamedTuple):
    """The model uses a site z only as `location + scale * z`. The scale may have any sign."""

    location: Array
    scale: Array


def noncentred_sites(model: Hierarchy, position: Values, call: Call) -> list[str]:
    """Return those of the model's `plain_sites` whose scale depends on other latents."""
    if not (found := list(model.plain_sites)):
        return []

    def search(position: Values) -> None:
        uses = _Uses.of(model, position, call, found)
        # One that scales another, as the logarithm of a scale does, must stay as it is written.
        for others in ([], found):
            found[:] = [name for name in found if uses.follow(name, others)[1]]

    jax.eval_shape(search, position)
    return found


def affine_uses(
    model: Hierarchy, position: Values, call: Call, names: Sequence[str]
) -> dict[str, Affine]:
    """Return how these sites are used at a position, whatever values they have in it."""

    def find(position: Values) -> dict[str, Affine]:
        uses = _Uses.of(model, position, call, names)
        return {name: uses.follow(name, names)[0] for name in names}

    position = position | {name: jnp.ones_like(position[name]) for name in names}
    # Tracing first leaves out the rest of the density, which would be differentiated for nothing.
    program, shapes = jax.make_jaxpr(find, return_shape=True)(position)
    results = _Uses().run(program, [Value(leaf) for leaf in jax.tree.leaves(position)])
    return dict(jax.tree.unflatten(jax.tree.structure(shapes), [each.array for each in results]))


class _Uses(Interpreter):
    """Notes what is computed from each value. Here the `sources` of a value are latent sites."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[str, Value] = {}
        self._results: dict[Value, list[Value]] = collections.defaultdict(list)

    @classmethod
    def of(cls, model: Hierarchy, position: Values, call: Call, names: Collection[str]) -> "_Uses":
        """Run the density without the priors of these sites."""

        def density(position: Values) -> Array:
            def place(name: str, *_: object) -> tuple[Array, None]:
                return position[name], None

            return model.log_density_without_priors(position, call, names, place)[0]

        uses = cls()
        uses.sites = {name: Value(position[name], sources=frozenset([name])) for name in position}
        uses.run(jax.make_jaxpr(density)(position), [uses.sites[name] for name in sorted(position)])
        return uses

    def follow(self, name: str, others: Collection[str]) -> tuple[Affine, bool]:
        """Return a site's use, up to where `others` enter it, and whether a latent scales it."""
        value = site = self.sites[name]
        location, scale = jnp.zeros_like(site.array), jnp.ones_like(site.array)
        is_in_order, is_scaled = True, False
        while len(results := self._results[value]) == 1:
            result = results[0]
            assert result.equation
            operation, is_first = result.equation.primitive.name, result.operands[0] is value
            is_in_order &= result.array.size == site.array.size and operation not in _REARRANGE
            if is_first and operation in _KEEP_THE_ORDER + _REARRANGE:
                value = result
                continue
            if operation not in (("add", "mul", "sub", "div") if is_first else ("add", "mul")):
                break
            other = result.operands[1 if is_first else 0]
            term = _for_each_element(other, result, site.array, is_in_order)
            if term is None or not other.sources.isdisjoint([name, *others]):
                break
            if operation in ("mul", "div"):
                factor = term if operation == "mul" else 1 / term
                location, scale = factor * location, factor * scale
                is_scaled |= bool(other.sources)
            elif other.sources or other.array.size == 1:
                location += term if operation == "add" else -term
            else:  # These are data, so the likelihood has begun.
                break
            value = result
        return Affine(location, scale), is_scaled

    def _evaluate(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        if equation.primitive.name == "jit":
            return super()._evaluate(equation, operands)
        sources = frozenset().union(*(each.sources for each in operands))
        results = [
            Value(array, sources=sources, equation=equation, operands=operands)
            for array in repeat_equation(equation, [each.array for each in operands])
        ]
        for operand in operands:  # A check of a value's support is no use of it.
            self._results[operand] += [each for each in results if each.array.dtype != bool]
        return results


def _for_each_element(other: Value, result: Value, site: Array, is_in_order: bool) -> Array | None:
    """Return the number of an operand that each element of a site meets, if there is just one."""
    if is_in_order:
        each = jnp.broadcast_to(other.array, result.array.shape).reshape(site.shape)
        return each.astype(site.dtype)
    while (
        other.array.size > 1 and other.equation and other.equation.primitive.name in _KEEP_THE_ORDER
    ):
        other = other.operands[0]
    return other.array.reshape(()).astype(site.dtype) if other.array.size == 1 else None
