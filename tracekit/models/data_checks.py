"""Refusing data that cannot be what the user meant, before a model is sampled or evaluated."""

from collections.abc import Sequence

import jax
import numpy as np

from tracekit.errors import ModelError
from tracekit.models.arguments import Arguments, PyTree, numbers_in
from tracekit.models.checks import may_fail
from tracekit.models.data_flow import DataFlow, Terms, named_arrays
from tracekit.models.interface import Model, fixed_key
from tracekit.models.misread_data import misread_entry
from tracekit.models.observations import describe_nan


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
