"""Saying what is wrong with a model: at which line, at which site, or with which data."""

import contextlib
import functools
import logging
import re
import sysconfig
import traceback
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from tracekit.errors import ModelError, TracekitError, TracekitWarning, warn
from tracekit.models.arguments import Arguments, Data, numbers_in
from tracekit.models.compiling import compile_program
from tracekit.models.frontends import is_pymc
from tracekit.models.interface import Model, PyTree, Values, fixed_key
from tracekit.models.jax_private import first_bad_index
from tracekit.validation import describe, printable

_STARTS_TRIED = 8
_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + "/",
    "<frozen",
)


@contextlib.contextmanager
def model_errors(doing: str, model: object = None) -> Iterator[None]:
    """Turn an exception from the user's model into a `ModelError` that names the user's line."""
    try:
        yield
    except (TracekitError, TracekitWarning):  # The user may have turned warnings into errors.
        raise
    except Exception as error:
        where = ""
        for frame in traceback.extract_tb(error.__traceback__):
            if not frame.filename.startswith(_LIBRARY_FOLDERS):
                where = f" at {printable(Path(frame.filename).name)}, line {frame.lineno}"
        advice = "Check the model and its arguments."
        if is_pymc(model):
            advice = (
                "If JAX cannot run this model, use PyMC's own samplers: "
                "pm.sample(trace=tracekit.pymc_backend(target))."
            )
        raise ModelError(f"{doing} failed{where}: {describe(error)}. {advice}") from error


@contextlib.contextmanager
def may_fail(doing: str) -> Iterator[None]:
    """Log an exception and continue, for a step that a valid model need not support."""
    try:
        yield
    except Exception:
        logging.getLogger(__name__).debug("%s failed.", doing, exc_info=True)


def explain_bad_start(model: Model, hint: PyTree) -> ModelError | None:
    """Return an error that names the first site at fault wherever a chain starts, if one is."""
    faults = None
    with may_fail("Looking for the site at fault"), numpyro.validation_enabled(False):
        keys = jax.random.split(fixed_key(), _STARTS_TRIED)
        faults = jax.device_get(jax.lax.map(functools.partial(_faults_at, model, hint), keys))
    if faults is None:
        return None
    outside_support, has_nan, bad_density, bad_gradient = (
        [name for name, at_each_start in fault.items() if at_each_start.all()] for fault in faults
    )
    if given := [name for name in outside_support if name in hint]:
        return ModelError(
            f"The initial value of {given[0]!r} is outside the support of its distribution. "
            "Give one that is strictly inside."
        )
    if bad_sites := bad_density + outside_support:
        name = bad_sites[0]
        if name in has_nan and name in model.names("observed"):
            return ModelError(
                f"The data observed at {name!r} hold NaN. Drop those entries, or fill them with "
                "any valid value and leave them out with numpyro.handlers.mask."
            )
        if name in outside_support and name in model.names("observed"):
            return ModelError(
                f"The data observed at {name!r} are outside the support of its distribution. "
                "Check the data, or choose a distribution that allows them."
            )
        return ModelError(
            f"The log density of {name!r} is NaN or infinite at every start that was tried. "
            "Check that site's parameters and data, or give initial_values that suit it."
        )
    if bad_gradient:
        return ModelError(
            f"The gradient with respect to {bad_gradient[0]!r} is NaN or infinite at every start "
            "that was tried. Look for NaN in masked data or in the unused branch of a jnp.where, "
            "or give other initial_values."
        )
    return None


def _faults_at(model: Model, hint: PyTree, key: jax.Array) -> list[Values]:
    """Return which sites, at one start, have a bad support, a NaN, a bad density or gradient."""
    start = model.propose_start(key, hint, model.call)

    def density(continuous: Values) -> tuple[jax.Array, Values]:
        terms = model.log_density_terms(start | continuous, model.call)
        sums = OrderedDict((name, jnp.sum(term)) for name, term in terms.items())
        return sum(sums.values(), jnp.zeros(())), sums

    # JAX keeps the order of an OrderedDict, and would sort a dict.
    continuous = OrderedDict((name, start[name]) for name in model.names("continuous"))
    gradient, terms = jax.grad(density, has_aux=True)(continuous)
    not_finite = jax.tree.map(lambda array: ~jnp.isfinite(array).all(), (terms, gradient))
    return [*map(OrderedDict, model.invalid_sites(start, model.call)), *not_finite]


def warn_of_bad_data(model: Model, arguments: Arguments, latents: Values) -> None:
    """Warn of the mistakes for which JAX raises no error: wrapped integers and bad indexes."""
    if model.sites:
        _warn_of_wrapped_integers(model)
        _warn_of_bad_indexes(model, arguments, latents)


def _warn_of_wrapped_integers(model: Model) -> None:
    """Warn if the model hands JAX integers that do not fit its precision."""
    for array in Arguments(model.call, kinds="iu").arrays():
        limits = np.iinfo(narrow := jax.dtypes.canonicalize_dtype(array.dtype))
        if narrow == array.dtype or not array.size:
            continue
        if limits.min <= array.min() and array.max() <= limits.max:
            continue
        trace = jax.make_jaxpr(lambda key: numbers_in(model.intermediates(key, model.call)))
        if any(np.array_equal(used, array.astype(narrow)) for used in trace(fixed_key()).consts):
            warn(
                f"The model gives JAX integers from {array.min():,} to {array.max():,}. They do "
                f"not fit {narrow} and wrap round, so the results are wrong. Convert them to "
                "floats or rescale them first, or sample with precision='float64'."
            )


def _warn_of_bad_indexes(model: Model, arguments: Arguments, latents: Values) -> None:
    """Run the model once with its indexes checked, and warn of one that is out of bounds."""

    def run(latents: Values, data: Data) -> None:
        model.run_without_drawing(latents, arguments.with_arrays(data))

    fault, compile_once = None, functools.partial(compile_program, optimise=False)
    with may_fail("Checking the indexes"):
        fault = first_bad_index(run, (latents, arguments.arrays()), compile_once)
    if fault is None:
        return
    if found := re.search(r"index (-?\d+) is out of bounds for axis (\d+) with size (\d+)", fault):
        index, axis, size = map(int, found.groups())
        if index < 0:
            index -= size  # JAX has added the size to a negative index.
        fault = f"index {index} is out of bounds for axis {axis} with size {size}"
    warn(
        f"In the model, {fault}. JAX raises no error for that: it takes the nearest entry or drops "
        "the value, so the results are probably wrong. Indexes start at 0, so subtract 1 from any "
        "that start at 1. A group that the fit did not have needs a site of its own."
    )
