"""The terms of a NumPyro model, and observations that count twice or are outside their support."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers, validation_enabled
from numpyro.distributions import constraints
from numpyro.infer import init_to_uniform
from numpyro.primitives import Message

from tracekit.errors import ModelError
from tracekit.format.migrate import Support
from tracekit.models.arguments import Arguments, Call, Data, PyTree, numbers_in
from tracekit.models.compiling import compile_for_few_runs
from tracekit.models.data_flow import named_arrays
from tracekit.models.interface import (
    HostValues,
    Inspector,
    Shape,
    Sites,
    Values,
    fixed_key,
)
from tracekit.models.jax_private import SplitProgram, operation_names
from tracekit.models.numpyro import numpyro_private
from tracekit.models.numpyro.density import NumPyroDensity, given_or
from tracekit.models.numpyro.edges import exact_support
from tracekit.models.numpyro.sites import (
    AllRows,
    DefaultKey,
    masked_terms,
    prototype_trace,
    trace_at,
    unwrap,
)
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


class NumPyroInspector(Inspector):
    """Has a term for each site and factor."""

    def __init__(self, model: NumPyroDensity, data: Mapping[str, object]) -> None:
        super().__init__(model)
        self._model, self._data = model, data

    def terms(self, values: Values, call: Call) -> Values:
        latents = self._model.sites.names("continuous", "discrete", "enumerated")
        function = handlers.seed(DefaultKey(self._model.function), fixed_key())
        given = {name: values[name] for name in latents if name in values}
        return dict(numpyro_private.log_prob_terms(function, call, given))

    def prior_terms(self) -> dict[str, str]:
        return {name: name for name in self._model.sites.names("continuous", "discrete")}

    def start_values(self, key: jax.Array, hint: PyTree, call: Call) -> Values:
        trace = prototype_trace(self._model.function, key, self._model.strategy(hint), call)
        return {
            n: trace[n]["value"]
            for n in self._model.sites.names("continuous", "discrete", "enumerated")
        }

    def random_terms(self, latents: Values, call: Call, key: jax.Array) -> Values:
        strategy = functools.partial(given_or, given=latents, otherwise=init_to_uniform)
        trace = prototype_trace(DefaultKey(self._model.function), key, strategy, call)
        sampled = {name: site for name, site in trace.items() if site["type"] == "sample"}
        with validation_enabled(False):
            return {name: site["fn"].log_prob(site["value"]) for name, site in sampled.items()}

    def intermediates(self, key: jax.Array, call: Call) -> PyTree:
        found = []
        with validation_enabled(False):
            for site in prototype_trace(self._model.function, key, init_to_uniform, call).values():
                if site["type"] == "sample":
                    found += [site["fn"], site["scale"]]
                    with contextlib.suppress(NotImplementedError):  # a site that is only predicted
                        found.append(site["fn"].log_prob(site["value"]))
                found.append(site["value"])
        return found

    def outside_support(self, values: Values, call: Call) -> Values:
        sites = trace_at(self._model.function, values, call, fixed_key())
        found = {n: outside_support(site) for n, site in sites.items() if site["type"] == "sample"}
        return {name: where for name, where in found.items() if where is not None}

    def observation_error(self, arguments: Arguments, names: Sequence[str]) -> ModelError | None:
        def run(call: Call, key: jax.Array) -> dict[str, Message]:
            return prototype_trace(DefaultKey(self._model.function), key, init_to_uniform, call)

        return _observation_error(self._model.sites, self._data, run, arguments, names)

    def masks(self) -> HostValues:
        def masked(key: jax.Array) -> Values:
            trace = prototype_trace(
                AllRows(self._model.function), key, init_to_uniform, self._model.call
            )
            found = {
                name: masked_terms(trace[name]) for name in self._model.sites.names("observed")
            }
            return {name: each for name, each in found.items() if each is not None}

        if not self._model.sites.names("observed"):
            return {}
        traced = jax.jit(masked).trace(key := fixed_key())
        return jax.device_get(compile_for_few_runs(traced, 1)(key)) if traced.out_info else {}

    def exact_supports(self) -> dict[str, Support]:
        found: dict[str, Support | None] = {}

        def inspect_sites(key: jax.Array) -> None:
            trace = self._model.prototype(key)
            found.update(
                {n: exact_support(trace[n]["fn"]) for n in self._model.sites.names("continuous")}
            )

        jax.eval_shape(inspect_sites, fixed_key())
        return {name: support for name, support in found.items() if support}

    def has_own_random_numbers(self) -> bool:
        program = jax.make_jaxpr(lambda key: self.random_terms({}, self._model.call, key))(
            fixed_key()
        )
        from_the_key = SplitProgram.of(program).random_operations.count("random_bits")
        has_more = list(operation_names(program.eqns)).count("random_bits") > from_the_key
        return has_more or bool(
            self._model.sites.names("param")
        )  # A network's first weights are random.


def _observation_error(
    sites: Sites,
    given: Mapping[str, object],
    run: Callable[[Call, jax.Array], Mapping[str, Message]],
    arguments: Arguments,
    names: Sequence[str],
) -> ModelError | None:
    """Return the error for the first of these sites that is at fault, if one is.

    `run` returns the model's sites, with the latent ones at random. An "observation" or a support
    that changes with those is left alone, as it need not be valid there.
    """
    data = {name: np.asarray(v) for name in names if (v := sites[name].value) is not None}
    shapes: dict[str, Shape] = {}

    def examine(key: jax.Array, arrays: Data) -> dict[str, dict[str, PyTree]]:
        traced, found = run(arguments.with_arrays(arrays), key), dict[str, dict[str, PyTree]]()
        for name, values in data.items():
            site, found[name] = traced[name], {}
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
            subject = describe_observed(name, values, named_arrays(given))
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
