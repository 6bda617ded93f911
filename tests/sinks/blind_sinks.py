"""One sound sink and some faulty ones, written by a model from the protocol's text alone.

Their author had not seen the conformance suite, so the share of them that it catches is an
independent measure of it. `SOUND` should pass. Each entry of `FAULTY` has one fault, and is also a
`SinkInfo` under its own name, such as `blind_sinks:CachedManifest`.
"""

import contextlib
import fcntl
import hashlib
import json
import math
import os
import re
import uuid
import zlib
from pathlib import Path

import numpy as np

import tracekit

MANIFEST = "blind-manifest.json"
CHUNKS = "blind-chunks"
CHUNK_NAME = re.compile(r"[0-9a-f]{24}(-\d+)*\.chunk")
PARTIAL_NAME = re.compile(r"[0-9a-f]{32}\.partial")

LOCKS = {}  # the descriptor that each open writer has locked


def drop_inherited_locks():
    """Keep a forked child from holding a lock after its parent has died."""
    while LOCKS:
        os.close(LOCKS.popitem()[1])


os.register_at_fork(after_in_child=drop_inherited_locks)


class Damage(OSError):
    """A chunk does not hold what was stored in it."""


@contextlib.contextmanager
def opened(path, flags):
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_folder(folder):
    with opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        os.fsync(descriptor)


def make_folder(folder):
    """Make a folder and its parents durable, even if a writer was killed while it made them."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
    sync_folder(folder.parent)


def names_in(folder):
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []


def checksum(name, parts):
    """Return a CRC that covers the file's name too, so that a misplaced chunk fails it."""
    crc = zlib.crc32(name.encode())
    for part in parts:
        crc = zlib.crc32(part, crc)
    return crc.to_bytes(4, "little")


