"""The groups and arrays of another library's store, read-only and not yet interpreted."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from tracekit.format.arrays import Region

OUR_MARK = "tracekit_manifest"
"""A store with this at its root is a trace of ours, if perhaps one with no commit yet."""


@dataclass(frozen=True)
class Array:
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: Any
    chunks: tuple[int, ...] | None
    attrs: dict[str, Any]
    read_into: Callable[[Region, NDArray[Any]], None]
    has_chunk: Callable[[tuple[int, ...]], bool] = lambda _: True


@dataclass(frozen=True)
class Group:
    attrs: dict[str, Any]
    arrays: dict[str, Array | None] = field(default_factory=dict)
    """None for one that cannot be read, or not without running its code."""


Tree = dict[str, Group]
"""The root, under "", and the groups in it. Empty if the store is not another library's trace."""
