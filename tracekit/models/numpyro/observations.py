"""Refusing observations of a NumPyro model that are counted twice, or are outside their support."""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.primitives import Message

from tracekit.errors import ModelError
from tracekit.models.arguments import Arguments, Data, numbers_in
from tracekit.models.compiling import compile_for_few_runs
from tracekit.models.data_flow import named_arrays
from tracekit.models.interface import Call, Model, PyTree, Shape, fixed_key
from tracekit.models.numpyro import numpyro_private
from tracekit.models.numpyro.sites import unwrap
from tracekit.models.observations import (
    broadcast_error,
    describe_observed,
    invalid_value_error,
    is_constraint,
)
from tracekit.models.probes import checksum

_ON_NAN = (
    "Drop those entries, or fill them with any valid value and leave them out with "
    "numpyro.handlers.mask."
)
_OTHERWISE = (
    "Check the data, or choose a distribution that allows them. For a quasi-likelihood, give the "
    "distribution validate_args=False."
)


def observation_error(
    model: Model,
    run: Callable[[Call, jax.Array], Mapping[str, Message]],
    arguments: Arguments,
    names: Sequence[str],
) -> ModelError | None:
    """Return the error for the first of these sites that is at fault, if one is.

    `run` returns the model's sites, with the latent ones at random. An "observation" or a support
    that changes with those is left alone, as it need not be valid there.
    """
    data = {name: np.asarray(v) for name in names if (v := model.sites[name].value) is not None}
    shapes: dict[str, Shape] = {}

    def examine(key: jax.Array, arrays: Data) -> dict[str, dict[str, PyTree]]:
        sites, found = run(arguments.with_arrays(arrays), key), dict[str, dict[str, PyTree]]()
        for name, values in data.items():
            site, found[name] = sites[name], {}
            shapes[name] = tuple(site["fn"].shape())
            if _is_broadcast(site, values):
                found[name]["is_repeated"] = _is_counted_twice(site)
            if (is_outside := outside_support(site)) is not None:
                bounds: PyTree = numbers_in(unwrap(site["fn"])[0].support)
                found[name] |= {"is_outside": is_outside, "bounds": list(map(checksum, bounds))}
        return found

    traced = jax.jit(examine).trace(fixed_key(), arguments.arrays())
    if not jax.tree.leaves(traced.out_info):
        return None
    program, inputs = compile_for_few_runs(traced, 2), arguments.arrays()
    one, another = (jax.device_get(program(jax.random.key(seed), inputs)) for seed in (0, 1))
    for name, values in data.items():
        is_outside = one[name].get("is_outside", False) & another[name].get("is_outside", False)
        if not np.array_equal(one[name].get("bounds", ()), another[name].get("bounds", ())):
            is_outside = False
        if one[name].get("is_repeated") or np.any(is_outside):
            subject = describe_observed(name, values, named_arrays(model))
            if one[name].get("is_repeated"):
                return broadcast_error(subject, values.shape, shapes[name])
            return invalid_value_error(
                subject, values, is_outside, on_nan=_ON_NAN, otherwise=_OTHERWISE
            )
    return None


def outside_support(site: Message) -> jax.Array | None:
    """Return which of a site's unmasked values are invalid, or None if it accepts any."""
    (base, mask), value = unwrap(site["fn"]), jnp.asarray(site["value"])
    is_unchecked = any(map(numpyro_private.has_validation_off, (site["fn"], base)))
    if mask is False or is_unchecked or constraints.is_dependent(base.support):
        return None
    return jnp.logical_and(~numpyro_private.is_in_support(base, value), mask)


def _is_broadcast(site: Message, values: np.ndarray) -> bool:
    """Return whether a site has more terms than observations, and is not a soft constraint."""
    distribution, shape = site["fn"], tuple(site["fn"].shape())
    pairs = zip(reversed(values.shape), reversed(shape), strict=False)
    if not values.size or any(1 not in sizes and sizes[0] != sizes[1] for sizes in pairs):
        return False
    if math.prod(np.broadcast_shapes(values.shape, shape)) == values.size:
        return False
    terms = jax.eval_shape(lambda: distribution.log_prob(site["value"]))
    has_more = terms.size * math.prod(distribution.event_shape) > values.size
    return has_more and not is_constraint(values, shape)


def _is_counted_twice(site: Message) -> jax.Array:
    """Return whether a broadcast observation counts more than once, despite any mask or scale."""
    (base, mask), shape = unwrap(site["fn"]), jnp.shape(site["value"])
    both = np.broadcast_shapes(shape, site["fn"].shape())
    weight = jnp.asarray(mask, float)
    weight = weight.reshape(weight.shape + (1,) * base.event_dim)
    if site["scale"] is not None:
        scale = jnp.minimum(site["scale"], 1)
        weight *= scale.reshape(scale.shape + (1,) * site["fn"].event_dim)
    weight = weight.reshape((1,) * (len(both) - weight.ndim) + weight.shape)
    for axis, size in enumerate((1,) * (len(both) - len(shape)) + shape):
        if size < both[axis]:
            weight = weight.sum(axis, keepdims=True) * both[axis] / weight.shape[axis]
    return (weight > 1.001).any()