class Sound:
    """A folder with a manifest and a file for each chunk. Files are only ever replaced whole.

    A chunk's file has its values, a bit for each that says whether it was stored, and a CRC.
    Shapes are in the manifest alone. The folder of chunks marks the target as this sink's.
    """

    def __init__(self, target, writable):
        self.target = target
        self.root = Path(target.location)
        self.chunks = self.root / CHUNKS
        self.manifest_path = self.root / MANIFEST
        self.declared = ()
        self.needs_pruning = False
        self.owns_root = False
        if writable and (self.root.is_dir() or not self.root.exists()):
            self.lock()

    # The protocol

    def manifest(self):
        self.refuse_foreign()
        try:
            text = self.manifest_path.read_bytes()
        except FileNotFoundError:
            return None
        return tracekit.Manifest.from_json(text)

    def declare(self, layout):
        self.refuse_foreign()
        make_folder(self.chunks)
        self.remove_partials()
        self.declared = layout.arrays
        self.needs_pruning = True  # not yet: the last commit may need the arrays that were dropped

    def append(self, block):
        for piece in block:
            self.store_piece(piece)

    def commit(self, manifest):
        self.sync_chunks()
        self.store_manifest(manifest.to_json().encode())
        if self.needs_pruning:
            self.prune((*self.declared, *manifest.layout.arrays))
            self.needs_pruning = False

    def finalize(self, manifest):
        self.commit(manifest)

    def read(self, array, region):
        result = np.empty([axis.stop - axis.start for axis in region], array.numpy_dtype)
        for tile, _, in_tile, in_region in tracekit.split_region(region, self.tile_shape(array)):
            result[in_region or ...] = self.read_chunk(array, tile, in_tile or ...)
            tracekit.note_progress()
        return result

    def clear(self):
        self.refuse_foreign()
        self.remove_manifest()
        self.remove_chunks()
        self.remove_rest()

    def close(self):
        if self not in LOCKS:
            return
        try:
            with contextlib.suppress(OSError):  # only an empty folder goes
                if self.owns_root and self.holds_root():
                    self.root.rmdir()
                    sync_folder(self.root.parent)
        finally:
            os.close(LOCKS.pop(self))

    # The target

    def lock(self):
        is_new = not self.root.exists()
        make_folder(self.root)
        LOCKS[self] = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(LOCKS[self], fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not self.holds_root():
                raise BlockingIOError("the folder was replaced")
            sync_folder(self.root)  # a killed writer's last commit may be visible but not durable
        except BaseException as error:
            os.close(LOCKS.pop(self))
            if isinstance(error, BlockingIOError):
                raise tracekit.TargetError(f"{self.target} has another writer.") from error
            raise
        self.owns_root = is_new

    def holds_root(self):
        try:
            return os.path.samestat(os.fstat(LOCKS[self]), os.stat(self.root))
        except FileNotFoundError:
            return False

    def refuse_foreign(self):
        try:
            names = names_in(self.root)
        except NotADirectoryError as error:
            raise tracekit.TargetError(f"{self.target} is a file, not a trace.") from error
        if names and MANIFEST not in names and CHUNKS not in names:
            raise tracekit.TargetError(f"{self.target} holds something that is not a trace.")

    # Files

    def write_all(self, descriptor, data):
        rest = memoryview(data)
        while len(rest):
            rest = rest[os.write(descriptor, rest) :]

    def replace_file(self, path, parts):
        """Replace a file atomically. The change is durable once its folder is synced."""
        partial = path.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            with opened(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
                for part in parts:
                    self.write_all(descriptor, part)
                os.fsync(descriptor)
            os.replace(partial, path)
        except BaseException:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise

    def sync_chunks(self):
        sync_folder(self.chunks)

    def store_manifest(self, text):
        self.replace_file(self.manifest_path, [text])
        sync_folder(self.root)

    # Chunks

    def tile_shape(self, array):
        return array.chunks

    def key(self, array):
        """Name an array so that one declared anew in another form leaves the old files alone."""
        identity = json.dumps([array.path, array.dtype, [int(n) for n in self.tile_shape(array)]])
        return hashlib.sha256(identity.encode()).hexdigest()[:24]

    def chunk_path(self, array, tile):
        return self.chunks / ("-".join([self.key(array), *map(str, tile)]) + ".chunk")

    def blank(self, array):
        shape = self.tile_shape(array)
        fill = "" if array.dtype == "str" else 0
        return np.full(shape, fill, array.numpy_dtype), np.zeros(shape, bool)

    def verify(self, path, data):
        if len(data) < 4 or checksum(path.name, [data[:-4]]) != bytes(data[-4:]):
            raise Damage(f"{path.name} in {self.target} fails its checksum.")

    def load(self, array, tile):
        """Return a chunk's values, and which of them were stored."""
        path, shape = self.chunk_path(array, tile), self.tile_shape(array)
        with open(path, "rb") as file:
            data = memoryview(bytearray(os.fstat(file.fileno()).st_size))
            data = data[: file.readinto(data)]
        self.verify(path, data)
        count = math.prod(shape)
        end = len(data) - 4 - (count + 7) // 8
        if array.dtype == "str":
            values = np.array(json.loads(bytes(data[:end])), object)
        else:
            values = np.frombuffer(data[:end], array.numpy_dtype)
        stored = np.unpackbits(np.frombuffer(data[end:-4], np.uint8), count=count).view(bool)
        return values.reshape(shape), stored.reshape(shape)

    def save(self, array, tile, values, stored):
        path, flat = self.chunk_path(array, tile), values.reshape(-1)
        body = json.dumps(flat.tolist()).encode() if array.dtype == "str" else flat.view(np.uint8)
        parts = [body, np.packbits(stored.reshape(-1))]
        self.replace_file(path, [*parts, checksum(path.name, parts)])

    def load_for_update(self, array, tile):
        try:
            return self.load(array, tile)
        except (FileNotFoundError, Damage):
            return self.blank(array)  # what was lost is not marked as stored, so it stays an error

    def update(self, array, tile, where, new):
        values, stored = self.load_for_update(array, tile)
        values[where] = new
        stored[where] = True
        self.save(array, tile, values, stored)

    def store_piece(self, piece):
        array, region, values = piece
        for tile, _, in_tile, in_region in tracekit.split_region(region, self.tile_shape(array)):
            self.update(array, tile, in_tile or ..., values[in_region or ...])
            tracekit.note_progress()

    def read_chunk(self, array, tile, where):
        values, stored = self.load(array, tile)
        if not stored[where].all():
            raise Damage(f"Values of {array.path} are missing from {self.target}.")
        return values[where]

    def tiles_on_disk(self, array):
        key = self.key(array)
        names = filter(CHUNK_NAME.fullmatch, names_in(self.chunks))
        return [tuple(map(int, n[:-6].split("-")[1:])) for n in names if n.startswith(key)]

    # Removal

    def remove_partials(self):
        for folder in (self.root, self.chunks):
            for name in filter(PARTIAL_NAME.fullmatch, names_in(folder)):
                (folder / name).unlink(missing_ok=True)

    def prune(self, arrays):
        """Remove the chunks of all arrays but these."""
        keys = {self.key(array) for array in arrays}
        for name in filter(CHUNK_NAME.fullmatch, names_in(self.chunks)):
            if name[:24] not in keys:
                (self.chunks / name).unlink()
                tracekit.note_progress()

    def remove_manifest(self):
        self.manifest_path.unlink(missing_ok=True)
        sync_folder(self.root)

    def remove_chunks(self):
        self.prune(())

    def remove_rest(self):
        """Remove the folder of chunks, unless it must mark a target that has other files in it."""
        self.remove_partials()
        if not self.chunks.is_dir():
            return
        sync_folder(self.chunks)
        sync_folder(self.root)
        if names_in(self.root) == [CHUNKS] and not names_in(self.chunks):
            self.chunks.rmdir()
            sync_folder(self.root)
            self.owns_root = True


def sink_info(name, sink, **flags):
    return tracekit.SinkInfo(
        name=name,
        open=sink,
        protocol_version=1,
        suffixes=(".blind",),
        detects_damage=True,
        file_per_shard=True,
        **flags,
    )


SOUND = sink_info("blind", Sound)
FAULTY = {}


def faulty(**flags):
    """Put a `SinkInfo` in the place of a class, and list it in `FAULTY`."""

    def export(sink):
        FAULTY[sink.__name__] = sink_info(sink.__name__.lower(), sink, **flags)
        return FAULTY[sink.__name__]

    return export


# open


@faulty()
class ReaderSweepsPartials(Sound):
    """Opening as a reader removes temporary files, even one that a live writer is filling."""

    def __init__(self, target, writable):
        super().__init__(target, writable)
        if not writable:
            with contextlib.suppress(OSError):
                self.remove_partials()


# manifest


@faulty()
class CachedManifest(Sound):
    """A writer returns its own last commit from memory, so it never sees that it was replaced."""

    last = None

    def manifest(self):
        return self.last or super().manifest()

    def commit(self, manifest):
        self.last = None
        super().commit(manifest)
        self.last = manifest

    def clear(self):
        self.last = None
        super().clear()


@faulty()
class DamagedManifestIsNone(Sound):
    """A damaged manifest is reported as no trace, so the next writer clears the draws."""

    def manifest(self):
        try:
            return super().manifest()
        except tracekit.FormatError:
            return None


# declare


@faulty()
class TrimLosesEdgeChunk(Sound):
    """A trim rounds the number of chunks down, and deletes the one that the new end falls in."""

    def declare(self, layout):
        last = Sound.manifest(self)
        before = {a.path: a for a in self.declared or (last.layout.arrays if last else ())}
        super().declare(layout)
        for array in layout.arrays:
            old = before.get(array.path, array)
            if self.key(old) == self.key(array) and old.shape != array.shape:
                for tile in self.tiles_on_disk(array):
                    axes = zip(tile, self.tile_shape(array), array.shape, old.shape, strict=True)
                    if any(new < was and i >= new // size for i, size, new, was in axes):
                        self.chunk_path(array, tile).unlink()


# append


@faulty()
class FirstWriteWins(Sound):
    """Draws that are stored again are skipped as duplicates, so a resume keeps the stale ones."""

    def update(self, array, tile, where, new):
        if array.role == "draws":
            values, stored = self.load_for_update(array, tile)
            new = np.where(stored[where], values[where], new)
        super().update(array, tile, where, new)


@faulty()
class HoldsSmallPieces(Sound):
    """Pieces of under 1 KiB wait for the next call without being copied."""

    waiting = ()

    def drain(self):
        for piece in self.waiting:
            self.store_piece(piece)
        self.waiting = ()

    def append(self, block):
        self.drain()
        super().append([piece for piece in block if piece.values.nbytes >= 1024])
        self.waiting = [piece for piece in block if piece.values.nbytes < 1024]

    def declare(self, layout):
        self.drain()
        super().declare(layout)

    def commit(self, manifest):
        self.drain()
        super().commit(manifest)

    def read(self, array, region):
        self.drain()
        return super().read(array, region)

    def clear(self):
        self.waiting = ()
        super().clear()


@faulty()
class CacheNeverEvicts(Sound):
    """Every chunk written stays in memory for its next update, so memory grows with the run."""

    def __init__(self, target, writable):
        self.cache = {}
        super().__init__(target, writable)

    def load_for_update(self, array, tile):
        found = self.cache.pop((self.key(array), tile), None)
        return found or super().load_for_update(array, tile)

    def save(self, array, tile, values, stored):
        super().save(array, tile, values, stored)
        self.cache[self.key(array), tile] = values, stored

    def prune(self, arrays):
        self.cache.clear()
        super().prune(arrays)


@faulty()
class ResumeBlanksChunk(Sound):
    """A writer merges only into chunks that it wrote itself, so a resume loses a partial one."""

    def __init__(self, target, writable):
        self.written = set()
        super().__init__(target, writable)

    def load_for_update(self, array, tile):
        if (self.key(array), tile) in self.written:
            return super().load_for_update(array, tile)
        return self.blank(array)

    def save(self, array, tile, values, stored):
        super().save(array, tile, values, stored)
        self.written.add((self.key(array), tile))


@faulty()
class IgnoresShortWrites(Sound):
    """The count from `os.write` is ignored, so a nearly full disk can cut a file short unseen."""

    def write_all(self, descriptor, data):
        os.write(descriptor, data)


# commit


@faulty()
class SyncsOnlyNewChunks(Sound):
    """The folder is synced only if it gained a chunk, so a power cut can undo a rewritten one."""

    has_new_names = True

    def save(self, array, tile, values, stored):
        self.has_new_names |= not self.chunk_path(array, tile).exists()
        super().save(array, tile, values, stored)

    def sync_chunks(self):
        if self.has_new_names:
            super().sync_chunks()
            self.has_new_names = False


@faulty()
class UnlinksManifestFirst(Sound):
    """The old manifest is deleted just before the new one is renamed, which leaves a gap."""

    def store_manifest(self, text):
        staged = self.root / f"{uuid.uuid4().hex}.partial"
        self.replace_file(staged, [text])
        self.manifest_path.unlink(missing_ok=True)
        os.rename(staged, self.manifest_path)
        sync_folder(self.root)


# finalize


@faulty()
class FinalizeCutsLeaders(Sound):
    """`finalize` deletes the chunks beyond the slowest chain, and the draws of faster ones."""

    def finalize(self, manifest):
        super().finalize(manifest)
        for array in manifest.sampled_arrays():
            for tile in self.tiles_on_disk(array):
                if tile[1] * self.tile_shape(array)[1] >= manifest.shape_of(array)[1]:
                    self.chunk_path(array, tile).unlink()


# read


@faulty()
class MissingChunkIsZeros(Sound):
    """A chunk whose file is gone reads as zeros."""

    def read_chunk(self, array, tile, where):
        try:
            return super().read_chunk(array, tile, where)
        except FileNotFoundError:
            return self.blank(array)[0][where]


# clear


@faulty()
class ClearTakesUserFiles(Sound):
    """`clear` also deletes the files that a user has put in the trace's folder."""

    def remove_rest(self):
        for name in names_in(self.root):
            if not (self.root / name).is_dir():
                (self.root / name).unlink()
        super().remove_rest()


@faulty()
class ClearManifestLast(Sound):
    """`clear` removes the chunks before the manifest, so a crash leaves a trace with no draws."""

    def clear(self):
        self.refuse_foreign()
        self.remove_chunks()
        self.remove_manifest()
        self.remove_rest()


# close


@faulty()
class CloseKeepsLockAfterError(Sound):
    """After a write has failed, `close` keeps the lock, so the same process cannot resume."""

    is_broken = False

    def replace_file(self, path, parts):
        try:
            super().replace_file(path, parts)
        except OSError:
            self.is_broken = True
            raise

    def close(self):
        if not self.is_broken:
            super().close()


# Types


@faulty()
class AssumesRowMajor(Sound):
    """Values are taken in the order of their memory, which scrambles a transposed piece."""

    def store_piece(self, piece):
        values = piece.values.ravel(order="K").reshape(piece.values.shape)
        super().store_piece(piece._replace(values=values))


# Flags


@faulty()
class PartialReadsUnchecked(Sound):
    """It claims `detects_damage`, but checks the CRC only when all of a chunk is read."""

    skips_check = False

    def verify(self, path, data):
        if not self.skips_check:
            super().verify(path, data)

    def read_chunk(self, array, tile, where):
        self.skips_check = True
        try:
            values, stored = self.load(array, tile)
        finally:
            self.skips_check = False
        if stored[where].all() and stored[where].size < stored.sum():
            return values[where]
        return super().read_chunk(array, tile, where)


@faulty(detects_takeover=True)
class AppendMissesTakeover(Sound):
    """It claims `detects_takeover`, but `append` does not check, and writes into another trace."""

    def check_owner(self):
        if self not in LOCKS or not self.holds_root():
            raise tracekit.TargetError(f"{self.target} is no longer this writer's.")

    def declare(self, layout):
        self.check_owner()
        super().declare(layout)

    def commit(self, manifest):
        self.check_owner()
        super().commit(manifest)

    def clear(self):
        self.check_owner()
        super().clear()
