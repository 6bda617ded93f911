"""A sink that is open for writing, and what has been stored in it since its last commit."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tracekit.arrays import Block, Piece
from tracekit.encoding.state import Bytes
from tracekit.layout.slots import load_state, slot_pieces, state_array, summarise, with_room
from tracekit.manifest import Manifest, Saved
from tracekit.protocol import TraceSink
from tracekit.sizes import KIB


class Store:
    """For one caller at a time. A sink is handed at most `block_bytes` at once."""

    def __init__(self, sink: TraceSink, manifest: Manifest, block_bytes: int) -> None:
        self.sink = sink
        self.committed = self._pending = manifest
        self.block_bytes = block_bytes

    def write(self, pieces: Iterable[Piece]) -> None:
        for block in blocks(pieces, self.block_bytes):
            self.sink.append(block)

    def save(self, entry: int, parts: Sequence[Bytes]) -> None:
        """Store an encoded state beside the committed one. The next commit makes it count."""
        checkpoint, live = list(self._pending.checkpoint), self.committed.checkpoint[entry]
        saved = checkpoint[entry] = summarise(1 - live.slot if live else 0, parts)
        # The first state sets the size of the stripes, and later ones may be far larger.
        size = saved.size if state_array(self._pending.layout) else max(saved.size, 64 * KIB)
        layout = with_room(self._pending.layout, len(checkpoint), size, self.block_bytes)
        if layout is not self._pending.layout:
            self.sink.declare(layout)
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
        return load_state(self._pending, entry, self.sink.read)

    def commit(
        self, counts: Mapping[str, tuple[int, ...]], *, finalize: bool = False, **changes: Any
    ) -> None:
        """`changes` are to other fields of the manifest."""
        groups = changes.get("layout", self._pending.layout).groups
        counts = {g: row for g, row in {**self._pending.counts, **counts}.items() if g in groups}
        manifest = dataclasses.replace(self._pending, counts=counts, **changes)
        (self.sink.finalize if finalize else self.sink.commit)(manifest)
        self.committed = self._pending = manifest

    def mark_failed(self) -> None:
        # A commit that raised may still have landed, and must not be undone.
        stored = self.sink.manifest()
        if stored is not None and stored.id == self.committed.id:
            self.committed = self._pending = stored
            if stored.status == "running":
                progress = {**stored.progress, "reason": "error"}
                self.commit({}, finalize=True, status="failed", progress=progress)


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
