"""The priors whose centring can be learnt, each as a location, a scale and a standard shape.

All are on the unconstrained scale. For a positive variable that is its logarithm, so the scale of
a half-normal, for example, becomes a location. Every model front end maps its own distributions to
the functions here.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import stats
from jax.typing import ArrayLike

from tracekit.models import edges
from tracekit.models.arguments import PyTree

LogDensityFunction: TypeAlias = Callable[[Array], Array]

_MAX_UNROLLED_COLUMNS = 4


@dataclass(frozen=True)
class Prior:
    """A site's distribution given the sites before it. Each element is `location + scale * noise`.

    Here the elements are independent. In the subclasses an element's location also depends on the
    elements before it along the last axis.
    """

    loc: ArrayLike
    scale: ArrayLike
    noise_density: LogDensityFunction = stats.norm.logpdf
    """The log density of each element's noise."""
    mask: ArrayLike | None = None
    """False for the elements at which the model leaves this prior out of its density."""

    @property
    def is_normal(self) -> bool:
        """Whether the noise is standard normal."""
        return self.noise_density is stats.norm.logpdf

    def locations(self, intercept: Array, slope: Array) -> Array:
        """Return each element's location, where its noise is `intercept - slope * location`."""
        return jnp.broadcast_to(self.loc, intercept.shape)

    def parameters(self) -> list[ArrayLike]:
        """Return the arrays that decide the locations and the scales."""
        return [self.loc, self.scale]

    def masked(self, mask: ArrayLike) -> "Prior":
        """Leave out the elements where `mask` is False. They get a location 0 and a scale 1."""
        loc, scale = jnp.where(mask, self.loc, 0), jnp.where(mask, self.scale, 1)
        return dataclasses.replace(self, loc=loc, scale=scale, mask=mask)


@dataclass(frozen=True)
class RandomWalk(Prior):
    """Normal steps along the last axis. An element's location is the one before it, plus `loc`."""

    def locations(self, intercept: Array, slope: Array) -> Array:
        def take_step(previous: Array, step: list[Array]) -> tuple[Array, Array]:
            drift, share, shift = step
            location = previous + drift
            return share * location + shift, location

        parts = self.loc, 1 - self.scale * slope, self.scale * intercept
        steps = [_last_axis_first(part, intercept.shape) for part in parts]
        _, locations = lax.scan(take_step, jnp.zeros_like(intercept[..., 0]), steps)
        return jnp.moveaxis(locations, 0, -1)


@dataclass(frozen=True)
class Autoregression(Prior):
    """Normal elements along the last axis, each located at `loc` plus a sum of earlier ones."""

    coefficients: ArrayLike = 0.0
    """Its last axis has the weights of the latest element first. The first elements ignore it."""

    def locations(self, intercept: Array, slope: Array) -> Array:
        weights = jnp.asarray(self.coefficients, intercept.dtype)
        order = weights.shape[-1]

        def take_step(recent: Array, step: list[Array]) -> tuple[Array, Array]:
            index, constant, share, shift = step
            location = constant + jnp.where(index < order, 0, (weights * recent).sum(-1))
            latest = (share * location + shift)[..., None].astype(recent.dtype)
            return jnp.concatenate([latest, recent[..., :-1]], -1), location

        parts = self.loc, 1 - self.scale * slope, self.scale * intercept
        steps = [_last_axis_first(part, intercept.shape) for part in parts]
        start = jnp.zeros((*intercept.shape[:-1], order), intercept.dtype)
        _, locations = lax.scan(take_step, start, [jnp.arange(intercept.shape[-1]), *steps])
        return jnp.moveaxis(locations, 0, -1)

    def parameters(self) -> list[ArrayLike]:
        return [*super().parameters(), self.coefficients]


