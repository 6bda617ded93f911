"""A sound sink that keeps a trace in one append-only file.

After `MAGIC`, the file is a series of records. Each is a header, a note in JSON and, if it stores a
piece, a frame for each chunk that the piece touches. All three have checksums. Only the records
before the last commit record count, and the next writer cuts off the rest.

A commit record is written only once all that comes before it is durable. So a bad record is a torn
tail if no commit record follows it, and damage if one does.
"""

import json
import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tracekit
from tracekit import sinkkit

MAGIC = b"tracekit log 1\n"
KEEP, PIECE, COMMIT = b"\xffKEEP...", b"\xffPIECE..", b"\xffCOMMIT."  # the kinds of record
# The kind, the record's own offset, and the sizes of its note and of all its frames.
HEADER = struct.Struct("<8sQQQ")
CRC_BYTES = 4
HEADER_BYTES = HEADER.size + CRC_BYTES
SEARCH_BYTES = 2**16


class Record(NamedTuple):
    kind: bytes
    note: object
    frames_start: int
    end: int


class Log:
    """An open file, and an index of its records up to the offset `end`."""

    def __init__(self, target, writable):
        self.file = open(target.location, "r+b" if writable else "rb", buffering=0)  # noqa: SIM115
        self.descriptor = self.file.fileno()
        self.end, self.manifest, self.pieces = len(MAGIC), None, {}

    def size(self):
        return os.fstat(self.descriptor).st_size

    def checked(self, offset, size):
        """Return the `size` bytes at `offset` without their checksum, or None if that is wrong."""
        data = os.pread(self.descriptor, size, offset)
        body = memoryview(data)[:-CRC_BYTES]
        return body if len(data) == size and data[-CRC_BYTES:] == checksum(body) else None

    def record_at(self, offset, limit):
        """Return the record at `offset`, or None unless it is sound and ends by `limit`."""
        if (header := self.checked(offset, HEADER_BYTES)) is None:
            return None
        kind, own_offset, note_size, frames_size = HEADER.unpack(header)
        frames_start = offset + HEADER_BYTES + note_size
        if own_offset != offset or frames_start + frames_size > limit:
            return None
        note = self.checked(offset + HEADER_BYTES, note_size)
        return note and Record(
            kind, json.loads(bytes(note)), frames_start, frames_start + frames_size
        )

    def catch_up(self):
        """Index the records up to the last commit."""
        offset, limit, pending = self.end, self.size(), []
        if limit < self.end:
            raise OSError("the log has been cut short")
        while record := self.record_at(offset, limit):
            pending.append(record)
            offset = record.end
            if record.kind == COMMIT:
                for each in pending:
                    self.index(each)
                pending.clear()
        for start in range(offset, limit, SEARCH_BYTES):
            data, at = os.pread(self.descriptor, SEARCH_BYTES + len(COMMIT) - 1, start), -1
            while (at := data.find(COMMIT, at + 1)) >= 0:
                if self.record_at(start + at, limit):
                    raise OSError(f"the record at byte {offset} is damaged")

    def index(self, record):
        if record.kind == KEEP:
            self.pieces = {path: self.pieces.get(path, []) for path in record.note}
        elif record.kind == PIECE:
            path, bounds, sizes = record.note
            self.pieces.setdefault(path, []).append((bounds, record.frames_start, sizes))
        else:
            self.manifest = record.note
        self.end = record.end

    def write(self, kind, note, frames=()):
        """Add a record at the end."""
        if self.size() != self.end:  # a torn tail, or a record whose write failed
            os.ftruncate(self.descriptor, self.end)
            self.sync()  # otherwise a power cut could mix the old tail with the new one
        text = with_checksum(json.dumps(note).encode())
        frames_size = sum(map(len, frames))
        head = with_checksum(HEADER.pack(kind, self.end, len(text), frames_size)) + text
        offset = self.end
        for data in map(memoryview, (head, *frames)):
            while data:
                written = os.pwrite(self.descriptor, data, offset)
                data, offset = data[written:], offset + written
        self.index(Record(kind, note, offset - frames_size, offset))

    def sync(self):
        sinkkit.fsync(self.descriptor)


