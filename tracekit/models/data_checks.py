"""Refusing data that cannot be what the user meant, and saying why a chain finds no start."""

import functools
from collections import OrderedDict
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from tracekit.errors import ModelError
from tracekit.models.arguments import Arguments, PyTree, numbers_in
from tracekit.models.checks import may_fail
from tracekit.models.compiling import compile_for_few_runs
from tracekit.models.data_flow import DataFlow, Terms, named_arrays
from tracekit.models.interface import HostValues, Model, Values, fixed_key
from tracekit.models.misread_data import misread_entry
from tracekit.models.observations import (
    describe_nan,
    describe_observed,
    first_row,
    in_row,
    invalid_value_error,
)
from tracekit.models.preparation import preparing

_STARTS_TRIED = 8


def check_data(
    model: Model, arguments: Arguments, terms: Terms, latents: PyTree, observed: Sequence[str]
) -> DataFlow | None:
    """Raise for data that would spoil some terms of a model, and return those as they were traced.

    Args:
        latents: The values of any latent sites that `terms` does not choose itself.
        observed: The sites whose likelihood is among the terms.
    """
    if not model.sites:
        return None
    _refuse_wrapped_integers(model)
    flow = error = None
    with may_fail("Checking the observations"):
        error = model.inspector.observation_error(arguments, observed) if observed else None
    if error:
        raise error
    with may_fail("Checking the indexes and the NaN"):
        flow = DataFlow(model, arguments, terms, latents)
        error = misread_entry(flow)
    if not error and not arguments.kinds and describe_nan(named_arrays(model.data)):
        # What the model does to its own arrays with NumPy shows only if they are passed to it.
        with may_fail("Passing the data that hold NaN"):
            error = misread_entry(DataFlow(model, Arguments(model.call, "f"), terms, latents))
    if error:
        raise error
    return flow


def _refuse_wrapped_integers(model: Model) -> None:
    """Raise if the model hands JAX integers that do not fit its precision."""
    for name, array in named_arrays(model.data).items():
        narrow = jax.dtypes.canonicalize_dtype(array.dtype)
        if array.dtype.kind not in "iu" or narrow == array.dtype or not array.size:
            continue
        if np.iinfo(narrow).min <= array.min() and array.max() <= np.iinfo(narrow).max:
            continue
        trace = jax.make_jaxpr(
            lambda key: numbers_in(model.inspector.intermediates(key, model.call))
        )
        if any(np.array_equal(used, array.astype(narrow)) for used in trace(fixed_key()).consts):
            raise ModelError(
                f"{name!r} has integers from {array.min():,} to {array.max():,}. They do not fit "
                f"{narrow}, and would wrap round. Convert them to floats or rescale them first, "
                "or sample with precision='float64'."
            )


def explain_bad_start(model: Model, hint: PyTree) -> ModelError | None:
    """Return an error that names the first site at fault wherever a chain starts, if one is."""
    faults = None
    with may_fail("Looking for the site at fault"), preparing(), numpyro.validation_enabled(False):
        keys = [jax.random.key(seed) for seed in range(_STARTS_TRIED)]
        traced = jax.jit(functools.partial(_faults_at, model, hint)).trace(keys[0])
        at_each = jax.device_get(list(map(compile_for_few_runs(traced), keys)))
        faults = jax.tree.map(lambda *each: np.all(each, axis=0), *at_each)
    if faults is None:
        return None
    outside_support, impossible, bad_density, bad_gradient = (
        {name: where for name, where in fault.items() if where.any()} for fault in faults
    )
    if given := [name for name in outside_support if name in hint]:
        return ModelError(
            f"The initial value of {given[0]!r} is outside the support of its distribution. "
            "Give one that is strictly inside."
        )
    arrays = named_arrays(model.data)
    if bad_sites := bad_density | outside_support:
        name = next(iter(bad_sites))
        is_ruled_out = name in impossible or name in outside_support
        return _density_error(model, name, bad_sites[name], is_ruled_out, arrays)
    if bad_gradient:
        return ModelError(
            f"The gradient with respect to {next(iter(bad_gradient))!r} is NaN or infinite at "
            f"every start that was tried. {describe_nan(arrays)}Look for NaN in masked data or in "
            "the unused branch of a jnp.where, or give other initial_values."
        )
    return None


def _density_error(
    model: Model, name: str, where: np.ndarray, is_ruled_out: bool, arrays: HostValues
) -> ModelError:
    """Return the error for a site whose terms at `where` are not finite at any start."""
    row, site = first_row(where), model.sites.get(name)
    nan = describe_nan(arrays, row)
    if site and site.kind == "observed" and site.value is not None and is_ruled_out and not nan:
        values = np.asarray(site.value)
        advice = (
            "That is so at every start that was tried. Check the data and the distribution's "
            "parameters or, if the support depends on a latent site, give initial_values."
        )
        subject = describe_observed(name, values, arrays)
        return invalid_value_error(subject, values, where, on_nan=advice, otherwise=advice)
    place = f", first {in_row(row)}" if where.size > 1 else ""
    return ModelError(
        f"The log density of {name!r} is NaN or infinite at every start that was tried{place}. "
        f"{nan}Check that site's parameters and data, or give initial_values that suit it."
    )


def _faults_at(model: Model, hint: PyTree, key: jax.Array) -> list[Values]:
    """Return where, at one start, a value is outside its support, a term is minus infinity, a
    term is not finite, and a gradient is not finite.
    """
    start = model.inspector.start_values(key, hint, model.call)

    def density(continuous: Values) -> tuple[jax.Array, Values]:
        terms = OrderedDict(model.inspector.elementwise_terms(start | continuous, model.call))
        return sum(map(jnp.sum, terms.values()), jnp.zeros(())), terms

    # JAX keeps the order of an OrderedDict, and would sort a dict.
    continuous = OrderedDict((name, start[name]) for name in model.names("continuous"))
    gradient, terms = jax.grad(density, has_aux=True)(continuous)
    return [
        OrderedDict(model.inspector.outside_support(start, model.call)),
        jax.tree.map(jnp.isneginf, terms),
        *jax.tree.map(lambda array: ~jnp.isfinite(array), (terms, gradient)),
    ]
