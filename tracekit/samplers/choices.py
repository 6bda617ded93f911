"""Replacing each "auto" with a choice, from the model and the devices but never the budget."""

import dataclasses
import math

import jax
from numpyro.infer.mcmc import MCMCKernel

from tracekit.errors import InputError, ModelError
from tracekit.models.arguments import is_sharded
from tracekit.models.compiling import local_devices
from tracekit.models.identity import digest
from tracekit.models.interface import Model
from tracekit.models.noncentred import noncentred_sites
from tracekit.samplers.discrete_steps import DiscreteSteps
from tracekit.samplers.kernel import Kernel
from tracekit.samplers.kernels import ReadyKernel, StanNUTS
from tracekit.samplers.nuts.kernel import FisherNUTS
from tracekit.samplers.settings import Request, Settings
from tracekit.samplers.warm_start import match_warm_start
from tracekit.validation import listing

_ONLY_FOR_STAN = ("adapt_step_size", "adapt_mass_matrix", "dense_mass", "inverse_mass_matrix")
_MIN_WARMUP = 20
_MIN_WARMUP_FOR_LOW_RANK = 150
# The low-rank warmup keeps draws and directions. These limits hold them to a few MiB in a state.
_MAX_DIMENSION_FOR_FULL_RANK = 1024
_MAX_DIMENSION_FOR_LOW_RANK = 8192
_MAX_BATCH_DIMENSION_FOR_LOW_RANK = 4000
_REDUCED_RANK = 16
_MIN_WARMUP_TO_SEEK_PEAK = 200
_MAX_DIMENSION_TO_SEEK_PEAK = 32
_MIN_CHAINS_FOR_SUPERCHAINS = 64
_USUAL_SUPERCHAINS = 16


KERNELS: dict[str, type[Kernel]] = {"stan": StanNUTS, "fisher": FisherNUTS, "low_rank": FisherNUTS}
"""The kernel for each choice of `adaptation`."""


def make_kernel(model: Model, request: Request) -> Kernel:
    """Return the kernel for a request whose settings have been chosen."""
    is_ready = isinstance(request.model, MCMCKernel)
    if model.discrete and not model.dimension:
        return DiscreteSteps(model, request)
    kernel = (ReadyKernel if is_ready else KERNELS[request.settings.adaptation])(model, request)
    if (discrete := model.names("discrete")) and not kernel.info.moves_discrete:
        raise ModelError(
            f"The latent site {discrete[0]!r} is discrete, and {kernel.info.name} moves only "
            "continuous ones. Sum it out by marking it infer={'enumerate': 'parallel'} (needs "
            "funsor), pass the kernel DiscreteHMCGibbs(NUTS(model)), or give it obs= if it is data."
        )
    return kernel


def choose_settings(model: Model, request: Request, machines: int = 1) -> Settings:
    """Return the request's settings with the chain method, group size and adaptation chosen.

    Only the method "auto" looks at `machines`, so a named one gives the same draws on any number.
    """
    settings, devices = request.settings, local_devices()
    if any(map(is_sharded, jax.tree.leaves(list(model.data.values())))):
        devices = devices[:1]  # Together they act as one.
    method = settings.chain_method
    spread = machines if method == "auto" and not settings.pool_adaptation else 1
    if method == "auto":
        together = settings.pool_adaptation or (settings.group_size or 1) > 1
        # Even one chain gains there, as the loops of a lone tree wait for the host at every step.
        together |= devices[0].platform != "cpu"
        method = "vectorized" if together else "parallel"
    if settings.pool_adaptation and method != "vectorized":
        raise InputError(
            "pool_adaptation needs chains that advance together. Use chain_method='vectorized'."
        )
    if (settings.group_size or 1) > 1 and method != "vectorized":
        raise InputError(f"group_size is for 'vectorized' chains, and these are {method!r}.")
    size = settings.group_size or math.ceil(settings.chains / len(devices) / spread)
    size = min(size, settings.chains) if method == "vectorized" else 1
    warm = match_warm_start(model, request)
    adaptation = _choose_adaptation(model, request, size, bool(warm and warm.has_directions))
    # With "stan" the sampler is NumPyro's own, and any metric of the user's is the model's own.
    reparameterize = settings.reparameterize if adaptation != "stan" else False
    chosen = dataclasses.replace(
        settings,
        chain_method=method,
        group_size=size,
        superchains=_choose_superchains(request),
        adaptation=adaptation,
        max_rank=_choose_rank(model, settings, adaptation),
        reparameterize=reparameterize,
        reparameterized=_choose_sites(model, settings) if reparameterize else (),
    )
    if settings.seeks_peak is None:
        chosen = dataclasses.replace(chosen, seeks_peak=_can_seek_peak(model, request, chosen))
    if warm and settings.keeps_metric is None:
        warm.report()
        has_own_metric = request.nuts.dense_mass or request.nuts.inverse_mass_matrix is not None
        can_take_metric = not has_own_metric and not isinstance(request.model, MCMCKernel)
        keeps_metric = can_take_metric and warm.can_keep_metric(chosen)
        chosen = dataclasses.replace(chosen, keeps_metric=keeps_metric)
    if KERNELS[adaptation] is not FisherNUTS or chosen.keeps_metric or not model.dimension:
        return dataclasses.replace(chosen, shortens_warmup=False)
    return chosen


