"""The `Kernel` that moves one chain, and the sample statistics that are read from its state."""

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tracekit.models.arguments import Call, PyTree
from tracekit.models.interface import Model, Values
from tracekit.samplers.interface import WarmupReport
from tracekit.samplers.settings import Request
from tracekit.samplers.starts import ChainStart

CHAINS = "chains"
"""The name of the axis over which chains are vectorized."""


_FIELD_OF_STAT = {
    "energy": "energy",
    "acceptance_rate": "accept_prob",
    "n_steps": "num_steps",
    "diverging": "diverging",
}


class KernelInfo(NamedTuple):
    """What a run records of its kernel."""

    name: str
    fixed: Mapping[str, str] = {}
    """The settings that a resumed run must repeat."""
    shown: Mapping[str, object] = {}
    """The kernel's entries in `Trace.settings`."""
    depth_limits: tuple[int, int] | None = None
    """The greatest tree depth in warmup and after it, if the kernel builds trees."""
    moves_discrete: bool = False


class HostAdaptation:
    """The part of a kernel's warmup that is not compiled, and works on a whole batch of chains."""

    pauses: Sequence[int] = ()
    """The iterations of warmup after which `adapt` is called, in order."""

    def adapt(self, state: PyTree, done: int) -> PyTree:
        """Return the state with which warmup goes on."""
        return state

    def learnt(self, state: PyTree) -> PyTree:
        """Return the part of a state that adapting copies, for the memory plan."""
        return ()

    def report(self, state: PyTree) -> WarmupReport:
        """Return what warmup has decided so far."""
        return WarmupReport()


class Kernel(abc.ABC):
    """A Markov transition on a model, with its warmup. JAX traces `init` before `step`.

    A state is a tree of arrays with all that the next transition needs, random keys included. Any
    of its fields that NumPyro's `HMCState` has too, such as `accept_prob`, become statistics.
    """

    info: KernelInfo
    host_adaptation = HostAdaptation()

    def __init__(self, model: Model, request: Request) -> None:
        self.model, self.settings = model, request.settings

    @abc.abstractmethod
    def init(self, start: ChainStart, call: Call) -> PyTree:
        """Return a chain's first state."""

    @abc.abstractmethod
    def step(self, state: PyTree, call: Call) -> PyTree:
        """Make one transition. In warmup also adapt, unless the kernel has a loop that does."""

    def after_warmup(self) -> "Kernel":
        """Return the kernel for the draws after warmup. If it is another, it is compiled too."""
        return self

    def position(self, state: PyTree) -> PyTree:
        """Return the position in a state."""
        return state.z


def energy_states(state: PyTree) -> list[PyTree]:
    """Return the state itself, or the parts of a Gibbs state, that move in unconstrained space."""
    if hasattr(state, "potential_energy") and hasattr(state, "z"):
        return [state]
    parts = state if isinstance(state, tuple | list) else ()
    return [found for part in parts for found in energy_states(part)]


def transition_stats(before: PyTree, after: PyTree, depth_limit: ArrayLike | None) -> Values:
    """Return those of ArviZ's sample statistics that a kernel's state can give."""
    old, new = ((energy_states(state) or [state])[-1] for state in (before, after))
    stats = {name: getattr(new, field, None) for name, field in _FIELD_OF_STAT.items()}
    if hasattr(new, "potential_energy"):
        stats = {"lp": -new.potential_energy, **stats}
    # In warmup the new state already holds the step size of the next transition.
    stats["step_size"] = getattr(getattr(old, "adapt_state", None), "step_size", None)
    if depth_limit is not None:
        leaves = getattr(new, "num_leaves", new.num_steps)
        depth = 8 * leaves.dtype.itemsize - jax.lax.clz(leaves)
        stats |= {"tree_depth": depth, "reached_max_tree_depth": depth >= depth_limit}
    return {name: jnp.asarray(value) for name, value in stats.items() if value is not None}
