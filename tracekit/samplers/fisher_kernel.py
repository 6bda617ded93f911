"""tracekit's own NUTS as a `Kernel`, with its trees built in the space that the metric whitens."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from tracekit.models.interface import Call, PyTree, Start, Values, seeded_key
from tracekit.samplers.adaptation.centring import (
    CentredModel,
    Centring,
    Evidence,
    Placed,
    add_draw,
    estimate_centring,
    no_evidence,
    rescore,
)
from tracekit.samplers.adaptation.descent import Point, descend
from tracekit.samplers.adaptation.directions import direction_updates, update_directions
from tracekit.samplers.adaptation.warmup import (
    CHAINS,
    AdaptationState,
    Outcome,
    Warmup,
    centring_updates,
    change_coordinates,
)
from tracekit.samplers.control_flow import choose, when
from tracekit.samplers.kernels import StanNUTS
from tracekit.samplers.nuts import transition
from tracekit.samplers.states import stored_as


@stored_as(scores="scores", potential="potential", centrings="centrings", evidence="evidence")
class Reparameterization(NamedTuple):
    """The part of a chain's state that belongs to its hierarchical sites, each by its name."""

    scores: Values
    """What the chain moves in, in place of those sites' values."""
    potential: jax.Array
    """Minus the log density in those coordinates."""
    centrings: dict[str, Centring]
    evidence: dict[str, Evidence]


@stored_as(
    i="i",
    z="z",
    z_grad="z_grad",
    potential_energy="potential_energy",
    energy="energy",
    num_steps="num_steps",
    accept_prob="accept_prob",
    diverging="diverging",
    adapt_state="adapt_state",
    rng_key="rng_key",
    reparameterization="reparameterization",
)
class State(NamedTuple):
    """One chain's state. All but the last field mean what they do in NumPyro's `HMCState`.

    `z` and `potential_energy` refer to the model as it was written. The gradient, the energy and
    the metric are in the coordinates that the chain moves in.
    """

    i: jax.Array
    z: PyTree
    z_grad: PyTree
    potential_energy: jax.Array
    energy: jax.Array
    num_steps: jax.Array
    accept_prob: jax.Array
    diverging: jax.Array
    adapt_state: AdaptationState
    rng_key: jax.Array
    reparameterization: Reparameterization | None