@dataclass(frozen=True)
class Correlated(Prior):
    """A multivariate normal along the last axis. `scale` is its Cholesky factor's diagonal."""

    below_diagonal: ArrayLike = 0.0
    """The rest of the Cholesky factor."""

    def locations(self, intercept: Array, slope: Array) -> Array:
        size = intercept.shape[-1]

        def add_column(locations: Array, step: tuple[Array, ...]) -> tuple[Array, None]:
            index, column, own_intercept, own_slope = step
            noise = own_intercept - own_slope * locations[..., index]
            return locations + column * noise[..., None], None

        columns = jnp.moveaxis(jnp.asarray(self.below_diagonal), -1, 0)
        own = (_last_axis_first(part, intercept.shape) for part in (intercept, slope))
        start = jnp.broadcast_to(self.loc, intercept.shape).astype(intercept.dtype)
        steps, unroll = (jnp.arange(size), columns, *own), size <= _MAX_UNROLLED_COLUMNS
        return lax.scan(add_column, start, steps, unroll=unroll)[0]

    def parameters(self) -> list[ArrayLike]:
        return [*super().parameters(), self.below_diagonal]

    def cholesky(self, shape: tuple[int, ...]) -> Array:
        """Return the whole Cholesky factor of each vector of a site with this shape."""
        diagonal = jnp.broadcast_to(self.scale, shape)[..., None] * jnp.eye(shape[-1], dtype=int)
        return diagonal + self.below_diagonal


@dataclass(frozen=True, kw_only=True)
class Truncated(Prior):
    """A distribution between two bounds, of which one may be infinite.

    Unlike all others, its location, scale and noise are on the variable's own scale. The
    unconstrained value is the logarithm of the distance from one bound, or a logit between two.
    """

    low: ArrayLike
    high: ArrayLike
    density: LogDensityFunction
    """The log density of the unconstrained value."""

    def parameters(self) -> list[ArrayLike]:
        return [*super().parameters(), self.low, self.high]

    def unconstrain(self, to_low: Array, to_high: Array) -> tuple[Array, Array]:
        """Return the unconstrained value at these distances from the bounds, and its derivative."""
        has_low, has_high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        from_low = jnp.log(to_low) - jnp.where(has_high, jnp.log(to_high), 0)
        slope = jnp.where(has_low, 1 / to_low, 0) + jnp.where(has_high, 1 / to_high, 0)
        return jnp.where(has_low, from_low, jnp.log(to_high)), slope

    def constrain(self, u: Array) -> Array:
        """Undo `unconstrain`."""
        has_low, has_high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        between = self.low + jnp.subtract(self.high, self.low) * jax.nn.sigmoid(u)
        one_sided = jnp.where(has_low, self.low + jnp.exp(u), self.high - jnp.exp(u))
        return jnp.where(has_low & has_high, between, one_sided)


Place: TypeAlias = Callable[[str, Prior, Array | None], tuple[Array, PyTree]]
"""Takes a site's name, its prior and, inside a scan, the number of the step.

It returns the site's unconstrained value at that step, and any arrays as notes for the caller.
"""


def normal(loc: ArrayLike, scale: ArrayLike) -> Prior:
    """Return the prior of a normal variable, or of a log-normal one's logarithm."""
    return Prior(loc, scale)


def student_t(df: ArrayLike, loc: ArrayLike, scale: ArrayLike) -> Prior:
    """Return the prior of a Student's t variable."""
    return Prior(loc, scale, lambda noise: stats.t.logpdf(noise, df))


def cauchy(loc: ArrayLike, scale: ArrayLike) -> Prior:
    """Return the prior of a Cauchy variable."""
    return Prior(loc, scale, stats.cauchy.logpdf)


def laplace(loc: ArrayLike, scale: ArrayLike) -> Prior:
    """Return the prior of a Laplace variable."""
    return Prior(loc, scale, stats.laplace.logpdf)


def logistic(loc: ArrayLike, scale: ArrayLike) -> Prior:
    """Return the prior of a logistic variable."""
    return Prior(loc, scale, stats.logistic.logpdf)


def gumbel(loc: ArrayLike, scale: ArrayLike) -> Prior:
    """Return the prior of a Gumbel variable."""
    return Prior(loc, scale, lambda noise: _log_exponential_density(-noise))


def half_normal(scale: ArrayLike) -> Prior:
    """Return the prior of a half-normal variable's logarithm."""
    return _folded(stats.norm.logpdf, scale)


def half_cauchy(scale: ArrayLike) -> Prior:
    """Return the prior of a half-Cauchy variable's logarithm."""
    return _folded(stats.cauchy.logpdf, scale)


def half_student_t(df: ArrayLike, scale: ArrayLike) -> Prior:
    """Return the prior of a half-t variable's logarithm."""
    return _folded(lambda value: stats.t.logpdf(value, df), scale)


