"""Learning how far to centre each element of a hierarchical site.

An element x has a prior with a location m and a scale s, which depend on other latents. All else
that bears on x is summarised as one normal pseudo-observation, whose log likelihood is
`pull * x - precision * x**2 / 2`. Given m and s, x would then be normal, and the chain moves in its
standard score:

    x = posterior mean(m, s) + posterior sd(m, s) * score

With a precision of 0 this is the non-centred form, and as the precision grows it becomes the
centred one. Unlike a fixed compromise between the two (Gorinova, Moore and Hoffman, 2020), it is
non-centred in the neck of a funnel and centred in its mouth. The map is a bijection whatever has
been learnt, so a poor estimate costs time but never biases the draws.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tracekit.models.noncentred import Affine
from tracekit.models.priors import Correlated, Prior, Truncated
from tracekit.samplers.nuts.joint_centring import JointPosterior
from tracekit.samplers.nuts.metric import MIN_DRAWS
from tracekit.samplers.nuts.truncation import Interval
from tracekit.samplers.states import stored_as

_MIN_PRIOR_WEIGHT = 1e-6
_ROUNDING = 64
"""A gradient is taken to be exact to this many times its type's epsilon."""


@stored_as(precision="precision", pull="pull", prior_weight="prior_weight")
class Centring(NamedTuple):
    """What has been learnt of one site's elements."""

    precision: Array
    pull: Array
    """The pseudo-observation times its precision."""
    prior_weight: Array
    """The prior counts as a normal with the precision `prior_weight / s**2`.

    It is small for an element far out in a heavy tail, where the prior holds little sway. For a
    normal prior it is a single 1.
    """


@stored_as(draws="draws", mean="mean", squares="squares", noise_squares="noise_squares")
class Evidence(NamedTuple):
    """Running sums over one site's draws since its centring last changed."""

    draws: Array
    mean: Array
    """Two rows: of x, and of the gradient of all but its own prior."""
    squares: Array
    """The summed squared deviations from those means."""
    noise_squares: Array | None
    """Two rows: of the prior's noise, and of its density's gradient. None for a normal prior."""


class Site(NamedTuple):
    """A site at one position, before it has a value."""

    prior: Prior
    use: Affine | None
    """If the user has non-centred the site, how x follows from it. Otherwise x is the site."""
    is_joint: bool


class Bounded(NamedTuple):
    """What a truncated site has besides. It has a *free score*, which x is linear in."""

    low: Array
    high: Array
    slope: Array
    """The derivative of the free score with respect to the score."""
    bend: Array
    """The derivative of that slope's logarithm."""


class Placed(NamedTuple):
    """One site at one position."""

    unconstrained: Array
    """What the position of the model as it was written holds."""
    stretch: Array
    """The derivative of that with respect to the score."""
    value: Array
    """x."""
    location: Array
    scale: Array
    noise: Array
    """(x - location) / scale, computed without that subtraction."""
    noise_gradient: Array
    """The gradient of the prior's log density with respect to the noise."""
    shrinkage: Array
    """The derivative of the noise with respect to the score or, if there is one, the free score."""
    log_density: Array
    """The prior's term of the scores' log density, with the Jacobian."""
    joint: JointPosterior | None
    bounded: Bounded | None = None


class _Blend(NamedTuple):
    """How a prior and a pseudo-observation combine: noise = intercept - slope * location."""

    shrinkage: Array
    """The posterior's sd over the prior's scale."""
    width: Array
    offset: Array
    slope: Array

    @classmethod
    def of(cls, centring: Centring, scale: Array) -> "_Blend":
        """Combine a centring with the scale of its prior."""
        shrinkage = lax.rsqrt(centring.prior_weight + centring.precision * scale**2)
        width = scale * shrinkage
        return cls(shrinkage, width, width * centring.pull, shrinkage * width * centring.precision)