class FisherNUTS(StanNUTS):
    """NUTS with the "fisher" or "low_rank" warmup, and with learnt centring."""

    def start(self, seed: PyTree, chain: PyTree, hint: PyTree, call: Call) -> State:
        key, search_key = jax.random.split(jax.random.fold_in(seeded_key(seed), chain))
        first, settings = self.model.quick_start(search_key, hint, call), self.settings
        if settings.warmup:
            first = self._descend(first, call)
        potential, gradient, own = first.potential.astype(float), first.gradient, None
        if settings.reparameterized:
            uphill = jax.tree.map(jnp.negative, gradient)
            centrings, scores = self._centred_model(call).first_centrings(first.position, uphill)
            own, gradient = self._reparameterize(first.position, centrings, scores, call)
        return State(
            i=jnp.zeros((), int),
            z=first.position,
            z_grad=gradient,
            potential_energy=potential,
            energy=potential,
            num_steps=jnp.zeros((), int),
            accept_prob=jnp.zeros(()),
            diverging=jnp.array(False),
            adapt_state=self._warmup.start(ravel_pytree(gradient)[0], self.nuts.step_size),
            rng_key=key,
            reparameterization=own,
        )

    def step(self, state: State, call: Call) -> State:
        # The chains' counts are equal. Saying so keeps `cond` from running both branches.
        done = (lax.pmax(state.i, CHAINS) if self.settings.vectorized else state.i) + 1
        own, metric = state.reparameterization, state.adapt_state.metric
        potential = self._potential_with(own, call)
        start, unravel = ravel_pytree(state.z | own.scores if own else state.z)
        gradient = ravel_pytree(state.z_grad)[0]
        first_potential = own.potential if own else state.potential_energy
        assert self.depth_limits
        early, late = self.depth_limits

        def evaluate(whitened: jax.Array) -> Point:
            position = start + metric.displacement(whitened)
            value, gradient = jax.value_and_grad(lambda flat: potential(unravel(flat)))(position)
            return Point(whitened, value, metric.whiten_gradient(gradient))

        draw = transition(
            jax.random.fold_in(state.rng_key, done),
            evaluate,
            Point(0 * start, first_potential, metric.whiten_gradient(gradient)),
            state.adapt_state.step_size,
            depth_limit=jnp.where(done <= self._warmup.length, early, late),
            max_depth=max(early, late),
        )
        moved = (draw.point.position != 0).any()
        position = jnp.where(moved, start + metric.displacement(draw.point.position), start)
        gradient = jnp.where(moved, metric.restore_gradient(draw.point.gradient), gradient)
        accepted = draw.acceptance_sum / draw.steps
        outcome = Outcome(jnp.stack([position, gradient]), moved, accepted, draw.diverged)
        state = State(
            i=state.i + 1,
            z=unravel(position),
            z_grad=unravel(gradient),
            potential_energy=draw.point.potential,
            energy=draw.energy,
            num_steps=draw.steps,
            accept_prob=accepted,
            diverging=draw.diverged,
            adapt_state=self._warmup.update(state.adapt_state, done, outcome),
            rng_key=state.rng_key,
            reparameterization=own,
        )
        return self._finish_step(state, own, done, moved, call) if own else state

    def learning_state(self, state: State) -> PyTree:
        adaptation = state.adapt_state
        return state.reparameterization, adaptation.recent, adaptation.metric.directions

    def pauses(self) -> list[int]:
        return direction_updates(self.settings.warmup) if self.settings.max_rank else []

    def adapt_on_host(self, state: State, done: int) -> State:
        pooled = self.settings.pool_adaptation
        return state._replace(adapt_state=update_directions(state.adapt_state, done, pooled=pooled))

    def upgrade(self, arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """The first release kept directions as columns, and either moments or draws, not both."""
        found, prefix = dict(arrays), ".adapt_state."
        if (columns := found.pop(prefix + "metric.directions", None)) is None:
            return arrays
        found[prefix + "metric.rows"] = columns.swapaxes(-1, -2)
        if prefix + "memory.samples" in found:
            for name in ("samples", "moved"):
                found[f"{prefix}recent.{name}"] = found.pop(f"{prefix}memory.{name}")
            found[prefix + "diagonal"] = found[prefix + "metric.scale"]
            *chains, size, _ = columns.shape
            zeros = np.zeros((*chains, 2, 2, size), columns.dtype)
            empty = {"count": zeros[..., 0, 0], "mean": zeros, "squares": zeros}
            found |= {f"{prefix}memory.{name}": array for name, array in empty.items()}
        return found

    @property
    def _warmup(self) -> Warmup:
        settings, target = self.settings, self.nuts.target_accept
        return Warmup(settings.warmup, target, settings.max_rank, settings.pool_adaptation)

    def _descend(self, start: Start, call: Call) -> Start:
        """Bring a start down from a steep slope."""
        potential, (flat, unravel) = self.potential(call), ravel_pytree(start.position)
        point = Point(flat, start.potential, ravel_pytree(start.gradient)[0])
        lower = descend(lambda position: potential(unravel(position)), point)
        return Start(unravel(lower.position), lower.potential, unravel(lower.gradient))

    def _centred_model(self, call: Call) -> CentredModel:
        sites = [
            self.model.hierarchical_sites[name] for name in self.settings.reparameterized or ()
        ]
        return CentredModel(self.model, sites, call)

    def _potential_with(
        self, own: Reparameterization | None, call: Call
    ) -> Callable[[Values], jax.Array]:
        """Return minus the log density, in the coordinates that the chain moves in."""
        if own is None:
            return self.potential(call)
        return lambda position: -self._centred_model(call).log_density(position, own.centrings)

    def _reparameterize(
        self, position: Values, centrings: dict[str, Centring], scores: Values, call: Call
    ) -> tuple[Reparameterization, Values]:
        """Begin to use some centrings. Also return the gradient in their coordinates."""
        evidence = {name: no_evidence(centring) for name, centring in centrings.items()}
        own = Reparameterization(scores, jnp.zeros(()), centrings, evidence)
        potential, gradient = jax.value_and_grad(self._potential_with(own, call))(position | scores)
        return own._replace(potential=potential), gradient

    def _finish_step(
        self, state: State, own: Reparameterization, done: jax.Array, moved: jax.Array, call: Call
    ) -> State:
        """Turn the scores in a new draw's `z` into values. In warmup, also learn from the draw."""
        sites = self._centred_model(call).place(state.z, own.centrings)
        updates = centring_updates(self.settings.warmup)

        def learn(evidence: dict[str, Evidence]) -> dict[str, Evidence]:
            added = {n: add_draw(evidence[n], sites[n], -state.z_grad[n]) for n in sites}
            return choose(moved, added, evidence)

        own = own._replace(
            scores={name: state.z[name] for name in sites},
            potential=state.potential_energy,
            evidence=lax.cond(done <= updates[-1], learn, lambda same: same, own.evidence),
        )
        log_jacobian = sum(jnp.log(site.width).sum() for site in sites.values())
        state = state._replace(
            z=state.z | {name: site.value for name, site in sites.items()},
            potential_energy=own.potential + log_jacobian,
        )
        is_due = jnp.isin(done, jnp.array(updates, done.dtype))
        flat = ravel_pytree(state.z)[0]
        own, gradient, factor, shift = lax.cond(
            is_due,
            lambda: self._recentre(state.z, own, sites, call),
            lambda: (own, state.z_grad, flat, flat),
        )
        carry_over = partial(change_coordinates, factor=factor, shift=shift)
        adaptation = when(is_due, carry_over, state.adapt_state)
        return state._replace(z_grad=gradient, adapt_state=adaptation, reparameterization=own)

    def _recentre(
        self, position: Values, own: Reparameterization, sites: dict[str, Placed], call: Call
    ) -> tuple[Reparameterization, Values, jax.Array, jax.Array]:
        """Estimate the centrings anew, and return the results of `_reparameterize`.

        Also return the factor and the shift that take nearby positions to the new coordinates.
        """

        def total(array: jax.Array) -> jax.Array:
            summed: jax.Array = lax.psum(array, CHAINS) if self.settings.pool_adaptation else array
            return summed

        centrings, scores = {}, {}
        factors = jax.tree.map(jnp.ones_like, position)
        shifts = jax.tree.map(jnp.zeros_like, position)
        for name, site in sites.items():
            centrings[name] = estimate_centring(own.evidence[name], own.centrings[name], total)
            scores[name], factors[name] = rescore(site, centrings[name])
            shifts[name] = scores[name] - factors[name] * own.scores[name]
        own, gradient = self._reparameterize(position, centrings, scores, call)
        return own, gradient, ravel_pytree(factors)[0], ravel_pytree(shifts)[0]
