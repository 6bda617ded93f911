"""The named arrays that a sink stores, and pieces of them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

Region: TypeAlias = tuple[slice, ...]
"""One slice for each axis, each with a start and a stop and no step."""

Attributes: TypeAlias = Mapping[str, str | int | float]
Role: TypeAlias = Literal["draws", "constant", "coordinate", "range", "state"]

MAX_DIMENSIONS = 32  # HDF5's limit
STATE_GROUP = "tracekit_state"
STAND_IN = "tracekit_next_"
"""The prefix of a whole copy of a group, which stands in while the group is being replaced."""

NUMERIC_DTYPES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
)


@dataclass(frozen=True)
class ArraySpec:
    """One stored array. Its group, name and dims are safe as file names and in netCDF."""

    group: str
    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    """The name of a NumPy numeric type, or "str" for text held in an object array."""
    chunks: tuple[int, ...]
    """The best unit to read."""
    shards: tuple[int, ...]
    """The best unit to write: a multiple of `chunks`. No piece crosses a shard's edge."""
    role: Role
    """Draws lead with (chain, draw). A range is the coordinate 0, 1, 2... State is the bytes of
    checkpoints: it has no coordinate, and is best hidden from other readers."""
    label: str
    """The name as the user gave it."""
    attrs: Attributes = field(default_factory=dict, hash=False)

    @property
    def path(self) -> str:
        """The group and the name, as "group/name"."""
        return f"{self.group}/{self.name}"

    @property
    def numpy_dtype(self) -> np.dtype:
        """The dtype of the values that a sink takes and returns."""
        return np.dtype(object if self.dtype == "str" else self.dtype)

    @property
    def nbytes(self) -> int:
        """The size of the whole array."""
        return math.prod(self.shape) * self.numpy_dtype.itemsize

    @property
    def shard_bytes(self) -> int:
        """The size of one full shard."""
        return math.prod(self.shards) * self.numpy_dtype.itemsize


@dataclass(frozen=True)
class Layout:
    """Every array of a trace, and the attributes for its root and each of its groups."""

    arrays: tuple[ArraySpec, ...]
    attrs: Attributes = field(default_factory=dict, hash=False)

    @property
    def groups(self) -> tuple[str, ...]:
        """The names of the groups, in the order of their arrays."""
        return tuple(dict.fromkeys(array.group for array in self.arrays))


class Piece(NamedTuple):
    """Values for one region of one array, in its dtype. They need not be contiguous."""

    array: ArraySpec
    region: Region
    values: np.ndarray


Block: TypeAlias = tuple[Piece, ...]
"""Pieces that do not overlap, so a sink may write them in any order."""


class Overlap(NamedTuple):
    """What a region has in common with one tile of a regular grid."""

    tile: tuple[int, ...]
    """The tile's position in the grid."""
    in_array: Region
    in_tile: Region
    in_region: Region


def flat_positions(region: Region, shape: tuple[int, ...]) -> np.ndarray:
    """Return the position of each of a region's items in the flattened array."""
    positions = np.zeros((), np.intp)
    for axis, size in zip(region, shape, strict=True):
        positions = positions[..., None] * size + np.arange(axis.start, axis.stop)
    return positions.ravel()


def split_region(region: Region, tile: tuple[int, ...]) -> Iterator[Overlap]:
    """Cut `region` at the edges of chunks or shards of the shape `tile`, in C order.

    Each part is `(tile, in_array, in_tile, in_region)`: the tile's place in the grid, and the
    part's slices in each of those three.
    """
    if not region:
        yield Overlap((), (), (), ())
        return
    if any(axis.start >= axis.stop for axis in region):
        return
    axis, size = region[0], tile[0]
    for edge in range(axis.start - axis.start % size, axis.stop, size):
        start, stop = max(edge, axis.start), min(edge + size, axis.stop)
        for rest in split_region(region[1:], tile[1:]):
            yield Overlap(
                (edge // size, *rest.tile),
                (slice(start, stop), *rest.in_array),
                (slice(start - edge, stop - edge), *rest.in_tile),
                (slice(start - axis.start, stop - axis.start), *rest.in_region),
            )


def shard_regions(array: ArraySpec, region: Region) -> Iterator[Region]:
    """Cut `region` at the edges of the array's shards."""
    return (overlap.in_array for overlap in split_region(region, array.shards))


def shard_pieces(piece: Piece) -> Iterator[Piece]:
    """Yield a view of `piece` for each shard that it touches."""
    for overlap in split_region(piece.region, piece.array.shards):
        yield Piece(piece.array, overlap.in_array, piece.values[overlap.in_region or ...])


def shard_count(array: ArraySpec) -> int:
    """Return how many shards the whole array has."""
    sizes = zip(array.shape, array.shards, strict=True)
    return math.prod(math.ceil(size / shard) for size, shard in sizes)


def draw_nbytes(array: ArraySpec) -> int:
    """Return the size of one draw of one chain, in an array that leads with (chain, draw)."""
    return math.prod(array.shape[2:]) * array.numpy_dtype.itemsize


def whole(shape: tuple[int, ...]) -> Region:
    """Return the region that covers an array of this shape."""
    return tuple(slice(0, size) for size in shape)


def region_shape(region: Region) -> tuple[int, ...]:
    """Return the shape of the values in a region."""
    return tuple(axis.stop - axis.start for axis in region)


def region_size(region: Region) -> int:
    """Return the number of values in a region."""
    return math.prod(region_shape(region))
