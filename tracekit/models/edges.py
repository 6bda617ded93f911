"""Densities that stay exact up to the edge of their support.

A Beta with a small shape has much of its mass within 1e-16 of 1, where its value rounds to 1 and
its density can no longer be computed from that value. So each function here takes the
unconstrained value `u` in which a chain moves, and returns the log density of `u` itself, Jacobian
included. Every model front end maps its own distributions to them.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn
from jax.scipy.special import gammaln, log_ndtr
from jax.typing import ArrayLike

_SMALL = 1e-8
"""Below this, `log(1 + x)` and `exp(x) - 1` are `x` to 8 digits."""


def smallest_value(dtype: np.dtype) -> float:
    """Return the least positive value that a model is given. It can be scaled without underflow."""
    limits = np.finfo(dtype)
    return float(limits.tiny) / float(limits.eps)


def representable(u: Array) -> Array:
    """Clip a logarithm, so that its exponential is neither 0 nor infinite."""
    limit = -math.log(smallest_value(u.dtype))
    return jnp.clip(u, -limit, limit)


def representable_shares(log_shares: Array) -> Array:
    """Return shares that are strictly between 0 and 1."""
    return jnp.minimum(jnp.exp(representable(log_shares)), 1 - np.finfo(log_shares.dtype).eps)


# Values between 0 and 1, of which `u` is the logit


def beta(u: Array, a: ArrayLike, b: ArrayLike, beyond_mode: Array | None = None) -> Array:
    """Return the log density of a Beta variable's logit.

    `beyond_mode` is `u - log(a / b)`, for a caller who knows it more exactly than `u` can hold it.
    """
    a, b = _real(a), _real(b)
    usual = a * nn.log_sigmoid(u) + b * nn.log_sigmoid(-u) - _log_beta(a, b)
    # With a large shape those terms cancel, and a chain could rest on a peak of their rounding.
    is_large = _is_large(jnp.maximum(a, b))
    a, b = jnp.where(is_large, a, 1), jnp.where(is_large, b, 1)
    distance = u - jnp.log(a / b) if beyond_mode is None else beyond_mode
    in_order = jnp.where(a <= b, distance, -distance), jnp.minimum(a, b), jnp.maximum(a, b)
    return jnp.where(is_large, _beta_by_stirling(*in_order), usual)


def _beta_by_stirling(distance: Array, a: Array, b: Array) -> Array:
    """Return `beta` at a distance from its mode, if `b` is large and at least `a`."""
    total, distance = a + b, jnp.minimum(distance, -math.log(smallest_value(b.dtype)))
    fall = total * jnp.log1p(a / total * jnp.expm1(distance)) - a * distance
    fall_nearby = a * (b / total) * distance**2 / 2 * (1 + (b - a) / total * distance / 3)
    return (
        _gamma_peak(a) + jnp.log(b / total) / 2 - jnp.where(_is_near(distance), fall_nearby, fall)
    )


def kumaraswamy(u: Array, a: ArrayLike, b: ArrayLike) -> Array:
    """Return the log density of a Kumaraswamy variable's logit."""
    a, b = _real(a), _real(b)
    log_value, log_rest = nn.log_sigmoid(u), nn.log_sigmoid(-u)
    # Near 1, `1 - value**a` is `a * (1 - value)`.
    is_near_one = jnp.maximum(a, 1) * log_value > -_SMALL
    log_power = jnp.where(is_near_one, -1, a * log_value)
    log_tail = jnp.where(is_near_one, jnp.log(a) + log_rest, nn.log1mexp(-log_power))
    return jnp.log(a * b) + a * log_value + (b - 1) * log_tail + log_rest


# Positive values, of which `u` is the logarithm


def gamma(u: Array, shape: ArrayLike, scale: ArrayLike) -> Array:
    """Return the log density of a gamma variable's logarithm."""
    shape, standard = _real(shape), u - jnp.log(_real(scale))
    usual = shape * standard - jnp.exp(standard) - gammaln(shape)
    if_large = gamma_beyond_mode(standard - jnp.log(shape), jnp.where(_is_large(shape), shape, 1))
    return jnp.where(_is_large(shape), if_large, usual)


def gamma_beyond_mode(distance: Array, shape: Array) -> Array:
    """Return `gamma` at a distance from its mode, in a form in which no large terms cancel."""
    distance = jnp.minimum(distance, -math.log(smallest_value(shape.dtype)))
    nearby = distance**2 / 2 * (1 + distance / 3)
    fall = jnp.where(_is_near(distance), nearby, jnp.expm1(distance) - distance)
    return _gamma_peak(shape) - shape * fall


