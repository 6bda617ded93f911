"""The whole contract between tracekit and a storage adapter."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np
import pluggy

from tracekit.errors import SinkError
from tracekit.format.arrays import ArraySpec, Block, Layout, Region
from tracekit.format.manifest import Manifest
from tracekit.target import Target

if TYPE_CHECKING:
    import xarray as xr

PROTOCOL_VERSION = 1

hookimpl = pluggy.HookimplMarker("tracekit")
"""Marks a plugin's `tracekit_sinks()`, which returns a list of `SinkInfo`."""


_is_checked: ContextVar[bool | None] = ContextVar("is_checked", default=None)


def read_is_checked() -> bool:
    """Tell a sink's `read` whether tracekit will check the values, so that it need not."""
    return bool(_is_checked.get())


@contextlib.contextmanager
def checked_by_tracekit(is_checked: bool = True) -> Iterator[None]:
    """Set what `read_is_checked` returns. Of nested blocks, the outermost decides."""
    token = _is_checked.set(is_checked if (outer := _is_checked.get()) is None else outer)
    try:
        yield
    finally:
        _is_checked.reset(token)


class TraceSink(Protocol):
    """Named arrays and one small manifest, at one target.

    Calls are synchronous and never overlap, though they may come from different threads.
    A sink raises whatever its backend raises; the core adds the context.
    """

    def manifest(self) -> Manifest | None:
        """Return the last committed manifest, as stored now, or None if nothing was committed.

        Raises `TargetError` if the target holds something that is not a trace.
        """

    def declare(self, layout: Layout) -> None:
        """Make exactly these arrays exist.

        Called again to add a group, extend a run or trim one, but never to cut committed draws.
        Values inside both the old and the new shape are kept, and a crash before the next commit
        leaves the last one readable. Constants and coordinates are appended before that commit.
        """

    def append(self, block: Block) -> None:
        """Store each piece at its region. Storing a region again replaces it.

        Returns only when it holds no reference to the block: that is the sink's half of
        backpressure. Meanwhile it may use three times the size of the shards that it touches.
        """

    def commit(self, manifest: Manifest) -> None:
        """Make all earlier appends durable, then replace the manifest atomically."""

    def finalize(self, manifest: Manifest) -> None:
        """Commit for the last time, so any reader of the format sees `manifest.shape_of(array)`.

        Reads no draws, unless the run ended short and the format cannot shrink in place.
        Draws of chains that ran ahead of the others stay readable by `read`.
        """

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Read one appended region. Damage is an error, never a fill value."""

    def clear(self) -> None:
        """Remove the trace, if any, manifest first, and nothing that is not part of it."""

    def close(self) -> None:
        """Release files and locks without committing. A second call is harmless."""


class ConcurrentSink(TraceSink, Protocol):
    """What a sink adds to take `concurrent_writers`, as a cluster needs.

    The writer still declares and commits. Guests, in other processes, append to shards that no one
    else is appending to. A writer's first `declare` or `clear` revokes every earlier ticket.
    """

    def admit(self, ticket: str) -> None:
        """For the writer: let a guest join with this ticket, even before there is a trace."""

    def revoke(self, ticket: str) -> None:
        """For the writer: from now on that guest replaces nothing that others store.

        That holds for an append that it has already begun, too: it may only seem to be dead.
        The one exception is a shard whose bytes are the same as when the guest last saw it.
        """

    def join(self, ticket: str) -> None:
        """Make a reader a guest. Raises unless it can see the ticket, and can write."""

    def sync(self) -> None:
        """For a guest: make its appends durable, so that the writer may commit them."""


class SwappingSink(TraceSink, Protocol):
    """What a sink adds to take `swaps`, so that a replacement need not be copied into place."""

    def replace_with(self, staged: Target) -> None:
        """Put the finalized trace at `staged`, a local path on this disk, in this one's place.

        A crash leaves one of the two whole. Whatever `clear` would keep is kept. A sink needs no
        such method for a URL.
        """


class EditableSink(TraceSink, Protocol):
    """What a sink adds to take `keeps_additions`: access to what other programs put in a trace.

    A group is named by its path, and the root by "". `declare` and `commit` keep all of it.
    """

    def added_groups(self) -> list[str]:
        """List the groups that are not in the manifest, each after its parent."""

    def added_attrs(self, group: str) -> dict[str, dict[str, Any]]:
        """Return the added attributes of a group, under "", and of the manifest's arrays in it."""

    def added_variables(self, group: str) -> "xr.Dataset | None":
        """Open the variables of a group that are not in the manifest, to be read on demand."""

    def store_additions(
        self,
        group: str,
        attrs: Mapping[str, Mapping[str, Any]],
        variables: "xr.Dataset | None",
        block_bytes: int,
    ) -> None:
        """Store what another trace's sink returned, loading about `block_bytes` at a time.

        tracekit calls `finalize` before this, and again after it.
        """


