"""Finding the importers for a store, and presenting it as a sink that only reads."""

import contextlib
import dataclasses
import functools
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias, cast

import fsspec
import numpy as np

from tracekit.budget import FLOAT64_BYTES, MIB
from tracekit.errors import TargetError, warn
from tracekit.format.arrays import ArraySpec, Region, draw_nbytes
from tracekit.format.manifest import Manifest
from tracekit.format.schema import WARMUP_PREFIX
from tracekit.protocol import PROTOCOL_VERSION, SinkInfo, TraceSink
from tracekit.read.importers import (
    arviz,
    datatree,
    emcee,
    flat,
    netcdf,
    netcdf3,
    nutpie,
    pymc,
    zarr,
)
from tracekit.read.importers.cmdstan.run import find_run
from tracekit.read.importers.cmdstan.values import parsing_bytes
from tracekit.read.importers.decoding import DecodedArray
from tracekit.read.importers.interface import (
    Array,
    Format,
    Group,
    Interpretation,
    Library,
    Place,
    Tree,
)
from tracekit.read.importers.manifest import Contents, ManifestBuilder
from tracekit.read.importers.versions import FileVersions
from tracekit.read.source import StoredSource
from tracekit.redaction import errors_without_secrets
from tracekit.registry import sink_errors
from tracekit.target import Target

# Each list is tried in order. ArviZ's importer takes any tree, so it comes last.
FORMATS: list[Format] = [netcdf.open_tree, netcdf3.open_tree, emcee.open_tree, zarr.open_tree]
LIBRARIES: list[Library] = [
    pymc.interpret,
    nutpie.interpret,
    emcee.interpret,
    flat.interpret,
    arviz.interpret,
]

_TreeOpener: TypeAlias = Callable[[], AbstractContextManager[Tree]]

_CHUNK_COPIES = 3  # as it is stored, decoded and returned
_MAX_KEPT_BY_MALLOC = 32 * MIB  # glibc keeps freed allocations for reuse only up to this size


class ForeignSource(StoredSource):
    """The source of a trace that another library wrote."""

    is_foreign = True

    def reading_bytes(self, array: ArraySpec) -> int:
        """Return the memory that reading a chunk takes. It can be far larger than one of ours."""
        copies = _CHUNK_COPIES * array.shard_bytes
        return copies + min(copies, _MAX_KEPT_BY_MALLOC)


class StanSource(ForeignSource):
    """The source of a trace that is in Stan's CSV files."""

    def reading_bytes(self, array: ArraySpec) -> int:
        """Add the memory of the parser, which takes whole rows, whichever array is read."""
        return super().reading_bytes(array) + parsing_bytes(self._columns)

    @functools.cached_property
    def _columns(self) -> int:
        arrays = (a for a in self.manifest.layout.arrays if not a.group.startswith(WARMUP_PREFIX))
        return sum(draw_nbytes(a) for a in arrays if a.role == "draws") // FLOAT64_BYTES + 1


class TreeSource(ForeignSource):
    """The source of a trace that is an xarray DataTree."""

    is_in_memory = True


def tree_source(data: object) -> StoredSource:
    """Open a DataTree, which is read as the file of it would be."""
    tree, target = datatree.tree_of(data), Target("the DataTree")
    if "posterior" not in tree:
        raise TargetError("The DataTree has no posterior. Pass one that ArviZ would take.")
    return _source_of(
        TreeSource, target, lambda: contextlib.nullcontext(tree), tree, arviz.interpret(tree)
    )


def foreign_source(target: Target) -> StoredSource | None:
    """Open another library's store, or return None if no importer recognises the target."""
    open_tree = functools.partial(_open_tree, target)
    with (
        sink_errors(f"open {target}", "Check that it is whole."),
        errors_without_secrets(target),
        open_tree() as tree,
    ):
        if not tree:
            return None
        interpretation = next(filter(None, (interpret(tree) for interpret in LIBRARIES)))
        unchanged = functools.partial(_open_unchanged, FileVersions.of(target, *_locate(target)))
        return _source_of(ForeignSource, target, unchanged, tree, interpretation)


