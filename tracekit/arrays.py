"""The named arrays that a sink stores, and pieces of them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Region: TypeAlias = tuple[slice, ...]
"""One slice for each axis, each with a start and a stop and no step."""

Attributes: TypeAlias = Mapping[str, str | int | float]
Role: TypeAlias = Literal["draws", "constant", "coordinate", "range"]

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
    """Draws lead with (chain, draw). A range is the coordinate 0, 1, 2..."""
    label: str
    """The name as the user gave it."""
    attrs: Attributes = field(default_factory=dict, hash=False)

    @property
    def path(self) -> str:
        return f"{self.group}/{self.name}"

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(object if self.dtype == "str" else self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.numpy_dtype.itemsize


@dataclass(frozen=True)
class Layout:
    """Every array of a trace, and the attributes for its root and each of its groups."""

    arrays: tuple[ArraySpec, ...]
    attrs: Attributes = field(default_factory=dict, hash=False)

    @property
    def groups(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(array.group for array in self.arrays))


class Piece(NamedTuple):
    """Values for one region of one array, in its dtype. They need not be contiguous."""

    array: ArraySpec
    region: Region
    values: NDArray[Any]


Block: TypeAlias = tuple[Piece, ...]
"""Pieces that do not overlap, so a sink may write them in any order."""


def shard_regions(array: ArraySpec, region: Region) -> Iterator[Region]:
    """`region`, cut wherever it crosses the edge of a shard."""
    cuts = [
        [
            slice(max(edge, axis.start), min(edge + size, axis.stop))
            for edge in range(axis.start - axis.start % size, axis.stop, size)
            if axis.start < axis.stop
        ]
        for axis, size in zip(region, array.shards, strict=True)
    ]
    return itertools.product(*cuts)


def shard_pieces(piece: Piece) -> Iterator[Piece]:
    """Views of `piece`, one for each shard that it touches."""
    for region in shard_regions(piece.array, piece.region):
        within: list[Any] = [
            slice(part.start - whole.start, part.stop - whole.start)
            for part, whole in zip(region, piece.region, strict=True)
        ]
        yield Piece(piece.array, region, piece.values[(*within, ...)])


def whole(shape: tuple[int, ...]) -> Region:
    return tuple(slice(0, size) for size in shape)
