"""NUTS as a NumPyro kernel, with its trees built in the space that the metric whitens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from numpyro.infer import NUTS

from tracekit.samplers.adaptation.descent import Point, descend
from tracekit.samplers.adaptation.warmup import CHAINS, Learnt, Outcome, Warmup
from tracekit.samplers.nuts import transition


class State(NamedTuple):
    """The fields that NumPyro's `HMCState` has under these names."""

    i: Any
    z: Any
    z_grad: Any
    potential_energy: Any
    energy: Any
    num_steps: Any
    accept_prob: Any
    diverging: Any
    adapt_state: Learnt
    rng_key: Any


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
        learnt = self._warmup.start(ravel_pytree(first.z_grad)[0], self._step_size)
        return State(*(getattr(first, name) for name in State._fields))._replace(adapt_state=learnt)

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
            lambda whitened: potential(unravel(start + metric.move(whitened))),
            Point(0 * start, state.potential_energy, metric.whiten_gradient(gradient)),
            state.adapt_state.step_size,
            depth_limit=jnp.where(done <= self._warmup.length, early, late),
            max_depth=max(early, late),
        )
        moved = (draw.point.position != 0).any()
        position = jnp.where(moved, start + metric.move(draw.point.position), start)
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
            adapt_state=self._adapt(state, done, outcome),
            rng_key=key,
        )

    def _adapt(self, state: State, done: Any, outcome: Outcome) -> Any:
        warmup = self._warmup
        if not warmup.length:
            return state.adapt_state
        learnt = warmup.remember(state.adapt_state, done, outcome)

        def changing(learnt: Learnt) -> Learnt:
            return learnt._replace(memory=None) if self.low_rank else learnt

        after = lax.cond(
            done <= warmup.length,
            lambda: changing(warmup.learn(learnt, done, outcome)),
            lambda: changing(learnt),
        )
        return after._replace(memory=learnt.memory) if self.low_rank else after
