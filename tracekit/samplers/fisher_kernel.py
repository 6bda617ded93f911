"""NUTS as a NumPyro kernel, with its trees built in the space that the metric whitens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from numpyro.infer import NUTS

from tracekit.samplers.adaptation.descent import Point, descend
from tracekit.samplers.adaptation.warmup import CHAINS, AdaptationState, Outcome, Warmup
from tracekit.samplers.nuts import transition
from tracekit.samplers.states import PyTree, stored_as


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


class FisherNUTS(NUTS):  # type: ignore[misc]
    low_rank = pooled = vectorized = False

    def init(
        self, rng_key: Any, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any
    ) -> State:
        first = super().init(rng_key, num_warmup, init_params, model_args, model_kwargs)
        if num_warmup:
            potential = self._potential_fn_gen(*model_args, **model_kwargs)
            position, unravel = ravel_pytree(first.z)
            start = Point(position, first.potential_energy, ravel_pytree(first.z_grad)[0])
            lower = descend(lambda position: potential(unravel(position)), start)
            first = first._replace(
                z=unravel(lower.position),
                z_grad=unravel(lower.gradient),
                potential_energy=lower.potential,
            )
        self._warmup = Warmup(num_warmup, self._target_accept_prob, self.low_rank, self.pooled)
        adaptation = self._warmup.start(ravel_pytree(first.z_grad)[0], self._step_size)
        state = State(*(getattr(first, name) for name in State._fields))
        return state._replace(adapt_state=adaptation)

    def sample(self, state: State, model_args: Any, model_kwargs: Any) -> State:
        # The chains' counts are equal. Saying so keeps `cond` from running both branches.
        done = (lax.pmax(state.i, CHAINS) if self.vectorized else state.i) + 1
        potential = self._potential_fn_gen(*model_args, **model_kwargs)
        (start, unravel), metric = ravel_pytree(state.z), state.adapt_state.metric
        key, transition_key = jax.random.split(state.rng_key)
        gradient = ravel_pytree(state.z_grad)[0]
        depths = self._max_tree_depth
        early, late = depths if isinstance(depths, tuple) else (depths, depths)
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
