"""What an importer works with: a foreign store's arrays, and how to read them as a trace."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from fsspec import AbstractFileSystem

from tracekit.format.arrays import Region
from tracekit.format.manifest import Status
from tracekit.format.schema import SAMPLE_DIMS
from tracekit.target import Target

MANIFEST_KEY = "tracekit_manifest"
"""A store with this name at its root is tracekit's own, even if it has no commit yet."""


@dataclass(frozen=True)
class Array:
    """One array as it is stored. `read_into(region, out)` copies a region's values into `out`."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...] | None
    attrs: dict[str, object]
    read_into: Callable[[Region, np.ndarray], None]
    has_chunk: Callable[[tuple[int, ...]], bool] = lambda _: True
    """Tells whether the chunk at a position in the grid of chunks was ever written."""
    files: Callable[[Region], Iterable[str]] = lambda _: [""]
    """Lists the files that hold a region, by their paths in the store, which may be one file."""

    @property
    def chunk_draws(self) -> int:
        """The number of draws in a chunk, for an array that leads with (chain, draw)."""
        return (self.chunks or self.shape)[1]

    def has_draws(self, chain: int, row: int) -> bool:
        """Return whether the first chunk in a chain's `row`-th row of chunks was written."""
        return self.has_chunk((chain, row, *[0] * (len(self.shape) - 2)))


@dataclass(frozen=True)
class Group:
    """One group. An array is None if it cannot be read, or only by running code from the store."""

    attrs: dict[str, object]
    arrays: Mapping[str, Array | None] = field(default_factory=dict)


Tree: TypeAlias = dict[str, Group]
"""A store's groups by name, with its root under "". Only a flat file has no "posterior"."""


class Place(NamedTuple):
    """The array of a tree that holds a variable, and where in it the variable's draws begin."""

    group: str
    name: str
    first_draw: int = 0


@dataclass
class Interpretation:
    """How to read a tree as a trace."""

    library: str
    groups: dict[str, dict[str, Place]]
    """The trace's groups, each with its variables and coordinates."""
    counts: dict[str, list[int]] = field(default_factory=dict)
    """The real draws in each chain, for groups whose arrays may claim more."""
    status: Status = "complete"
    notes: list[str] = field(default_factory=list)
    """Where the trace differs from the store. The user gets these as a warning."""

    @classmethod
    def as_stored(cls, library: str, tree: Tree) -> "Interpretation":
        """Take every array as it stands. An importer starts from this, and corrects it."""
        groups = {
            name: {array: Place(name, array) for array in group.arrays}
            for name, group in tree.items()
            if name and not name.startswith("_")
        }
        return cls(library, groups)

    def note_missing_draws(self, counts: list[int], claimed: int, status: Status) -> None:
        """If a chain has fewer draws than the store claims, add a note and set this status."""
        fewest, most = min(counts), max(counts)
        if fewest < claimed:
            self.status = status
            held = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
            self.notes.append(
                f"it claims {claimed:,} draws a chain but holds {held}, and only those are shown"
            )


Format: TypeAlias = Callable[[Target, AbstractFileSystem, str], AbstractContextManager[Tree | None]]
"""Opens a target, which is at this path of this file system. Gives None for any other format."""

Library: TypeAlias = Callable[[Tree], Interpretation | None]
"""Interprets a tree, or returns None if another library wrote it."""


def sampled_arrays(tree: Tree, group: str) -> dict[str, Array]:
    """Return the arrays of a group that lead with (chain, draw). A missing group has none."""
    arrays = tree[group].arrays.items() if group in tree else ()
    return {name: array for name, array in arrays if array and array.dims[:2] == SAMPLE_DIMS}
