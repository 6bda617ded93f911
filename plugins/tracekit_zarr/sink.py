"""Shards through zarr-python, in a local folder or at any fsspec URL."""

from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.storage import StorePath

from tracekit import ArraySpec, Block, Region, Target
from tracekit_zarr.folder import Folder
from tracekit_zarr.layout_sink import LayoutSink
from tracekit_zarr.remote import RemoteFiles
from tracekit_zarr.store import ShardStore


class ZarrSink(LayoutSink):
    def __init__(self, target: Target, writable: bool) -> None:
        super().__init__(target)
        self.files = RemoteFiles(target) if target.scheme else Folder(target, writable)

    def append(self, block: Block) -> None:
        for array, region, values in block:
            self._array(array, reading=False)[region or ...] = values

    def read(self, array: ArraySpec, region: Region) -> NDArray[Any]:
        return np.asarray(self._array(array, reading=True)[region or ...], array.numpy_dtype)

    def _array(self, array: ArraySpec, *, reading: bool) -> Any:
        path = StorePath(ShardStore(self.files, strict=reading), array.path)
        # With every chunk written, one that is missing can only be damage.
        config: Any = {"write_empty_chunks": True, "order": "C"}
        return zarr.Array(zarr.AsyncArray(self.document(array), path, config))
