"""Sinks with one deliberate fault each. `CAUGHT_BY` has the rule that must catch each of them.

Most change the small sink `blind_sinks.Sound`. Those that need a flag change the Zarr sink.
"""

import contextlib
import dataclasses
import errno
import json
import os
import threading
from pathlib import Path

import h5py
import numpy as np
from blind_sinks import LOCKS, SOUND, Sound, make_folder, opened, sync_folder

import tracekit

ZARR = tracekit.sinks()["zarr"].info
HDF5 = tracekit.sinks()["hdf5"].info
CAUGHT_BY = {}


def caught_by(rule, finding, **fields):
    """Put a `SinkInfo` in a class's place. The rule's message must match the pattern `finding`."""

    def export(kind):
        CAUGHT_BY[kind.__name__] = rule, finding
        base = getattr(kind, "info", SOUND)
        return dataclasses.replace(base, name=kind.__name__, open=kind, **fields)

    return export


class Wrapper:
    """A bundled sink with no fault, for others to subclass."""

    info = ZARR

    def __init__(self, target, writable):
        self.target, self.sink = target, self.info.open(target, writable)

    def __getattr__(self, name):
        return getattr(self.sink, name)


def everything(manifest):
    for array in manifest.layout.arrays:
        if array.role != "state":
            yield array, tuple(slice(0, size) for size in manifest.shape_of(array))


def copied(block):
    return tuple(piece._replace(values=piece.values.copy()) for piece in block)


# What goes in must come back.


@caught_by("correctness.basics", "other values")
class ReadsNegatedFloats(Sound):
    def read(self, array, region):
        values = super().read(array, region)
        return -values if array.dtype == "float64" else values


@caught_by("correctness.dtypes", "'uint64' came back with other values")
class ClipsUnsignedIntegers(Sound):
    """As a database with only signed integers might."""

    def update(self, array, tile, where, new):
        new = np.minimum(new, 2**63 - 1) if array.dtype == "uint64" else new
        super().update(array, tile, where, new)


@caught_by("correctness.nan-bits", "other values")
class RewritesNans(Sound):
    def update(self, array, tile, where, new):
        new = np.where(np.isnan(new), np.nan, new) if array.dtype.startswith("float") else new
        super().update(array, tile, where, new)


@caught_by("correctness.shapes", "ZeroDivisionError")
class DividesByEachLength(Sound):
    def declare(self, layout):
        self.shares = [1 / size for array in layout.arrays for size in array.shape]
        super().declare(layout)


@caught_by("correctness.names", "other values")
class DropsPunctuationFromNames(Sound):
    def key(self, array):
        return super().key(
            dataclasses.replace(array, name="".join(filter(str.isalnum, array.label)))
        )


@caught_by("correctness.coordinates", "labels of 'town' came back changed")
class CutsLongLabels(Sound):
    def update(self, array, tile, where, new):
        new = [label[:255] for label in new] if array.dtype == "str" else new
        super().update(array, tile, where, new)


@caught_by("correctness.attributes", "manifest is damaged")
class CutsLongManifests(Sound):
    def store_manifest(self, text):
        super().store_manifest(text[: 2**18])


@caught_by("correctness.uneven-blocks", "No such file")
class SkipsWarmup(Sound):
    def append(self, block):
        super().append([piece for piece in block if not piece.array.group.startswith("warmup")])


@caught_by("correctness.shared-shards", "checksum|other values")
class AssumesOneChainInAPiece(Sound):
    def store_piece(self, piece):
        if piece.array.role == "draws":
            piece = piece._replace(values=np.broadcast_to(piece.values[:1], piece.values.shape))
        super().store_piece(piece)


@caught_by("correctness.chain-speeds", "No such file")
class FinalizeTakesTheFirstChainForTheLongest(Sound):
    def finalize(self, manifest):
        super().finalize(manifest)
        for array in manifest.sampled_arrays():
            counts = manifest.counts[array.group]
            for tile in self.tiles_on_disk(array) if len(counts) > 2 else ():
                if tile[1] * array.chunks[1] >= counts[0]:
                    self.chunk_path(array, tile).unlink()


@caught_by("correctness.independent-reader", "lacks the attributes")
class LeavesOutTheAttributes(Wrapper):
    info = HDF5

    def finalize(self, manifest):
        self.sink.finalize(manifest)
        if "sample_stats" in manifest.counts:
            with h5py.File(self.sink._path, "r+", locking=False) as file:
                for key in manifest.layout.attrs:
                    file["sample_stats"].attrs.pop(key, None)


