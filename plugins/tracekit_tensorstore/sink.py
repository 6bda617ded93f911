"""Shards through TensorStore, in a local folder, on S3 or on Google Cloud Storage."""

from typing import Any

import numpy as np
import tensorstore
from numpy.typing import NDArray

from tracekit import ArraySpec, Piece, Region, Target, split_region
from tracekit_tensorstore import text
from tracekit_tensorstore.kvstore import KvFiles
from tracekit_zarr.files import Files
from tracekit_zarr.folder import Folder
from tracekit_zarr.layout_sink import LayoutSink


class TensorStoreSink(LayoutSink):
    def __init__(self, target: Target, writable: bool) -> None:
        super().__init__(target, writable)
        self._kv = self.files if isinstance(self.files, KvFiles) else KvFiles(target)

    @staticmethod
    def open_files(target: Target, writable: bool) -> Files:
        # TensorStore's own file driver has no lock, and cannot tell that a ticket is gone.
        return KvFiles(target) if target.scheme else Folder(target, writable)

    def write(self, piece: Piece) -> None:
        (self._write_text if piece.array.dtype == "str" else self._write_shard)(piece)

    def read(self, array: ArraySpec, region: Region) -> NDArray[Any]:
        if array.dtype != "str":
            return np.asarray(self._open(array)[region].read().result())
        labels = []
        for overlap in split_region(region, array.chunks):
            chunk = self.files.get(f"{array.path}/c.{overlap.tile[0]}")
            labels += text.decode(chunk or b"")[overlap.in_tile[0]]
        return np.array(labels, object)

    def _write_shard(self, piece: Piece) -> None:
        """Build the shard in memory, and store it through `files`, which checks the ticket.

        TensorStore would make a partial write conditional, and repeat it for ever on a server
        that answers such requests differently from AWS.
        """
        array, region, values = piece
        (shard,) = split_region(region, array.shards)
        name = ".".join(map(str, ("c", *shard.tile)))
        scratch = tensorstore.KvStore.open("memory://").result()
        if values.shape != array.shards and (stored := self.files.get(f"{array.path}/{name}")):
            scratch[name] = stored
            del stored
        self._open(array, scratch)[region].write(values).result()
        encoded = scratch[name]
        del scratch[name]
        self.files.put(f"{array.path}/{name}", encoded)

    def _write_text(self, piece: Piece) -> None:
        for overlap in split_region(piece.region, piece.array.chunks):
            key = f"{piece.array.path}/c.{overlap.tile[0]}"
            stored = self.files.get(key)
            labels = text.decode(stored) if stored else [""] * piece.array.chunks[0]
            labels[overlap.in_tile[0]] = piece.values[overlap.in_region]
            self.files.put(key, text.encode(labels))

    def _open(self, array: ArraySpec, kvstore: Any = None) -> Any:
        spec = {
            "driver": "zarr3",
            "metadata": self.document(array),
            "store_data_equal_to_fill_value": True,
            "fill_missing_data_reads": False,
        }
        return tensorstore.open(
            spec,
            kvstore=self._kv.kv + f"{array.path}/" if kvstore is None else kvstore,
            context=self._kv.context,
            open=True,
            assume_metadata=True,
        ).result()
