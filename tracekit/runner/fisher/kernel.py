"""NumPyro's NUTS trees, built in the space that the metric whitens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from numpyro.infer import NUTS
from numpyro.infer.hmc_util import build_tree, euclidean_kinetic_energy, velocity_verlet

from tracekit.runner.fisher.warmup import CHAINS, Learnt, Outcome, Warmup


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

    def init(self, rng_key: Any, num_warmup: int, *given: Any) -> State:
        first = super().init(rng_key, num_warmup, *given)
        self._warmup = Warmup(num_warmup, self._target_accept_prob, self.low_rank, self.pooled)
        learnt = self._warmup.start(ravel_pytree(first.z_grad)[0], self._step_size)
        return State(*(getattr(first, name) for name in State._fields))._replace(adapt_state=learnt)

    def sample(self, state: State, model_args: Any, model_kwargs: Any) -> State:
        # The chains' counts are equal. Saying so keeps `cond` from running both branches.
        done = (lax.pmax(state.i, CHAINS) if self.vectorized else state.i) + 1
        potential = self._potential_fn_gen(*model_args, **model_kwargs)
        (start, unravel), metric = ravel_pytree(state.z), state.adapt_state.metric
        _, leapfrog = velocity_verlet(
            lambda whitened: potential(unravel(start + metric.move(whitened))),
            euclidean_kinetic_energy,
        )
        key, momentum_key, tree_key = jax.random.split(state.rng_key, 3)
        momentum = jax.random.normal(momentum_key, start.shape, start.dtype)
        gradient = ravel_pytree(state.z_grad)[0]
        depths = self._max_tree_depth
        early, late = depths if isinstance(depths, tuple) else (depths, depths)
        depth = jnp.where(done <= self._warmup.length, early, late)
        tree = build_tree(
            leapfrog,
            euclidean_kinetic_energy,
            (0 * start, momentum, state.potential_energy, metric.whiten_gradient(gradient)),
            jnp.ones_like(start),
            state.adapt_state.step_size,
            tree_key,
            max_tree_depth=(depth, max(early, late)),
        )
        moved = (tree.z_proposal != 0).any()
        position = jnp.where(moved, start + metric.move(tree.z_proposal), start)
        gradient = jnp.where(moved, metric.restore_gradient(tree.z_proposal_grad), gradient)
        accepted = tree.sum_accept_probs / tree.num_proposals
        outcome = Outcome(jnp.stack([position, gradient]), moved, accepted, tree.diverging)
        return State(
            i=state.i + 1,
            z=unravel(position),
            z_grad=unravel(gradient),
            potential_energy=tree.z_proposal_pe,
            energy=tree.z_proposal_energy,
            num_steps=tree.num_proposals,
            accept_prob=accepted,
            diverging=tree.diverging,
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
