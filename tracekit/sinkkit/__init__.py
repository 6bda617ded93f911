"""Public helpers for storage adapters. docs/adapters.md shows how to use them.

Only the names listed here are public; the modules behind them are not. An adapter needs none of
them. Importing this package loads no storage library.
"""

import typing

from tracekit.machine import release_free_memory
from tracekit.protocol import read_is_checked
from tracekit.redaction import secrets_of
from tracekit.sinkkit.additions import (
    belongs_to_run,
    copy_additions,
    is_reserved_name,
    name_taken_error,
    open_added_variables,
)
from tracekit.sinkkit.disk import copy_permissions, fsync, fsync_path, is_same_file
from tracekit.sinkkit.files import Files, LocalFolder
from tracekit.sinkkit.hdf5_heaps import HeapCheckingFile
from tracekit.sinkkit.locks import WriterLock, take_over, taken_over_error
from tracekit.sinkkit.remote import ObjectStore, open_filesystem, retry, s3_checksum_options
from tracekit.sinkkit.zarr_sink import ZarrLayoutSink

__all__ = [
    "Files",
    "HeapCheckingFile",
    "LocalFolder",
    "ObjectStore",
    "WriterLock",
    "ZarrLayoutSink",
    "ZarrStoreSink",
    "belongs_to_run",
    "copy_additions",
    "copy_permissions",
    "fsync",
    "fsync_path",
    "is_reserved_name",
    "is_same_file",
    "name_taken_error",
    "open_added_variables",
    "open_filesystem",
    "read_is_checked",
    "release_free_memory",
    "retry",
    "s3_checksum_options",
    "secrets_of",
    "take_over",
    "taken_over_error",
]


if typing.TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any name
    from tracekit.sinkkit.zarr_store import ZarrStoreSink
else:

    def __getattr__(name: str) -> object:
        """Import `ZarrStoreSink` on first use, as it loads zarr-python."""
        if name == "ZarrStoreSink":
            from tracekit.sinkkit.zarr_store import ZarrStoreSink

            return ZarrStoreSink
        raise AttributeError(f"module 'tracekit.sinkkit' has no attribute {name!r}")
