"""Rules for what users add to a trace, which the Zarr and HDF5 sinks share."""

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tracekit import Target, TargetError, TracekitWarning, note_progress, split_region

if TYPE_CHECKING:
    import xarray as xr

_ARVIZ_GROUPS = {
    *("posterior", "unconstrained_posterior", "sample_stats", "log_likelihood", "log_prior"),
    *("posterior_predictive", "predictions", "predictions_constant_data"),
    *("prior", "unconstrained_prior", "prior_predictive", "sample_stats_prior"),
    *("observed_data", "constant_data"),
}

CreateArray = Callable[[str, Any, tuple[int, ...]], Any]
"""From a name, a variable and the shape of its chunks, to an empty array to assign regions of."""


def goes_with_trace(group: str) -> bool:
    """Return whether a group describes the run, so that it is removed with it, whoever added it."""
    return group.removeprefix("warmup_") in _ARVIZ_GROUPS or is_reserved(group)


def is_reserved(name: str) -> bool:
    """Return whether a name at the root is that of a checkpoint or of a stand-in for a group."""
    return name == "tracekit_state" or name.startswith("tracekit_next_")


def name_taken(target: Target, group: str) -> TargetError:
    """Make the error for a group that would replace one of the user's."""
    return TargetError(
        f"{target} holds {group!r}, which tracekit did not write and will not replace. "
        "Move or remove it first."
    )


def outgrown_dimension(name: str, size: int) -> str:
    """Name the dimension of an added variable once the trace has another number of draws."""
    return f"{name}_{size}"


def coordinates_attribute(variables: "xr.Dataset | None") -> dict[str, str]:
    """Return the group attribute by which xarray knows the coordinates that are not indexes."""
    names = [] if variables is None else [n for n in variables.coords if n not in variables.dims]
    return {"coordinates": " ".join(map(str, names))} if names else {}


def open_lazily(source: Any, **options: Any) -> "xr.Dataset":
    """Open a group's variables with xarray, without the group's attributes."""
    import xarray as xr

    dataset = xr.open_dataset(source, cache=False, decode_times=False, **options)
    with contextlib.suppress(ValueError):  # units such as "days since start" stay an attribute
        dataset = xr.decode_cf(dataset)
    return dataset.drop_attrs(deep=False)


def copy_variables(
    variables: "xr.Dataset",
    block_bytes: int,
    encode_attribute: Callable[[Any], Any],
    write_whole: Callable[["xr.Dataset"], object],
    create: CreateArray,
) -> None:
    """Write each variable by itself: a small one through xarray, a large one a block at a time."""
    import xarray as xr

    for name in sorted(variables.variables, key=lambda name: name not in variables.dims):
        variable = variables.variables[name].to_base_variable().copy(deep=False)
        variable.encoding = {}
        variable.attrs = {key: encode_attribute(value) for key, value in variable.attrs.items()}
        note_progress()
        if variable.dtype.kind in "UT":
            variable = variable.astype(object)  # text of any length, which both formats have
        if variable.nbytes <= block_bytes or variable.dtype.kind not in "biuf":
            try:
                write_whole(xr.Dataset({name: variable}))
            except (TypeError, ValueError) as error:
                message = f"The added variable {name!r} cannot be copied, and is left out: {error}"
                warnings.warn(message, TracekitWarning, stacklevel=1)
            continue
        chunks = _block_shape(variable.shape, block_bytes // variable.dtype.itemsize)
        array = create(str(name), variable, chunks)
        for part in split_region(tuple(slice(0, size) for size in variable.shape), chunks):
            array[part.in_array] = variable[part.in_array].values
            note_progress()


def _block_shape(shape: tuple[int, ...], items: int) -> tuple[int, ...]:
    block: list[int] = []
    for size in reversed(shape):
        block.insert(0, max(min(size, items // math.prod(block)), 1))
    return tuple(block)
