"""Every use of NumPyro's internals, so that one file has to change when they move.

tests/project/test_private_apis.py checks each of them.
"""

from collections.abc import Callable

import jax
from numpyro.distributions import Distribution, MaskedDistribution, biject_to
from numpyro.infer import util
from numpyro.infer.hmc_util import dual_averaging
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import ParamInfo
from numpyro.primitives import Message

from tracekit.models.arguments import Call, PyTree
from tracekit.models.interface import Start, Values

__all__ = ["ParamInfo", "dual_averaging"]

ModelFunction = Callable[..., object]

UNROLLED_PREFIX = "_PREV_"
"""Under enumeration, a scan's first steps have sites of their own. The earliest repeats it most."""
TIME_PREFIX = "_time"
"""Under enumeration, the name of the axis of a scan's other steps begins with this."""


def kernel_option(kernel: MCMCKernel, name: str) -> PyTree:
    """Return an argument of a kernel's constructor, or None if the kernel has not kept it."""
    return vars(kernel).get(f"_{name}", vars(kernel).get(name))


def change_kernel_option(kernel: MCMCKernel, name: str, change: Callable[[PyTree], PyTree]) -> None:
    """Replace an argument of a kernel's constructor, if the kernel has kept it."""
    if f"_{name}" in vars(kernel):
        vars(kernel)[f"_{name}"] = change(kernel_option(kernel, name))


def is_after_scan(message: Message) -> bool:
    """Return whether a site is being reported by a `scan` that has already run."""
    return bool(message.get("_control_flow_done"))


def is_in_scan(message: Message) -> bool:
    """Return whether a site is being run by a `scan`."""
    return "_scan_current_index" in message["infer"]


def step_of(site: Message) -> jax.Array | None:
    """Return the number of the step in which a `scan` is running a site, if one is."""
    step: jax.Array | None = site["infer"].get("_scan_current_index")
    return step


def at_this_step(u: jax.Array, site: Message) -> jax.Array:
    """Return a site's unconstrained value or, inside a `scan`, the present step's part of it."""
    transform = biject_to(site["fn"].support)
    rank = len(site["fn"].shape()) - transform.codomain.event_dim + transform.domain.event_dim
    return u[site["infer"]["_scan_current_index"]] if is_in_scan(site) and u.ndim > rank else u


def has_validation_off(distribution: Distribution) -> bool:
    """Return whether a distribution was given `validate_args=False`."""
    return vars(distribution).get("_validate_args") is False


def is_in_support(distribution: Distribution, value: jax.Array) -> jax.Array:
    """Return whether each value is one that the distribution's own validation accepts."""
    is_valid: jax.Array = distribution._validate_sample(value)
    return is_valid


def is_reversed_scan(message: Message) -> bool:
    """Return whether a message announces a `scan` that runs backwards."""
    is_scan = message["type"] == "control_flow" and message["fn"].__name__ == "scan_wrapper"
    return is_scan and bool(message["args"][4])


def enumeration_axes(site: Message) -> dict[int, str]:
    """Return the plate or the enumerated site that each axis of a site's log density stands for."""
    return dict(site["infer"]["dim_to_name"])


def mask_of(distribution: MaskedDistribution) -> PyTree:
    """Return a masked distribution's mask, which is a bool or an array of them."""
    return distribution._mask


def constrain_with_jacobian(position: Values, site: Message) -> jax.Array:
    """Return a site's value at a position, and add its Jacobian to the model as a factor."""
    value: jax.Array = util._unconstrain_reparam(position, site)
    return value


def log_prob_terms(function: ModelFunction, call: Call, latents: Values) -> Values:
    """Return each sample site's log density, without summing it."""
    return dict(util.compute_log_probs(function, *call, latents, sum_log_prob=False)[0])


def summing_out(function: ModelFunction, trace: dict[str, Message]) -> ModelFunction:
    """Return a model whose enumerated sites take all their values. `trace` is a run of it."""
    prepared: ModelFunction = util._prepare_model_for_potential(function, trace, enum=True)
    return prepared


def log_joint(function: ModelFunction, call: Call, *, has_enumerated: bool) -> jax.Array:
    """Return the log density of a model whose latent sites have been given their values."""
    energy: jax.Array = util.potential_energy(function, *call, {}, enum=has_enumerated)
    return -energy


def find_start(
    key: jax.Array, function: ModelFunction, call: Call, strategy: PyTree, *, forward_mode: bool
) -> Start:
    """Search for a valid start, exactly as NumPyro's own kernels do."""
    found = util.initialize_model(
        key,
        function,
        init_strategy=strategy,
        model_args=call.args,
        model_kwargs=call.kwargs,
        forward_mode_differentiation=forward_mode,
    )
    return Start(*found.param_info)
