"""Where a trace is to be written, and the checks that come before any write to it."""

import contextlib
import math
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from tracekit.budget import format_size
from tracekit.errors import FormatError, InputError, TargetError, warn
from tracekit.format.arrays import ArraySpec, Layout, shard_count
from tracekit.protocol import SinkInfo, TraceSink
from tracekit.registry import sink_errors
from tracekit.supervision import open_supervised
from tracekit.target import Target

Share: TypeAlias = Callable[[ArraySpec], float]
"""Gives the fraction of an array that is still to be written."""

MANY_FILES = 100_000

_STAT_BLOCK_BYTES = 512
_FILES_BESIDE_SHARDS = 2  # Each array also has a folder and a file of metadata.
_UNWRITABLE_ADVICE = "Check that the location can be written to, or choose another."


@dataclass(frozen=True)
class Destination:
    """A target, the sink that writes it, and what to do with a trace that is already there."""

    info: SinkInfo
    target: Target
    overwrite: bool
    commit_interval: float = 30.0
    resume: bool = False

    def __post_init__(self) -> None:
        if self.resume and self.overwrite:
            raise InputError(
                "resume continues a trace, and overwrite replaces it. Choose one of them."
            )

    @property
    def is_staged(self) -> bool:
        """Whether the trace is written locally, and uploaded when it is finalized."""
        return self.info.stages_remote and self.target.scheme is not None

    def errors(
        self, verb: str, advice: str = _UNWRITABLE_ADVICE
    ) -> contextlib.AbstractContextManager[None]:
        """Turn a backend's exception into a `SinkError`: "Could not {verb} {target}..."."""
        return sink_errors(f"{verb} {self.target}", advice)

    def open(self) -> TraceSink:
        """Open the sink for writing, which takes its lock."""
        with sink_errors(f"open {self.target} for writing", _UNWRITABLE_ADVICE):
            return open_supervised(self.info, self.target, writable=True)

    def holds_trace(self, sink: TraceSink) -> bool:
        """Return whether there is a trace to overwrite. Raise if anything else is in the way."""
        with sink_errors(f"open {self.target} for writing", _UNWRITABLE_ADVICE):
            try:
                is_taken = sink.manifest() is not None
            except FormatError:
                is_taken = True
        if is_taken and not self.overwrite:
            raise TargetError(
                f"{self.target} already holds a trace. Choose another target, replace it with "
                "overwrite=True (--overwrite), or continue its run with resume=True (--resume)."
            )
        return is_taken

    def check_room(
        self,
        arrays: Iterable[ArraySpec],
        share: Share = lambda _: 1,
        *,
        replacing: bool = False,
    ) -> None:
        """Refuse a local disk that has too few bytes or inodes for these arrays.

        With `replacing`, what is at the target now counts as free.
        """
        if self.target.scheme is not None:
            return
        needed_bytes = needed_files = 0
        for array in arrays:
            needed_bytes += int(share(array) * array.nbytes)
            if self.info.file_per_shard:
                needed_files += int(share(array) * (shard_count(array) + _FILES_BESIDE_SHARDS))
        path = Path(self.target.location)
        existing = next(p for p in (path, *path.parents) if p.exists())
        free_bytes, disk = shutil.disk_usage(existing).free, os.statvfs(existing)
        free_files = disk.f_favail if disk.f_files else math.inf  # Some disks have no limit.
        if (
            replacing
            and existing == path
            and (needed_bytes > free_bytes or needed_files > free_files)
        ):
            for file in (path, *path.rglob("*")):
                status = file.lstat()  # A file with holes takes less than its size.
                free_bytes += min(status.st_size, _STAT_BLOCK_BYTES * status.st_blocks)
                free_files += 1
        if needed_bytes > free_bytes:
            raise TargetError(
                f"The trace needs {format_size(needed_bytes)}, and the disk of {self.target} has "
                f"{format_size(free_bytes)} free. Make room, choose another disk, or store less "
                "with var_names or thin."
            )
        if needed_files > free_files:
            raise TargetError(
                f"The trace needs {needed_files:,} files, and the disk of {self.target} has "
                f"{free_files:,} inodes free. Make room, raise memory_budget for larger shards, or "
                "use a .nc target, which is one file."
            )

    def warn_of_many_files(self, layout: Layout, remedy: str) -> None:
        """Warn if a layout has too many files. `remedy` says how this caller can get fewer."""
        files = sum(map(shard_count, layout.arrays))
        if self.info.file_per_shard and files > MANY_FILES:
            average = format_size(sum(array.nbytes for array in layout.arrays) / files)
            warn(
                f"The trace at {self.target} will have {files:,} files of about {average} each, "
                f"and so many are slow to write, read and delete. For fewer, {remedy}, or use a "
                ".nc target, which is one file."
            )
