"""A sink that does the least that protocol 1 allows, to show what the core guarantees by itself.

It has no checksums and no optional flags. It reads a missing or short chunk as zeros, and shows
nothing that was appended until the next commit.
"""

import json
import shutil
from pathlib import Path

import numpy as np

import tracekit
from tracekit import sinkkit, split_region


class BareSink:
    def __init__(self, target, writable):
        self.root, self.appended = Path(target.location), []
        self.lock = sinkkit.WriterLock(f"{self.root}.lock", target) if writable else None

    def manifest(self):
        path = self.root / "manifest.json"
        return tracekit.Manifest.from_json(path.read_bytes()) if path.exists() else None

    def declare(self, layout):
        self.root.mkdir(exist_ok=True)

    def append(self, block):
        self.appended += [(array, region, values.copy()) for array, region, values in block]

    def commit(self, manifest):
        for array, region, values in self.appended:
            for tile, _, in_tile, in_region in split_region(region, array.chunks):
                chunk = self.load(array, tile)
                chunk[in_tile] = values[in_region]
                is_text = array.dtype == "str"
                data = json.dumps(list(chunk)).encode() if is_text else chunk.tobytes()
                self.store(self.path(array, tile), data)
        self.appended = []
        self.store(self.root / "manifest.json", manifest.to_json().encode())

    finalize = commit

    def read(self, array, region):
        out = np.empty([axis.stop - axis.start for axis in region], array.numpy_dtype)
        for tile, _, in_tile, in_region in split_region(region, array.chunks):
            out[in_region] = self.load(array, tile)[in_tile]
        return out

    def clear(self):
        (self.root / "manifest.json").unlink(missing_ok=True)
        shutil.rmtree(self.root, ignore_errors=True)

    def close(self):
        if self.lock:
            self.lock.release()

    def path(self, array, tile):
        return self.root / array.path / ".".join(map(str, ("c", *tile)))

    def load(self, array, tile):
        path, chunk = self.path(array, tile), np.zeros(array.chunks, array.numpy_dtype)
        data = path.read_bytes() if path.exists() else b""
        if array.dtype == "str":
            return np.array(json.loads(data), object) if data else np.full(array.chunks, "", object)
        data = data[: chunk.nbytes].ljust(chunk.nbytes, b"\0")
        return np.frombuffer(data, chunk.dtype).reshape(chunk.shape).copy()

    def store(self, path, data):
        path.parent.mkdir(parents=True, exist_ok=True)
        (partial := self.root / "partial").write_bytes(data)
        partial.replace(path)


BARE = tracekit.SinkInfo(name="bare", open=BareSink, protocol_version=1)
EVERY_SINK = {
    "zarr": ("zarr", ".zarr"),
    "tensorstore": ("tensorstore", ".zarr"),
    "hdf5": ("hdf5", ".nc"),
    "bare": (BARE, ".bare"),
}
"""For each name, what to pass as `sink`, and the ending of a target."""
