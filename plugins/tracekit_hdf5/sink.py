"""The sink. Draws go into the file in place; a change of structure is a copy and a rename."""

import contextlib
import functools
import os
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import h5py
from numpy.typing import NDArray

from tracekit import (
    ArraySpec,
    Block,
    FormatError,
    InputError,
    Layout,
    Manifest,
    Piece,
    Region,
    Target,
    TargetError,
    TracekitWarning,
)
from tracekit_hdf5 import additions, structure
from tracekit_hdf5.disk import LocalFile, Ownership
from tracekit_hdf5.reading import OpenTrace, ReadsAdditions
from tracekit_hdf5.tracefile import SLOT_OVERHEAD, TraceFile
from tracekit_zarr.folder import sync_path
from tracekit_zarr.locks import taken_over
from tracekit_zarr.user_data import goes_with_trace, name_taken

if TYPE_CHECKING:
    import xarray as xr


class HDF5Sink(ReadsAdditions):
    def __init__(self, target: Target, writable: bool, path: Path | None = None) -> None:
        """`path` is where a remote target is staged."""
        if path is None and (target.sink_options or target.storage_options):
            raise InputError(
                "For a local file the hdf5 sink takes no sink_options or storage_options. It "
                "cannot compress: a kill or a full disk would corrupt the file. Zarr can."
            )
        self._target = target
        self._path = Path(os.path.realpath(path or target.location))
        if self._path.is_dir():
            raise TargetError(f"{target} is a folder, not a trace in HDF5. Check the path.")
        self._ownership = Ownership(self._path, target) if writable else None
        self._file: TraceFile | None = None
        self._disk: LocalFile | None = None
        self._layout = Layout(())
        self._drafting = False  # whether the open file is a new one that no commit has published
        self._last_seen: list[Manifest | None] = []
        """What `manifest` last returned, as a list that is empty until it has returned."""

    def manifest(self) -> Manifest | None:
        if self._drafting:
            with contextlib.closing(HDF5Sink(self._target, False, self._path)) as reader:
                return reader.manifest()
        self._last_seen = []
        if self._disk is None or not self._disk.is_at(self._path):
            self._forget()
            if self._path.exists() and self._path.stat().st_size:
                check = self._ownership.check_ticket if self._ownership else None
                self._disk = LocalFile(self._path, check)
        manifest = None
        if self._disk is not None:
            self._file = self._file or TraceFile(self._disk, self._target)
            manifest = self._file.manifest()
        self._layout, self._last_seen = manifest.layout if manifest else Layout(()), [manifest]
        return manifest

    def declare(self, layout: Layout) -> None:
        self._take_over()
        if self._file is None:
            self.manifest()
        file, arrays = self._file, [array for array in layout.arrays if array.dtype != "str"]
        if (
            not file
            or layout != self._layout
            or file.built_groups not in (None, list(layout.groups))
            or any(file.length(array) != array.shape for array in arrays)
        ):
            self._rebuild(layout)

    def append(self, block: Block) -> None:
        ownership = self._take_over()
        for piece in block:
            if piece.array.dtype != "str":
                self._open_file().write(piece)
                continue
            if not self._drafting:  # text goes on HDF5's heap, which is metadata
                self._rebuild(self._layout)
            _write_text(ownership.draft, piece)

    def commit(self, manifest: Manifest) -> None:
        ownership = self._take_over()
        needed = len(manifest.to_json()) + SLOT_OVERHEAD
        if needed > self._open_file().slot_bytes:
            self._rebuild(manifest.layout, slot_bytes=2 * needed)
        self._open_file().commit(manifest)
        if self._drafting:
            ownership.publish(ownership.draft)
            self._drafting = False
        ownership.check()

    def finalize(self, manifest: Manifest) -> None:
        self.commit(manifest)
        file = self._open_file()
        drawn = [array for array in manifest.layout.arrays if array.role == "draws"]
        if all(file.length(array) == manifest.shape_of(array) for array in drawn):
            return
        try:
            self._rebuild(manifest.layout, counts=manifest.counts)
            self.commit(manifest)
        except OSError as error:
            warnings.warn(
                f"{self._target} could not be cut to its committed draws ({error.strerror}). "
                "tracekit reads it correctly; other readers see zeros after those draws. "
                "`tracekit convert` makes an exact copy.",
                TracekitWarning,
                stacklevel=2,
            )

    def read(self, array: ArraySpec, region: Region) -> NDArray[Any]:
        return self._open_file().read(array, region)

    def clear(self) -> None:
        ownership = self._take_over()
        if self._drafting:
            self._forget()
        try:
            with self._users_data() as kept:
                if not kept:
                    ownership.remove()
                    return
                ownership.start_draft()
                structure.build(ownership.draft, Layout(()), SLOT_OVERHEAD)
                self._copy_into(ownership.draft, kept)
            ownership.publish(ownership.draft)
        finally:
            ownership.draft.unlink(missing_ok=True)
            self._forget()

    def discard(self) -> None:
        """Remove the whole file, which was staged for an upload."""
        ownership = self._take_over()
        self._forget()
        ownership.remove()
        ownership.give_up_ticket()
        self._last_seen = []

    def close(self) -> None:
        try:
            self._forget()
        finally:
            if self._ownership is not None:
                self._ownership.release()

    def replace_with(self, staged: Target) -> None:
        ownership = self._take_over()
        with self._users_data() as kept:
            if kept:
                self._copy_into(Path(staged.location), kept)
        ownership.publish(Path(staged.location))
        self._forget()

    def store_additions(
        self,
        group: str,
        attrs: Mapping[str, Mapping[str, Any]],
        variables: "xr.Dataset | None",
        block_bytes: int,
    ) -> None:
        ownership = self._take_over()
        path = ownership.draft if self._drafting else self._path
        if variables is not None and group in self.added_groups():
            with h5py.File(path, "r+", locking=False) as file:
                names = {f"/{group}/{name}" for name in (*variables.variables, *variables.dims)}
                older = [each for each in file[group].values() if isinstance(each, h5py.Dataset)]
                for each in older:
                    self._require_older_copy(each, names)
                for each in older:
                    del file[each.name]
        additions.store_additions(path, group, attrs, variables, block_bytes)

    def open_trace(self) -> OpenTrace | None:
        if self._file is None:
            self.manifest()
        if self._file is None:
            return None
        return OpenTrace(self._file, self._layout, functools.partial(_open_picklable, self._path))

    def _take_over(self) -> Ownership:
        """Before the first change, take the file from any other writer, unless it has moved on.

        What the caller decided rests on the manifest that it read, so that must still be there.
        """
        ownership, seen = self._ownership, self._last_seen
        assert ownership is not None, "the sink was opened for reading"
        if not ownership.is_taken:
            self._require_manifest(seen)  # a writer that is getting on is not disturbed
            ownership.take()
            self._require_manifest(seen)
        ownership.check()
        return ownership

    def _require_manifest(self, seen: list[Manifest | None]) -> None:
        if seen and [self.manifest()] != seen:
            raise taken_over(self._target)

    @contextlib.contextmanager
    def _users_data(self) -> Iterator[list[Any]]:
        """Open the added groups and variables that outlive this trace."""
        with contextlib.suppress(FormatError):  # a damaged trace may be replaced too
            self.manifest()
        if self._file is None:
            yield []
            return
        with self._file.open_h5() as file:
            added = additions.added_objects(file, self._layout)
            yield [a for a in added if a.parent.name == "/" and not goes_with_trace(a.name[1:])]

    def _copy_into(self, path: Path, added: list[Any]) -> None:
        with h5py.File(path, "r+", locking=False) as file:
            self._require_free(structure.built_groups(file) or (), added)
            for each in (each for each in added if each.name in file):
                self._require_older_copy(each, file)
            additions.copy_objects([each for each in added if each.name not in file], file)
        sync_path(path)

    def _require_older_copy(self, node: Any, replacement: Container[str]) -> None:
        """Refuse to replace a user's group that holds anything which its replacement lacks."""
        for each in additions.with_descendants(node):
            if each.name not in replacement:
                raise name_taken(self._target, each.name[1:])

    def _require_free(self, groups: Iterable[str], added: Iterable[Any]) -> None:
        if clashes := set(groups) & {each.name[1:] for each in added}:
            raise name_taken(self._target, min(clashes))

    def _open_file(self) -> TraceFile:
        if self._file is None:
            self.manifest()
        if self._file is None:
            raise TargetError(f"There is no trace at {self._target}. Check the path.")
        return self._file

    def _forget(self) -> None:
        if self._disk is not None:
            self._disk.handle.close()
        if self._drafting and self._ownership is not None:
            self._ownership.draft.unlink(missing_ok=True)
        self._file, self._disk, self._layout, self._drafting = None, None, Layout(()), False

    def _rebuild(
        self,
        layout: Layout,
        counts: Mapping[str, tuple[int, ...]] | None = None,
        slot_bytes: int = 0,
    ) -> None:
        """Start a draft with the values that carry over. The next commit publishes it."""
        old, old_disk, kept = self._file, self._disk, {a.path: a for a in self._layout.arrays}
        # Room for a manifest's layout, its counts, and the attributes in their longer, exact form.
        chains = sum(array.shape[0] for array in layout.arrays if array.name == "chain")
        estimate = 2**16 + 2 * len(ascii(layout)) + 20 * chains
        ownership, disk = self._take_over(), None
        ownership.start_draft()
        try:
            slot_bytes = max(slot_bytes, estimate, old.slot_bytes if old else 0)
            structure.build(ownership.draft, layout, slot_bytes, counts)
            if old is not None:
                with old.open_h5() as source, h5py.File(ownership.draft, "r+", locking=False) as to:
                    added = list(additions.added_objects(source, self._layout))
                    self._require_free(layout.groups, added)
                    additions.copy_attrs_and_links(source, self._layout, to)
                    additions.copy_objects(added, to)
            disk = LocalFile(ownership.draft, ownership.check_ticket)
            new = TraceFile(disk, self._target)
            for array in layout.arrays:
                if old and array.path in kept:
                    for piece in self._kept_pieces(old, kept[array.path], array):
                        if array.dtype == "str":
                            _write_text(ownership.draft, piece)
                        else:
                            new.write(piece)
        except BaseException:
            if disk is not None:
                disk.handle.close()
            ownership.draft.unlink(missing_ok=True)
            raise
        if old_disk is not None:
            old_disk.handle.close()
        self._file, self._disk, self._layout, self._drafting = new, disk, layout, True

    def _kept_pieces(self, old: TraceFile, was: ArraySpec, array: ArraySpec) -> Iterator[Piece]:
        """Read and check what an array holds, so that no damage gets a new checksum."""
        if array.dtype == "str":
            both = (slice(0, min(was.shape[0], array.shape[0])),)
            yield Piece(array, both, old.read(was, both))
            return
        counts = old.committed_counts(array.group)
        for region in old.written(was):
            try:
                yield Piece(array, region, old.read(was, region))
            except OSError as error:
                # A kill may tear a spare slot, or draws past the commit. They are left out, and
                # should any of them matter after all, they then read as missing.
                if array.role == "state":
                    continue
                if array.role == "draws" and region[1].start >= max(counts[region[0]], default=0):
                    continue
                raise FormatError(f"{array.path} in {self._target} is damaged: {error}.") from error


def _open_picklable(path: Path) -> IO[bytes]:
    import fsspec

    file: IO[bytes] = fsspec.filesystem("file").open(path)
    return file


def _write_text(path: Path, piece: Piece) -> None:
    with h5py.File(path, "r+", locking=False) as file:
        file[piece.array.path][piece.region] = piece.values
