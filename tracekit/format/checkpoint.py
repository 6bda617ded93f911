"""Where a checkpoint is stored: in one array of bytes, in which each entry has two slots.

A commit names the live slot, and the next state goes to the other. Slots are interleaved in
stripes of one shard, so that a larger state only makes the array longer.
"""

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tracekit.budget import KIB
from tracekit.errors import DAMAGE_ADVICE, FormatError
from tracekit.format.arrays import STATE_GROUP, ArraySpec, Layout, Piece, Region
from tracekit.format.chunks import MIN_SHARD_BYTES
from tracekit.format.manifest import Manifest, Saved
from tracekit.format.migrate import upgrade_probe
from tracekit.format.run_record import PROBES_ENTRY
from tracekit.format.state import Bytes, decode_state

Reader = Callable[[ArraySpec, Region], np.ndarray]


def state_array(layout: Layout) -> ArraySpec | None:
    """Return the array that holds the checkpoint, if there is one yet."""
    return next((array for array in layout.arrays if array.path == f"{STATE_GROUP}/slots"), None)


def with_slots(layout: Layout, entries: int, size: int, shard_bytes: int) -> Layout:
    """Return `layout` with slots of at least `size` bytes for each of `entries` states."""
    old = state_array(layout)
    if old and size <= old.shape[0] // (2 * entries):
        return layout
    size += size // 16 + KIB  # a header's numbers vary in length
    stripe = old.shards[0] if old else min(size, max(shard_bytes // 4, MIN_SHARD_BYTES))
    shape = (2 * entries * math.ceil(size / stripe) * stripe,)
    array = ArraySpec(
        group=STATE_GROUP,
        name="slots",
        dims=("slots",),
        shape=shape,
        dtype="uint8",
        chunks=(stripe,),
        shards=(stripe,),
        role="state",
        label="slots",
    )
    return dataclasses.replace(layout, arrays=(*(a for a in layout.arrays if a != old), array))


def slot_pieces(
    array: ArraySpec, entries: int, entry: int, slot: int, parts: Iterable[Bytes]
) -> Iterator[Piece]:
    """Yield an encoded state in whole stripes, so that what the slot held before is never read."""
    size, regions = array.shards[0], _stripes(array, entries, entry, slot)
    stripe, filled = np.zeros(size, np.uint8), 0
    for part in parts:
        while len(part):
            taken, part = part[: size - filled], part[size - filled :]
            stripe[filled : filled + len(taken)] = taken
            filled += len(taken)
            if filled == size:
                yield Piece(array, next(regions), stripe)
                stripe, filled = np.zeros(size, np.uint8), 0
    if filled:
        yield Piece(array, next(regions), stripe)


def describe_saved(slot: int, parts: Iterable[Bytes]) -> Saved:
    """Return the manifest's entry for an encoded state in this slot."""
    size = checksum = 0
    for part in parts:
        size, checksum = size + len(part), zlib.crc32(part.data, checksum)
    return Saved(slot, size, checksum)


def saved_pieces(manifest: Manifest, entry: int, read: Reader) -> Iterator[Piece]:
    """Yield the stripes of an entry's live slot, and raise at the end if they fail its checksum."""
    saved, array = manifest.checkpoint[entry], state_array(manifest.layout)
    if saved is None or array is None:
        return
    checksum, regions = 0, _stripes(array, len(manifest.checkpoint), entry, saved.slot)
    for start in range(0, saved.size, array.shards[0]):
        region = next(regions)
        piece = Piece(array, region, np.ascontiguousarray(read(array, region)))
        checksum = zlib.crc32(piece.values[: saved.size - start].data, checksum)
        yield piece
    if checksum != saved.checksum:
        raise FormatError(f"The trace's checkpoint fails its checksum. {DAMAGE_ADVICE}")


def load_state(manifest: Manifest, entry: int, read: Reader) -> Any:
    """Return the state in an entry of the checkpoint, or None if it was never saved."""
    if not any(manifest.checkpoint[entry : entry + 1]):
        return None
    return decode_state(np.concatenate([p.values for p in saved_pieces(manifest, entry, read)]))


def load_probes(manifest: Manifest, read: Reader) -> list[dict[str, Any]]:
    """Return the probes that a run of `tracekit.sample` has stored."""
    return list(map(upgrade_probe, load_state(manifest, PROBES_ENTRY, read) or ()))


def _stripes(array: ArraySpec, entries: int, entry: int, slot: int) -> Iterator[Region]:
    """Yield the regions of a slot's stripes, in order."""
    size = array.shards[0]
    for start in range((2 * entry + slot) * size, array.shape[0], 2 * entries * size):
        yield (slice(start, start + size),)