def place(site: Site, centring: Centring, score: Array) -> Placed:
    """Return a site at a score.

    Its term of the log density is computed from the score. Computing it from x would lose all
    precision in the neck of a funnel, where x is its location plus very little.
    """
    if isinstance(site.prior, Truncated):
        return _place_between_bounds(site.prior, centring, score)
    prior, joint = _prior_of_x(site), None
    scale = _like(prior.scale, score)
    if site.is_joint:
        location = _like(prior.loc, score)
        joint = _joint_posterior(site, centring)
        noise, shrinkage = joint.noise_at(score), joint.shrinkage
        value = location + joint.deviation(noise)
    else:
        blend = _Blend.of(centring, scale)
        intercept, shrinkage = blend.shrinkage * (blend.offset + score), blend.shrinkage
        location = prior.locations(intercept, blend.slope).astype(score.dtype)
        noise = intercept - blend.slope * location
        prior_share = centring.prior_weight * shrinkage**2
        value = prior_share * location + blend.width * (blend.offset + score)
    own_scale = _like(site.prior.scale, score)
    term = jnp.where(own_scale > 0, _noise_density(prior, noise), jnp.nan)  # as in the model itself
    return Placed(
        unconstrained=_like(site.prior.loc, score) + own_scale * noise if site.use else value,
        stretch=own_scale * shrinkage,
        value=value,
        location=location,
        scale=scale,
        noise=noise,
        noise_gradient=_noise_gradient(prior, noise),
        shrinkage=shrinkage,
        log_density=term.sum() + _log_jacobian(shrinkage).sum(),
        joint=joint,
    )


def guess_centring(site: Site, unconstrained: Array, gradient: Array) -> Centring:
    """Guess a centring from the log density's gradient at a position as it was written."""
    weight = jnp.ones(() if site.prior.is_normal else gradient.shape, gradient.dtype)
    if site.use or site.is_joint or isinstance(site.prior, Truncated):  # These begin non-centred.
        return Centring(jnp.zeros_like(gradient), jnp.zeros_like(gradient), weight)
    _, scale, noise = _standardize(site.prior, unconstrained)
    # As for the first metric, the size of the gradient stands in for the curvature.
    precision = jnp.abs(gradient - _noise_gradient(site.prior, noise) / scale)
    return Centring(precision, precision * unconstrained, weight)


def score_of(site: Site, centring: Centring, unconstrained: Array) -> Array:
    """Undo `place`."""
    if isinstance(prior := site.prior, Truncated):
        location, scale, noise = _standardize(prior, prior.constrain(unconstrained))
        interval = _interval(
            centring, location, scale, _like(prior.low, noise), _like(prior.high, noise)
        )
        return interval.score_of(_score(centring, location, scale, noise))
    location, scale, noise = _standardize(prior, unconstrained)
    if site.is_joint:
        return _joint_posterior(site, centring).score_of(noise)
    if site.use:
        location, scale = site.use.location + site.use.scale * location, site.use.scale * scale
    return _score(centring, location, scale, noise)


def no_evidence(centring: Centring) -> Evidence:
    """Return the sums over no draws."""
    zeros = jnp.zeros((2, *centring.precision.shape), centring.precision.dtype)
    is_learnt = centring.prior_weight.shape == centring.precision.shape
    return Evidence(jnp.zeros((), zeros.dtype), zeros, zeros, zeros if is_learnt else None)


def add_draw(evidence: Evidence, site: Placed, gradient: Array) -> Evidence:
    """Add a draw to the sums. `gradient` is the log density's, with respect to the score."""
    sample = jnp.stack([site.value, _gradient_without_prior(site, gradient)])
    draws, deviation = evidence.draws + 1, sample - evidence.mean
    mean = evidence.mean + deviation / draws
    noise_squares = evidence.noise_squares
    if noise_squares is not None:
        noise_squares += jnp.stack([site.noise, site.noise_gradient]) ** 2
    return Evidence(draws, mean, evidence.squares + deviation * (sample - mean), noise_squares)


def estimate_centring(
    evidence: Evidence, previous: Centring, total: Callable[[Array], Array]
) -> Centring:
    """Estimate a centring, and keep the `previous` one wherever the estimate is not usable.

    If the data's log density is quadratic in x, then its gradient is `pull - precision * x`, and a
    few draws give both exactly. `total` sums an array over the chains that adapt together.
    """
    draws, squares = total(evidence.draws), total(evidence.squares)
    mean = total(evidence.draws * evidence.mean) / draws
    precision = jnp.sqrt(squares[1]) / jnp.sqrt(squares[0])
    pull = mean[1] + precision * mean[0]
    usable = (draws >= MIN_DRAWS) & jnp.isfinite(precision) & jnp.isfinite(pull)
    weight = previous.prior_weight
    if evidence.noise_squares is not None:
        noise, gradient = total(evidence.noise_squares)
        found = jnp.maximum(jnp.sqrt(gradient / noise), _MIN_PRIOR_WEIGHT)
        weight = jnp.where(usable & jnp.isfinite(found), found, weight)
    precision = jnp.where(usable, precision, previous.precision)
    return Centring(precision, jnp.where(usable, pull, previous.pull), weight)


