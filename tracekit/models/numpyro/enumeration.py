"""Log likelihoods and predictions for a NumPyro model that has enumerated discrete sites.

With those sites summed out, observations that share one are no longer independent. The pointwise
log likelihood is therefore that of each observation given all the others, which is what LOO needs
(Bürkner, Gabry and Vehtari 2021). In a mixture it is simply the log of the mixture's density.

Importing this file needs funsor.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp
from numpyro import handlers
from numpyro.contrib.funsor import enum, infer_discrete, log_density
from numpyro.primitives import Message, Messenger

from tracekit.errors import ModelError
from tracekit.models.arguments import Call
from tracekit.models.interface import Shape, Values
from tracekit.models.numpyro import numpyro_private
from tracekit.models.numpyro.numpyro_private import UNROLLED_PREFIX, ModelFunction

_MAX_COMBINATIONS = 1024  # of the values of connected sites, to be summed over in one array


class _Factor(NamedTuple):
    """One site's term of the density. It has a leading axis for each enumerated site in it."""

    log_prob: jax.Array
    plates: frozenset[int]
    """The axes of the site's plates, counted from the right."""
    enumerated: dict[int, str]
    """The sites that the term depends on, by their axes. A scan's time is among them."""


class SummedOut:
    """A model at one draw of its other latent sites, with the enumerated ones summed out.

    Args:
        function, call, latents: The model, its arguments and that draw.
        trace: The sites of an ordinary run of the model, which give the shapes.
    """

    def __init__(
        self, function: ModelFunction, call: Call, latents: Values, trace: Mapping[str, Message]
    ) -> None:
        self._call, self._latents = call, latents
        self._plate_axes = _plate_nesting(trace)
        self._function = _Unscaled(enum(function, -self._plate_axes - 1))
        _, enumerated = self._run(self._function)
        self._factors = {
            name: self._factor(site)
            for name, site in enumerated.items()
            if site["type"] == "sample"
        }

    def involves_enumerated(self, name: str) -> bool:
        """Return whether a site's distribution depends on one that is summed out."""
        return any(
            not site.startswith(numpyro_private.TIME_PREFIX)
            for piece in self._pieces(name)
            for site in self._factors[piece].enumerated.values()
        )

    def log_likelihood(self, name: str, shape: Shape) -> jax.Array:
        """Return the log density of each of a site's observations, given all the others."""
        connected = self._connected(name)
        if (plates := self._common_plates(connected)) is None:
            return self._by_masking(name, shape)
        own = connected.pop(name)
        rank = max(factor.log_prob.ndim for factor in (own, *connected.values()))
        others = _sums_of_the_others(own.log_prob, own.plates - plates)
        for factor in connected.values():
            others += factor.log_prob.sum(tuple(factor.plates - plates), keepdims=True)
        axes = tuple(range(-rank, -self._plate_axes))
        weights = jax.nn.log_softmax(others, axes)
        # The second term is 0 but for rounding. With it, a masked observation counts exactly 0.
        return (logsumexp(weights + own.log_prob, axes) - logsumexp(weights, axes)).reshape(shape)

    def _run(self, function: ModelFunction) -> tuple[jax.Array, dict[str, Message]]:
        density, trace = log_density(function, *self._call, self._latents)
        return density, trace

    def _factor(self, site: Message) -> _Factor:
        names = numpyro_private.enumeration_axes(site)
        enumerated = {axis: name for axis, name in names.items() if axis < -self._plate_axes}
        enumerated |= {a: n for a, n in names.items() if n.startswith(numpyro_private.TIME_PREFIX)}
        plates = frozenset(frame.dim for frame in site["cond_indep_stack"] if frame.dim is not None)
        return _Factor(jnp.asarray(site["fn"].log_prob(site["value"])), plates, enumerated)

    def _pieces(self, name: str) -> list[str]:
        """Return a site's factors in order. NumPyro gives a scan's first steps their own."""
        pieces = [piece for piece in self._factors if piece.replace(UNROLLED_PREFIX, "") == name]
        return sorted(pieces, key=len, reverse=True)

    def _connected(self, name: str) -> dict[str, _Factor]:
        """Return a site's factors, and all that are linked to them through enumerated sites."""
        found = {piece: self._factors[piece] for piece in self._pieces(name)}
        while True:
            sites = {site for factor in found.values() for site in factor.enumerated.values()}
            linked = {
                other: factor
                for other, factor in self._factors.items()
                if other not in found and not sites.isdisjoint(factor.enumerated.values())
            }
            if not linked:
                return found
            found |= linked

    def _common_plates(self, factors: Mapping[str, _Factor]) -> frozenset[int] | None:
        """Return the plates that all the enumerated sites are in, if one array can sum them out."""
        sizes = {
            (axis, site): factor.log_prob.shape[axis]
            for factor in factors.values()
            for axis, site in factor.enumerated.items()
        }
        is_in_scan = any(name.startswith(UNROLLED_PREFIX) for name in factors)
        reuses_axes = len({axis for axis, _ in sizes}) < len(sizes)  # as under `markov`
        if is_in_scan or reuses_axes or math.prod(sizes.values()) > _MAX_COMBINATIONS:
            return None
        plates, *others = {factors[site].plates for _, site in sizes}
        return None if others or any(not plates <= f.plates for f in factors.values()) else plates

    def _by_masking(self, name: str, shape: Shape) -> jax.Array:
        """Sum out the whole model once for each observation, with that one masked."""
        pieces, size = self._pieces(name), math.prod(shape)

        def without(position: jax.Array) -> jax.Array:
            keep = (jnp.arange(size) != position).reshape(shape)
            if pieces == [name]:
                return self._run(_Masked(self._function, {name: keep}))[0]
            masks = {piece: keep[step] for step, piece in enumerate(pieces)}
            if name in pieces:  # The other steps have their time to the left of all other axes.
                between = self._factors[name].log_prob.ndim - len(shape)
                masks[name] = keep[len(pieces) - 1 :].reshape(-1, *[1] * between, *shape[1:])
            return self._run(_Masked(self._function, masks))[0]

        # The last position masks nothing. The same program for all makes a masked one exactly 0.
        densities = jax.lax.map(without, jnp.arange(size + 1))
        return jnp.reshape(densities[-1] - densities[:-1], shape)