def exponential(scale: ArrayLike) -> Prior:
    """Return the prior of an exponential variable's logarithm."""
    return Prior(jnp.log(scale), 1.0, _log_exponential_density)


def weibull(shape: ArrayLike, scale: ArrayLike) -> Prior:
    """Return the prior of a Weibull variable's logarithm."""
    return Prior(jnp.log(scale), 1 / jnp.asarray(shape), _log_exponential_density)


def gamma(shape: ArrayLike, scale: ArrayLike) -> Prior:
    """Return the prior of a gamma variable's logarithm, which narrows as the shape grows."""
    shape = jnp.asarray(shape, float)
    width = lax.rsqrt(shape)

    def noise_density(noise: Array) -> Array:
        return edges.gamma_beyond_mode(width * noise, shape) + jnp.log(width)

    return Prior(jnp.log(shape * scale), width, noise_density)


def inverse_gamma(shape: ArrayLike, scale: ArrayLike) -> Prior:
    """Return the prior of an inverse gamma variable's logarithm."""
    mirrored = gamma(shape, 1 / jnp.asarray(scale))
    loc = -jnp.asarray(mirrored.loc)
    return Prior(loc, mirrored.scale, lambda noise: mirrored.noise_density(-noise))


def multivariate_normal(loc: ArrayLike, cholesky: ArrayLike) -> Prior:
    """Return the prior of a normal vector, given its covariance's lower Cholesky factor."""
    diagonal = jnp.diagonal(cholesky, axis1=-2, axis2=-1)
    return Correlated(loc, diagonal, below_diagonal=jnp.tril(cholesky, -1))


def beta(a: ArrayLike, b: ArrayLike) -> Prior:
    """Return the prior of a Beta variable's logit."""
    a, b = jnp.asarray(a, float), jnp.asarray(b, float)
    mode, width = jnp.log(a / b), jnp.sqrt(1 / a + 1 / b)

    def noise_density(noise: Array) -> Array:
        return edges.beta(mode + width * noise, a, b, width * noise) + jnp.log(width)

    return Prior(mode, width, noise_density)


def broken_sticks(concentration: ArrayLike) -> Prior:
    """Return the prior of a Dirichlet's logits of each share of what the earlier ones leave.

    Those are independent Beta variables. The logits are shifted so that equal shares have 0.
    """
    a = jnp.asarray(concentration, float)
    sticks = beta(a[..., :-1], lax.cumsum(a, a.ndim - 1, reverse=True)[..., 1:])
    shift = jnp.log(jnp.arange(a.shape[-1] - 1, 0, -1, dtype=a.dtype))
    return dataclasses.replace(sticks, loc=sticks.loc + shift)


def log_ratios(concentration: ArrayLike, density: LogDensityFunction) -> Prior:
    """Return the prior of a Dirichlet's log shares less their mean, without the last of them.

    These are not independent, so each is given an equal part of the vector's `density`.
    """
    a = jnp.asarray(concentration, float)
    loc = (jnp.log(a) - jnp.log(a).mean(-1, keepdims=True))[..., :-1]
    return _around(loc, lax.rsqrt(a[..., :-1]), lambda u: density(u)[..., None] / u.shape[-1])


def truncated(whole: Prior, low: ArrayLike, high: ArrayLike, density: LogDensityFunction) -> Prior:
    """Return the prior of a truncated variable, given the `density` of its unconstrained value."""
    return Truncated(
        whole.loc, whole.scale, whole.noise_density, low=low, high=high, density=density
    )


def _around(loc: Array, scale: Array, density: LogDensityFunction) -> Prior:
    """Return the prior with this density, which has about this location and scale."""
    return Prior(loc, scale, lambda noise: density(loc + scale * noise) + jnp.log(scale))


def _folded(density: LogDensityFunction, scale: ArrayLike) -> Prior:
    """Return the prior of the logarithm of a symmetric variable's absolute value."""
    return Prior(jnp.log(scale), 1.0, lambda noise: math.log(2) + density(jnp.exp(noise)) + noise)


def _log_exponential_density(noise: Array) -> Array:
    """Return the log density of a standard exponential variable's logarithm."""
    return noise - jnp.exp(noise)


def _last_axis_first(array: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    return jnp.moveaxis(jnp.broadcast_to(array, shape), -1, 0)
