"""The one way into a sink. All that tracekit stores in a trace passes through a `WriteSession`."""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tracekit.budget import KIB
from tracekit.errors import FormatError, TargetError
from tracekit.format import checkpoint
from tracekit.format.arrays import ArraySpec, Block, Layout, Piece, Region, shard_pieces
from tracekit.format.manifest import Manifest, Saved
from tracekit.format.regions import committed_regions
from tracekit.format.state import Bytes
from tracekit.protocol import TraceSink
from tracekit.read.stored import read_region
from tracekit.supervision import open_reader
from tracekit.write.destination import Destination
from tracekit.write.integrity import kept_by_append, kept_by_resizing

# The first state sizes the stripes, and later ones may be larger.
_MIN_FIRST_STATE_BYTES = 64 * KIB


class WriteSession:
    """A sink that is open for writing, and what was stored in it since its last commit.

    Before a call that replaces anything, it checks that the target is still this writer's, and
    that the draws which the sink would rewrite can be read. It is for one thread at a time.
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
        self.destination, self.sink, self._is_new = destination, sink, is_new
        self.block_bytes = block_bytes
        """The most bytes of shards that one append may touch, unless a single shard is larger."""
        self.committed = manifest
        self._pending = dataclasses.replace(manifest, writer=uuid.uuid4().hex)

    def declare(self, layout: Layout) -> None:
        """Make exactly these arrays exist."""
        self._check_still_ours()
        with self._naming_damage():
            self.sink.declare(layout)

    def write(self, pieces: Iterable[Piece]) -> None:
        """Cut pieces at the edges of shards, and append them to the sink a block at a time."""
        info = self.destination.info
        for block in _blocks(pieces, self.block_bytes):
            if not info.detects_takeover:
                self._check_still_ours()
            self._check_shards_rewritten_by(block)
            self.sink.append(block)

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
        groups = changes.get("layout", self._pending.layout).groups
        counts = {g: row for g, row in {**self._pending.counts, **counts}.items() if g in groups}
        manifest = dataclasses.replace(self._pending, counts=counts, **changes)
        self._check_still_ours()
        ends_short = any(manifest.shape_of(a) != a.shape for a in manifest.layout.arrays)
        has_new_work = counts != last.counts or manifest.checkpoint != last.checkpoint
        # Cutting a trace short may take long or meet damage, so its draws are secured first.
        if not finalize or (ends_short and has_new_work):
            with self._naming_damage():
                self._store_manifest(manifest)
            self._note_commit(manifest)
        if finalize:
            if ends_short:
                self.check_last_shards(manifest.counts)
            with self._naming_damage():
                self.sink.finalize(manifest)
            self._note_commit(manifest)
            self._check_readers_see_it()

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

    def clear(self) -> None:
        """Remove the trace at the target, or what a run left there before its first commit."""
        self.sink.clear()

    def close(self) -> None:
        """Release the sink's files and its lock, without committing."""
        self.sink.close()

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Read a region within one shard, or raise a `FormatError` that names it."""
        try:
            return read_region(self.sink, self.destination.target, array, region)
        except FormatError:
            self._check_still_ours()  # A store that is gone or out of reach is not damaged.
            raise

    def check_last_shards(self, counts: Mapping[str, Sequence[int]]) -> None:
        """Read the shards in which these groups' chains end, before the trace changes shape."""
        for array in self.committed.layout.arrays:
            if array.role == "draws" and array.group in counts:
                self._check_readable(array, kept_by_resizing(array, counts[array.group]))

    def _store_manifest(self, manifest: Manifest) -> None:
        self.sink.commit(manifest)

    def _note_commit(self, manifest: Manifest) -> None:
        self.committed = self._pending = manifest
        self._is_new = False

    def _check_shards_rewritten_by(self, block: Block) -> None:
        uncommitted = self.destination.info.detects_damage
        for piece in (piece for piece in block if piece.array.role == "draws"):
            counts = self.committed.counts.get(piece.array.group) or (0,) * piece.array.shape[0]
            regions = kept_by_append(piece, counts, uncommitted=uncommitted)
            self._check_readable(piece.array, regions)

    def _check_readable(self, array: ArraySpec, regions: Iterable[Region]) -> None:
        for region in regions:
            self.read(array, region)

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        """If a sink that copies the trace meets damage, find it, so the error names its draws."""
        try:
            yield
        except FormatError:
            if not self._is_new:
                for array in self.committed.layout.arrays:
                    self._check_readable(array, committed_regions(self.committed, array))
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
