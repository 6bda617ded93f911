"""A model in the coordinates that a chain moves in, given what warmup has learnt of its sites."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tracekit.models.arguments import Call, PyTree
from tracekit.models.interface import Hierarchy, Values
from tracekit.models.noncentred import Affine, affine_uses
from tracekit.models.priors import Prior
from tracekit.samplers.nuts import centring, joint_centring
from tracekit.samplers.nuts.centring import Centring, Placed, Site
from tracekit.samplers.warm_start import known_or

T = TypeVar("T")

KnownCentrings: TypeAlias = Mapping[str, Sequence[np.ndarray]]
"""The fields of some sites' centrings, from a warm start. They are NaN where it has none."""

AtStep: TypeAlias = Callable[[PyTree], PyTree]
"""Picks the present step of a `scan` out of a site's arrays. Outside one, it returns them whole."""
Visit: TypeAlias = Callable[[str, Site, AtStep], tuple[Array, T]]
"""Takes a site's name, and returns its unconstrained value with whatever is to be collected."""


@dataclass(frozen=True)
class CentredModel:
    """A model in whose positions some `sites` hold scores in place of their values."""

    model: Hierarchy
    sites: Sequence[str]
    call: Call
    joint: bool = True
    """Whether long normal vectors are centred as a whole."""
    discrete: Values = field(default_factory=dict)
    """The values of any discrete sites. No score depends on them."""

    def log_density(self, position: Values, centrings: dict[str, Centring]) -> Array:
        """Return the log density of a position with scores."""
        rest, placed = self._evaluate(position, centrings)
        return sum((site.log_density.sum() for site in placed.values()), rest)

    def place(self, position: Values, centrings: dict[str, Centring]) -> dict[str, Placed]:
        """Return the sites at a position with scores. Only their priors are computed."""
        return self._evaluate(position, centrings)[1]

    def first_centrings(
        self, position: Values, gradient: Values, known: KnownCentrings
    ) -> tuple[dict[str, Centring], Values]:
        """Guess the centrings from the log density's gradient at a position as it was written.

        Those that are `known` are taken instead. Also return the sites' scores at that position.
        """

        def guess(name: str, site: Site, at_step: AtStep) -> tuple[Array, tuple[Centring, Array]]:
            value = at_step(position[name])
            first = centring.guess_centring(site, value, at_step(gradient[name]))
            if name in known:
                taken = Centring(*map(known_or, at_step(list(known[name])), first))
                is_normal = site.prior.is_normal
                first = taken._replace(prior_weight=first.prior_weight) if is_normal else taken
            return value, (first, centring.score_of(site, first, value))

        found = self._visit(self.sites, position, self._affine_uses(position), guess)[1]
        return {n: found[n][0] for n in found}, {n: found[n][1] for n in found}

    def _evaluate(
        self, position: Values, centrings: dict[str, Centring]
    ) -> tuple[Array, dict[str, Placed]]:
        def place(name: str, site: Site, at_step: AtStep) -> tuple[Array, Placed]:
            placed = centring.place(site, at_step(centrings[name]), at_step(position[name]))
            return placed.unconstrained, placed

        written = position
        if self._noncentred and (centred := [n for n in self.sites if n not in self._noncentred]):
            # A scale may be one of the other sites. It must not come to depend on what it scales.
            written = position | {name: jnp.ones_like(position[name]) for name in self._noncentred}
            parents = self._visit(centred, written, {}, place)[1]
            written |= {name: site.unconstrained for name, site in parents.items()}
        return self._visit(self.sites, position, self._affine_uses(written), place)

    @property
    def _noncentred(self) -> list[str]:
        return [name for name in self.sites if name in self.model.plain_sites]

    def _affine_uses(self, position: Values) -> dict[str, Affine]:
        names = self._noncentred
        return affine_uses(self.model, position, self.call, names) if names else {}

    def _visit(
        self, names: Sequence[str], position: Values, uses: Mapping[str, Affine], visit: Visit[T]
    ) -> tuple[Array, dict[str, T]]:
        """Run the model, taking these sites' values from `visit`. Return all else that it gave."""

        def place(name: str, prior: Prior, step: Array | None) -> tuple[Array, T]:
            def of_array(array: Array) -> Array:
                return array if step is None or not jnp.ndim(array) else jnp.asarray(array)[step]

            shape = position[name].shape[step is not None :]
            is_joint = self.joint and joint_centring.pays_for(prior, shape)
            site = Site(prior, uses.get(name), is_joint)
            return visit(name, site, lambda arrays: jax.tree.map(of_array, arrays))

        return self.model.log_density_without_priors(
            position | self.discrete, self.call, names, place
        )
