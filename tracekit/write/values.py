"""Checking the arrays that a sampler appends against the shapes and dtypes of its schema."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit.errors import InputError
from tracekit.format.arrays import ArraySpec
from tracekit.validation import describe

_VALUES_AT_A_TIME = 2**14


def as_draws(array: ArraySpec, given: Any, batch: range | None) -> NDArray[Any]:
    """Return `given` as a view that leads with (chain, draw), or refuse it if it does not fit."""
    try:
        values = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise InputError(f"{array.label!r} is not an array ({describe(error)}).") from error
    one_chain = batch is None
    shape, chains = array.shape[2:], () if batch is None else (len(batch),)
    lead = len(chains) + 1
    if values.ndim < lead or values.shape[lead:] != shape or values.shape[: lead - 1] != chains:
        wanted = ", ".join(map(str, (*chains, "draws", *shape)))
        hint = "" if one_chain else " For one chain's draws, pass chain=i."
        raise InputError(f"{array.label!r} has the shape {values.shape}, not ({wanted}).{hint}")
    if values.size and not _fits(values, array.numpy_dtype):
        raise InputError(
            f"{array.label!r} is declared as {array.dtype}, which cannot hold these "
            f"{values.dtype} values. Convert them, or declare another dtype."
        )
    return values[None] if one_chain else values


def describe_loss(array: ArraySpec, values: NDArray[Any]) -> str | None:
    """Describe the first value that loses more than a float's rounding when it is stored.

    That is a finite number that becomes infinite, or an integer that becomes another.
    """
    dtype, are_integers = array.numpy_dtype, values.dtype.kind in "iu"
    if dtype.kind not in "fc" or (not are_integers and np.can_cast(values.dtype, dtype)):
        return None
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    with np.errstate(over="ignore", invalid="ignore"):
        for buffer in np.nditer(values, flags, buffersize=_VALUES_AT_A_TIME):
            given = np.asarray(buffer)
            stored = given.astype(dtype)
            changed = np.isfinite(given) & ~np.isfinite(stored)
            if are_integers:
                # One that rounds up past its own type's range may be clipped on the way back.
                changed |= stored.real.astype(float) >= np.iinfo(given.dtype).max + 1
                changed |= stored.real.astype(given.dtype) != given
            if changed.any():
                first = changed.argmax()
                return (
                    f"{array.label!r} is declared as {array.dtype}, so {given[first].item()} is "
                    f"stored as {stored[first].item()}. Declare a wider dtype to keep such values."
                )
    return None


def _fits(values: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    """Rounding to a narrower float is what the schema asked for; any other change is a mistake."""
    if values.dtype.kind in "iu" and dtype.kind in "iu" and not np.can_cast(values.dtype, dtype):
        limits = np.iinfo(dtype)
        return limits.min <= int(values.min()) and int(values.max()) <= limits.max
    return bool(np.can_cast(values.dtype, dtype, "same_kind"))
