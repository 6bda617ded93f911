"""tracekit's own NUTS as a `Kernel`, with its trees built in the space that the metric whitens."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from tracekit.models.interface import Call, PyTree, Start, Values, seeded_key
from tracekit.samplers.adaptation.centring import CentredModel
from tracekit.samplers.adaptation.descent import Point, descend
from tracekit.samplers.adaptation.directions import direction_updates, update_directions
from tracekit.samplers.adaptation.reparameterization import Reparameterization, Reparameterizer
from tracekit.samplers.adaptation.warmup import CHAINS, AdaptationState, Outcome, Warmup
from tracekit.samplers.kernels import StanNUTS
from tracekit.samplers.nuts import transition
from tracekit.samplers.states import stored_as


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
            own, gradient = self._reparameterizer(call).start(first)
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
        point = Start(unravel(position), draw.point.potential, unravel(gradient))
        adaptation = self._warmup.update(state.adapt_state, done, outcome)
        if own:
            after = self._reparameterizer(call).after_draw(point, own, adaptation, done, moved)
            point = Start(after.position, after.potential, after.gradient)
            own, adaptation = after.reparameterization, after.adaptation
        return State(
            i=state.i + 1,
            z=point.position,
            z_grad=point.gradient,
            potential_energy=point.potential,
            energy=draw.energy,
            num_steps=draw.steps,
            accept_prob=accepted,
            diverging=draw.diverged,
            adapt_state=adaptation,
            rng_key=state.rng_key,
            reparameterization=own,
        )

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

    def _reparameterizer(self, call: Call) -> Reparameterizer:
        names = self.settings.reparameterized or ()
        sites = [self.model.hierarchical_sites[name] for name in names]
        return Reparameterizer(CentredModel(self.model, sites, call), self._warmup)

    def _potential_with(
        self, own: Reparameterization | None, call: Call
    ) -> Callable[[Values], jax.Array]:
        """Return minus the log density, in the coordinates that the chain moves in."""
        if own is None:
            return self.potential(call)
        model = self._reparameterizer(call).model
        return lambda position: -model.log_density(position, own.centrings)
