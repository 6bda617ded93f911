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

    def after_draw(self, draw: Start, own: Reparameterization) -> tuple[Start, Reparameterization]:
        """Turn the scores in a new draw into values, and its potential into the written model's."""
        sites = self.model.place(draw.position, own.centrings)
        own = own._replace(
            scores={name: draw.position[name] for name in sites}, potential=draw.potential
        )
        position = draw.position | {name: site.unconstrained for name, site in sites.items()}
        potential = draw.potential + sum(jnp.log(site.stretch).sum() for site in sites.values())
        return Start(position, potential, draw.gradient), own

    def learn(
        self,
        position: Values,
        gradient: Values,
        own: Reparameterization,
        done: jax.Array,
        moved: jax.Array,
    ) -> Reparameterization:
        """Add a draw to the evidence, as long as the centrings may still change."""

        def add(evidence: dict[str, Evidence]) -> dict[str, Evidence]:
            sites = self._sites(position, own)
            added = {n: add_draw(evidence[n], sites[n], -gradient[n]) for n in sites}
            return choose(moved, added, evidence)

        last_update = max(self.warmup.centring_updates, default=0)
        return own._replace(evidence=self.warmup.up_to(last_update, done, add, own.evidence))

    def recentre_if_due(
        self,
        position: Values,
        gradient: Values,
        own: Reparameterization,
        adaptation: AdaptationState,
        done: jax.Array,
    ) -> tuple[Reparameterization, Values, AdaptationState]:
        """Change the centrings if that is due, and carry the gradient and the metric over."""
        if not self.warmup.centring_updates:
            return own, gradient, adaptation
        is_due = self.warmup.is_centring_due(adaptation, done)
        unused = ravel_pytree(position)[0]
        own, gradient, factor, shift = lax.cond(
            is_due,
            lambda: self._recentre(position, own),
            lambda: (own, gradient, unused, unused),
        )
        carry_over = partial(change_coordinates, factor=factor, shift=shift)
        return own, gradient, when(is_due, carry_over, adaptation)

    def _sites(self, position: Values, own: Reparameterization) -> dict[str, Placed]:
        return self.model.place(position | own.scores, own.centrings)

    def _recentre(
        self, position: Values, own: Reparameterization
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
        for name, site in self._sites(position, own).items():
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
