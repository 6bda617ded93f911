"""Which stored draws a write would rewrite, and so must be read and checked first.

A sink that rewrites a shard gives it a new checksum. If the shard was damaged or missing, that
would turn the damage into data.
"""

from collections.abc import Iterator, Sequence

from tracekit.format.arrays import ArraySpec, Piece, Region, shard_regions, whole
from tracekit.format.regions import equal_runs


def kept_by_append(piece: Piece, counts: Sequence[int], *, uncommitted: bool) -> Iterator[Region]:
    """Yield the draws that share a shard with `piece`, and that appending it must keep.

    `counts` are each chain's committed draws. With `uncommitted`, the draws that were appended
    since the last commit are included.
    """
    array, (chains, draws, *rest) = piece.array, piece.region
    width, height = array.shards[:2]
    first_chain, first_draw = chains.start // width * width, draws.start // height * height

    def end_of(chain: int) -> int:
        if not chains.start <= chain < chains.stop:
            return min(counts[chain], first_draw + height)
        return int(draws.start if uncommitted else min(counts[chain], draws.start))

    sharing = range(first_chain, min(first_chain + width, len(counts)))
    for alike, end in equal_runs(sharing, end_of):
        if end > first_draw:
            yield (alike, slice(first_draw, end), *rest)


def kept_by_resizing(array: ArraySpec, counts: Sequence[int]) -> Iterator[Region]:
    """Yield the draws in the shards that extending, trimming or finalizing may rewrite.

    Those are the shards in which a chain ends, or in which the shortest chain does.
    """
    height, shortest = array.shards[1], min(counts)
    for chains, count in equal_runs(range(len(counts)), counts.__getitem__):
        for start in sorted({end - end % height for end in (shortest, count) if end % height}):
            draws = slice(start, min(start + height, count))
            yield from shard_regions(array, (chains, draws, *whole(array.shape[2:])))
