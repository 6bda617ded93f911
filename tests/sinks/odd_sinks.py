"""Sinks that try the suite itself: it cannot follow them, or they take a less common way."""

import dataclasses
import fcntl
import hashlib
import mmap
import os
from pathlib import Path

from blind_sinks import LOCKS, SOUND, Sound, opened
from faulty_sinks import Wrapper, copied

import tracekit


def sink(kind):
    return dataclasses.replace(
        getattr(kind, "info", SOUND), name=kind.__name__, open=kind, schemes=("*",)
    )


@sink
class WritesThroughAMap(Sound):
    def write_all(self, descriptor, data):
        data, start = bytes(data), os.fstat(descriptor).st_size
        os.ftruncate(descriptor, start + len(data))
        with open(f"/proc/self/fd/{descriptor}", "r+b") as file, mmap.mmap(file.fileno(), 0) as map:
            map[start:] = data


@sink
class KeepsItsTraceElsewhere(Sound):
    """As a sink for a database server does."""

    def __init__(self, target, writable):
        name = hashlib.sha256(target.location.encode()).hexdigest()
        super().__init__(tracekit.Target(str(Path(os.environ["SERVER_FOLDER"], name))), writable)


@sink
class WritesVectorsThrough(Sound):
    """It is sound with no fsync of a file, as it opens each with O_DSYNC."""

    def replace_file(self, path, parts):
        partial = path.with_name(f"{os.urandom(16).hex()}.partial")
        rest = b"".join(map(bytes, parts))
        with opened(partial, os.O_WRONLY | os.O_CREAT | os.O_DSYNC) as descriptor:
            while rest:
                rest = rest[os.writev(descriptor, [rest[:-1], rest[-1:]]) :]
        os.replace(partial, path)


@sink
class UploadsDrawsLast(Wrapper):
    waiting = ()

    def append(self, block):
        self.waiting += (copied(piece for piece in block if piece.array.role == "draws"),)
        self.sink.append([piece for piece in block if piece.array.role != "draws"])

    def commit(self, manifest, method="commit"):
        getattr(self.sink, method)(manifest)
        for block in self.waiting:
            self.sink.append(block)
        self.waiting = ()

    def finalize(self, manifest):
        self.commit(manifest, "finalize")


@sink
class CannotConnect(Sound):
    def __init__(self, target, writable):
        raise OSError(f"cannot connect to {target.location} with {target.storage_options}")


@sink
class ReaderWaitsForTheLock(Sound):
    def manifest(self):
        if self not in LOCKS and self.root.exists():
            with opened(self.root, os.O_RDONLY) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        return super().manifest()
