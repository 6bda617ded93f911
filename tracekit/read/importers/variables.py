"""One variable of another library's trace: which part of which array, and how to decode it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from tracekit.budget import KIB, MIB
from tracekit.format.arrays import Region, split_region, whole
from tracekit.format.chunks import grown, tile_of
from tracekit.read.importers.nodes import Array
from tracekit.schema import SAMPLE_DIMS

UNIT_BYTES = 2 * MIB
"""Smaller chunks are read several at a time."""

_CHUNK_BYTES = 512 * KIB
_ENCODINGS = {"dtype", "scale_factor", "add_offset", "_Encoding", "_FillValue", "missing_value"}


@dataclass(frozen=True)
class Place:
    """Where a variable lies. Its draws begin at `first`."""

    group: str
    name: str
    first: int = 0


class View:
    """An array as xarray would decode it, with any chain and draw as its first axes."""

    def __init__(self, array: Array, first: int = 0) -> None:
        self._array, self._first = array, first
        self.is_drawn = set(SAMPLE_DIMS) <= set(array.dims)
        lead = [array.dims.index(dim) for dim in SAMPLE_DIMS] if self.is_drawn else []
        self._axes = [*lead, *(axis for axis in range(len(array.dims)) if axis not in lead)]
        self.dims, self.shape = self._ours(array.dims), self._ours(array.shape)
        self._encoded = " since " in str(array.attrs.get("units")) or any(
            str(array.attrs[key]) not in ("nan", "[nan]") for key in _ENCODINGS & array.attrs.keys()
        )
        self.attrs = {key: value for key, value in array.attrs.items() if key not in _ENCODINGS}
        self.dtype = np.dtype(array.dtype)
        if self._encoded:
            self.dtype = decoded(array, np.zeros((1,) * len(array.shape), array.dtype)).dtype
        itemsize = max(self.dtype.itemsize, 1)
        self.chunks = tile_of(self.shape, _CHUNK_BYTES // itemsize)
        if array.chunks:
            sizes = zip(self._ours(array.chunks), self.shape, strict=True)
            self.chunks = tuple(max(min(chunk, size), 1) for chunk, size in sizes)
        self.unit = grown(self.shape, self.chunks, UNIT_BYTES // itemsize, drawn=self.is_drawn)

    def read(self, region: Region) -> NDArray[Any]:
        if self._first:
            draws = slice(region[1].start + self._first, region[1].stop + self._first)
            region = (region[0], draws, *region[2:])
        out = np.empty([axis.stop - axis.start for axis in region], self._array.dtype)
        theirs = np.argsort(self._axes)
        for part in split_region(region, self.unit):  # so that one large chunk is decoded at a time
            into = out[part.in_region or ...].transpose(theirs)
            self._array.read_into(tuple(part.in_array[axis] for axis in theirs), into)
        return (decoded(self._array, out) if self._encoded else out).astype(
            self.dtype.name, copy=False
        )

    def _ours(self, theirs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(theirs[axis] for axis in self._axes)


def read_all(array: Array) -> NDArray[Any]:
    values = np.empty(array.shape, array.dtype)
    array.read_into(whole(array.shape), values)
    return decoded(array, values)


def decoded(array: Array, values: NDArray[Any]) -> NDArray[Any]:
    """By the CF conventions."""
    attrs = {key: value for key, value in array.attrs.items() if key != "coordinates"}
    dataset = xr.Dataset({"values": ([f"axis {i}" for i in range(values.ndim)], values, attrs)})
    return xr.decode_cf(dataset)["values"].values
