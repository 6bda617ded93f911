"""A chain's centrings as part of its state, and when warmup changes them."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from tracekit.models.interface import Start, Values
from tracekit.samplers.kernel import CHAINS
from tracekit.samplers.nuts.centred_model import CentredModel, KnownCentrings
from tracekit.samplers.nuts.centring import (
    Centring,
    Evidence,
    Placed,
    add_draw,
    estimate_centring,
    no_evidence,
    rescore,
)
from tracekit.samplers.nuts.warmup import AdaptationState, Warmup, change_coordinates
from tracekit.samplers.states import choose, stored_as, when


@stored_as(scores="scores", potential="potential", centrings="centrings", evidence="evidence")
class Reparameterization(NamedTuple):
    """The part of a chain's state that belongs to its hierarchical sites, each by its name."""

    scores: Values
    """What the chain moves in, in place of those sites' values."""
    potential: jax.Array
    """Minus the log density in those coordinates."""
    centrings: dict[str, Centring]
    evidence: dict[str, Evidence]


class AfterDraw(NamedTuple):
    """A new draw, as a chain's state holds it."""

    position: Values
    potential: jax.Array
    """The position and the potential refer to the model as it was written."""
    reparameterization: Reparameterization
    sites: dict[str, Placed]


@dataclass(frozen=True)
class Reparameterizer:
    """Pure functions that carry a chain's `Reparameterization` from draw to draw."""

    model: CentredModel
    warmup: Warmup

    def start(self, start: Start, known: KnownCentrings) -> tuple[Reparameterization, Values]:
        """Choose the first centrings. Also return the potential's gradient in their coordinates."""
        uphill = jax.tree.map(jnp.negative, start.gradient)
        centrings, scores = self.model.first_centrings(start.position, uphill, known)
        return self._adopt(start.position, centrings, scores)

    def after_draw(
        self, draw: Start, own: Reparameterization, done: jax.Array, moved: jax.Array
    ) -> AfterDraw:
        """Turn the scores in a new draw into values. In warmup, also learn from the draw."""
        sites = self.model.place(draw.position, own.centrings)
        last_update = max(self.warmup.centring_updates, default=0)

        def learn(evidence: dict[str, Evidence]) -> dict[str, Evidence]:
            added = {n: add_draw(evidence[n], sites[n], -draw.gradient[n]) for n in sites}
            return choose(moved, added, evidence)

        own = own._replace(
            scores={name: draw.position[name] for name in sites},
            potential=draw.potential,
            evidence=self.warmup.up_to(last_update, done, learn, own.evidence),
        )
        position = draw.position | {name: site.unconstrained for name, site in sites.items()}
        potential = draw.potential + sum(jnp.log(site.stretch).sum() for site in sites.values())
        return AfterDraw(position, potential, own, sites)

    def recentre_if_due(
        self, after: AfterDraw, gradient: Values, adaptation: AdaptationState, done: jax.Array
    ) -> tuple[Reparameterization, Values, AdaptationState]:
        """Change the centrings if that is due, and carry the gradient and the metric over."""
        if not self.warmup.centring_updates:
            return after.reparameterization, gradient, adaptation
        is_due = self.warmup.is_centring_due(adaptation, done)
        unused = ravel_pytree(after.position)[0]
        own, gradient, factor, shift = lax.cond(
            is_due,
            lambda: self._recentre(after.position, after.reparameterization, after.sites),
            lambda: (after.reparameterization, gradient, unused, unused),
        )
        carry_over = partial(change_coordinates, factor=factor, shift=shift)
        return own, gradient, when(is_due, carry_over, adaptation)

    def _recentre(
        self, position: Values, own: Reparameterization, sites: dict[str, Placed]
    ) -> tuple[Reparameterization, Values, jax.Array, jax.Array]:
        """Estimate the centrings anew, and return the results of `_adopt`.

        Also return the factor and the shift that take nearby positions to the new coordinates.
        """

        def total(array: jax.Array) -> jax.Array:
            summed: jax.Array = lax.psum(array, CHAINS) if self.warmup.pooled else array
            return summed

        centrings, scores = {}, {}
        factors = jax.tree.map(jnp.ones_like, position)
        shifts = jax.tree.map(jnp.zeros_like, position)
        for name, site in sites.items():
            centrings[name] = estimate_centring(own.evidence[name], own.centrings[name], total)
            scores[name], factors[name] = rescore(site, centrings[name])
            shifts[name] = scores[name] - factors[name] * own.scores[name]
        own, gradient = self._adopt(position, centrings, scores)
        return own, gradient, ravel_pytree(factors)[0], ravel_pytree(shifts)[0]

    def _adopt(
        self, position: Values, centrings: dict[str, Centring], scores: Values
    ) -> tuple[Reparameterization, Values]:
        """Begin to use some centrings. Also return the gradient in their coordinates."""
        evidence = {name: no_evidence(centring) for name, centring in centrings.items()}
        evaluate = jax.value_and_grad(lambda scored: -self.model.log_density(scored, centrings))
        potential, gradient = evaluate(position | scores)
        return Reparameterization(scores, potential, centrings, evidence), gradient
