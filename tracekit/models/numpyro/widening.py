"""Having NumPyro's distributions compute in the full precision, whatever their arrays' dtypes.

Even in float64, JAX takes the factorial of an int32 in float32, and draws Poisson counts in
float32. For counts of a million or more, both are wrong.
"""

import copy
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.primitives import Message

from tracekit.models.arguments import PyTree
from tracekit.models.interface import Shape
from tracekit.models.numpyro.numpyro_private import ModelFunction

_MAX_RATE_IN_FLOAT32 = 1000


def widened(function: ModelFunction) -> ModelFunction:
    """Return a model whose sites do so. Only a `substitute` reaches those inside a scan."""

    def widen_site(site: Message) -> None:
        if site["type"] == "sample":
            site.update(fn=_widen(site["fn"]), value=_widen(site["value"]))

    return handlers.substitute(function, substitute_fn=widen_site)  # type: ignore[no-any-return]


def parameters_of(distribution: dist.Distribution) -> Iterator[PyTree]:
    """Yield the arrays of a distribution, and of those inside it."""
    for part in vars(distribution).values():
        for each in part if isinstance(part, list | tuple) else [part]:
            if isinstance(each, dist.Distribution):
                yield from parameters_of(each)
            elif isinstance(each, jax.Array | np.ndarray | float):
                yield each


def _widen(node: PyTree) -> PyTree:
    """Copy an array or a distribution. `jax.tree.map` would lose a custom one's attributes."""
    if type(node) in (list, tuple):
        return type(node)(map(_widen, node))
    if isinstance(node, dist.Distribution):
        twin = copy.copy(node)
        vars(twin).update({name: _widen(part) for name, part in vars(node).items()})
        if draw := _SAMPLERS.get(type(node).sample):
            twin.sample = functools.partial(draw, twin)
        return twin
    if isinstance(node, jax.Array | np.ndarray | np.generic) and isinstance(node.dtype, np.dtype):
        wide = {"f": jnp.result_type(float), "i": jnp.result_type(int)}.get(node.dtype.kind)
        if wide is not None and node.dtype.itemsize < wide.itemsize:
            return jnp.asarray(node).astype(wide) if jnp.ndim(node) else node.astype(wide)
    return node


def poisson(key: jax.Array, rate: PyTree, shape: Shape) -> jax.Array:
    """Draw Poisson counts, or -1 where the rate is invalid or the count would not fit an integer.

    Large ones invert the distribution function by its asymptotic expansion (Giles, 2016).
    """
    rate = jnp.asarray(rate, float)
    is_small = rate <= _MAX_RATE_IN_FLOAT32
    small = jax.random.poisson(key, jnp.where(is_small, rate, 0), shape)
    normal, root = jax.random.normal(jax.random.fold_in(key, 1), shape), jnp.sqrt(rate)
    corrections = 1 / 3 + normal**2 / 6 - (normal / 36 + normal**3 / 72) / root
    large = jnp.floor(rate + root * normal + corrections).astype(small.dtype)
    is_valid = (rate >= 0) & (rate < 0.99 * np.iinfo(small.dtype).max)
    return jnp.where(is_valid, jnp.where(is_small, small, large), -1)


def _draw_poisson(own: dist.Poisson, key: jax.Array, sample_shape: Shape = ()) -> jax.Array:
    return poisson(key, own.rate, own.shape(sample_shape))


def _draw_gamma_poisson(
    own: dist.GammaPoisson, key: jax.Array, sample_shape: Shape = ()
) -> jax.Array:
    rate_key, count_key = jax.random.split(key)
    rate = dist.Gamma(own.concentration, own.rate).sample(rate_key, sample_shape)
    return poisson(count_key, rate, rate.shape)


def _draw_beta_negative_binomial(
    own: dist.BetaNegativeBinomial, key: jax.Array, sample_shape: Shape = ()
) -> jax.Array:
    chance_key, count_key = jax.random.split(key)
    beta = dist.Beta(own.concentration1, own.concentration0).expand(own.batch_shape)
    counts = dist.NegativeBinomialProbs(own.n, beta.sample(chance_key, sample_shape))
    return _draw_gamma_poisson(counts, count_key)


_SAMPLERS = {
    dist.Poisson.sample: _draw_poisson,
    dist.GammaPoisson.sample: _draw_gamma_poisson,
    dist.BetaNegativeBinomial.sample: _draw_beta_negative_binomial,
}
"""By the method that each replaces, so that a subclass with its own keeps that."""