@dataclass(frozen=True, kw_only=True)
class SinkInfo:
    """What a plugin says about one sink. Making it must not import the backend."""

    name: str
    """The name by which a user chooses it."""
    open: Callable[[Target, bool], TraceSink]
    """`open(target, writable)`. It destroys nothing, and for a reader it creates nothing."""
    protocol_version: int
    """The version of the protocol that the adapter was written for, which is 1."""
    description: str = ""
    """One line for `tracekit sinks` to show."""
    suffixes: tuple[str, ...] = ()
    """Endings, such as ".zarr", that select this sink when the user names none."""
    schemes: tuple[str, ...] = ()
    """The URL schemes that it can reach, such as "s3", or "*" for any that fsspec knows."""
    stages_remote: bool = False
    """Whether a remote target is written locally, and appears only when it is finalized."""
    concurrent_writers: bool = False
    """Whether it is a `ConcurrentSink`."""
    plain_readers_see_commits: bool = False
    """Whether readers without tracekit see only committed draws while a run is unfinished."""
    plain_reader: Callable[[Target], Any] | None = None
    """Opens a finalized trace as an `xarray.DataTree`, with none of the sink's own code."""
    detects_damage: bool = False
    """Whether `read` raises for changed bytes, and can read what is not yet committed."""
    detects_takeover: bool = False
    """Whether every write raises `TargetError` once the target is no longer this writer's."""
    swaps: bool = False
    """Whether it is a `SwappingSink`."""
    keeps_additions: bool = False
    """Whether it is an `EditableSink`."""
    file_per_shard: bool = False
    """Whether each shard is a file, so that a disk needs as many inodes."""
    finalize_copies: bool = False
    """Whether finalizing a run that ended short copies it. A large one is then only committed."""

    def reaches(self, scheme: str | None) -> bool:
        """Return whether the sink can use a URL of this scheme. None stands for a local path."""
        return scheme is None or scheme in self.schemes or "*" in self.schemes

    @property
    def remote(self) -> bool:
        """Whether the sink can reach any URL."""
        return bool(self.schemes)


def open_sink(info: SinkInfo, target: Target, writable: bool) -> TraceSink:
    """Open a sink, and refuse one that lacks a method which its flags promise."""
    sink = info.open(target, writable)
    protocols: dict[str, type] = {"keeps_additions": EditableSink}
    if target.scheme is None:  # Only local traces are ever swapped.
        protocols = {"swaps": SwappingSink, **protocols}
    for flag, promised in protocols.items():
        methods = [name for name in vars(promised) if not name.startswith("_")]
        if getattr(info, flag) and (lacking := [m for m in methods if not hasattr(sink, m)]):
            sink.close()
            raise SinkError(
                f"The sink {info.name!r} sets {flag}, but has no method {lacking[0]!r}. "
                f"Add that, or set {flag}=False in its SinkInfo."
            )
    return sink


def as_swapping(info: SinkInfo, sink: TraceSink) -> SwappingSink | None:
    """Return the sink if it can swap traces."""
    return cast(SwappingSink, sink) if info.swaps else None


def as_editable(info: SinkInfo, sink: TraceSink) -> EditableSink | None:
    """Return the sink if it keeps what other programs add."""
    return cast(EditableSink, sink) if info.keeps_additions else None
