"""The sink for a local file. Draws are written in place.

A change of structure cannot be made safely in place. It builds a new file, the *draft*, which the
next commit renames over the old one.
"""

import contextlib
import functools
import os
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import fsspec
import h5py
import numpy as np

import tracekit
from tracekit import ArraySpec, Block, Layout, Manifest, Piece, Region, Target, sinkkit
from tracekit_hdf5 import additions, structure
from tracekit_hdf5.disk import FileOwnership, LocalFile
from tracekit_hdf5.tracefile import SLOT_HEADER, TraceFile

if TYPE_CHECKING:
    import xarray as xr

_UNREAD = object()
_COPY_BYTES = 2**20

# A generous first size for a manifest's slot. One that outgrows it costs a copy of the file.
_SLOT_BASE_BYTES = 2**16  # for the run's settings and progress
_SLOT_BYTES_PER_CHAIN = 20  # for its count of draws in one group
_SLOT_LAYOUT_FACTOR = 2  # on the layout's repr: attributes are stored again in their exact form


class HDF5Sink(additions.AdditionsReader):
    """A trace in one local netCDF-4 file. For a remote target, `path` is where it is staged."""

    def __init__(self, target: Target, writable: bool, path: Path | None = None) -> None:
        if path is None and (target.sink_options or target.storage_options):
            raise tracekit.InputError(
                "For a local file the hdf5 sink takes no sink_options or storage_options. It "
                "cannot compress: a kill or a full disk would corrupt the file. Zarr can."
            )
        self._target = target
        self._path = Path(os.path.realpath(path or target.location))
        if self._path.is_dir():
            raise tracekit.TargetError(
                f"{target} is a folder, not a trace in HDF5. Check the path."
            )
        self._owner = FileOwnership(self._path, target, is_private=bool(path)) if writable else None
        self._file: TraceFile | None = None
        self._is_draft = False  # whether `_file` is a draft that no commit has published
        self._last_manifest = _UNREAD  # what `manifest` last returned

    def manifest(self) -> Manifest | None:
        """Read the last committed manifest, reopening the file if it has been replaced."""
        if self._is_draft:
            with contextlib.closing(HDF5Sink(self._target, False, self._path)) as reader:
                return reader.manifest()
        self._last_manifest = _UNREAD
        if not (
            self._file and sinkkit.is_same_file(self._path, self._file.storage.handle.fileno())
        ):
            self._close_file()
            if self._path.exists() and self._path.stat().st_size:
                self._file = self._open(self._path)
        self._last_manifest = manifest = self._file.manifest() if self._file else None
        return manifest

    def declare(self, layout: Layout) -> None:
        """Start a draft, unless the file already has exactly this layout."""
        self._take_over()
        file = self.current_file()
        if (
            not file
            or layout != file.layout
            or file.built_groups not in (None, list(layout.groups))
            or any(file.shape(a) != a.shape for a in layout.arrays if a.dtype != "str")
            or additions.share_growing_draws(file)
        ):
            self._start_draft(layout)

    def append(self, block: Block) -> None:
        """Write each piece in place. Text goes on HDF5's heap, which needs a draft."""
        owner = self._take_over()
        with self._dropping_draft_on_error():
            for piece in block:
                if piece.array.dtype == "str" and not self._is_draft:
                    self._start_draft(self._require_file().layout)
                _write_piece(self._require_file(), owner.draft, piece)

    def commit(self, manifest: Manifest) -> None:
        """Store the manifest in the file, and publish the file if it is a draft."""
        owner = self._take_over()
        needed = len(manifest.to_json()) + SLOT_HEADER.size
        if needed > self._require_file().slot_bytes:
            self._start_draft(manifest.layout, min_slot_bytes=2 * needed)
        with self._dropping_draft_on_error():
            self._require_file().commit(manifest)
            if self._is_draft:
                owner.publish(owner.draft)
                self._is_draft = False
        owner.check()

    def finalize(self, manifest: Manifest) -> None:
        """Commit. If the run ended short, then replace the file by a copy of the right length."""
        self.commit(manifest)
        file = self._require_file()
        sampled = [array for array in manifest.layout.arrays if array.role == "draws"]
        if any(file.shape(array) != manifest.shape_of(array) for array in sampled):
            # The copy only gives back the room of the missing draws, so it need not succeed.
            with contextlib.suppress(OSError, additions.UnmovableError):
                self._start_draft(manifest.layout, counts=manifest.counts)
                self.commit(manifest)
        self._require_file().storage.sync()

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Return one region, and raise if a chunk is missing or fails its checksum."""
        return self._require_file().read(array, region)

    def clear(self) -> None:
        """Remove the file, or replace it by one that holds only the user's own data."""
        owner = self._take_over()
        if self._is_draft:
            self._close_file()
        try:
            with self._users_data() as kept:
                if not kept or self._target.replaces:  # nothing in such a place is the user's own
                    owner.remove()
                    return
                owner.start_draft()
                structure.build(owner.draft, Layout(()), SLOT_HEADER.size)
                self._copy_into(owner.draft, kept)
            owner.publish(owner.draft)
        finally:
            owner.draft.unlink(missing_ok=True)
            self._close_file()

    def discard(self) -> None:
        """Remove the whole file, which was staged for an upload."""
        owner = self._take_over()
        self._close_file()
        owner.remove()
        owner.give_up_ticket()
        self._last_manifest = _UNREAD

    def close(self) -> None:
        """Drop any draft, and release the ticket and the lock."""
        try:
            self._close_file()
        finally:
            if self._owner is not None:
                self._owner.release()

    def replace_with(self, staged: Target) -> None:
        """Rename the file `staged` over this one, or a copy of it with the user's own data."""
        owner, new = self._take_over(), Path(staged.location)
        try:
            with self._users_data() as kept:
                if kept:  # A crash could corrupt the file that gets them, so that is a draft.
                    owner.start_draft()
                    with new.open("rb") as source, owner.draft.open("wb") as draft:
                        while draft.write(source.read(_COPY_BYTES)):
                            tracekit.note_progress()
                    self._copy_into(owner.draft, kept)
            owner.publish(owner.draft if kept else new)
        finally:
            owner.draft.unlink(missing_ok=True)
        new.unlink(missing_ok=True)
        self._close_file()

    def store_additions(
        self,
        group: str,
        attrs: Mapping[str, Mapping[str, object]],
        variables: "xr.Dataset | None",
        block_bytes: int,
    ) -> None:
        """Add attributes and variables to a group, replacing an older copy of the variables."""
        owner = self._take_over()
        path = owner.draft if self._is_draft else self._path
        if variables is not None and group in self.added_groups():
            with structure.edit(path) as file:
                names = {f"/{group}/{name}" for name in (*variables.variables, *variables.dims)}
                older = [node for node in file[group].values() if isinstance(node, h5py.Dataset)]
                self._require_nothing_lost(older, names)
                for node in older:
                    del file[node.name]
        additions.store(path, group, attrs, variables, block_bytes)

    def current_file(self) -> TraceFile | None:
        """Return the draft or the file that is open, or else open the one at the path, if any."""
        if self._file is None:
            self.manifest()
        return self._file

    def _require_file(self) -> TraceFile:
        if (file := self.current_file()) is None:
            raise tracekit.TargetError(f"There is no trace at {self._target}. Check the path.")
        return file

    def _open(self, path: Path) -> TraceFile:
        disk = LocalFile(path, self._owner.check_ticket if self._owner else None)
        reopen = functools.partial(fsspec.filesystem("file").open, self._path)  # it can be pickled
        return TraceFile(disk, self._target, reopen)

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.close()
        if self._is_draft and self._owner is not None:
            self._owner.draft.unlink(missing_ok=True)
        self._file, self._is_draft = None, False

    @contextlib.contextmanager
    def _dropping_draft_on_error(self) -> Iterator[None]:
        """Go back to the committed file, so that no later commit publishes a damaged draft."""
        try:
            yield
        except BaseException:
            if self._is_draft:
                self._close_file()
            raise

    def _take_over(self) -> FileOwnership:
        """Take the file from any other writer before the first change, and check it before each."""
        owner, seen = self._owner, self._last_manifest
        assert owner is not None, "the sink was opened for reading"
        if not owner.has_ticket:
            sinkkit.take_over(
                self._target, owner.take_ticket, lambda: seen is _UNREAD or self.manifest() == seen
            )
        owner.check()
        return owner

    @contextlib.contextmanager
    def _users_data(self) -> Iterator[list[h5py.HLObject]]:
        """Open the added groups and variables that outlive this trace."""
        with contextlib.suppress(tracekit.FormatError):  # a damaged trace may be replaced too
            self.manifest()
        if self._file is None:
            yield []
            return
        with self._file.open_h5() as file:
            yield additions.users_data(file, self._file.layout)

    def _copy_into(self, path: Path, added: list[h5py.HLObject]) -> None:
        """Copy to the file at `path` those of the user's nodes that it has no newer copy of."""
        with structure.edit(path) as file:
            self._require_free(structure.built_groups(file) or (), added)
            self._require_nothing_lost([node for node in added if node.name in file], file)
            additions.copy_nodes([node for node in added if node.name not in file], file)
        sinkkit.fsync_path(path)

    def _require_nothing_lost(self, nodes: list[h5py.HLObject], kept: Container[str]) -> None:
        """Raise unless the paths of these nodes, and of all below them, are among those kept."""
        for node in additions.with_descendants(nodes):
            if node.name not in kept:
                raise sinkkit.name_taken_error(self._target, node.name[1:])

    def _require_free(self, groups: Iterable[str], added: list[h5py.HLObject]) -> None:
        """Raise if any of these names is taken by something that the user added."""
        if clashes := set(groups) & {node.name[1:] for node in added}:
            raise sinkkit.name_taken_error(self._target, min(clashes))

    def _start_draft(
        self,
        layout: Layout,
        counts: Mapping[str, tuple[int, ...]] | None = None,
        min_slot_bytes: int = 0,
    ) -> None:
        """Build a draft with all that carries over from the open file, and switch to it."""
        old = self._file
        chains = sum(array.shape[0] for array in layout.arrays if array.name == "chain")
        estimate = _SLOT_BASE_BYTES + _SLOT_BYTES_PER_CHAIN * chains
        estimate += _SLOT_LAYOUT_FACTOR * len(ascii(layout))
        slot_bytes = max(min_slot_bytes, estimate, old.slot_bytes if old else 0)
        owner = self._take_over()
        owner.start_draft()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(owner.draft.unlink, missing_ok=True)
            structure.build(owner.draft, layout, slot_bytes, counts)
            if old is not None:
                with old.open_h5() as source, structure.edit(owner.draft) as draft:
                    added = additions.added_nodes(source, old.layout)
                    self._require_free(layout.groups, added)
                    additions.copy_attrs_and_links(source, old.layout, draft)
                    additions.copy_nodes(added, draft)
            new = self._open(owner.draft)
            on_failure.callback(new.close)
            if old is not None:
                for piece in self._kept_pieces(old, layout):
                    _write_piece(new, owner.draft, piece)
                old.close()
            on_failure.pop_all()
        new.layout = layout
        self._file, self._is_draft = new, True

    def _kept_pieces(self, old: TraceFile, layout: Layout) -> Iterator[Piece]:
        """Read and check the values that `layout` keeps, so that no damage gets a new checksum."""
        old_arrays = {array.path: array for array in old.layout.arrays}
        for array in layout.arrays:
            if (was := old_arrays.get(array.path)) is None:
                continue
            if array.dtype == "str":
                both = (slice(0, min(was.shape[0], array.shape[0])),)
                yield Piece(array, both, old.read(was, both))
                continue
            counts = old.committed_counts(array.group)
            for region in old.written_regions(was):
                try:
                    yield Piece(array, region, old.read(was, region))
                except OSError as error:
                    # A kill may tear a spare checkpoint, or draws past the commit. They are left
                    # out, and should any of them matter after all, they then read as missing.
                    if array.role == "state" or (
                        array.role == "draws"
                        and region[1].start >= max(counts[region[0]], default=0)
                    ):
                        continue
                    message = f"{array.path} in {self._target} is damaged: {error}."
                    raise tracekit.FormatError(message) from error


def _write_piece(file: TraceFile, draft: Path, piece: Piece) -> None:
    """Write numbers to `file` in place, and text through h5py to the same file at `draft`."""
    if piece.array.dtype == "str":
        with structure.edit(draft) as h5:
            h5[piece.array.path][piece.region] = piece.values
    else:
        file.write(piece)
