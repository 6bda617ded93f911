"""A sink that is open for writing, and what has been stored in it since its last commit."""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tracekit.budget import KIB
from tracekit.errors import FormatError, TargetError
from tracekit.format.arrays import ArraySpec, Block, Layout, Piece, Region
from tracekit.format.checkpoint import (
    describe_saved,
    load_state,
    slot_pieces,
    state_array,
    with_slots,
)
from tracekit.format.manifest import Manifest, Saved
from tracekit.format.regions import committed_regions
from tracekit.format.state import Bytes
from tracekit.protocol import TraceSink
from tracekit.read.source import read_region
from tracekit.supervision import open_reader
from tracekit.write.destination import Destination
from tracekit.write.integrity import kept_by_append, kept_by_resizing


class WriteSession:
    """Makes a writer's calls to its sink, which is handed at most `block_bytes` at once.

    Before a call that replaces anything, it checks that the target is still this writer's, and
    that the draws which the sink would rewrite can be read. It is for one caller at a time.
    """

    def __init__(
        self,
        destination: Destination,
        sink: TraceSink,
        manifest: Manifest,
        block_bytes: int,
        *,
        is_new: bool = False,
    ) -> None:
        """With `is_new`, `manifest` is not in the sink until the first commit."""
        self.destination, self.sink, self.block_bytes = destination, sink, block_bytes
        self.committed = manifest
        self._pending = dataclasses.replace(manifest, writer=uuid.uuid4().hex)
        self._is_new = is_new

    def declare(self, layout: Layout) -> None:
        """Make exactly these arrays exist."""
        self._check_still_ours()
        with self._naming_damage():
            self.sink.declare(layout)

    def write(self, pieces: Iterable[Piece]) -> None:
        """Append pieces that cross no shard's edge."""
        info = self.destination.info
        for block in blocks(pieces, self.block_bytes):
            if not info.detects_takeover:
                self._check_still_ours()
            self._check_kept_by(block)
            self.sink.append(block)

    def check_last_shards(self, counts: Mapping[str, Sequence[int]]) -> None:
        """Read the shards in which these groups' chains end, before the trace changes shape."""
        for array in self.committed.layout.arrays:
            if array.role == "draws" and array.group in counts:
                self._check_readable(array, kept_by_resizing(array, counts[array.group]))

    def save(self, entry: int, parts: Sequence[Bytes]) -> None:
        """Store an encoded state beside the committed one. The next commit makes it count."""
        checkpoint, live = list(self._pending.checkpoint), self.committed.checkpoint[entry]
        saved = checkpoint[entry] = describe_saved(1 - live.slot if live else 0, parts)
        # The first state sets the size of the stripes, and later ones may be far larger.
        size = saved.size if state_array(self._pending.layout) else max(saved.size, 64 * KIB)
        layout = with_slots(self._pending.layout, len(checkpoint), size, self.block_bytes)
        if layout is not self._pending.layout:
            self.declare(layout)
        array = state_array(layout)
        assert array is not None
        self.write(slot_pieces(array, len(checkpoint), entry, saved.slot, parts))
        self._pending = dataclasses.replace(
            self._pending, layout=layout, checkpoint=tuple(checkpoint)
        )

    def adopt(self, entry: int, saved: Saved | None) -> None:
        """As `save`, for a state that a guest has stored."""
        checkpoint = list(self._pending.checkpoint)
        checkpoint[entry] = saved
        self._pending = dataclasses.replace(self._pending, checkpoint=tuple(checkpoint))

    def load(self, entry: int) -> Any:
        """The state that was saved last, or None."""
        return load_state(self._pending, entry, self.read)

    def commit(
        self, counts: Mapping[str, tuple[int, ...]], *, finalize: bool = False, **changes: Any
    ) -> None:
        """`changes` are to other fields of the manifest."""
        groups = changes.get("layout", self._pending.layout).groups
        counts = {g: row for g, row in {**self._pending.counts, **counts}.items() if g in groups}
        manifest = dataclasses.replace(self._pending, counts=counts, **changes)
        self._check_still_ours()
        ends_short = any(manifest.shape_of(a) != a.shape for a in manifest.layout.arrays)
        last = self.committed
        has_new_work = counts != last.counts or manifest.checkpoint != last.checkpoint
        if not finalize or (ends_short and has_new_work):
            # Cutting a trace short may take long or meet damage, so its draws are secured first.
            with self._naming_damage():
                self.sink.commit(manifest)
            self._note_commit(manifest)
        if finalize:
            if ends_short:
                self.check_last_shards(manifest.counts)
            with self._naming_damage():
                self.sink.finalize(manifest)
            self._note_commit(manifest)
            self._check_readers_see_it()

    def mark_failed(self) -> None:
        """Record that the run failed, unless the trace is no longer this writer's."""
        # A commit that raised may still have landed, and must not be undone.
        stored = self.sink.manifest()
        if stored is not None and stored.writer == self._pending.writer:
            self._note_commit(stored)
            if stored.status == "running":
                progress = {**stored.progress, "reason": "error"}
                self.commit({}, finalize=True, status="failed", progress=progress)

    def read(self, array: ArraySpec, region: Region) -> Any:
        """Read one region, or raise a `FormatError` that names it."""
        try:
            return read_region(self.sink, self.destination.target, array, region)
        except FormatError:
            self._check_still_ours()  # a store that is gone or out of reach is not damaged
            raise

    def _note_commit(self, manifest: Manifest) -> None:
        self.committed = self._pending = manifest
        self._is_new = False

    def _check_kept_by(self, block: Block) -> None:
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
        """A sink that copies a trace may meet damage anywhere. Find it, so as to name its draws."""
        try:
            yield
        except FormatError:
            for array in self.committed.layout.arrays if not self._is_new else ():
                self._check_readable(array, committed_regions(self.committed, array))
            raise

    def _check_still_ours(self) -> None:
        if not self._is_new and not self.destination.is_staged:
            self._require_ours(self.sink.manifest())

    def _check_readers_see_it(self) -> None:
        """A sink may have written it all into a file that is no longer at the target."""
        info, target = self.destination.info, self.destination.target
        if not info.detects_takeover:
            with contextlib.closing(open_reader(info, target)) as reader:
                self._require_ours(reader.manifest())

    def _require_ours(self, stored: Manifest | None) -> None:
        target, writer = self.destination.target, self._pending.writer
        if stored is None:
            raise TargetError(f"{target} was moved or deleted while it was being written.")
        # Until this writer's first commit, the manifest must be the one that it resumed from.
        if stored.writer != writer and stored != self.committed:
            raise TargetError(
                f"Another writer has replaced {target}, or resumed it. "
                "Give each run its own target."
            )


def blocks(pieces: Iterable[Piece], limit: int) -> Iterator[Block]:
    """Pieces in blocks that touch at most `limit` bytes of shards, and no shard twice."""
    block: dict[tuple[object, ...], Piece] = {}
    size = 0
    for piece in pieces:
        array = piece.array
        shard = (
            array.path,
            *(a.start // n for a, n in zip(piece.region, array.shards, strict=True)),
        )
        if block and (size + array.shard_bytes > limit or shard in block):
            yield tuple(block.values())
            block, size = {}, 0
        block[shard] = piece
        size += array.shard_bytes
    if block:
        yield tuple(block.values())
