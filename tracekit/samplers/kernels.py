"""NumPyro's kernels: making one, copying one, and reading ArviZ's statistics from its state."""

import copy
from typing import Any

import jax.numpy as jnp
from jax import lax
from numpyro.infer import NUTS, init_to_uniform
from numpyro.infer.mcmc import MCMCKernel

from tracekit.errors import InputError
from tracekit.samplers.fisher_kernel import FisherNUTS
from tracekit.samplers.settings import Nuts, Settings
from tracekit.validation import listing

_STATS = {
    "energy": "energy",
    "acceptance_rate": "accept_prob",
    "n_steps": "num_steps",
    "diverging": "diverging",
}


def make_kernel(model: Any, nuts: Nuts) -> Any:
    """With NumPyro's own warmup; `with_adaptation` gives it another."""
    if isinstance(model, MCMCKernel):
        if changed := nuts.changed():
            raise InputError(
                f"{listing(changed)} cannot be applied to a ready kernel. "
                "Give the setting to the kernel itself, or pass the model instead."
            )
        if model.is_ensemble_kernel:
            raise InputError(
                f"{type(model).__name__} moves its chains as one ensemble, which tracekit cannot "
                "run. Use NUTS, or store its draws through tracekit.TraceWriter."
            )
        return model
    if not callable(model) or isinstance(model, type):
        hint = " Pass its kernel: mcmc.sampler." if hasattr(model, "sampler") else ""
        raise InputError(
            "The model must be a NumPyro model (a function), an MCMCKernel such as NUTS(model), "
            f"a PyMC model or a tracekit.LogDensity, not {type(model).__name__}.{hint}"
        )
    return NUTS(
        model,
        target_accept_prob=nuts.target_accept,
        max_tree_depth=nuts.max_tree_depth,
        step_size=nuts.step_size,
        adapt_step_size=nuts.adapt_step_size,
        adapt_mass_matrix=nuts.adapt_mass_matrix,
        dense_mass=nuts.dense_mass,
        inverse_mass_matrix=nuts.inverse_mass_matrix,
        init_strategy=nuts.init_strategy or init_to_uniform,
    )


def with_adaptation(kernel: Any, settings: Settings) -> Any:
    if settings.adaptation == "stan":
        return kernel
    fisher: Any = FisherNUTS.__new__(FisherNUTS)
    vars(fisher).update(
        vars(kernel),
        low_rank=settings.adaptation == "low_rank",
        pooled=settings.pool_adaptation,
        vectorized=settings.vectorized,
    )
    return fisher


def copy_kernel(kernel: Any) -> Any:
    """A kernel to initialise in place of the user's. Its model and data are shared, not copied."""
    copies: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(map(visit, node))
        if not isinstance(node, MCMCKernel):
            return node
        if id(node) not in copies:
            copies[id(node)] = twin = copy.copy(node)
            vars(twin).update({name: visit(value) for name, value in vars(twin).items()})
        return copies[id(node)]

    return visit(kernel)


def init_strategy(kernel: Any) -> Any:
    return getattr(kernel, "_init_strategy", init_to_uniform)


def tree_depth_limits(kernel: Any) -> tuple[int, int] | None:
    """The deepest tree in warmup and after it; None for a kernel that builds no trees."""
    kernel = getattr(kernel, "inner_kernel", kernel)
    if not isinstance(kernel, NUTS):
        return None
    limit = kernel._max_tree_depth
    return limit if isinstance(limit, tuple) else (limit, limit)


def energy_states(state: Any) -> list[Any]:
    """The state itself, or the parts of a Gibbs state, that move in unconstrained space."""
    if hasattr(state, "potential_energy") and hasattr(state, "z"):
        return [state]
    parts = state if isinstance(state, tuple | list) else ()
    return [found for part in parts for found in energy_states(part)]


def transition_stats(before: Any, after: Any, depth_limit: Any) -> dict[str, Any]:
    """Those of ArviZ's sample statistics that this kernel's state can give."""
    old, new = (energy_states(state) or [state] for state in (before, after))
    stats = {name: getattr(new[-1], field, None) for name, field in _STATS.items()}
    if hasattr(new[-1], "potential_energy"):
        stats = {"lp": -new[-1].potential_energy, **stats}
    # In warmup the new state already holds the step size of the next transition.
    stats["step_size"] = getattr(getattr(old[-1], "adapt_state", None), "step_size", None)
    if depth_limit is not None:
        steps = new[-1].num_steps
        stats["tree_depth"] = 8 * steps.dtype.itemsize - lax.clz(steps)
        stats["reached_max_tree_depth"] = stats["tree_depth"] >= depth_limit
    return {name: jnp.asarray(value) for name, value in stats.items() if value is not None}
