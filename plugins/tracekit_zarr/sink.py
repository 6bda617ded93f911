"""The Zarr layout in a local folder or at any fsspec URL."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit import ArraySpec, Piece, Region, Target
from tracekit_zarr import shards
from tracekit_zarr.files import Files
from tracekit_zarr.folder import Folder
from tracekit_zarr.layout_sink import LayoutSink
from tracekit_zarr.remote import RemoteFiles


class ZarrSink(LayoutSink):
    @staticmethod
    def open_files(target: Target, writable: bool) -> Files:
        return RemoteFiles(target) if target.scheme else Folder(target, writable)

    def write(self, piece: Piece) -> None:
        if self._is_plain(piece.array):
            shards.write(self.files, piece)
        else:
            self._array(piece.array, reading=False)[piece.region or ...] = piece.values

    def read(self, array: ArraySpec, region: Region) -> NDArray[Any]:
        try:
            return self._read(array, region)
        except (OSError, ValueError):
            # A writer may have replaced the shard between the reads of its index and its chunks.
            return self._read(array, region)

    def _read(self, array: ArraySpec, region: Region) -> NDArray[Any]:
        if self._is_plain(array):
            return shards.read(self.files, array, region)
        return np.asarray(self._array(array, reading=True)[region or ...], array.numpy_dtype)

    def _is_plain(self, array: ArraySpec) -> bool:
        return bool(array.shape) and array.dtype != "str" and self.compression is None

    def _array(self, array: ArraySpec, *, reading: bool) -> Any:
        from tracekit_zarr.store import open_array  # zarr-python is slow to import

        return open_array(self.files, array.path, self.document(array), strict=reading)
