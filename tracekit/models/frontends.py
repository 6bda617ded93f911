"""The kinds of model that a user may pass, and the `Model` for each.

Importing this file imports no JAX. A new front end gets a branch in `load_model`.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from tracekit.errors import InputError
from tracekit.models.checks import CHECK_THE_MODEL

if TYPE_CHECKING:
    from tracekit.models.interface import Call, Model


@dataclass(frozen=True, eq=False)
class LogDensity:
    """Any JAX log density, to pass to `sample` in place of a model.

    Args:
        fn: `fn(position, *model_args, **model_kwargs)` gives the log density, up to a constant.
        initial: A pytree of real arrays, which is where every chain starts. Its leaves are stored
            under their paths, such as "prior.scale"; a bare array is "x".
        derived: Called like `fn`, it gives a dict of further values to store.
    """

    fn: Callable[..., Any]
    initial: Any
    derived: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn) or not (self.derived is None or callable(self.derived)):
            raise InputError(
                "LogDensity takes a function of the position, the first position, and optionally "
                "a function that gives derived values, in that order."
            )


def is_pymc(model: object) -> bool:
    """Return whether this is a PyMC model, without importing PyMC."""
    core = sys.modules.get("pymc.model.core")
    return core is not None and isinstance(model, getattr(core, "BaseModel", core.Model))


def advice_on_failure(model: object) -> str:
    """Return what to tell a user whose model raised an error while it was prepared for sampling."""
    if is_pymc(model):
        return (
            "If JAX cannot run this model, use PyMC's own samplers: "
            "pm.sample(trace=tracekit.pymc_backend(target))."
        )
    return CHECK_THE_MODEL


def load_model(
    model: object, call: "Call", *, sampled: bool, init_strategy: object = None
) -> "Model":
    """Return the `Model` for what the user passed.

    Unless it is to be `sampled`, it is only evaluated at stored draws, and may have any sites.
    """
    if init_strategy is not None and (is_pymc(model) or isinstance(model, LogDensity)):
        raise InputError("init_strategy is for NumPyro models. Give initial_values instead.")
    from tracekit.models.compiling import cache_programs_of

    cache_programs_of(loaded := _load_model(model, call, sampled, init_strategy))
    return loaded


def _load_model(model: object, call: "Call", sampled: bool, init_strategy: object) -> "Model":
    """Import only the front end that the model needs."""
    if is_pymc(model):
        from tracekit.models.pymc.model import PyMCModel

        return PyMCModel(model, call, sampled=sampled)
    from tracekit.models.labelled_arguments import with_arrays_if_needed

    if isinstance(model, LogDensity):
        from tracekit.models.logdensity import LogDensityModel

        return with_arrays_if_needed(functools.partial(LogDensityModel, model), call)
    from tracekit.models.numpyro.model import load_numpyro

    load = functools.partial(load_numpyro, model, sampled=sampled, init_strategy=init_strategy)
    return with_arrays_if_needed(load, call)


def with_stored_names(model: object, renamed: Mapping[str, str]) -> object:
    """Return the user's model with the names that its latent sites have in a trace."""
    if not renamed or not is_pymc(model):
        return model
    from tracekit.models.pymc.renaming import renamed_copy

    free = {variable.name for variable in cast(Any, model).free_RVs}
    names = {old: new for old, new in renamed.items() if old in free}
    return renamed_copy(model, names) if names else model


def own_precision(model: object) -> str | None:
    """Return the precision that a PyMC model is built in, or None for a model that takes JAX's."""
    return str(sys.modules["pytensor"].config.floatX) if is_pymc(model) else None
