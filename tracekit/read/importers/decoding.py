"""Reading a foreign array's values as xarray would decode them."""

import numpy as np
import xarray as xr

from tracekit.budget import KIB, MIB
from tracekit.format.arrays import Region, region_shape, split_region, whole
from tracekit.format.chunks import grown, tile_of
from tracekit.format.schema import SAMPLE_DIMS
from tracekit.read.importers.interface import Array

UNIT_BYTES = 2 * MIB
"""Smaller chunks are read several at a time, up to this size."""

_CHUNK_BYTES = 512 * KIB  # for an array that is not stored in chunks
_ENCODINGS = {"dtype", "scale_factor", "add_offset", "_Encoding", "_FillValue", "missing_value"}


class DecodedArray:
    """An array with its values decoded, and with chain and draw first if it has both."""

    def __init__(self, array: Array, first_draw: int = 0) -> None:
        self._array, self._first_draw = array, first_draw
        self.has_draws = set(SAMPLE_DIMS) <= set(array.dims)
        leading = [array.dims.index(dim) for dim in SAMPLE_DIMS] if self.has_draws else []
        self._axes = [*leading, *(axis for axis in range(len(array.dims)) if axis not in leading)]
        self.dims = tuple(array.dims[axis] for axis in self._axes)
        self.shape = tuple(array.shape[axis] for axis in self._axes)
        self._is_encoded = " since " in str(array.attrs.get("units")) or any(
            str(array.attrs[key]) not in ("nan", "[nan]") for key in _ENCODINGS & array.attrs.keys()
        )
        self.attrs = {key: value for key, value in array.attrs.items() if key not in _ENCODINGS}
        self.dtype = array.dtype
        if self._is_encoded:
            self.dtype = _decode(array, np.zeros((1,) * len(array.shape), array.dtype)).dtype
        itemsize = max(self.dtype.itemsize, 1)
        self.chunks = tile_of(self.shape, _CHUNK_BYTES // itemsize)
        if array.chunks:
            self.chunks = tuple(max(min(array.chunks[i], array.shape[i]), 1) for i in self._axes)
        self.unit = grown(self.shape, self.chunks, UNIT_BYTES // itemsize, drawn=self.has_draws)
        """The shape that is read at a time. It takes the place of a shard."""

    def read(self, region: Region) -> np.ndarray:
        """Read a region a unit at a time, so that only one large chunk is ever being decoded."""
        if self._first_draw:
            draws = slice(region[1].start + self._first_draw, region[1].stop + self._first_draw)
            region = (region[0], draws, *region[2:])
        out = np.empty(region_shape(region), self._array.dtype)
        stored_order = np.argsort(self._axes).tolist()
        for part in split_region(region, self.unit):
            into = out[part.in_region or ...].transpose(stored_order)
            self._array.read_into(tuple(part.in_array[axis] for axis in stored_order), into)
        values = _decode(self._array, out) if self._is_encoded else out
        return values.astype(self.dtype.name, copy=False)


def read_all(array: Array) -> np.ndarray:
    """Read and decode the whole of a small array, such as a coordinate."""
    values = np.empty(array.shape, array.dtype)
    array.read_into(whole(array.shape), values)
    return _decode(array, values)


def _decode(array: Array, values: np.ndarray) -> np.ndarray:
    """Apply the CF conventions in the array's attributes, such as fill values and dates."""
    attrs = {key: value for key, value in array.attrs.items() if key != "coordinates"}
    dataset = xr.Dataset({"values": ([f"axis {i}" for i in range(values.ndim)], values, attrs)})
    return xr.decode_cf(dataset)["values"].values
