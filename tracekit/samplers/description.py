"""What a run records of its kernel and of the machine that it runs on."""

import functools
import inspect

import jax.numpy as jnp
import numpy as np
from numpyro.infer import init_to_uniform
from numpyro.infer.mcmc import MCMCKernel

from tracekit.models.compiling import FULL_PRECISION, Arithmetic
from tracekit.models.identity import digest
from tracekit.models.interface import Model
from tracekit.models.numpyro.numpyro_private import kernel_option
from tracekit.models.probes import describe_machine
from tracekit.samplers.settings import Nuts

RUNNER_VERSION = 4
"""It rises when the same call would give other draws."""


def describe_environment(model: Model) -> dict[str, object]:
    """Return the entries of `Trace.settings` for the precision, the hardware and the libraries."""
    machine = describe_machine(model)
    return {
        "precision": jnp.result_type(float).name,
        "matmul_precision": Arithmetic.current().matmul_precision or FULL_PRECISION,
        "device": machine.pop("device"),
        "processor": machine.pop("processor"),
        "versions": machine,
        "runner_version": RUNNER_VERSION,
    }


def kernel_settings(kernel: MCMCKernel) -> dict[str, str]:
    """Return the arguments of a kernel's constructor, as far as it has kept them."""
    settings: dict[str, str] = {}
    for name in inspect.signature(type(kernel).__init__).parameters:
        value = kernel_option(kernel, name)
        if isinstance(value, MCMCKernel):
            settings |= {name: type(value).__name__, **kernel_settings(value)}
        elif name == "init_strategy":
            settings[name] = _strategy_name(value)
        elif not callable(value):
            settings["target_accept" if name == "target_accept_prob" else name] = str(_plain(value))
    return settings


def nuts_settings(nuts: Nuts) -> dict[str, str]:
    """Return the settings of NUTS in the form that `kernel_settings` gives them."""
    settings = {name: str(_plain(value)) for name, value in nuts.to_record().items()}
    return settings | {"init_strategy": _strategy_name(nuts.init_strategy or init_to_uniform)}


def _plain(value: object) -> object:
    """Return a setting in a form that prints the same in every process."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, MCMCKernel):
        return [type(value).__name__, kernel_settings(value)]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if value is None or isinstance(value, int | float | str) else digest(value)


def _strategy_name(strategy: object) -> str:
    """Name an `init_strategy`, so that init_to_median and init_to_median() are the same."""
    if not isinstance(strategy, functools.partial):
        return str(getattr(strategy, "__name__", type(strategy).__name__))
    defaults = inspect.signature(strategy.func).parameters
    given = {
        name: value
        for name, value in strategy.keywords.items()
        if name not in defaults or digest(value) != digest(defaults[name].default)
    }
    return _strategy_name(strategy.func) + (digest(given) or "")
