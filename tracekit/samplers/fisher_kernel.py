"""tracekit's own NUTS as a `Kernel`, with its trees built in the space that the metric whitens."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from tracekit.models.interface import Call, PyTree, Values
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
    reparameterization: Reparameterization | None = None


class FisherNUTS(StanNUTS):
    """NUTS with the "fisher" or "low_rank" warmup. Only its start is NumPyro's."""

    def init(self, key: jax.Array, position: Values | None, call: Call) -> State:
        first, settings = super().init(key, position, call), self.settings
        state = State(*(getattr(first, name) for name in State._fields[:-1]))
        if settings.warmup:
            state = self._descend(state, call)
        if settings.reparameterized:
            state = self._reparameterize(state, call)
        self._warmup = Warmup(
            settings.warmup, self.nuts.target_accept, settings.max_rank, settings.pool_adaptation
        )
        adaptation = self._warmup.start(ravel_pytree(state.z_grad)[0], self.nuts.step_size)
        return state._replace(adapt_state=adaptation)

    def step(self, state: State, call: Call) -> State:
        # The chains' counts are equal. Saying so keeps `cond` from running both branches.
        done = (lax.pmax(state.i, CHAINS) if self.settings.vectorized else state.i) + 1
        own, metric = state.reparameterization, state.adapt_state.metric
        potential = self._potential_with(own, call)
        start, unravel = ravel_pytree(state.z | own.scores if own else state.z)
        gradient = ravel_pytree(state.z_grad)[0]
        first_potential = own.potential if own else state.potential_energy
        key, transition_key = jax.random.split(state.rng_key)
        assert self.depth_limits
        early, late = self.depth_limits

        def evaluate(whitened: jax.Array) -> Point:
            position = start + metric.displacement(whitened)
            value, gradient = jax.value_and_grad(lambda flat: potential(unravel(flat)))(position)
            return Point(whitened, value, metric.whiten_gradient(gradient))

        draw = transition(
            transition_key,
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
            rng_key=key,
        )
        return self._finish_step(state, own, done, moved, call) if own else state

    def upgrade(self, arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """The first release kept directions as columns, and either moments or draws, not both."""
        found, prefix = dict(arrays), ".adapt_state."
        if (columns := found.pop(prefix + "metric.directions", None)) is None:
            return arrays
        found[prefix + "metric.rows"] = columns.swapaxes(-1, -2)
        if prefix + "memory.samples" in found:
            for name in ("samples", "moved"):
                found[f"{prefix}recent.{name}"] = found.pop(f"{prefix}memory.{name}")
            *chains, size, _ = columns.shape
            zeros = np.zeros((*chains, 2, 2, size), columns.dtype)
            empty = {"count": zeros[..., 0, 0], "mean": zeros, "squares": zeros}
            found |= {f"{prefix}memory.{name}": array for name, array in empty.items()}
        return found

    def _descend(self, state: State, call: Call) -> State:
        """Bring a start down from a steep slope."""
        potential, (flat, unravel) = self.potential(call), ravel_pytree(state.z)
        start = Point(flat, state.potential_energy, ravel_pytree(state.z_grad)[0])
        lower = descend(lambda position: potential(unravel(position)), start)
        return state._replace(
            z=unravel(lower.position),
            z_grad=unravel(lower.gradient),
            potential_energy=lower.potential,
        )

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

    def _reparameterize(self, state: State, call: Call) -> State:
        """Give a new chain its first centrings."""
        uphill = jax.tree.map(jnp.negative, state.z_grad)
        centrings, scores = self._centred_model(call).first_centrings(state.z, uphill)
        return self._with_centrings(state, centrings, scores, call)

    def _with_centrings(
        self, state: State, centrings: dict[str, Centring], scores: Values, call: Call
    ) -> State:
        """Return the state at the same point, with the gradient in new coordinates."""
        evidence = {name: no_evidence(centring) for name, centring in centrings.items()}
        own = Reparameterization(scores, state.potential_energy, centrings, evidence)
        potential, gradient = jax.value_and_grad(self._potential_with(own, call))(state.z | scores)
        return state._replace(z_grad=gradient, reparameterization=own._replace(potential=potential))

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
            evidence=when(done <= updates[-1], learn, own.evidence),
        )
        log_jacobian = sum(jnp.log(site.width).sum() for site in sites.values())
        state = state._replace(
            z=state.z | {name: site.value for name, site in sites.items()},
            potential_energy=own.potential + log_jacobian,
            reparameterization=own,
        )
        is_due = jnp.isin(done, jnp.array(updates, done.dtype))
        return when(is_due, lambda state: self._recentre(state, sites, call), state)

    def _recentre(self, state: State, sites: dict[str, Placed], call: Call) -> State:
        """Estimate the centrings anew, and carry the chain and its metric over to them."""
        own = state.reparameterization
        assert own

        def total(array: jax.Array) -> jax.Array:
            summed: jax.Array = lax.psum(array, CHAINS) if self.settings.pool_adaptation else array
            return summed

        centrings, scores = {}, {}
        factors = jax.tree.map(jnp.ones_like, state.z)
        shifts = jax.tree.map(jnp.zeros_like, state.z)
        for name, site in sites.items():
            centrings[name] = estimate_centring(own.evidence[name], own.centrings[name], total)
            scores[name], factors[name] = rescore(site, centrings[name])
            shifts[name] = scores[name] - factors[name] * own.scores[name]
        factor, shift = ravel_pytree(factors)[0], ravel_pytree(shifts)[0]
        state = state._replace(adapt_state=change_coordinates(state.adapt_state, factor, shift))
        return self._with_centrings(state, centrings, scores, call)
