"""Every use of NumPyro's internals, so that one file has to change when they move.

tests/runner/test_private_apis.py checks each of them. This file imports nothing from tracekit.
"""

from collections.abc import Callable

from numpyro.infer import init_to_uniform
from numpyro.infer.hmc_util import dual_averaging
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import compute_log_probs, constrain_fn, initialize_model

__all__ = ["compute_log_probs", "constrain_fn", "dual_averaging", "initialize_model"]


def kernel_option(kernel: MCMCKernel, name: str, default: object = None) -> object:
    """Return a constructor argument of a kernel, which most keep with a leading underscore."""
    return vars(kernel).get(f"_{name}", vars(kernel).get(name, default))


def init_strategy(kernel: MCMCKernel) -> Callable[..., object]:
    """Return the function with which a kernel chooses its start."""
    return getattr(kernel, "_init_strategy", init_to_uniform)


def tree_depth_limits(nuts: MCMCKernel) -> tuple[int, int]:
    """Return the greatest tree depth of a NUTS kernel in warmup, and after it."""
    limit = nuts._max_tree_depth
    return limit if isinstance(limit, tuple) else (limit, limit)