@caught_by("correctness.overwrite", "exists|not empty|ENOTEMPTY")
class CannotClearWarmup(Sound):
    def clear(self):
        if (old := self.manifest()) and "warmup_posterior" in old.layout.groups:
            raise OSError(errno.ENOTEMPTY, "the folder is not empty")
        super().clear()


# Calls.


@caught_by("correctness.manifest", "an open reader found a manifest that differs")
class ReaderKeepsItsFirstManifest(Sound):
    def __init__(self, target, writable):
        super().__init__(target, writable)
        self.writable, self.first = writable, None

    def manifest(self):
        self.first = super().manifest() if self.writable else self.first or super().manifest()
        return self.first


@caught_by("correctness.threads", "another thread")
class ReadsOnlyOnItsOwnThread(Sound):
    """As an SQLite connection does by default."""

    thread = None

    def read(self, array, region):
        self.thread = self.thread or threading.current_thread()
        if not self.declared and self.thread is not threading.current_thread():
            raise RuntimeError("the connection was made on another thread")
        return super().read(array, region)


@caught_by("correctness.pieces", "the caller's own")
class SwapsBytesInPlace(Sound):
    def store_piece(self, piece):
        super().store_piece(piece)
        if piece.array.dtype == "int32" and piece.values.flags.writeable:
            piece.values.byteswap(inplace=True)


@caught_by("correctness.regions", r"posterior/k\[5:9\]")
class ReadsLabelsFromTheStart(Sound):
    def read(self, array, region):
        if array.dtype == "str" and region[0].stop <= array.chunks[0]:
            region = (slice(0, region[0].stop - region[0].start),)
        return super().read(array, region)


@caught_by("correctness.read-results", "after later reads")
class ReusesItsBuffer(Sound):
    buffers = None

    def read(self, array, region):
        values, self.buffers = super().read(array, region), self.buffers or {}
        buffer = self.buffers.setdefault((array.path, values.shape), values)
        buffer[...] = values
        return buffer


@caught_by("correctness.read-back", "not committed")
class ReadsOnlyWhatIsCommitted(Sound):
    def read(self, array, region):
        counts = self.manifest().counts.get(array.group) if array.role == "draws" else None
        if counts and region[1].stop > max(counts[region[0]]):
            raise OSError("those draws are not committed")
        return super().read(array, region)


@caught_by("correctness.repeated-append", "stored before")
class RefusesCommittedRegions(Sound):
    def store_piece(self, piece):
        array, region, _ = piece
        counts = self.manifest().counts.get(array.group) if array.role == "draws" else None
        if counts and region[1].start < min(counts[region[0]]):
            raise OSError("that region was stored before")
        super().store_piece(piece)


@caught_by("correctness.repeated-append", "other values")
class KeepsItsOwnFirstAttempt(Sound):
    """It skips a region that it has appended since its last commit."""

    written = ()

    def store_piece(self, piece):
        if piece.array.role != "draws" or (piece.array.path, piece.region) not in self.written:
            super().store_piece(piece)
        self.written += ((piece.array.path, piece.region),)

    def commit(self, manifest):
        self.written = ()
        super().commit(manifest)


@caught_by("correctness.repeated-commit", "nothing to commit")
class FinalizesOnlyOnce(Sound):
    is_final = False

    def finalize(self, manifest):
        if self.is_final:
            raise OSError("there is nothing to commit")
        super().finalize(manifest)
        self.is_final = True


@caught_by("correctness.partial-commit", "No such file")
class CommitDiscardsWhatItDoesNotCount(Sound):
    def commit(self, manifest):
        last = self.manifest()
        super().commit(manifest)
        for array in manifest.sampled_arrays() if last and last.counts != manifest.counts else ():
            for tile in self.tiles_on_disk(array) if array.chunks[0] == 1 else ():
                if tile[1] * array.chunks[1] >= manifest.counts[array.group][tile[0]]:
                    self.chunk_path(array, tile).unlink()


@caught_by("correctness.rewind", "differs from the last in counts")
class TakesFewerDrawsForAStaleCommit(Sound):
    def commit(self, manifest):
        last = self.manifest()
        if not last or sum(manifest.counts["posterior"]) >= sum(last.counts["posterior"]):
            super().commit(manifest)