class LogSink:
    def __init__(self, target, writable):
        self.target, self.writable, self.path = target, writable, Path(target.location)
        self.lock = sinkkit.WriterLock(f"{self.path}.tracekit.lock", target) if writable else None
        self.log = None
        self.declared = None  # the paths of the arrays, once this sink has declared any
        self.commit_failed = False

    def manifest(self):
        self.refresh()
        text = self.log and self.log.manifest
        return text and tracekit.Manifest.from_json(text)

    def declare(self, layout):
        if self.declared is None:
            stored = self.manifest()
            self.declared = {array.path for array in stored.layout.arrays} if stored else set()
        paths = {array.path for array in layout.arrays}
        self.log_to_write().write(KEEP, sorted(paths & self.declared))
        self.declared = paths

    def append(self, block):
        for array, region, values in block:
            parts = tracekit.split_region(region, array.chunks)
            frames = [with_checksum(encode(values[part.in_region or ...])) for part in parts]
            note = array.path, [(axis.start, axis.stop) for axis in region], list(map(len, frames))
            self.log_to_write().write(PIECE, note, frames)

    def commit(self, manifest):
        log = self.log_to_write()
        self.commit_failed = True  # after a failed fsync, the next may succeed with the data lost
        log.sync()
        log.write(COMMIT, manifest.to_json())
        log.sync()
        self.commit_failed = False

    def finalize(self, manifest):
        self.commit(manifest)  # only tracekit reads this format, so there is nothing to trim

    def read(self, array, region):
        if self.log is None:
            self.refresh()
        out = np.empty([axis.stop - axis.start for axis in region], array.numpy_dtype)
        missing = np.ones(out.shape, bool)
        for bounds, offset, sizes in self.log.pieces.get(array.path, ()) if self.log else ():
            piece = tuple(slice(*pair) for pair in bounds)
            if overlap(piece, region) is None:
                continue
            for part, size in zip(tracekit.split_region(piece, array.chunks), sizes, strict=True):
                if (shared := overlap(part.in_array, region)) is not None:
                    if (data := self.log.checked(offset, size)) is None:
                        raise OSError(f"the values at byte {offset} are damaged")
                    values = decode(array, data).reshape([a.stop - a.start for a in part.in_array])
                    out[within(shared, region)] = values[within(shared, part.in_array)]
                    missing[within(shared, region)] = False
                offset += size
        if missing.any():
            raise OSError(f"some values of {array.path} were never stored")
        return out

    def clear(self):
        self.close_log()
        if self.exists():
            self.path.unlink()
            sinkkit.fsync_path(self.path.parent)
        self.declared = set()

    def close(self):
        self.close_log()
        if self.lock:
            self.lock.release()

    def close_log(self):
        if self.log:
            self.log.file.close()
        self.log = None

    def exists(self):
        """Return whether there is a log at the target, and raise if something else is there."""
        try:
            with self.path.open("rb") as file:
                if file.read(len(MAGIC)) == MAGIC:
                    return True
        except FileNotFoundError:
            return False
        except IsADirectoryError:
            pass
        raise tracekit.TargetError(f"{self.target} is not a trace. Choose another target.")

    def refresh(self):
        """Index the new commits of whichever log is at the target now."""
        if self.log and not sinkkit.is_same_file(self.path, self.log.descriptor):
            self.close_log()
        if self.log is None and self.exists():
            self.log = Log(self.target, self.writable)
        if self.log:
            self.log.catch_up()

    def log_to_write(self):
        """Return the log. A new one gets its name only once its `MAGIC` is durable."""
        if self.commit_failed:
            raise OSError("an earlier commit failed, so what was appended before it may be lost")
        if self.log is None:
            if not self.exists():
                new = Path(f"{self.path}.tracekit.new")
                new.write_bytes(MAGIC)
                sinkkit.fsync_path(new)
                new.rename(self.path)
            sinkkit.fsync_path(self.path.parent)
            self.refresh()
        return self.log


def checksum(data):
    return zlib.crc32(data).to_bytes(CRC_BYTES, "little")


def with_checksum(data):
    return data + checksum(data)


def encode(values):
    return json.dumps(values.tolist()).encode() if values.dtype == object else values.tobytes()


def decode(array, data):
    if array.dtype == "str":
        return np.array(json.loads(bytes(data)), object)
    return np.frombuffer(data, array.numpy_dtype)


def overlap(first, second):
    """Return the region that two regions share, or None."""
    pairs = zip(first, second, strict=True)
    shared = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return shared if all(axis.start < axis.stop for axis in shared) else None


def within(inner, outer):
    """Return where one region lies in the values of another."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


INFO = tracekit.SinkInfo(
    name="log",
    open=LogSink,
    protocol_version=1,
    description="One append-only file",
    suffixes=(".log",),
    detects_damage=True,
)