def inverse_gamma(u: Array, shape: ArrayLike, scale: ArrayLike) -> Array:
    """Return the log density of an inverse gamma variable's logarithm."""
    return gamma(-u, shape, 1 / _real(scale))


def weibull(u: Array, shape: ArrayLike, scale: ArrayLike) -> Array:
    """Return the log density of a Weibull variable's logarithm."""
    shape = _real(shape)
    standard = shape * (u - jnp.log(_real(scale)))
    return jnp.log(shape) + standard - jnp.exp(standard)


def log_normal(u: Array, loc: ArrayLike, scale: ArrayLike) -> Array:
    """Return the log density of a log-normal variable's logarithm."""
    return -(((u - loc) / scale) ** 2) / 2 - jnp.log(_real(scale) * math.sqrt(2 * math.pi))


def half_student_t(u: Array, df: ArrayLike, scale: ArrayLike) -> Array:
    """Return the log density of a half-t variable's logarithm."""
    df = _real(df)
    log_odds = 2 * (u - jnp.log(_real(scale))) - jnp.log(df)
    return beta(log_odds, 0.5, df / 2) + math.log(2)


def dagum(u: Array, concentration: ArrayLike, sharpness: ArrayLike, scale: ArrayLike) -> Array:
    """Return the log density of a Dagum variable's logarithm."""
    sharpness = _real(sharpness)
    return beta(sharpness * (u - jnp.log(_real(scale))), concentration, 1.0) + jnp.log(sharpness)


def pareto(u: Array, shape: ArrayLike, minimum: ArrayLike) -> Array:
    """Return the log density of the logarithm of a Pareto variable's excess over its minimum."""
    return beta(u - jnp.log(_real(minimum)), 1.0, shape)


# Shares that sum to 1. The libraries map `u` to them differently, so these take their logarithms.
# The Jacobian of either map is the product of the shares, apart from a constant.


def dirichlet(log_shares: Array, concentration: ArrayLike) -> Array:
    """Return a Dirichlet's log density, times the product of the shares."""
    concentration = _real(concentration) * jnp.ones(log_shares.shape[-1])
    constant = gammaln(concentration.sum(-1)) - gammaln(concentration).sum(-1)
    return (concentration * log_shares).sum(-1) + constant


def stick_breaking(log_shares: Array, concentration: ArrayLike) -> Array:
    """Return the log density of a truncated Dirichlet process's weights, times their product."""
    concentration, breaks = _real(concentration), log_shares.shape[-1] - 1
    remaining = lax.cumlogsumexp(log_shares, log_shares.ndim - 1, reverse=True)
    last = concentration * log_shares[..., -1]
    return (log_shares - remaining).sum(-1) + breaks * jnp.log(concentration) + last


# Truncated values


def log_normal_mass(low: Array, high: Array) -> Array:
    """Return the log probability of a standard normal between two finite bounds, in any tail."""
    is_above = low + high > 0
    inner = log_ndtr(jnp.where(is_above, -low, high))
    outer = log_ndtr(jnp.where(is_above, -high, low))
    return inner + jnp.log(-jnp.expm1(outer - inner))


# Correlation matrices


def lkj(u: Array, dimension: int, concentration: ArrayLike) -> Array:
    """Return the log density of the inverse tanh of an LKJ matrix's partial correlations.

    They come row by row, and are independent Beta variables on the interval from -1 to 1.
    """
    _, columns = np.tril_indices(dimension, -1)
    shape = _real(concentration)[..., None] + (dimension - 2 - columns) / 2
    return (beta(2 * u, shape, shape) + math.log(2)).sum(-1)


def _real(parameter: ArrayLike) -> Array:
    """Return a parameter as floats of the present precision, or NaN where it is not positive."""
    parameter = jnp.asarray(parameter, float)
    return jnp.where(parameter > 0, parameter, jnp.nan)


def _is_large(shape: Array) -> Array:
    """Return whether Stirling's formula for a shape is more exact than differences of `gammaln`."""
    return jnp.greater(shape, float(np.finfo(shape.dtype).eps) ** -0.5)


def _is_near(distance: Array) -> Array:
    """Return whether a cubic about the mode is more exact than the density's own formula."""
    return jnp.less(abs(distance), float(np.finfo(distance.dtype).eps) ** (1 / 3))


def _gamma_peak(shape: Array) -> Array:
    """Return the highest log density of a gamma variable's logarithm."""
    usual = shape * jnp.log(shape) - shape - gammaln(shape)
    return jnp.where(_is_large(shape), jnp.log(shape / (2 * math.pi)) / 2, usual)


def _log_beta(a: Array, b: Array) -> Array:
    """Return the logarithm of the beta function. JAX's own is slow to compile and to run."""
    return gammaln(a) + gammaln(b) - gammaln(a + b)