def stan_source(targets: Sequence[Target]) -> StoredSource | None:
    """Open the files of a run of Stan, or return None if the targets lead to none."""
    shown = targets[0]
    if len(targets) > 1:
        shown = dataclasses.replace(shown, given_path=f"{shown} and {len(targets) - 1:,} more")
    elif not shown.scheme and os.path.isdir(shown.location):  # A copy may be stored in the folder.
        shown = dataclasses.replace(shown, location=os.path.join(shown.location, "*.csv"))
    with sink_errors(f"open {shown}", "Check that it is whole."), errors_without_secrets(shown):
        if (run := find_run(targets)) is None:
            return None
        with run.open_tree() as tree:
            return _source_of(StanSource, shown, run.open_tree, tree, run.interpret(tree))


def _source_of(
    kind: type[ForeignSource],
    target: Target,
    open_tree: _TreeOpener,
    tree: Tree,
    interpretation: Interpretation,
) -> StoredSource:
    """Build the manifest of a tree, and warn of any way in which it differs from the store."""
    builder = ManifestBuilder(tree, interpretation)
    if "posterior" not in builder.counts:
        raise TargetError(
            f"The posterior of {target} has no variable with the dimensions chain and draw. "
            "Unstack them, or read it with xarray."
        )
    manifest, library = builder.manifest(uuid.uuid4().hex), interpretation.library
    if builder.notes:
        warn(f"{library} wrote {target}: {'; '.join(builder.notes)}. It is unchanged.")
    open_sink = cast(
        Callable[[Target, bool], TraceSink],
        functools.partial(_ReadOnlySink, manifest, builder.contents, open_tree),
    )
    info = SinkInfo(name=library, open=open_sink, protocol_version=PROTOCOL_VERSION)
    return kind(info, target, manifest)


def _locate(target: Target) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return a target's file system, with nothing cached, and its path there."""
    fs, path = fsspec.filesystem("file"), target.location
    if target.scheme:
        fs, path = fsspec.core.url_to_fs(target.location, **target.storage_options)
        fs.invalidate_cache()
    return fs, path


@contextlib.contextmanager
def _open_unchanged(versions: FileVersions) -> Iterator[Tree]:
    """Open a store again, so that each read raises unless its files are still these versions."""
    fs, _ = _locate(versions.target)

    def guarded(array: Array) -> Array:
        def read_into(region: Region, out: np.ndarray) -> None:
            try:
                array.read_into(region, out)
            finally:
                versions.require_same(fs, array.files(region))

        return dataclasses.replace(array, read_into=read_into)

    with _open_tree(versions.target) as tree:
        yield {
            name: Group(
                group.attrs, {n: array and guarded(array) for n, array in group.arrays.items()}
            )
            for name, group in tree.items()
        }


@contextlib.contextmanager
def _open_tree(target: Target) -> Iterator[Tree]:
    """Open the target with the first format that recognises it. If none does, the tree is empty."""
    fs, path = _locate(target)
    for open_format in FORMATS:
        with open_format(target, fs, path) as tree:
            if tree is not None:
                yield tree
                return
    yield {}


class _ReadOnlySink:
    """The part of `TraceSink` that a reader calls. It opens the store at the first read."""

    def __init__(
        self,
        manifest: Manifest,
        contents: Contents,
        open_tree: _TreeOpener,
        target: Target,
        writable: bool,
    ) -> None:
        if writable:
            raise TargetError(
                f"Another library wrote {target}, and tracekit does not change it. "
                "Make a copy with tracekit.convert, and use that."
            )
        self._manifest, self._contents, self._open_tree = manifest, contents, open_tree
        self._target, self._files = target, contextlib.ExitStack()
        self._tree: Tree | None = None

    def manifest(self) -> Manifest:
        return self._manifest

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        place = self._contents.get(array.path)
        if place is None:
            return np.arange(region[0].start, region[0].stop)
        if not isinstance(place, Place):
            return place[region].copy()
        self._tree = self._tree or self._files.enter_context(self._open_tree())
        stored = self._tree.get(place.group, Group({})).arrays.get(place.name)
        if stored is None:
            raise TargetError(f"{self._target} was changed after it was opened. Open it again.")
        return DecodedArray(stored, place.first_draw).read(region)

    def close(self) -> None:
        self._tree = None
        self._files.close()
