"""The `Kernel` for a model that has no continuous site, and so nothing for NUTS to move."""

from typing import NamedTuple

import jax

from tracekit.models.arguments import Call
from tracekit.models.interface import Values
from tracekit.samplers.kernel import Kernel, KernelInfo
from tracekit.samplers.starts import ChainStart
from tracekit.samplers.states import stored_as


@stored_as(z="z", potential_energy="potential_energy", rng_key="rng_key")
class State(NamedTuple):
    """One chain's state. Its fields mean the same as in NumPyro's `HMCState`."""

    z: Values
    potential_energy: jax.Array
    rng_key: jax.Array


class DiscreteSteps(Kernel):
    """Takes the model's `DiscreteStep` in each iteration. It has nothing to adapt."""

    info = KernelInfo(name="Gibbs", moves_discrete=True)

    def init(self, start: ChainStart, call: Call) -> State:
        first = start.find(self.model, call)
        return State(first.position, first.potential, start.key)

    def step(self, state: State, call: Call) -> State:
        assert self.model.discrete
        key, own_key = jax.random.split(state.rng_key)
        position = self.model.discrete.move(own_key, state.z, call)
        return State(position, -self.model.density.log_density(position, call), key)
