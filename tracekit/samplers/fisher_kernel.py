"""tracekit's own NUTS as a `Kernel`, with its trees built in the space that the metric whitens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from tracekit.models.interface import Call, PyTree, Values
from tracekit.samplers.adaptation.descent import Point, descend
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
)
class State(NamedTuple):
    """One chain's state. Each field means what it does in NumPyro's `HMCState`."""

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


class FisherNUTS(StanNUTS):
    """NUTS with the "fisher" or "low_rank" warmup. Only its start is NumPyro's."""

    def init(self, key: jax.Array, position: Values | None, call: Call) -> State:
        first, settings = super().init(key, position, call), self.settings
        if settings.warmup:
            potential = self.potential(call)
            flat, unravel = ravel_pytree(first.z)
            start = Point(flat, first.potential_energy, ravel_pytree(first.z_grad)[0])
            lower = descend(lambda position: potential(unravel(position)), start)
            first = first._replace(
                z=unravel(lower.position),
                z_grad=unravel(lower.gradient),
                potential_energy=lower.potential,
            )
        low_rank, pooled = settings.adaptation == "low_rank", settings.pool_adaptation
        self._warmup = Warmup(settings.warmup, self.nuts.target_accept, low_rank, pooled)
        adaptation = self._warmup.start(ravel_pytree(first.z_grad)[0], self.nuts.step_size)
        state = State(*(getattr(first, name) for name in State._fields))
        return state._replace(adapt_state=adaptation)

    def step(self, state: State, call: Call) -> State:
        # The chains' counts are equal. Saying so keeps `cond` from running both branches.
        done = (lax.pmax(state.i, CHAINS) if self.settings.vectorized else state.i) + 1
        potential = self.potential(call)
        (start, unravel), metric = ravel_pytree(state.z), state.adapt_state.metric
        key, transition_key = jax.random.split(state.rng_key)
        gradient = ravel_pytree(state.z_grad)[0]
        assert self.depth_limits
        early, late = self.depth_limits
        draw = transition(
            transition_key,
            lambda whitened: potential(unravel(start + metric.displacement(whitened))),
            Point(0 * start, state.potential_energy, metric.whiten_gradient(gradient)),
            state.adapt_state.step_size,
            depth_limit=jnp.where(done <= self._warmup.length, early, late),
            max_depth=max(early, late),
        )
        moved = (draw.point.position != 0).any()
        position = jnp.where(moved, start + metric.displacement(draw.point.position), start)
        gradient = jnp.where(moved, metric.restore_gradient(draw.point.gradient), gradient)
        accepted = draw.acceptance_sum / draw.steps
        outcome = Outcome(jnp.stack([position, gradient]), moved, accepted, draw.diverged)
        return State(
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
