"""The errors for observations that cannot be what the user meant, in any model front end."""

import numpy as np

from tracekit.errors import ModelError
from tracekit.models.interface import HostValues, Shape


def in_row(row: int) -> str:
    """Say where an entry is."""
    return f"in row {row:,} (counting from 0)"


def first_row(is_at_fault: np.ndarray) -> int:
    """Return the place along the first axis of the first entry that is at fault."""
    return int(np.argwhere(np.atleast_1d(is_at_fault))[0, 0])


def describe_observed(site: str, values: np.ndarray, arrays: HostValues) -> str:
    """Name an observed site, and the argument that its values come from if one of `arrays` does."""
    for name, array in arrays.items():
        is_alike = name != site and array.size == values.size
        if is_alike and np.array_equal(array.ravel(), values.ravel(), equal_nan=True):
            return f"The data {name!r} observed at {site!r}"
    return f"The data observed at {site!r}"


def is_constraint(values: np.ndarray, distribution: Shape) -> bool:
    """Return whether an observation only repeats one number to fill its distribution's shape."""
    fills = np.broadcast_shapes(values.shape, distribution) == distribution
    return values.size == 1 or (fills and bool((values == values.flat[0]).all()))


def broadcast_error(subject: str, observed: Shape, distribution: Shape) -> ModelError:
    """Return the error for observations that each meet several elements of their distribution."""
    both = np.broadcast_shapes(observed, distribution)
    return ModelError(
        f"{subject} have the shape {observed}, and their distribution has {distribution}. Those "
        f"broadcast to {both}, so each observation, from row 0 on, would count "
        f"{np.prod(both) // np.prod(observed):,} times. Give both the same shape, say with "
        ".ravel(). If the repetition is meant, broadcast the data yourself."
    )


def invalid_value_error(
    subject: str, values: np.ndarray, is_invalid: np.ndarray, *, on_nan: str, otherwise: str
) -> ModelError:
    """Return the error for the first invalid observation, with the advice for its kind of fault."""
    row = first_row(is_invalid)
    events = max(values.ndim - is_invalid.ndim, 0)
    shape = np.broadcast_shapes(values.shape, is_invalid.shape + (1,) * events)
    is_invalid = np.broadcast_to(is_invalid, shape[: len(shape) - events])
    value = np.broadcast_to(values, shape)[tuple(np.argwhere(is_invalid)[0])]
    if np.isnan(value).any():
        return ModelError(f"{subject} hold NaN, first {in_row(row)}. {on_nan}")
    shown = np.array2string(value, threshold=8, separator=", ") if value.ndim else value
    return ModelError(
        f"{subject} are outside the support of its distribution, first {in_row(row)}, which has "
        f"{shown}. {otherwise}"
    )


def describe_nan(arrays: HostValues, row: int | None = None) -> str:
    """Return a sentence on the first array that has a NaN, in this row if one is given."""
    for name, array in arrays.items():
        part = array if row is None else array[row : row + 1]
        if array.dtype.kind == "f" and np.isnan(part).any():
            return f"The data {name!r} hold NaN {in_row(first_row(np.isnan(part)) + (row or 0))}. "
    return ""
