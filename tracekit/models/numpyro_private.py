"""Every use of NumPyro's internals, so that one file has to change when they move.

tests/project/test_private_apis.py checks each of them.
"""

from collections.abc import Callable

import jax
from numpyro.distributions import MaskedDistribution
from numpyro.infer import util
from numpyro.infer.hmc_util import dual_averaging
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import ParamInfo
from numpyro.primitives import Message

from tracekit.models.interface import Call, PyTree, Start, Values

__all__ = ["ParamInfo", "dual_averaging"]

ModelFunction = Callable[..., object]

UNROLLED_PREFIX = "_PREV_"
"""Under enumeration, a scan's first steps have sites of their own. The earliest repeats it most."""
TIME_PREFIX = "_time"
"""Under enumeration, the name of the axis of a scan's other steps begins with this."""


def kernel_option(kernel: MCMCKernel, name: str) -> PyTree:
    """Return an argument of a kernel's constructor, or None if the kernel has not kept it."""
    return vars(kernel).get(f"_{name}", vars(kernel).get(name))


def is_after_scan(message: Message) -> bool:
    """Return whether a site is being reported by a `scan` that has already run."""
    return bool(message.get("_control_flow_done"))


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


def constrain(function: ModelFunction, call: Call, position: Values) -> Values:
    """Return the constrained values of a position's sites, and the deterministic sites."""
    return dict(util.constrain_fn(function, *call, position, return_deterministic=True))


def log_prob_terms(function: ModelFunction, call: Call, latents: Values) -> Values:
    """Return each sample site's log density, without summing it."""
    return dict(util.compute_log_probs(function, *call, latents, sum_log_prob=False)[0])


def potential(
    function: ModelFunction, call: Call, position: Values, enumerated: dict[str, Message] | None
) -> jax.Array:
    """Return minus the log density. To sum out discrete sites, give a trace as `enumerated`."""
    if enumerated:
        function = util._prepare_model_for_potential(function, enumerated, enum=True)
    energy: jax.Array = util.potential_energy(function, *call, position, enum=bool(enumerated))
    return energy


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
