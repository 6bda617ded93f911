"""Lazy Datasets as Dask arrays, cut where their stored shards are."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from tracekit.errors import InputError
from tracekit.validation import describe, require_package, suggestion


def as_dask(
    groups: Mapping[str, xr.Dataset], chunks: object, identity: str
) -> dict[str, xr.Dataset]:
    """Return these groups with Dask arrays, in the `chunks` that `Trace.to_datatree` was given.

    `identity` tells these values from any others, so that Dask can name them without reading any.
    """
    require_package("dask", "chunks needs Dask", extra="dask")
    dims = {str(dim) for dataset in groups.values() for dim in dataset.dims}
    if isinstance(chunks, Mapping) and (unknown := chunks.keys() - dims):
        dim = unknown.pop()
        raise InputError(f"chunks has {dim!r}, which is not a dimension. {suggestion(dim, dims)}")
    return {
        group: dataset.assign(
            {
                name: _chunked(dataset.variables[name], chunks, (identity, group, name))
                for name in dataset
            }
        )
        for group, dataset in groups.items()
    }


def _chunked(variable: "xr.Variable[Any, Any]", chunks: object, identity: object) -> object:
    """Return one variable as a Dask array. Dimensions that `chunks` omits follow the shards."""
    from dask.array.core import normalize_chunks
    from dask.base import tokenize

    stored = variable.encoding["preferred_chunks"]
    asked = {**stored, **chunks} if isinstance(chunks, Mapping) else dict.fromkeys(stored, chunks)
    try:
        sizes = normalize_chunks(
            tuple(asked[dim] for dim in variable.dims),
            variable.shape,
            dtype=variable.dtype,
            previous_chunks=normalize_chunks(tuple(stored.values()), variable.shape),
        )
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"chunks must be {{}}, 'auto', or sizes such as {{'draw': 100}} ({describe(error)})."
        ) from error
    name = f"tracekit-{tokenize(identity, variable.encoding.get('source'), sizes)}"
    return variable.chunk(dict(zip(variable.dims, sizes, strict=True)), name=name, lock=False)
