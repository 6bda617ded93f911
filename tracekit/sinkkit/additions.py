"""Helpers for an `EditableSink`, which keeps the groups and variables that users add to a trace."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tracekit.errors import LeftOutError, TargetError
from tracekit.format.arrays import STAND_IN, STATE_GROUP, Region, split_region, whole
from tracekit.format.chunks import tile_of
from tracekit.target import Target
from tracekit.waiting import note_progress

if TYPE_CHECKING:
    import xarray as xr

_ARVIZ_GROUPS = {
    *("posterior", "unconstrained_posterior", "sample_stats", "log_likelihood", "log_prior"),
    *("posterior_predictive", "predictions", "predictions_constant_data"),
    *("prior", "unconstrained_prior", "prior_predictive", "sample_stats_prior"),
    *("observed_data", "constant_data"),
}

WriteRegion = Callable[[Region, np.ndarray], None]


def belongs_to_run(group: str) -> bool:
    """Return whether a group describes the run, so that `clear` removes it, whoever added it."""
    return group.removeprefix("warmup_") in _ARVIZ_GROUPS or is_reserved_name(group)


def is_reserved_name(name: str) -> bool:
    """Return whether a name at the root is tracekit's own, even when no manifest lists it."""
    return name == STATE_GROUP or name.startswith(STAND_IN)


def name_taken_error(target: Target, path: str) -> TargetError:
    """Return the error to raise when a write would replace something that the user added."""
    return TargetError(
        f"{target} holds {path!r}, which tracekit did not write and will not replace. "
        "Move or remove it first."
    )


def open_added_variables(source: Any, **options: Any) -> "xr.Dataset":
    """Open a group lazily with `xarray.open_dataset`, as `EditableSink.added_variables` must.

    No values are cached, and the group's attributes are left out.
    """
    import xarray as xr

    dataset = xr.open_dataset(source, cache=False, decode_times=False, **options)
    with contextlib.suppress(ValueError):  # units such as "days since start" stay an attribute
        dataset = xr.decode_cf(dataset)
    return dataset.drop_attrs(deep=False)


def copy_additions(
    attrs: Mapping[str, Mapping[str, object]],
    variables: "xr.Dataset | None",
    block_bytes: int,
    *,
    write_attrs: Callable[[str, dict[str, object]], None],
    write_dataset: Callable[["xr.Dataset"], object],
    create_array: Callable[[str, "xr.Variable[Any, Any]", tuple[int, ...]], WriteRegion],
    encode_attr: Callable[[object], object] | None = None,
) -> None:
    """Do the work of `EditableSink.store_additions` through a format's own functions.

    `write_attrs(name, attrs)` adds attributes to an array, or for "" to the group. It is always
    called for the group, and before any variable is written. `write_dataset(dataset)` stores one
    small variable. For a numeric variable of more than `block_bytes`, `create_array(name, variable,
    chunks)` makes an empty array and returns a function `write(region, values)`. Each attribute is
    reduced to JSON's types and then passed through `encode_attr`, if that is given. If some
    variable cannot be stored, the others are, and then a `SinkError` names it.
    """
    import xarray as xr

    def encoded(attrs: Mapping[str, object]) -> dict[str, object]:
        plain = {key: _as_json(value) for key, value in attrs.items()}
        return {key: encode_attr(value) for key, value in plain.items()} if encode_attr else plain

    variables = xr.Dataset() if variables is None else variables
    group_attrs = dict(attrs.get("", {}))
    if coords := [str(name) for name in variables.coords if name not in variables.dims]:
        group_attrs["coordinates"] = " ".join(coords)  # how xarray finds those that are not indexes
    for owner, added in {**attrs, "": group_attrs}.items():
        write_attrs(owner, encoded(added))

    problems = []
    for name in sorted(variables.variables, key=lambda name: name not in variables.dims):
        variable = variables.variables[name].to_base_variable().copy(deep=False)
        variable.encoding, variable.attrs = {}, encoded(variable.attrs)
        note_progress()
        if variable.dtype.kind in "UT":
            variable = variable.astype(object)  # text of any length, which every format has
        if variable.nbytes <= block_bytes or variable.dtype.kind not in "biuf":
            try:
                write_dataset(xr.Dataset({name: variable}))
            except (TypeError, ValueError) as error:
                problems.append(f"The added variable {name!r} cannot be copied ({error}).")
            continue
        chunks = tile_of(variable.shape, block_bytes // variable.dtype.itemsize)
        write = create_array(str(name), variable, chunks)
        for part in split_region(whole(variable.shape), chunks):
            write(part.in_array, variable[part.in_array].values)
            note_progress()
    if problems:
        raise LeftOutError(" ".join(problems))


def _as_json(value: object) -> object:
    """Convert an attribute that may hold NumPy's types to one that holds only JSON's."""
    text = json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    return json.loads(text)
