"""What "auto" stands for. It rests on the model, the settings and the devices, never the budget."""

import dataclasses
import math
from typing import Any

import jax

from tracekit.errors import InputError
from tracekit.models.numpyro import Problem
from tracekit.samplers.settings import Settings
from tracekit.validation import listing

_FOR_STAN = ("adapt_step_size", "adapt_mass_matrix", "dense_mass", "inverse_mass_matrix")
_LEAST_WARMUP = 20
_LEAST_WARMUP_FOR_LOW_RANK = 150
_LARGEST_FOR_LOW_RANK = 500


def devices() -> list[Any]:
    """All that JAX has, unless the user has set a default one."""
    chosen = jax.config.values["jax_default_device"]
    if isinstance(chosen, str):
        return list(jax.local_devices(backend=chosen))
    return [chosen] if chosen else list(jax.local_devices())


def choose(problem: Problem, machines: int = 1) -> Settings:
    """Only "auto" looks at the number of `machines`, so a named method gives the bits of one."""
    settings, found = problem.request.settings, devices()
    method = settings.chain_method
    spread = machines if method == "auto" and not settings.pool_adaptation else 1
    if method == "auto":
        together = settings.pool_adaptation or (settings.group_size or 1) > 1
        together |= found[0].platform != "cpu" and settings.chains > 1
        method = "vectorized" if together else "parallel"
    if settings.pool_adaptation and method != "vectorized":
        raise InputError("pool_adaptation needs chains that advance together: 'vectorized' ones.")
    if (settings.group_size or 1) > 1 and method != "vectorized":
        raise InputError(f"group_size is for 'vectorized' chains, and these are {method!r}.")
    size = settings.group_size or math.ceil(settings.chains / len(found) / spread)
    size = min(size, settings.chains) if method == "vectorized" else 1
    adaptation = _adaptation(problem, size)
    return dataclasses.replace(
        settings, chain_method=method, group_size=size, adaptation=adaptation
    )


def _adaptation(problem: Problem, group_size: int) -> str:
    request, settings = problem.request, problem.request.settings
    obstacles = [name for name in request.nuts.changed() if name in _FOR_STAN]
    obstacle = (
        "a ready kernel" if problem.kernel is request.model else obstacles and listing(obstacles)
    )
    if settings.adaptation == "stan" and settings.pool_adaptation:
        raise InputError("pool_adaptation needs the adaptation 'fisher' or 'low_rank'.")
    if obstacle and (settings.adaptation not in ("auto", "stan") or settings.pool_adaptation):
        raise InputError(
            f"With {obstacle}, the warmup is NumPyro's own. Leave out adaptation and "
            "pool_adaptation, or pass just the model."
        )
    if settings.adaptation != "auto":
        return settings.adaptation
    if obstacle or (settings.warmup < _LEAST_WARMUP and not settings.pool_adaptation):
        return "stan"
    size = sum(math.prod(problem.sites[name].shape or ()) for name in problem.names("continuous"))
    # Decompositions grow with the cube of the size, and each chain of a group holds a buffer.
    affordable = (
        1 < size <= _LARGEST_FOR_LOW_RANK and size * group_size <= 8 * _LARGEST_FOR_LOW_RANK
    )
    return "low_rank" if affordable and settings.warmup >= _LEAST_WARMUP_FOR_LOW_RANK else "fisher"
