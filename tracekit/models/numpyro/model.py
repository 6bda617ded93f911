"""The front end for a NumPyro model, or for the model inside one of NumPyro's kernels."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from numpyro.infer.mcmc import MCMCKernel

from tracekit.errors import InputError, ModelError
from tracekit.models.arguments import Call, PyTree, named_arguments
from tracekit.models.interface import Density, Model, Sites, Values
from tracekit.models.numpyro.density import NumPyroDensity
from tracekit.models.numpyro.hierarchy import NumPyroHierarchy
from tracekit.models.numpyro.inspector import NumPyroInspector
from tracekit.models.numpyro.numpyro_private import kernel_option
from tracekit.models.numpyro.replayer import NumPyroReplayer
from tracekit.models.numpyro.sites import AllRows
from tracekit.validation import listing


def load_numpyro(function: PyTree, call: Call, *, sampled: bool, init_strategy: object) -> Model:
    """Return the `Model` for a model function or a kernel, and refuse anything else."""
    forward_mode = False
    if isinstance(kernel := function, MCMCKernel):
        if (function := getattr(kernel, "model", None)) is None:
            return _without_model(kernel, call, sampled=sampled)
        init_strategy = kernel_option(kernel, "init_strategy")
        forward_mode = bool(kernel_option(kernel, "forward_mode_differentiation"))
    elif not callable(function) or isinstance(function, type):
        hint = " Pass its kernel: mcmc.sampler." if hasattr(function, "sampler") else ""
        raise InputError(
            "The model must be a NumPyro model (a function), an MCMCKernel such as NUTS(model), "
            f"a PyMC model or a tracekit.LogDensity, not {type(function).__name__}.{hint}"
        )
    data, function = named_arguments(function, call), function if sampled else AllRows(function)
    density = NumPyroDensity(function, call, init_strategy, forward_mode)
    if sampled and not density.sites.names("continuous", "discrete"):
        raise ModelError(
            f"The model has no latent site to sample. Its sites are: {listing(density.sites)}. "
            "Add a numpyro.sample of a continuous distribution without obs=."
        )
    if sampled:
        density.require_funsor()
    return Model(
        library="numpyro",
        call=call,
        data=data,
        density=density,
        own_inspector=NumPyroInspector(density, data),
        replayer=NumPyroReplayer(density),
        hierarchy=NumPyroHierarchy(density),
    )


def _without_model(kernel: MCMCKernel, call: Call, *, sampled: bool) -> Model:
    """Return a model with no sites, for a kernel that has at most a `potential_fn`."""
    if not sampled:
        raise InputError("This kernel has no model, so no observed sites. Pass the model.")
    density = Potential(kernel_option(kernel, "potential_fn"))
    data = named_arguments(lambda: None, call)
    return Model(library="numpyro", call=call, data=data, density=density)


class Potential(Density):
    """The density of a kernel that has no model. It is flat if the kernel shows none."""

    def __init__(self, potential_fn: Callable[[PyTree], jax.Array] | None) -> None:
        super().__init__(Sites())
        self.potential_fn = potential_fn

    def log_density(self, position: Values, call: Call) -> jax.Array:
        return -jnp.asarray(self.potential_fn(position)) if self.potential_fn else jnp.zeros(())

    def values(self, position: Values, call: Call, key: jax.Array) -> Values:
        return position
