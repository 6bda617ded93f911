"""The kinds of model that a user may pass, and the `Model` for each.

Importing this file imports no JAX. A new front end registers its class with `front_end`.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from tracekit.errors import InputError
from tracekit.executors.remote import pack, unpack
from tracekit.models.pymc.bambi_private import pymc_model_of
from tracekit.models.stan.source import StanModel

if TYPE_CHECKING:
    import numpy as np

    from tracekit.models.arguments import Call
    from tracekit.models.interface import Model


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


@dataclass(frozen=True, eq=False)
class LeavingOut:
    """A NumPyro or a PyMC model whose likelihood lacks some observations of one site."""

    model: object
    site: str
    is_kept: "np.ndarray"
    """It has the shape of the site's log likelihood."""


def is_pymc(model: object) -> bool:
    """Return whether this is a PyMC model, without importing PyMC."""
    core = sys.modules.get("pymc.model.core")
    return core is not None and isinstance(model, getattr(core, "BaseModel", core.Model))


def load_model(
    model: object, call: "Call", *, sampled: bool, init_strategy: object = None
) -> "Model":
    """Return the `Model` for what the user passed.

    Unless it is to be `sampled`, it is only evaluated at stored draws, and may have any sites.
    """
    from tracekit.models.arguments import as_traceable, replace_leaves
    from tracekit.models.passing import with_arrays_if_needed
    from tracekit.models.preparation import cache_programs_of

    load = front_end.dispatch(type(model))
    if is_pymc(model):
        from tracekit.models.pymc.model import load_pymc

        load = load_pymc
    if init_strategy is not None:
        if load is not front_end.dispatch(object):
            raise InputError("init_strategy is for NumPyro models. Give initial_values instead.")
        load = functools.partial(load, init_strategy=init_strategy)
    call = replace_leaves(call, as_traceable)
    loaded = with_arrays_if_needed(functools.partial(load, model, sampled=sampled), call)
    cache_programs_of(loaded)
    return loaded


@functools.singledispatch
def front_end(
    model: object, call: "Call", *, sampled: bool, init_strategy: object = None
) -> "Model":
    """Load a model by its class. Any that is not registered is taken to be NumPyro's."""
    from tracekit.models.numpyro.model import load_numpyro

    return load_numpyro(model, call, sampled=sampled, init_strategy=init_strategy)


@front_end.register(LogDensity)
def _load_log_density(model: LogDensity, call: "Call", *, sampled: bool) -> "Model":
    from tracekit.models.logdensity import load_log_density

    return load_log_density(model.fn, model.initial, model.derived, call)


@front_end.register(StanModel)
def _load_stan(model: StanModel, call: "Call", *, sampled: bool) -> "Model":
    from tracekit.models.stan.model import load_stan

    return load_stan(model.source, call, sampled=sampled)


@front_end.register(LeavingOut)
def _load_leaving_out(given: LeavingOut, call: "Call", *, sampled: bool) -> "Model":
    masks = {given.site: given.is_kept}
    if is_pymc(given.model):
        from tracekit.models.pymc.model import load_pymc

        return load_pymc(given.model, call, sampled=sampled, masks=masks)
    from tracekit.models.numpyro.sites import Masking

    function: Any = given.model.model if hasattr(given.model, "sample_field") else given.model  # type: ignore[attr-defined]
    return front_end(Masking(function, masks), call, sampled=sampled)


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
    model = model.model if isinstance(model, LeavingOut) else model
    return str(sys.modules["pytensor"].config.floatX) if is_pymc(model) else None


@dataclass(frozen=True, eq=False)
class ModelCall:
    """What the user passed to an analysis as the model and its data. It can be pickled."""

    model: object
    args: Sequence[object]
    kwargs: Mapping[str, object]
    coords: Mapping[str, object] = field(default_factory=dict)
    """The labels of new data."""
    new_groups: bool = False
    """Whether labels that the fit lacked stand for groups that are to be drawn."""
    matmul_precision: str | None = None
    """On a worker, the precision of matrix products where the analysis was called."""
    dims: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    """The names that the user gives to some sites' axes."""

    def __post_init__(self) -> None:
        vars(self)["model"] = pymc_model_of(self.model)  # The class is frozen.

    def __reduce__(self) -> tuple[Callable[[bytes], "ModelCall"], tuple[bytes]]:
        from tracekit.models.compiling import Arithmetic

        precision = self.matmul_precision or Arithmetic.current().matmul_precision
        fields = (
            self.model,
            self.args,
            self.kwargs,
            self.coords,
            self.new_groups,
            precision,
            self.dims,
        )
        return _unpickle, (pack(fields),)


def _unpickle(packed: bytes) -> ModelCall:
    """Rebuild a call in float64, or JAX would round its arrays as they are unpickled."""
    import jax

    with jax.enable_x64(True):
        return ModelCall(*unpack(packed))