def rescore(site: Placed, centring: Centring) -> tuple[Array, Array]:
    """Return a site's score under another centring, and its derivative by the present score."""
    if site.joint:
        joint = JointPosterior.of(site.location, site.joint.factor, *centring[:2])
        return joint.score_of(site.noise), site.shrinkage / joint.shrinkage
    score = _score(centring, site.location, site.scale, site.noise)
    factor = site.shrinkage / _Blend.of(centring, site.scale).shrinkage
    if bounded := site.bounded:
        interval = _interval(centring, site.location, site.scale, bounded.low, bounded.high)
        score = interval.score_of(score)
        factor *= bounded.slope / jnp.exp(interval.quantile_at(score)[1])
    return score, factor


def _place_between_bounds(prior: Truncated, centring: Centring, score: Array) -> Placed:
    location, scale, low, high = (_like(each, score) for each in prior.parameters())
    interval = _interval(centring, location, scale, low, high)
    free_score, log_slope = interval.quantile_at(score)
    whole = place(
        Site(Prior(location, scale, prior.noise_density), None, False), centring, free_score
    )
    to_low, to_high = interval.distances(free_score)
    unconstrained, by_value = prior.unconstrain(whole.stretch * to_low, whole.stretch * to_high)
    stretch, slope = by_value * whole.stretch, jnp.exp(log_slope)
    term = prior.density(unconstrained).astype(score.dtype) + _log_jacobian(stretch) + log_slope
    return whole._replace(
        unconstrained=unconstrained,
        stretch=stretch * slope,
        log_density=term.sum(),
        bounded=Bounded(low, high, slope, free_score * slope - score),
    )


def _interval(
    centring: Centring, location: Array, scale: Array, low: Array, high: Array
) -> Interval:
    """Return the free scores at which x is at its bounds."""
    blend = _Blend.of(centring, scale)
    mean = centring.prior_weight * blend.shrinkage**2 * location + blend.width * blend.offset
    return Interval.of(low, high, mean, blend.width)


def _gradient_without_prior(site: Placed, by_score: Array) -> Array:
    """Return the gradient by x of all but its own prior, given the whole gradient by the score."""
    if site.joint:
        return site.joint.gradient_without_prior(site.noise, by_score)
    if site.bounded:
        by_score = (by_score - site.bounded.bend) / site.bounded.slope
    rest = by_score - site.noise_gradient * site.shrinkage
    # Deep in a funnel's neck only rounding is left, and the width would magnify it without bound.
    is_rounding = jnp.abs(rest) <= _ROUNDING * np.finfo(rest.dtype).eps * jnp.abs(by_score)
    return jnp.where(is_rounding, 0, rest / (site.scale * site.shrinkage))


def _prior_of_x(site: Site) -> Prior:
    if site.use is None:
        return site.prior
    location, scale = site.use
    loc = location + scale * site.prior.loc
    return dataclasses.replace(site.prior, loc=loc, scale=scale * site.prior.scale)


def _joint_posterior(site: Site, centring: Centring) -> JointPosterior:
    assert isinstance(site.prior, Correlated)
    precision, pull, _ = centring
    factor = site.prior.cholesky(precision.shape).astype(precision.dtype)
    return JointPosterior.of(_like(site.prior.loc, pull), factor, precision, pull)


def _standardize(prior: Prior, value: Array) -> tuple[Array, Array, Array]:
    """Return the location, the scale and the noise of each element of a value."""
    scale = _like(prior.scale, value)
    location = prior.locations(value / scale, 1 / scale).astype(value.dtype)
    return location, scale, (value - location) / scale


def _like(array: ArrayLike, other: Array) -> Array:
    return jnp.broadcast_to(array, other.shape).astype(other.dtype)


def _log_jacobian(derivative: Array) -> Array:
    return jnp.log(derivative)


def _score(centring: Centring, location: Array, scale: Array, noise: Array) -> Array:
    blend = _Blend.of(centring, scale)
    return (noise + blend.slope * location) / blend.shrinkage - blend.offset


def _noise_density(prior: Prior, noise: Array) -> Array:
    density = prior.noise_density(noise).astype(noise.dtype)
    return density if prior.mask is None else jnp.where(prior.mask, density, 0)


def _noise_gradient(prior: Prior, noise: Array) -> Array:
    gradient: Array = jax.grad(lambda noise: _noise_density(prior, noise).sum())(noise)
    return gradient
