"""Checking the arrays that a sampler appends against the schema."""

from collections.abc import Mapping, Sequence

import numpy as np

from tracekit.errors import InputError
from tracekit.format.arrays import ArraySpec
from tracekit.format.schema import WARMUP_PREFIX
from tracekit.validation import describe, listing, mapping, suggestion

_RUN_LENGTH = 2**14  # Values are checked this many at a time, so that no large copy is made.


def checked_values(
    arrays: Sequence[ArraySpec], groups: Mapping[str, object], chains: int | None
) -> dict[str, np.ndarray]:
    """Return a view of each array's draws by its path, or refuse the append.

    The views lead with (chain, draw). `chains` is the length of the chain axis in what was given,
    or None if that has no such axis.
    """
    expected: dict[str, dict[str, ArraySpec]] = {}
    for array in arrays:
        expected.setdefault(array.group.removeprefix(WARMUP_PREFIX), {})[array.label] = array
    for group in groups.keys() - expected.keys():
        if mapping(group, groups[group]):
            raise InputError(
                f"The schema has no group of draws {group!r}. {suggestion(group, expected)}"
            )
    values = {}
    for group, wanted in expected.items():
        given = mapping(group, groups.get(group))
        if unknown := [name for name in given if name not in wanted]:
            name = unknown[0]
            raise InputError(f"{group} has no variable {name!r}. {suggestion(name, wanted)}")
        if missing := [name for name in wanted if name not in given]:
            raise InputError(f"{group} lacks {listing(missing)}. Each append needs every variable.")
        for name, array in wanted.items():
            values[array.path] = _as_draws(array, given[name], chains)
    return values


def check_length(
    arrays: Sequence[ArraySpec],
    values: Mapping[str, np.ndarray],
    chains: range,
    counts: Sequence[int],
) -> None:
    """Refuse values that differ in their number of draws, or that some chain has no room for."""
    first, draws = arrays[0], values[arrays[0].path].shape[1]
    for other in arrays:
        if values[other.path].shape[1] != draws:
            raise InputError(
                f"{first.label!r} has {draws} draws but {other.label!r} has "
                f"{values[other.path].shape[1]}. Append the same number of each."
            )
    chain = max(chains, key=counts.__getitem__)
    if counts[chain] + draws > first.shape[1]:
        kind = "warmup" if first.group.startswith(WARMUP_PREFIX) else "draws"
        raise InputError(
            f"Chain {chain} has {counts[chain]} of the schema's {kind}={first.shape[1]}, "
            f"so {draws} more do not fit. Create the schema with room for them."
        )


def _as_draws(array: ArraySpec, given: object, chains: int | None) -> np.ndarray:
    """Return `given` as a view that leads with (chain, draw), or refuse it if it does not fit."""
    try:
        values = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise InputError(f"{array.label!r} is not an array ({describe(error)}).") from error
    view, shape = values if chains else values[None], array.shape[2:]
    if view.ndim < 2 or len(view) != (chains or 1) or view.shape[2:] != shape:
        wanted = ", ".join(map(str, (chains, "draws", *shape) if chains else ("draws", *shape)))
        hint = " For one chain's draws, pass chain=i." if chains else ""
        raise InputError(f"{array.label!r} has the shape {values.shape}, not ({wanted}).{hint}")
    if values.size and not _fits(values, array.numpy_dtype):
        raise InputError(
            f"{array.label!r} is declared as {array.dtype}, which cannot hold these "
            f"{values.dtype} values. Convert them, or declare another dtype."
        )
    if loss := _first_loss(view, array):
        raise InputError(
            f"{array.label!r} is declared as {array.dtype}, so {loss[0]} would be stored as "
            f"{loss[1]}. Convert the values yourself, or declare a wider dtype."
        )
    return view


def _fits(values: np.ndarray, dtype: np.dtype) -> bool:
    """Return whether `dtype` holds the values, apart from rounding them to a narrower float."""
    if values.dtype.kind in "iu" and dtype.kind in "iu" and not np.can_cast(values.dtype, dtype):
        limits = np.iinfo(dtype)
        return limits.min <= int(values.min()) and int(values.max()) <= limits.max
    return bool(np.can_cast(values.dtype, dtype, "same_kind"))


def _first_loss(values: np.ndarray, array: ArraySpec) -> tuple[complex, complex] | None:
    """Return the first value that loses more than a float's rounding, as given and as stored.

    That is a finite number that becomes infinite, or an integer that becomes another.
    """
    dtype, are_integers = array.numpy_dtype, values.dtype.kind in "iu"
    if dtype.kind not in "fc" or (not are_integers and np.can_cast(values.dtype, dtype)):
        return None
    runs = np.nditer(values, ["external_loop", "buffered", "zerosize_ok"], buffersize=_RUN_LENGTH)
    with np.errstate(over="ignore", invalid="ignore"):
        for given in map(np.asarray, runs):
            stored = given.astype(dtype)
            changed = np.isfinite(given) & ~np.isfinite(stored)
            if are_integers:
                # One that rounds up past its own type's range may be clipped on the way back.
                changed |= stored.real.astype(float) >= np.iinfo(given.dtype).max + 1
                changed |= stored.real.astype(given.dtype) != given
            if changed.any():
                return given[changed][0].item(), stored[changed][0].item()
    return None
