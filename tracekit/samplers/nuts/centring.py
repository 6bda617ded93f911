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

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tracekit.models.arguments import Call
from tracekit.models.interface import Hierarchy, Values
from tracekit.models.priors import Prior
from tracekit.samplers.nuts.metric import MIN_DRAWS
from tracekit.samplers.states import stored_as
from tracekit.samplers.warm_start import known_or

KnownCentrings: TypeAlias = Mapping[str, Sequence[np.ndarray]]
"""The fields of some sites' centrings, from a warm start. They are NaN where it has none."""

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


class Placed(NamedTuple):
    """One site at one position."""

    value: Array
    """x, which is unconstrained."""
    location: Array
    scale: Array
    noise: Array
    """(x - location) / scale, computed without that subtraction."""
    noise_gradient: Array
    """The gradient of the prior's log density with respect to the noise."""
    width: Array
    """The derivative of x with respect to the score."""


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


@dataclass(frozen=True)
class CentredModel:
    """A model in whose positions some `sites` hold scores in place of their values."""

    model: Hierarchy
    sites: Sequence[str]
    call: Call

    def log_density(self, position: Values, centrings: dict[str, Centring]) -> Array:
        """Return the log density of a position with scores."""
        return self._evaluate(position, centrings)[0]

    def place(self, position: Values, centrings: dict[str, Centring]) -> dict[str, Placed]:
        """Return the sites at a position with scores. Only their priors are computed."""
        return self._evaluate(position, centrings)[1]

    def first_centrings(
        self, position: Values, gradient: Values, known: KnownCentrings
    ) -> tuple[dict[str, Centring], Values]:
        """Guess the centrings from the log density's gradient at a position as it was written.

        Those that are `known` are taken instead. Also return the sites' scores at that position.
        """
        centrings, scores = {}, {}

        def place(name: str, prior: Prior) -> Array:
            value = position[name]
            scale = jnp.broadcast_to(prior.scale, value.shape).astype(value.dtype)
            location = prior.locations(value / scale, 1 / scale)
            noise = (value - location) / scale
            # As for the first metric, the size of the gradient stands in for the curvature.
            precision = jnp.abs(gradient[name] - _noise_gradient(prior, noise) / scale)
            weight = jnp.ones(() if prior.is_normal else value.shape, value.dtype)
            centrings[name] = Centring(precision, precision * value, weight)
            if name in known:
                taken = Centring(*map(known_or, known[name], centrings[name]))
                centrings[name] = taken._replace(prior_weight=weight) if prior.is_normal else taken
            scores[name] = _score(centrings[name], location, scale, noise)
            return value

        self.model.log_density_without_priors(position, self.call, self.sites, place)
        return centrings, scores

    def _evaluate(
        self, position: Values, centrings: dict[str, Centring]
    ) -> tuple[Array, dict[str, Placed]]:
        placed: dict[str, Placed] = {}
        terms: list[Array] = []

        def place(name: str, prior: Prior) -> Array:
            placed[name], term = _place(prior, centrings[name], position[name])
            terms.append(term)
            return placed[name].value

        rest = self.model.log_density_without_priors(position, self.call, self.sites, place)
        return sum(terms, rest), placed


def no_evidence(centring: Centring) -> Evidence:
    """Return the sums over no draws."""
    zeros = jnp.zeros((2, *centring.precision.shape), centring.precision.dtype)
    is_learnt = centring.prior_weight.shape == centring.precision.shape
    return Evidence(jnp.zeros((), zeros.dtype), zeros, zeros, zeros if is_learnt else None)


def add_draw(evidence: Evidence, site: Placed, gradient: Array) -> Evidence:
    """Add a draw to the sums. `gradient` is the log density's, with respect to the score."""
    rest = gradient - site.noise_gradient * (site.width / site.scale)
    # Deep in a funnel's neck only rounding is left, and the width would magnify it without bound.
    is_rounding = jnp.abs(rest) < _ROUNDING * np.finfo(rest.dtype).eps * jnp.abs(gradient)
    sample = jnp.stack([site.value, jnp.where(is_rounding, 0, rest / site.width)])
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
    score = _score(centring, site.location, site.scale, site.noise)
    return score, site.width / _Blend.of(centring, site.scale).width


def _place(prior: Prior, centring: Centring, score: Array) -> tuple[Placed, Array]:
    """Return a site at a score, and its prior's term of the log density with the Jacobian.

    The term is computed from the score. Computing it from x would lose all precision in the neck
    of a funnel, where x is its location plus very little.
    """
    scale = jnp.broadcast_to(prior.scale, score.shape).astype(score.dtype)
    blend = _Blend.of(centring, scale)
    intercept = blend.shrinkage * (blend.offset + score)
    location = prior.locations(intercept, blend.slope).astype(score.dtype)
    noise = intercept - blend.slope * location
    prior_share = centring.prior_weight * blend.shrinkage**2
    value = prior_share * location + blend.width * (blend.offset + score)
    term = _noise_density(prior, noise) + jnp.log(blend.shrinkage)
    term = jnp.where(scale > 0, term, jnp.nan)  # as in the model's own density
    gradient = _noise_gradient(prior, noise)
    return Placed(value, location, scale, noise, gradient, blend.width), term.sum()


def _score(centring: Centring, location: Array, scale: Array, noise: Array) -> Array:
    blend = _Blend.of(centring, scale)
    return (noise + blend.slope * location) / blend.shrinkage - blend.offset


def _noise_density(prior: Prior, noise: Array) -> Array:
    density = prior.noise_density(noise).astype(noise.dtype)
    return density if prior.mask is None else jnp.where(prior.mask, density, 0)


def _noise_gradient(prior: Prior, noise: Array) -> Array:
    gradient: Array = jax.grad(lambda noise: _noise_density(prior, noise).sum())(noise)
    return gradient
