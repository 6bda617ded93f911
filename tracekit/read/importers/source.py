"""Finding the importers for a store, and presenting it as a sink that only reads."""

import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator
from typing import cast

import fsspec
import numpy as np

from tracekit.budget import MIB
from tracekit.errors import TargetError, warn
from tracekit.format.arrays import ArraySpec, Region
from tracekit.format.manifest import Manifest
from tracekit.protocol import PROTOCOL_VERSION, SinkInfo, TraceSink
from tracekit.read.importers import arviz, netcdf, nutpie, pymc, zarr
from tracekit.read.importers.decoding import DecodedArray
from tracekit.read.importers.interface import Format, Library, Place, Tree
from tracekit.read.importers.manifest import Contents, ManifestBuilder
from tracekit.read.stored import StoredSource
from tracekit.redaction import errors_without_secrets
from tracekit.registry import sink_errors
from tracekit.target import Target

# Each list is tried in order. ArviZ's importer takes any tree, so it comes last.
FORMATS: list[Format] = [netcdf.open_tree, zarr.open_tree]
LIBRARIES: list[Library] = [pymc.interpret, nutpie.interpret, arviz.interpret]

_CHUNK_COPIES = 3  # as it is stored, decoded and returned
_MAX_KEPT_BY_MALLOC = 32 * MIB  # glibc keeps freed allocations for reuse only up to this size


class ForeignSource(StoredSource):
    """The source of a trace that another library wrote."""

    is_foreign = True

    def reading_bytes(self, array: ArraySpec) -> int:
        """Return the memory that reading a chunk takes. It can be far larger than one of ours."""
        copies = _CHUNK_COPIES * array.shard_bytes
        return copies + min(copies, _MAX_KEPT_BY_MALLOC)


def foreign_source(target: Target) -> StoredSource | None:
    """Open another library's store, or return None if no importer recognises the target."""
    with (
        sink_errors(f"open {target}", "Check that it is whole."),
        errors_without_secrets(target),
        _open_tree(target) as tree,
    ):
        if not tree:
            return None
        interpretation = next(filter(None, (interpret(tree) for interpret in LIBRARIES)))
        builder = ManifestBuilder(tree, interpretation)
        if "posterior" not in builder.counts:
            raise TargetError(
                f"The posterior of {target} has no variable with the dimensions chain and draw. "
                "Unstack them, or read it with xarray."
            )
        manifest = builder.manifest(uuid.uuid4().hex)
    library = interpretation.library
    if builder.notes:
        warn(f"{library} wrote {target}: {'; '.join(builder.notes)}. It is unchanged.")
    open_sink = cast(
        Callable[[Target, bool], TraceSink],
        functools.partial(_ReadOnlySink, manifest, builder.contents),
    )
    info = SinkInfo(name=library, open=open_sink, protocol_version=PROTOCOL_VERSION)
    return ForeignSource(info, target, manifest)


@contextlib.contextmanager
def _open_tree(target: Target) -> Iterator[Tree]:
    """Open the target with the first format that recognises it. If none does, the tree is empty."""
    fs, path = fsspec.filesystem("file"), target.location
    if target.scheme:
        fs, path = fsspec.core.url_to_fs(target.location, **target.storage_options)
        fs.invalidate_cache()
    for open_format in FORMATS:
        with open_format(target, fs, path) as tree:
            if tree is not None:
                yield tree
                return
    yield {}


class _ReadOnlySink:
    """The part of `TraceSink` that a reader calls. It opens the store at the first read."""

    def __init__(
        self, manifest: Manifest, contents: Contents, target: Target, writable: bool
    ) -> None:
        if writable:
            raise TargetError(
                f"Another library wrote {target}, and tracekit does not change it. "
                "Make a copy with tracekit.convert, and use that."
            )
        self._manifest, self._contents, self._target = manifest, contents, target
        self._files = contextlib.ExitStack()
        self._tree: Tree | None = None

    def manifest(self) -> Manifest:
        return self._manifest

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        place = self._contents.get(array.path)
        if place is None:
            return np.arange(region[0].start, region[0].stop)
        if not isinstance(place, Place):
            return place[region].copy()
        self._tree = self._tree or self._files.enter_context(_open_tree(self._target))
        stored = self._tree[place.group].arrays[place.name]
        if stored is None:
            raise OSError("it has changed since it was opened")
        return DecodedArray(stored, place.first_draw).read(region)

    def close(self) -> None:
        self._tree = None
        self._files.close()
