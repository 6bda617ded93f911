"""The Zarr sink, with one deliberate fault in each variant."""

import contextlib
import dataclasses
import queue
import threading
import time

import numpy as np

import tracekit
from support import holds_draws

ZARR = tracekit.sinks()["zarr"].info


class Wrapper:
    """The Zarr sink with no fault, for the others to subclass."""

    def __init__(self, target, writable):
        self.sink = ZARR.open(target, writable)

    def __getattr__(self, name):
        return getattr(self.sink, name)


def faulty(kind):
    return dataclasses.replace(ZARR, name=kind.__name__, open=kind)


def everything(manifest):
    for array in manifest.layout.arrays:
        yield array, tuple(slice(0, size) for size in manifest.shape_of(array))


@faulty
class UnboundedQueue(Wrapper):
    """Copies each block, so it keeps no reference, and writes the copies in its own time."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.queue = queue.Queue()
        threading.Thread(target=self.drain, daemon=True).start()

    def drain(self):
        while True:
            self.sink.append(self.queue.get())
            time.sleep(0.003)
            self.queue.task_done()

    def append(self, block):
        self.queue.put(tuple(piece._replace(values=piece.values.copy()) for piece in block))

    def commit(self, manifest):
        self.queue.join()
        self.sink.commit(manifest)

    def finalize(self, manifest):
        self.queue.join()
        self.sink.finalize(manifest)


@faulty
class CachesSomeOfEachBlock(Wrapper):
    cache = []  # noqa: RUF012

    def append(self, block):
        self.sink.append(block)
        self.cache.extend(piece.values.ravel()[::10].copy() for piece in block)


@faulty
class FinalizeLoadsEverything(Wrapper):
    def finalize(self, manifest):
        self.sink.finalize(manifest)
        return [self.sink.read(array, region) for array, region in everything(manifest)] and None


@faulty
class ReadLoadsTheArray(Wrapper):
    def read(self, array, region):
        if getattr(self, "loaded", (None,))[0] != array:
            self.loaded = array, self.sink.read(array, dict(everything(self.manifest()))[array])
        return self.loaded[1][region]


@faulty
class DropsTheLastBlock(Wrapper):
    """Writes one block behind, and forgets that one at the end."""

    pending = ()

    def append(self, block):
        self.sink.append(self.pending)
        self.pending = tuple(piece._replace(values=piece.values.copy()) for piece in block)

    def commit(self, manifest):
        self.append(())
        self.sink.commit(manifest)


@faulty
class CommitsBeforeItsData(Wrapper):
    pending = ()

    def append(self, block):
        if holds_draws(block):
            self.pending += (tuple(p._replace(values=p.values.copy()) for p in block),)
        else:
            self.sink.append(block)

    def commit(self, manifest):
        self.sink.commit(manifest)
        while self.pending:
            block, *rest = self.pending
            self.sink.append(block)
            self.pending = tuple(rest)


@faulty
class KeepsAReference(Wrapper):
    def append(self, block):
        self.sink.append(block)
        self.last = block


@faulty
class NarrowsDtypes(Wrapper):
    def append(self, block):
        with np.errstate(over="ignore"):
            narrow = [p.values.astype("f4") if p.values.dtype == "f8" else p.values for p in block]
        self.sink.append(tuple(p._replace(values=v) for p, v in zip(block, narrow, strict=True)))


@faulty
class AssumesOneChainInAPiece(Wrapper):
    def append(self, block):
        first_chain_only = (
            p._replace(values=np.broadcast_to(p.values[:1], p.values.shape)) for p in block
        )
        self.sink.append(tuple(first_chain_only) if holds_draws(block) else block)


@faulty
class DeclareWipes(Wrapper):
    def declare(self, layout):
        self.sink.declare(tracekit.Layout(()))
        self.sink.declare(layout)


@faulty
class SwallowsErrors(Wrapper):
    def append(self, block):
        with contextlib.suppress(OSError):
            self.sink.append(block)


@faulty
class TakesNoLock(Wrapper):
    def __init__(self, target, writable):
        super().__init__(target, False)


@faulty
class ClearsWhatItRefuses(Wrapper):
    def __init__(self, target, writable):
        try:
            super().__init__(target, writable)
        except tracekit.TargetError:
            ZARR.open(target, False).clear()
            raise


@faulty
class DropsWhatGuestsAppend(Wrapper):
    def join(self, ticket):
        self.sink.join(ticket)
        self.append = lambda block: None


@faulty
class ForgetsToRevoke(Wrapper):
    def revoke(self, ticket):
        pass


@faulty
class ChecksTheTicketAndThenWrites(Wrapper):
    def join(self, ticket):
        def append(block):
            self.sink.join(ticket)
            time.sleep(0.05)
            ZARR.open(self.sink.target, False).append(block)

        self.sink.join(ticket)
        self.append = append


@faulty
class FillsInWhatIsMissing(Wrapper):
    """As zarr-python does, so the next append gives those fill values a checksum."""

    def read(self, array, region):
        try:
            return self.sink.read(array, region)
        except OSError as error:
            if "missing" not in str(error):
                raise
            return np.zeros([axis.stop - axis.start for axis in region], array.numpy_dtype)


@faulty
class AppendsToWhateverIsAtThePath(Wrapper):
    def append(self, block):
        ZARR.open(self.sink.target, False).append(block)
