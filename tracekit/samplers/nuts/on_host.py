"""The parts of warmup that run in NumPy between blocks, on a whole batch of chains."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from tracekit.models.arguments import PyTree
from tracekit.samplers.interface import WarmupReport
from tracekit.samplers.kernel import HostAdaptation
from tracekit.samplers.nuts.low_rank import direction_updates, update_directions
from tracekit.samplers.nuts.modes import Peak, gain_of_moving
from tracekit.samplers.nuts.settling import Plan, has_settled
from tracekit.samplers.nuts.state import State
from tracekit.samplers.nuts.warmup import Warmup, last_metric_update
from tracekit.samplers.settings import Settings


class WarmupOnHost(HostAdaptation):
    """Finds the metric's directions, moves chains out of poor modes, and lengthens the warmup."""

    def __init__(self, settings: Settings, warmup: Warmup) -> None:
        self._settings, self._warmup = settings, warmup
        *shorter, longest = lengths = warmup.lengths
        self._longer = dict(zip(map(last_metric_update, shorter), lengths[1:], strict=True))
        """The next length, by the iteration after which a warmup is judged."""
        self._peak_check = lengths[0] * 2 // 5 if settings.seeks_peak else None
        self._direction_updates: list[int] = []
        if settings.max_rank and not settings.keeps_metric:
            self._direction_updates = [*direction_updates(longest), *self._longer]
        checks = [self._peak_check] if self._peak_check else []
        self.pauses = sorted({*self._direction_updates, *self._longer, *shorter, *checks})

    def adapt(self, state: State, done: int) -> State:
        if done in self._direction_updates and done <= last_metric_update(self._length(state)):
            pooled, is_warm = self._settings.pool_adaptation, bool(self._settings.warm_start)
            adaptation = update_directions(state.adapt_state, done, pooled=pooled, is_warm=is_warm)
            state = state._replace(adapt_state=adaptation)
        if done == self._peak_check:
            state = self._leave_poor_modes(state)
        if done in self._longer and (plan := state.adapt_state.plan) and not has_settled(plan):
            longer = Plan(_filled(plan.length, self._longer[done]), *map(_filled, plan[1:]))
            state = state._replace(adapt_state=state.adapt_state._replace(plan=longer))
        return state

    def learnt(self, state: State) -> PyTree:
        adaptation = state.adapt_state
        return state.reparameterization, adaptation.recent, adaptation.metric.directions

    def report(self, state: State) -> WarmupReport:
        gains = np.ravel(state.peak.gain) if state.peak else None
        return WarmupReport(self._length(state), gains)

    def _length(self, state: State) -> int:
        return int(np.max(np.asarray(self._warmup.length(state.adapt_state))))

    def _leave_poor_modes(self, state: State) -> State:
        assert state.peak
        peaks, metric = jax.device_get((state.peak, state.adapt_state.metric))
        log_volumes = np.log(metric.scale).sum(-1) + np.log(metric.stretches).sum(-1)
        potentials = np.asarray(state.potential_energy)
        for chain in np.ndindex(potentials.shape):
            peak = Peak(*(each[chain] for each in peaks))
            if gain := gain_of_moving(peak, float(potentials[chain]), float(log_volumes[chain])):
                state = self._with_chain_at(peak._replace(gain=jnp.asarray(gain)), chain, state)
        return state

    def _with_chain_at(self, peak: Peak, chain: tuple[int, ...], state: State) -> State:
        """Move one chain to its peak, where it forgets all that it has learnt."""
        own = jax.tree.map(lambda each: each[chain], state)
        unravel = ravel_pytree(own.z)[1]
        moved = own._replace(
            z=unravel(peak.position),
            z_grad=unravel(peak.gradient),
            potential_energy=peak.potential,
            adapt_state=self._warmup.start(jnp.diagonal(peak.curvature), step_size=1.0),
            peak=peak,
        )
        changed: State = jax.tree.map(lambda each, one: each.at[chain].set(one), state, moved)
        return changed


def _filled(old: jax.Array, value: int = 0) -> jax.Array:
    """Return an array like this one, and on its device, without compiling anything."""
    new: jax.Array = jax.device_put(np.full(old.shape, value, old.dtype), old.sharding)
    return new