def draw_given_data(
    function: ModelFunction,
    call: Call,
    latents: Values,
    trace: Mapping[str, Message],
    names: Collection[str],
    key: jax.Array,
) -> Values:
    """Draw some enumerated sites from their distribution given the data and the other latents."""
    for name, site in trace.items():
        if site.get("infer", {}).get("enumerate") and numpyro_private.is_after_scan(site):
            raise ModelError(
                f"NumPyro cannot draw discrete sites given the data when one, here {name!r}, is in "
                "a scan. To draw them from their priors, pass None for the observations."
            )
    conditioned = handlers.condition(function, latents)
    inferred = infer_discrete(conditioned, -_plate_nesting(trace) - 1, rng_key=key)
    drawn = handlers.trace(inferred).get_trace(*call.args, **call.kwargs)
    return {name: jnp.reshape(drawn[name]["value"], trace[name]["value"].shape) for name in names}


class _Unscaled(Messenger):  # type: ignore[misc]
    """Ignores `handlers.scale`, as NumPyro's own log likelihood does."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample":
            msg["scale"] = None
        elif numpyro_private.is_reversed_scan(msg):
            raise ModelError(
                "With enumerated sites, the log likelihood needs each scan to run forwards. "
                "Reverse the data in place of the scan."
            )


class _Masked(Messenger):  # type: ignore[misc]
    """Gives some sites a mask each."""

    def __init__(self, fn: ModelFunction, masks: Values) -> None:
        super().__init__(fn)
        self._masks = masks

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["name"] in self._masks:
            msg["fn"] = msg["fn"].mask(self._masks[msg["name"]])


def _plate_nesting(trace: Mapping[str, Message]) -> int:
    """Return how many axes, from the right, belong to plates."""
    samples = (site for site in trace.values() if site["type"] == "sample")
    return -min(
        (frame.dim or 0 for site in samples for frame in site["cond_indep_stack"]), default=0
    )


def _sums_of_the_others(terms: jax.Array, axes: Collection[int]) -> jax.Array:
    """Return, for each term, the sum of all the others along some axes.

    Subtracting the term from the total would give NaN for a term of minus infinity.
    """
    ends = range(-len(axes), 0)
    moved = jnp.moveaxis(terms, sorted(axes), ends)
    flat = moved.reshape(*moved.shape[: moved.ndim - len(axes)], -1)
    zero = jnp.zeros_like(flat[..., :1])
    before = jnp.cumsum(jnp.concatenate([zero, flat[..., :-1]], -1), -1)
    after = jax.lax.cumsum(jnp.concatenate([flat[..., 1:], zero], -1), flat.ndim - 1, reverse=True)
    return jnp.moveaxis((before + after).reshape(moved.shape), ends, sorted(axes))
