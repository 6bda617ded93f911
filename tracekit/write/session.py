"""The one way into a sink. All that tracekit stores in a trace passes through a `WriteSession`."""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from tracekit.budget import KIB
from tracekit.errors import FormatError, TargetError
from tracekit.format import checkpoint
from tracekit.format.arrays import ArraySpec, Block, Layout, Piece, Region, shard_pieces
from tracekit.format.checksums import (
    Chunk,
    Covered,
    chunks_in,
    room_for_table,
    table_array,
    with_table,
)
from tracekit.format.layout import range_pieces
from tracekit.format.manifest import Manifest, Saved
from tracekit.format.regions import committed_regions
from tracekit.format.state import Bytes
from tracekit.protocol import TraceSink
from tracekit.read.checked import CheckedReader
from tracekit.sinkkit.disk import copy_outer_permissions
from tracekit.supervision import SupervisedSink, open_reader
from tracekit.target import Target
from tracekit.write.checksums import TableWriter, last_chunks
from tracekit.write.destination import Destination, Share

# The first state sizes the stripes, and later ones may be larger.
_MIN_FIRST_STATE_BYTES = 64 * KIB


class WriteSession:
    """A sink that is open for writing, and what was stored in it since its last commit.

    Whatever is written gets a checksum, and each commit stores the table of those. Before a call
    that replaces anything, it checks that the target is still this writer's. It is for one thread
    at a time.
    """

    def __init__(
        self,
        destination: Destination,
        sink: TraceSink,
        manifest: Manifest,
        block_bytes: int = 0,
        *,
        is_new: bool = False,
    ) -> None:
        """With `is_new`, `manifest` is not in the sink until the first commit."""
        self.destination = destination
        self.block_bytes = block_bytes
        """The most bytes of shards that one append may touch, unless a single shard is larger."""
        self.is_short_of_room = False
        """Whether the run can be completed only after `make_room`."""
        self._permissions_of: Target | None = None
        self._attach(sink, manifest, is_new=is_new)

    def _attach(self, sink: TraceSink, manifest: Manifest, *, is_new: bool = False) -> None:
        self.sink, self.committed, self._is_new = sink, manifest, is_new
        self._pending = dataclasses.replace(manifest, writer=uuid.uuid4().hex)
        stored = Manifest(manifest.id, "running", Layout(()), {}) if is_new else manifest
        self._declared, self._table_array = stored.layout, table_array(stored.layout)
        self._reader = CheckedReader(sink, self.destination.target, stored)
        self.checksums = TableWriter(manifest.id, self._reader, self._read_back)

    @contextlib.contextmanager
    def creating(self, permissions_of: Target | None = None) -> Iterator[None]:
        """Clear the target, and declare a new trace. If the block raises, that is removed."""
        self._permissions_of, replaces = permissions_of, self.committed.replaces
        self.sink.clear()
        try:
            self._copy_permissions()
            self.declare(self.committed.layout)
            yield
        except BaseException:
            with contextlib.suppress(Exception):  # The error that brought us here matters more.
                stored = self.sink.manifest() or self.committed
                # Another writer's trace stays, and so does a whole one that could not be moved.
                is_whole = stored.status != "running" or stored.replaces != replaces
                if stored.id == self.committed.id and not is_whole:
                    self.sink.clear()
            raise

    def check_room(self, arrays: Iterable[ArraySpec], share: Share = lambda _: 1) -> None:
        """Refuse a disk that has no room for this share of each array."""
        self.destination.check_room(arrays, share)

    def make_room(self) -> None:
        """Remove the trace that this one replaces, if its room is needed. Here there is none."""

    def declare(self, layout: Layout) -> None:
        """Make exactly these arrays exist, and the one for their checksums if they need it."""
        self._check_still_ours()
        table = room_for_table(layout, self._table_array)
        with self._naming_damage():
            self.sink.declare(with_table(layout, table))
        self._declared, self._table_array = with_table(layout, table), table

    def resize(self, layout: Layout) -> None:
        """Declare the arrays at the run's full length, and number its further draws."""
        self.declare(layout)
        for array in layout.arrays:
            if (
                array.role == "range"
                and array.name == "draw"
                and array.group in self.committed.counts
            ):
                self.write(range_pieces(array, min(self.committed.counts[array.group])))

    def write(self, pieces: Iterable[Piece]) -> None:
        """Cut pieces at the edges of shards, and append them to the sink a block at a time."""
        info = self.destination.info
        for block in _blocks(pieces, self.block_bytes):
            if not info.detects_takeover:
                self._check_still_ours()
            with self._unless_taken_over():
                find_checksums = self.checksums.prepare(block)
            try:
                cast(SupervisedSink, self.sink).append_while(block, find_checksums)
            except (OSError, ValueError):
                self._check_committed_part_of(block)  # The sink may have met damage in a shard.
                raise

    def save_state(self, entry: int, parts: Sequence[Bytes]) -> None:
        """Write a checkpoint: store an encoded state in the spare slot of one of its entries.

        The committed state is untouched, and the next commit makes the new one count.
        """
        layout, entries = self._pending.layout, len(self._pending.checkpoint)
        live = self.committed.checkpoint[entry]
        saved = checkpoint.describe_saved(1 - live.slot if live else 0, parts)
        least = 0 if checkpoint.state_array(layout) else _MIN_FIRST_STATE_BYTES
        layout = checkpoint.with_slots(layout, entries, max(saved.size, least), self.block_bytes)
        if layout is not self._pending.layout:
            self.declare(layout)
        array = checkpoint.state_array(layout)
        assert array is not None
        self.write(checkpoint.slot_pieces(array, entries, entry, saved.slot, parts))
        self._pending = dataclasses.replace(self._pending, layout=layout)
        self.adopt_state(entry, saved)

    def adopt_state(self, entry: int, saved: Saved | None) -> None:
        """Make a state that is already stored, perhaps by a guest, count from the next commit."""
        entries = list(self._pending.checkpoint)
        entries[entry] = saved
        self._pending = dataclasses.replace(self._pending, checkpoint=tuple(entries))

    def load_state(self, entry: int) -> Any:
        """Return the state that was last saved in an entry of the checkpoint, or None."""
        return checkpoint.load_state(self._pending, entry, self.read)

    def commit(self, counts: Mapping[str, tuple[int, ...]], /, **changes: Any) -> None:
        """Commit these groups' counts, the saved states, and `changes` to the manifest's fields.

        With `finalize=True` among them, this is the last commit.
        """
        finalize, last = changes.pop("finalize", False), self.committed
        layout = self._with_table(changes.pop("layout", self._pending.layout))
        groups = layout.groups
        counts = {g: row for g, row in {**self._pending.counts, **counts}.items() if g in groups}
        self._check_still_ours()
        manifest = self._with_checksums(
            dataclasses.replace(
                self._pending, layout=layout, counts=counts, serial=last.serial + 1, **changes
            )
        )
        ends_short = any(manifest.shape_of(a) != a.shape for a in manifest.layout.arrays)
        has_new_work = counts != last.counts or manifest.checkpoint != last.checkpoint
        # Cutting a trace short may take long or meet damage, so its draws are secured first.
        if not finalize or (ends_short and has_new_work):
            with self._naming_damage():
                self._store_manifest(manifest)
            self._note_commit(manifest)
        if finalize:
            if ends_short:
                self.check_last_chunks(manifest.counts)
            with self._naming_damage():
                self.sink.finalize(manifest)
            self._note_commit(manifest)
            self._check_readers_see_it()

    def finish(self, counts: Mapping[str, tuple[int, ...]], /, **changes: Any) -> None:
        """Finalize a trace that is all that it is meant to be, whatever its status."""
        self.commit(counts, **{**changes, "finalize": True})

    @contextlib.contextmanager
    def recording_failure(self) -> Iterator[None]:
        """If the block raises, mark the trace as failed, unless another writer has taken it."""
        try:
            yield
        except BaseException:
            # A full disk may refuse even this, and the status then stays "running".
            with contextlib.suppress(Exception):
                # A commit that raised may still have landed, and must not be undone.
                stored = self.sink.manifest()
                if stored is not None and stored.writer == self._pending.writer:
                    self._note_commit(stored)
                    if stored.status == "running":
                        progress = {**stored.progress, "reason": "error"}
                        self.commit({}, finalize=True, status="failed", progress=progress)
            raise

    def close(self) -> None:
        """Release the sink's files and its lock, without committing."""
        self.sink.close()

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Read a region within one shard, or raise a `FormatError` that names it."""
        with self._unless_taken_over():
            return self._reader.read(array, region)

    def check_last_chunks(self, counts: Mapping[str, Sequence[int]]) -> None:
        """Read the chunks in which these groups' chains end, to meet any damage there at once."""
        with self._unless_taken_over():
            for array in self.committed.layout.arrays:
                if array.role == "draws" and array.group in counts:
                    for chunk in last_chunks(array, counts[array.group]):
                        self._reader.read_covered(chunk, self._reader.committed(chunk))

    def _check_committed_part_of(self, block: Block) -> None:
        with self._unless_taken_over():
            for piece in (piece for piece in block if piece.array.role == "draws"):
                for chunk in chunks_in(piece.array, piece.region):
                    if any((committed := self._reader.committed(chunk)).rows):
                        self._reader.read_covered(chunk, committed)

    def _with_table(self, layout: Layout) -> Layout:
        """Return a layout to commit. A trace in format 1 may first need room for its table."""
        if room_for_table(layout, self._table_array) != self._table_array:
            self.declare(self._declared)
        return with_table(layout, self._table_array)

    def _with_checksums(self, manifest: Manifest) -> Manifest:
        with self._unless_taken_over():
            table = self.checksums.table_for(manifest, self.write)
        return dataclasses.replace(manifest, checksums=table)

    def _store_manifest(self, manifest: Manifest) -> None:
        self.sink.commit(manifest)

    def _note_commit(self, manifest: Manifest) -> None:
        self.committed = self._pending = manifest
        self._reader.move_to(manifest)
        if self._is_new:
            self._copy_permissions()
        self._is_new = False

    def _copy_permissions(self) -> None:
        if self._permissions_of is not None and self._permissions_of.scheme is None:
            copy_outer_permissions(self._permissions_of.location, self.destination.target.location)

    def _read_back(self, chunk: Chunk, covered: Covered) -> np.ndarray:
        """Read a chunk's appended rows. Some sinks can do that only after a commit of any kind."""
        if not self.destination.info.detects_damage and not self._is_new:
            with contextlib.suppress(FormatError):
                return self._reader.read_covered(chunk, covered)
            self._check_still_ours()
            self._store_manifest(self.committed)
        return self._reader.read_covered(chunk, covered)

    @contextlib.contextmanager
    def _unless_taken_over(self) -> Iterator[None]:
        """Let damage be reported only of a store that is still there, and is still ours."""
        try:
            yield
        except FormatError:
            self._check_still_ours()
            raise

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        """If a sink that copies the trace meets damage, find it, so the error names its draws."""
        try:
            yield
        except FormatError:
            if not self._is_new:
                for array in self.committed.layout.arrays:
                    for region in committed_regions(self.committed, array):
                        self.read(array, region)
            raise

    def _check_still_ours(self) -> None:
        if not self._is_new and not self.destination.is_staged:
            self._require_ours(self.sink.manifest())

    def _check_readers_see_it(self) -> None:
        """Raise if the sink has written into a file that is no longer at the target."""
        info, target = self.destination.info, self.destination.target
        if not info.detects_takeover:
            with contextlib.closing(open_reader(info, target)) as reader:
                self._require_ours(reader.manifest())

    def _require_ours(self, stored: Manifest | None) -> None:
        target = self.destination.target
        if stored is None:
            raise TargetError(f"{target} was moved or deleted while it was being written.")
        # Until this writer's first commit, the manifest must be the one that it resumed from.
        if stored.writer != self._pending.writer and stored != self.committed:
            raise TargetError(
                f"Another writer has replaced {target}, or resumed it. "
                "Give each run its own target."
            )


def _blocks(pieces: Iterable[Piece], limit: int) -> Iterator[Block]:
    """Yield the pieces in blocks that touch at most `limit` bytes of shards, and no shard twice."""
    block: dict[tuple[object, ...], Piece] = {}
    size = 0
    for piece in (part for whole in pieces for part in shard_pieces(whole)):
        array = piece.array
        position = (axis.start // n for axis, n in zip(piece.region, array.shards, strict=True))
        shard = (array.path, *position)
        if block and (size + array.shard_bytes > limit or shard in block):
            yield tuple(block.values())
            block, size = {}, 0
        block[shard] = piece
        size += array.shard_bytes
    if block:
        yield tuple(block.values())