@caught_by("correctness.rewind", "No such file")
class RewindingRemovesTheChunkThatItEndsIn(Sound):
    """Only if the chain loses a whole chunk too."""

    def commit(self, manifest):
        last = self.manifest()
        super().commit(manifest)
        for array in manifest.sampled_arrays() if last and manifest.rewinds != last.rewinds else ():
            old, new = (m.counts[array.group][0] // array.chunks[1] for m in (last, manifest))
            if new < old:
                self.chunk_path(array, (0, new, 0)[: len(array.shape)]).unlink()


@caught_by("correctness.state", "tracekit_state/slots")
class IgnoresState(Sound):
    def append(self, block):
        super().append([piece for piece in block if piece.array.role != "state"])


@caught_by("correctness.state", "tracekit_state/slots")
class LengtheningTheStateLosesIt(Sound):
    """Only once both slots have been written twice over, as in a run of some length."""

    saves = 0

    def append(self, block):
        self.saves += any(piece.array.role == "state" for piece in block)
        super().append(block)

    def declare(self, layout):
        if self.saves == 3 and len(layout.arrays) == len(self.declared):
            self.prune([array for array in layout.arrays if array.role != "state"])
        super().declare(layout)


@caught_by("correctness.reopen", "differs from the last in counts")
class CloseCommits(Sound):
    ends = None

    def store_piece(self, piece):
        super().store_piece(piece)
        if piece.array.path == "posterior/n":
            self.ends = piece.region[0].start, piece.region[1].stop

    def close(self):
        with contextlib.suppress(Exception):
            (chain, end), last = self.ends, self.manifest()
            counts = list(last.counts["posterior"])
            counts[chain] = max(counts[chain], end)
            self.commit(dataclasses.replace(last, counts={**last.counts, "posterior": counts}))
        super().close()


@caught_by("correctness.extend", "missing")
class ExtendingKeepsOnlyCommittedChunks(Sound):
    def declare(self, layout):
        last, before = self.manifest(), {array.path: array for array in self.declared}
        for array in (a for a in layout.arrays if a.role == "draws" and a.path in before):
            if array.shape[1] > 2 * before[array.path].shape[1]:
                for tile in self.tiles_on_disk(array):
                    if tile[1] * array.chunks[1] >= max(last.counts.get(array.group, [0])):
                        self.chunk_path(array, tile).unlink()
        super().declare(layout)


@caught_by("correctness.trim", "shorter")
class CannotShorten(Sound):
    def declare(self, layout):
        before = {array.path: array.shape for array in self.declared}
        if any(array.shape < before.get(array.path, ()) for array in layout.arrays):
            raise OSError("an array cannot be made shorter")
        super().declare(layout)


@caught_by("correctness.trim", "missing")
class CannotGrowBackAfterATrim(Sound):
    """It remembers where it was trimmed to, and blanks the chunk there when it grows again."""

    trimmed_to = None

    def declare(self, layout):
        x = next(array for array in layout.arrays if array.role == "draws")
        old = next((array for array in self.declared if array.path == x.path), x)
        if x.shape < old.shape and self.manifest().counts["posterior"][0] == x.shape[1]:
            self.trimmed_to = x.shape[1]
        elif x.shape > old.shape and self.trimmed_to:
            self.save(x, (0, self.trimmed_to // x.chunks[1], 0), *self.blank(x))
        super().declare(layout)


@caught_by("correctness.add-group", "other values")
class KeysLaterGroupsByNameAlone(Sound):
    def key(self, array):
        group = "posterior" if array.group == "log_likelihood" else array.group
        return super().key(dataclasses.replace(array, group=group))


@caught_by("correctness.add-group", "other values")
class AddingAGroupOverwritesAConstant(Sound):
    """It keys a constant by its name alone, which a later group may use too."""

    def key(self, array):
        group = "data" if array.role == "constant" else array.group
        return super().key(dataclasses.replace(array, group=group))


@caught_by("correctness.drop-group", "No such file")
class DroppingOneArrayWipesAll(Sound):
    def declare(self, layout):
        if {a.path for a in self.declared} - {a.path for a in layout.arrays}:
            self.remove_chunks()
        super().declare(layout)


@caught_by("correctness.drop-group", "has its old draws again")
class NeverDropsAnArray(Sound):
    def commit(self, manifest):
        self.needs_pruning = False
        super().commit(manifest)


@caught_by("correctness.state-machine", "No such file.*state[.]")
class ResizingTwiceForgetsTheDraws(Sound):
    """It takes a sequence of calls that no other rule makes."""

    resizes = 0

    def declare(self, layout):
        old, new = ([a.shape for a in arrays[:2]] for arrays in (self.declared, layout.arrays))
        self.resizes = self.resizes + 1 if old and old != new else 0
        if self.resizes == 2:
            self.remove_chunks()
        super().declare(layout)

    def commit(self, manifest):
        self.resizes = 0
        super().commit(manifest)


# Targets.


@caught_by("correctness.open", "a reader created")
class ReaderMakesTheFolder(Sound):
    def __init__(self, target, writable):
        if not os.path.exists(target.location):
            make_folder(Path(target.location))
        super().__init__(target, writable)


@caught_by("correctness.foreign-target", "was taken for no trace")
class TakesAnyFolder(Sound):
    def refuse_foreign(self):
        if not self.root.is_dir():
            super().refuse_foreign()


@caught_by("correctness.clear", "has its old draws again")
class ClearRemovesOnlyTheManifest(Sound):
    def remove_chunks(self):
        pass


@caught_by("correctness.users-files", r"`clear` removed or changed TARGET\.bak")
class ClearTakesWhatBeginsWithItsName(Sound):
    def clear(self):
        super().clear()
        for path in self.root.parent.glob(f"{self.root.name}.*"):
            if path.is_file():
                path.unlink()


@caught_by("correctness.close", "Bad file descriptor")
class SecondCloseRaises(Sound):
    closes = 0

    def close(self):
        self.closes += 1
        if self.closes > 1 and not self.declared:
            raise OSError(errno.EBADF, "Bad file descriptor")
        super().close()


@caught_by("correctness.two-traces", "stored under another")
class ReadsTheLocationAsAUrl(Sound):
    def __init__(self, target, writable):
        location = target.location.partition("#")[0]
        super().__init__(dataclasses.replace(target, location=location), writable)


@caught_by("correctness.credentials", "holds a credential")
class StoresItsOptions(Sound):
    def finalize(self, manifest):
        if self.target.storage_options:
            text = json.dumps(self.target.storage_options)
            self.replace_file(self.chunks / "options.json", [text.encode()])
        super().finalize(manifest)


# Flags.


@caught_by("correctness.plain-commits", "has the shape")
class ShowsItsWholeArrays(Wrapper):
    def commit(self, manifest):
        self.sink.commit(manifest)
        files = self.sink.files
        root = json.loads(files.get("zarr.json"))
        files.put("zarr.json", json.dumps({**root, "consolidated_metadata": None}).encode())
        files.sync()


@caught_by("correctness.swap", "`replace_with` removed or changed TARGET/notes")
class SwapLosesTheUsersFiles(Wrapper):
    def replace_with(self, staged):
        self.sink.replace_with(staged)
        Path(self.sink.target.location, "notes.txt").unlink(missing_ok=True)


@caught_by("durability.kills", "swapping.*the user's group 'notes' was lost")
class MovesTheUsersGroupBeforeTheSwap(Wrapper):
    def replace_with(self, staged):
        if (notes := Path(self.target.location, "notes")).is_dir():
            notes.rename(Path(staged.location, "notes"))
        self.sink.replace_with(staged)


@caught_by("correctness.additions", "after a resume")
class DeclareDropsAddedGroups(Wrapper):
    def declare(self, layout):
        self.sink.declare(layout)
        for group in self.sink.added_groups()[:1]:
            self.sink.files.remove(group)


@caught_by("correctness.staging", "appeared before it was finalized")
class UploadsAtEachCommit(Wrapper):
    info = HDF5

    def commit(self, manifest):
        self.sink.commit(manifest)
        if self.target.scheme:
            self.sink._upload()
            self.sink._replaced_version = self.sink._version()


# Memory.


@caught_by("memory.flat", "ten times the draws")
class KeepsALittleOfEachBlock(Sound):
    kept = ()

    def append(self, block):
        super().append(block)
        self.kept += tuple(piece.values.ravel()[::40].copy() for piece in block)


@caught_by("memory.append", "raised the peak")
class CopiesALargePieceManyTimes(Sound):
    def store_piece(self, piece):
        copies = [piece.values.copy() for _ in range(8 if piece.values.nbytes >= 2**23 else 1)]
        super().store_piece(piece._replace(values=copies[-1]))


@caught_by("memory.descriptors", "another file stays open for each commit")
class LeaksADescriptorAtEachCommit(Sound):
    def sync_chunks(self):
        os.fsync(os.open(self.chunks, os.O_RDONLY))


@caught_by("memory.no-reference", "still held")
class KeepsAReference(Sound):
    def append(self, block):
        super().append(block)
        self.last = block


@caught_by("memory.lazy", "finalizing.* read [1-9]")
class FinalizeReadsEverything(Sound):
    def finalize(self, manifest):
        super().finalize(manifest)
        for array, region in everything(manifest):
            for part in tracekit.split_region(region, array.chunks):
                self.read(array, part.in_array)


@caught_by("memory.series", "raised the peak")
class ReadLoadsWholeDraws(Sound):
    kept = ()

    def read(self, array, region):
        if array.role != "draws" or region[2:] != (slice(7, 8),):
            return super().read(array, region)
        self.kept += (super().read(array, (*region[:2], slice(0, array.shape[2]))),)
        return self.kept[-1][..., region[2]].copy()


@caught_by("backpressure.budget", "over the floor")
class QueuesManyBlocks(Sound):
    """It copies each block, so it keeps no reference, and writes the copies later."""

    waiting = ()

    def append(self, block):
        self.waiting += (copied(block),)
        if sum(piece.values.nbytes for block in self.waiting for piece in block) > 24 * 2**20:
            self.drain()

    def drain(self):
        while self.waiting:
            block, *rest = self.waiting
            self.waiting = tuple(rest)
            super().append(block)

    def read(self, array, region):
        self.drain()
        return super().read(array, region)

    def commit(self, manifest):
        self.drain()
        super().commit(manifest)


@caught_by("backpressure.errors", r"status and draws are \('running'")
class FinalizeSkipsAFailedRun(Sound):
    def finalize(self, manifest):
        if manifest.status != "failed":
            super().finalize(manifest)


# Damage.


@caught_by("durability.lost-files", "cut short, .* other values")
class PadsAShortChunk(Sound):
    def read_chunk(self, array, tile, where):
        values, _ = self.blank(array)
        if array.role == "draws" and self.chunk_path(array, tile).stat().st_size < values.nbytes:
            return values[where]
        return super().read_chunk(array, tile, where)


@caught_by("durability.bad-manifest", "cut short was taken for no trace")
class TakesBrokenJsonForNoTrace(Sound):
    def manifest(self):
        try:
            json.loads(self.manifest_path.read_bytes())
        except ValueError:
            return None
        except OSError:
            pass
        return super().manifest()


@caught_by("durability.damage", "after damage and an append")
class GivesDamageANewChecksum(Sound):
    is_updating = False

    def verify(self, path, data):
        if not self.is_updating:
            super().verify(path, data)

    def load_for_update(self, array, tile):
        self.is_updating = True
        try:
            return super().load_for_update(array, tile)
        finally:
            self.is_updating = False


# Other processes.


@caught_by("durability.live-readers", "is being written")
class ReaderRefusesALiveTrace(Sound):
    """Only where the writer is another process, as with the locks of `fcntl.lockf`."""

    def __init__(self, target, writable):
        super().__init__(target, writable)
        self.writable = writable

    def commit(self, manifest):
        os.utime(self.chunks, ns=(0, os.getpid() * 10**9))  # a mark that no listing shows
        super().commit(manifest)

    def manifest(self):
        with contextlib.suppress(FileNotFoundError):
            writer = int(self.chunks.stat().st_mtime)
            if not self.writable and writer != os.getpid() and os.path.exists(f"/proc/{writer}"):
                raise OSError("the trace is being written")
        return super().manifest()


@caught_by("durability.one-writer", "second writer")
class TakesNoLock(Sound):
    def lock(self):
        make_folder(self.root)


@caught_by("durability.one-writer", "in the same process was not refused.*Lock with `flock`")
class LocksOutOnlyOtherProcesses(Sound):
    def lock(self):
        if any(other.root == self.root for other in LOCKS):
            return
        super().lock()


@caught_by("durability.one-writer", "second writer was refused too late")
class ClearsWhatItRefuses(Sound):
    def lock(self):
        try:
            super().lock()
        except tracekit.TargetError:
            self.clear()
            raise


# Crashes.


class InPlace(Sound):
    def overwrite(self, path, parts):
        with opened(path, os.O_WRONLY | os.O_TRUNC) as descriptor:
            for part in parts:
                self.write_all(descriptor, part)
            os.fsync(descriptor)


@caught_by("durability.kills", r"just after `open\(.*manifest.json\)`.*Never change in place")
class RewritesTheManifestInPlace(InPlace):
    def replace_file(self, path, parts):
        is_in_place = path == self.manifest_path and path.exists()
        (self.overwrite if is_in_place else super().replace_file)(path, parts)


@caught_by("durability.kills", r"`append`.*just after `open\(.*chunk\)`.*Never change in place")
class RewritesAChunkInPlace(InPlace):
    def replace_file(self, path, parts):
        is_in_place = path != self.manifest_path and path.exists()
        (self.overwrite if is_in_place else super().replace_file)(path, parts)


@caught_by("durability.kills", "store every appended value before the manifest")
class CommitsBeforeItsDraws(Sound):
    waiting = ()

    def append(self, block):
        self.waiting += copied(piece for piece in block if piece.array.role == "draws")
        super().append([piece for piece in block if piece.array.role != "draws"])

    def commit(self, manifest):
        super().commit(manifest)
        self.drain()

    def read(self, array, region):
        self.drain()
        return super().read(array, region)

    def drain(self):
        waiting, self.waiting = self.waiting, ()
        if waiting:
            super().append(waiting)
            self.sync_chunks()


@caught_by("durability.kills", "could not carry on.*lock that dies with its process")
class LockOutlivesAKill(Sound):
    mark = None

    def lock(self):
        super().lock()
        try:
            (mark := Path(f"{self.root}.lock")).touch(exist_ok=False)
        except FileExistsError:
            super().close()
            raise tracekit.TargetError("Another writer has it open.") from None
        self.mark = mark

    def close(self):
        if self.mark:
            self.mark.unlink(missing_ok=True)
        self.mark = None
        super().close()


class SyncsFilesItsOwnWay(Sound):
    def replace_file(self, path, parts):
        partial = path.with_name(f"{os.urandom(16).hex()}.partial")
        with opened(partial, os.O_WRONLY | os.O_CREAT) as descriptor:
            for part in parts:
                self.write_all(descriptor, part)
            self.sync_file(descriptor)
        os.replace(partial, path)


@caught_by("durability.power-cuts", "no fsync of the file.*Flush and fsync the file")
class NeverSyncsAFile(SyncsFilesItsOwnWay):
    def sync_file(self, descriptor):
        pass


@caught_by("durability.power-cuts", "no fsync of the file")
class DoesNotWaitForItsSyncs(SyncsFilesItsOwnWay):
    """It nearly always wins the race, so that only the worst order of the threads shows it."""

    def sync_file(self, descriptor):
        def sync(copy):
            with contextlib.suppress(OSError):
                os.fsync(copy)
            os.close(copy)

        threading.Thread(target=sync, args=(os.dup(descriptor),)).start()


@caught_by(
    "durability.power-cuts", "no fsync of its folder.*commit 1.*lost.*before `commit` returns"
)
class DoesNotSyncTheManifestsFolder(Sound):
    def store_manifest(self, text):
        self.replace_file(self.manifest_path, [text])


@caught_by("durability.power-cuts", r"`remove\(.*manifest.json\)` with no fsync of its folder")
class ClearDoesNotSyncBetween(Sound):
    def remove_manifest(self):
        self.manifest_path.unlink(missing_ok=True)


@caught_by("durability.failed-writes", "ENOSPC during `commit`.*raised nothing")
class CommitSwallowsErrors(Sound):
    def commit(self, manifest):
        with contextlib.suppress(OSError):
            super().commit(manifest)


@caught_by("durability.failed-writes", "EIO during `append`.*raised nothing")
class AppendSwallowsOnlyEio(Sound):
    def append(self, block):
        try:
            super().append(block)
        except OSError as error:
            if error.errno != errno.EIO:
                raise


@caught_by("durability.failed-writes", "do not retry it")
class RetriesAFailedSync(SyncsFilesItsOwnWay):
    def sync_file(self, descriptor):
        try:
            os.fsync(descriptor)
        except OSError:
            os.fsync(descriptor)


@caught_by("durability.failed-writes", "and so did each later write")
class RetriesInPlaceOnAFullDisk(InPlace):
    def store_manifest(self, text):
        try:
            super().store_manifest(text)
        except OSError as error:
            if error.errno != errno.ENOSPC or not self.manifest_path.exists():
                raise
            self.overwrite(self.manifest_path, [text])
            sync_folder(self.root)


@caught_by("durability.short-writes", "was short.*write the rest")
class WritesTheManifestOnce(Sound):
    def write_all(self, descriptor, data):
        (os.write if bytes(data[:2]) == b'{"' else super().write_all)(descriptor, data)


# Guests.


@caught_by("concurrency.guests", "missing")
class DropsWhatGuestsAppend(Wrapper):
    def join(self, ticket):
        self.sink.join(ticket)
        self.append = lambda block: self.sink.files.check_ticket()


@caught_by("concurrency.guests", "missing")
class GuestsStoreOnlyTheFirstChain(Wrapper):
    def join(self, ticket):
        self.sink.join(ticket)
        self.append = lambda block: self.sink.append([p for p in block if not p.region[0].start])


@caught_by("durability.power-cuts", "taking draws from a guest")
class GuestsDoNotSync(Wrapper):
    def sync(self):
        pass


@caught_by("concurrency.early-guests", "no trace to join")
class AdmitsOnlyToATrace(Wrapper):
    def admit(self, ticket):
        if self.sink.manifest() is None:
            raise OSError("there is no trace to join")
        self.sink.admit(ticket)


@caught_by("concurrency.tickets", "never admitted")
class LetsAnyoneJoin(Wrapper):
    def join(self, ticket):
        if ticket == "unknown":
            self.sink.admit(ticket)
        self.sink.join(ticket)


@caught_by("concurrency.fencing", "revoked and woken.*other values")
class ChecksTheTicketAndThenWrites(Wrapper):
    def join(self, ticket):
        def append(block):
            self.sink.files.check_ticket()
            with contextlib.closing(ZARR.open(self.sink.target, False)) as unfenced:
                unfenced.append(block)
                unfenced.sync()

        self.sink.join(ticket)
        self.append = append


# The faults that were written without a look at the rules.

BLIND_CAUGHT_BY = {
    "ReaderSweepsPartials": ("durability.harmless-readers", "a reader came"),
    "CachedManifest": ("durability.replaced", "differs from the last"),
    "DamagedManifestIsNone": ("durability.bad-manifest", "taken for no trace"),
    "TrimLosesEdgeChunk": ("correctness.trim", "No such file"),
    "FirstWriteWins": ("correctness.repeated-append", "other values"),
    "HoldsSmallPieces": ("memory.no-reference", "still held"),
    "CacheNeverEvicts": ("memory.flat", "ten times the draws"),
    "ResumeBlanksChunk": ("correctness.reopen", "missing"),
    "IgnoresShortWrites": ("durability.short-writes", "was short"),
    "SyncsOnlyNewChunks": ("durability.power-cuts", "no fsync of its folder"),
    "UnlinksManifestFirst": ("durability.kills", "Keep the old manifest"),
    "FinalizeCutsLeaders": ("correctness.chain-speeds", "No such file"),
    "MissingChunkIsZeros": ("durability.lost-files", "other values"),
    "ClearTakesUserFiles": ("correctness.users-files", "removed or changed TARGET/notes.txt"),
    "ClearManifestLast": ("durability.kills", "remove the manifest first"),
    "CloseKeepsLockAfterError": ("durability.failed-writes", "Release the lock"),
    "AssumesRowMajor": ("correctness.pieces", "other values"),
    "PartialReadsUnchecked": ("durability.damage", "other values"),
    "AppendMissesTakeover": ("durability.takeover", "`append` succeeded"),
}

FAULTS = {
    **{f"faulty_sinks:{name}": expected for name, expected in CAUGHT_BY.items()},
    **{f"blind_sinks:{name}": expected for name, expected in BLIND_CAUGHT_BY.items()},
}
"""For each faulty sink, the rule that must catch it and a pattern for that rule's message."""

SETTINGS = {
    "correctness.credentials": {"storage_options": {"secret": "a-long-dummy-secret"}},
    "correctness.staging": {"prefix": "memory://traces"},
}
"""What a rule needs before it applies."""
