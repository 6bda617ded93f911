"""The state of one chain of tracekit's NUTS."""

from typing import NamedTuple

import jax

from tracekit.models.arguments import PyTree
from tracekit.samplers.nuts.modes import Peak
from tracekit.samplers.nuts.reparameterization import Reparameterization
from tracekit.samplers.nuts.warmup import AdaptationState
from tracekit.samplers.states import stored_as


@stored_as(
    i="i",
    z="z",
    z_grad="z_grad",
    potential_energy="potential_energy",
    energy="energy",
    num_steps="num_steps",
    num_leaves="num_leaves",
    accept_prob="accept_prob",
    diverging="diverging",
    adapt_state="adapt_state",
    rng_key="rng_key",
    reparameterization="reparameterization",
    peak="peak",
    discrete="discrete",
)
class State(NamedTuple):
    """One chain's state. Fields that NumPyro's `HMCState` has too mean the same here.

    `z` and `potential_energy` refer to the model as it was written. The gradient, the energy and
    the metric are in the coordinates that the chain moves in.
    """

    i: jax.Array
    z: PyTree
    z_grad: PyTree
    potential_energy: jax.Array
    energy: jax.Array
    num_steps: jax.Array
    """The last transition's gradients. Those of the search for a peak count to the first."""
    num_leaves: jax.Array
    """The size of the tree. It is less than `num_steps` if a step was halved."""
    accept_prob: jax.Array
    diverging: jax.Array
    adapt_state: AdaptationState
    rng_key: jax.Array
    reparameterization: Reparameterization | None
    peak: Peak | None
    discrete: PyTree
    """The discrete sites by name. `z` has only the continuous ones."""
