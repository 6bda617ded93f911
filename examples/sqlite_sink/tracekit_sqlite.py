"""A tracekit sink that keeps a trace in one SQLite file: a row for each chunk."""

import json
import sqlite3
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tracekit
from tracekit import ArraySpec, Block, Layout, Manifest, Region, Target, split_region

APPLICATION_ID = 0x54524143  # marks a database as a trace, so that no other is ever replaced

SCHEMA = f"""
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
CREATE TABLE IF NOT EXISTS manifest (id INTEGER PRIMARY KEY, text TEXT);
CREATE TABLE IF NOT EXISTS chunks (path TEXT, tile TEXT, crc INT, data BLOB, UNIQUE (path, tile));
COMMIT;
"""


class SQLiteSink:
    """Appends gather in a transaction. A commit adds the manifest to it, and commits it."""

    def __init__(self, target: Target, writable: bool) -> None:
        self._target, self._path = target, Path(target.location)
        self._db: sqlite3.Connection | None = None
        self._lock: sqlite3.Connection | None = None
        if writable:
            # SQLite's own lock ends at each commit, so hold one on a second, empty database.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = sqlite3.connect(f"{self._path}.lock", timeout=0, check_same_thread=False)
            try:
                self._lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            except sqlite3.OperationalError:
                self.close()
                raise tracekit.TargetError(f"Another writer has {target} open.") from None

    def manifest(self) -> Manifest | None:
        if not self._path.exists():
            return None
        try:
            (application,) = self.db.execute("PRAGMA application_id").fetchone()
            if application == APPLICATION_ID:
                row = self.db.execute("SELECT text FROM manifest").fetchone()
                return Manifest.from_json(row[0]) if row else None
            if not self.db.execute("SELECT 1 FROM sqlite_master").fetchone():
                return None
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname not in ("SQLITE_NOTADB", "SQLITE_CANTOPEN"):
                raise
        raise tracekit.TargetError(f"{self._target} is not a tracekit trace. Check the path.")

    def declare(self, layout: Layout) -> None:
        # Rows appear as they are written, so all there is to do is to drop what is left over.
        if not self.db.in_transaction:
            self._prepare()
        arrays = {array.path: array for array in layout.arrays}
        for path, tile in self.db.execute("SELECT path, tile FROM chunks").fetchall():
            array = arrays.get(path)
            if not array or np.any(np.multiply(json.loads(tile), array.chunks) >= array.shape):
                self.db.execute("DELETE FROM chunks WHERE path = ? AND tile = ?", (path, tile))

    def append(self, block: Block) -> None:
        for array, region, values in block:
            for tile, _, in_tile, in_region in split_region(region, array.chunks):
                chunk = self._load(array, tile)
                chunk = np.zeros(array.chunks, array.numpy_dtype) if chunk is None else chunk.copy()
                chunk[in_tile] = values[in_region]
                data = json.dumps(list(chunk)).encode() if array.dtype == "str" else chunk.tobytes()
                row = (array.path, json.dumps(tile), zlib.crc32(data), data)
                self.db.execute("REPLACE INTO chunks VALUES (?, ?, ?, ?)", row)

    def commit(self, manifest: Manifest) -> None:
        self.db.execute("REPLACE INTO manifest VALUES (1, ?)", (manifest.to_json(),))
        self.db.commit()

    def finalize(self, manifest: Manifest) -> None:
        self.commit(manifest)  # only tracekit reads this format, so there is nothing to tidy

    def read(self, array: ArraySpec, region: Region) -> NDArray[Any]:
        out = np.empty([axis.stop - axis.start for axis in region], array.numpy_dtype)
        for tile, _, in_tile, in_region in split_region(region, array.chunks):
            if (chunk := self._load(array, tile)) is None:
                raise OSError(f"the chunk {tile} is missing")
            out[in_region] = chunk[in_tile]
        return out

    def clear(self) -> None:
        self._prepare()
        self.db.executescript("BEGIN; DELETE FROM manifest; DELETE FROM chunks; COMMIT")

    def close(self) -> None:
        for connection in (self._db, self._lock):
            if connection is not None:
                connection.close()
        self._db = self._lock = None

    @property
    def db(self) -> sqlite3.Connection:
        # Calls never overlap, but they come from more than one thread.
        self._db = self._db or sqlite3.connect(self._path, timeout=30, check_same_thread=False)
        return self._db

    def _prepare(self) -> None:
        # With a write-ahead log, readers and the writer do not block each other.
        self.db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;" + SCHEMA)

    def _load(self, array: ArraySpec, tile: tuple[int, ...]) -> NDArray[Any] | None:
        query = "SELECT crc, data FROM chunks WHERE path = ? AND tile = ?"
        if (row := self.db.execute(query, (array.path, json.dumps(tile))).fetchone()) is None:
            return None
        if zlib.crc32(row[1]) != row[0]:
            raise OSError(f"the chunk {tile} fails its checksum")
        if array.dtype == "str":
            return np.array(json.loads(row[1]), object)
        return np.frombuffer(row[1], array.numpy_dtype).reshape(array.chunks)


@tracekit.hookimpl
def tracekit_sinks() -> list[tracekit.SinkInfo]:
    return [
        tracekit.SinkInfo(
            name="sqlite",
            open=SQLiteSink,
            protocol_version=1,
            description="One SQLite file",
            suffixes=(".sqlite",),
        )
    ]