def _can_seek_peak(model: Model, request: Request, chosen: Settings) -> bool:
    """Return whether the chains look for a better mode. A hierarchy's peak is in its funnel."""
    is_told_where = request.initial_values or request.warm_start or request.nuts.init_strategy
    return (
        KERNELS[chosen.adaptation] is FisherNUTS
        and not (is_told_where or chosen.reparameterized or chosen.pool_adaptation)
        and chosen.warmup >= _MIN_WARMUP_TO_SEEK_PEAK
        and 0 < model.dimension <= _MAX_DIMENSION_TO_SEEK_PEAK
        and not model.density.unused_elements(model.call)
        and not (model.discrete and model.discrete.changes_density)
    )


def _choose_superchains(request: Request) -> int:
    """Return the number of starting points. Many pooled chains share them, for nested R-hat."""
    settings, chains = request.settings, request.settings.chains
    count = settings.superchains or chains
    is_many = settings.pool_adaptation and chains >= _MIN_CHAINS_FOR_SUPERCHAINS
    if is_many and settings.superchains is None:
        divisors = (n for n in range(4, chains // 4 + 1) if chains % n == 0)
        count = min(divisors, key=lambda n: abs(n - _USUAL_SUPERCHAINS), default=chains)
    if count == chains or not request.initial_values:
        return count
    starts, size = [digest(values) for values in request.initial_values], chains // count
    if all(start == starts[chain - chain % size] for chain, start in enumerate(starts)):
        return count
    if settings.superchains:
        raise InputError(
            f"The chains of a superchain start together, so with superchains={count}, each "
            f"{size} consecutive entries of initial_values must be the same."
        )
    return chains


def _choose_sites(model: Model, settings: Settings) -> tuple[str, ...]:
    """Return the sites whose centring is to be learnt. A resumed run takes no further ones."""
    if (stored := settings.reparameterized) == () or _is_too_short(settings):
        return ()
    return tuple(name for name in learnable_sites(model) if stored is None or name in stored)


def learnable_sites(model: Model) -> list[str]:
    """Return the sites whose centring can be learnt: those written centred, and then the others."""
    if not (hierarchy := model.hierarchy):
        return []
    return hierarchy.sites + noncentred_sites(hierarchy, model.sites.zero_position(), model.call)


def _choose_adaptation(
    model: Model, request: Request, batch_size: int, has_directions: bool
) -> str:
    """Return the warmup to use, or raise if the other settings rule out the one asked for."""
    settings, obstacle = request.settings, None
    if isinstance(request.model, MCMCKernel):
        obstacle = "a ready kernel"
    elif changed := [name for name in request.nuts.changed() if name in _ONLY_FOR_STAN]:
        obstacle = listing(changed)
    if settings.adaptation == "stan" and settings.pool_adaptation:
        raise InputError("pool_adaptation needs the adaptation 'fisher' or 'low_rank'.")
    if obstacle and (settings.adaptation not in ("auto", "stan") or settings.pool_adaptation):
        raise InputError(
            f"With {obstacle}, the warmup is NumPyro's own. Leave out adaptation and "
            "pool_adaptation, or pass just the model."
        )
    if model.discrete and (obstacle or settings.adaptation == "stan"):
        raise InputError(
            f"With {obstacle or 'this adaptation'}, the sampler is NumPyro's own NUTS, which moves "
            f"no discrete variable such as {model.names('discrete')[0]!r}. Leave that out."
        )
    if settings.adaptation != "auto":
        return settings.adaptation
    if obstacle or (_is_too_short(settings) and not (settings.pool_adaptation or model.discrete)):
        return "stan"
    limit = _MAX_DIMENSION_FOR_LOW_RANK if batch_size == 1 else _MAX_BATCH_DIMENSION_FOR_LOW_RANK
    fits = model.dimension > 1 and model.dimension * batch_size <= limit
    can_learn = has_directions or settings.warmup >= _MIN_WARMUP_FOR_LOW_RANK
    return "low_rank" if fits and can_learn else "fisher"


def _is_too_short(settings: Settings) -> bool:
    """Return whether warmup is too short for tracekit's own adaptation to learn anything."""
    return settings.warmup < _MIN_WARMUP and not settings.warm_start


def _choose_rank(model: Model, settings: Settings, adaptation: str) -> int:
    """Return the most directions that the metric may have. Warmup decides how many it uses."""
    if adaptation != "low_rank":
        return 0
    is_large = model.dimension > _MAX_DIMENSION_FOR_FULL_RANK
    return _REDUCED_RANK if is_large and settings.adaptation == "auto" else settings.max_rank
