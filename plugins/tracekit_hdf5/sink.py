"""The sink. Draws go into the file in place; a change of structure is a copy and a rename."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
from tracekit_hdf5 import structure
from tracekit_hdf5.chunks import ChecksumError
from tracekit_hdf5.disk import LocalFile, WriterLock
from tracekit_hdf5.tracefile import SLOT_OVERHEAD, TraceFile
from tracekit_zarr.folder import sync_path


class HDF5Sink:
    def __init__(self, target: Target, writable: bool, path: Path | None = None) -> None:
        """`path` is where a remote target is staged."""
        if path is None and (target.sink_options or target.storage_options):
            raise InputError(
                "For a local file the hdf5 sink takes no sink_options or storage_options. It "
                "cannot compress: a kill or a full disk would corrupt the file. Zarr can."
            )
        self._target, self._writable = target, writable
        self._path = Path(os.path.realpath(path or target.location))
        self._draft_path = self._path.with_name(self._path.name + ".partial")
        if self._path.is_dir():
            raise TargetError(f"{target} is a folder, not a trace in HDF5. Check the path.")
        self._lock = WriterLock(self._path, target) if writable else None
        self._file: TraceFile | None = None
        self._disk: LocalFile | None = None
        self._layout = Layout(())
        self._drafting = False  # whether the open file is a new one that no commit has published

    def manifest(self) -> Manifest | None:
        if self._drafting:
            reader = HDF5Sink(self._target, False, self._path)
            try:
                return reader.manifest()
            finally:
                reader.close()
        if self._disk is None or not self._disk.is_at(self._path):
            self._forget()
            if not self._path.exists() or not self._path.stat().st_size:
                return None
            self._disk = LocalFile(self._path, self._writable)
        self._file = self._file or TraceFile(self._disk, self._target)
        if (manifest := self._file.manifest()) is None:
            raise FormatError(f"The manifest of {self._target} is damaged. Restore it from a copy.")
        self._layout = manifest.layout
        return manifest

    def declare(self, layout: Layout) -> None:
        if self._file is None:
            self.manifest()
        arrays = [array for array in layout.arrays if array.dtype != "str"]
        file = self._file
        if not file or layout != self._layout or any(file.length(a) != a.shape for a in arrays):
            self._rebuild(layout)

    def append(self, block: Block) -> None:
        for piece in block:
            if piece.array.dtype != "str":
                self._open_file().write(piece)
                continue
            if not self._drafting:  # text goes on HDF5's heap, which is metadata
                self._rebuild(self._layout)
            _write_text(self._draft_path, piece)

    def commit(self, manifest: Manifest) -> None:
        needed = len(manifest.to_json()) + SLOT_OVERHEAD
        if needed > self._open_file().slot_bytes:
            self._rebuild(manifest.layout, slot_bytes=2 * needed)
        assert self._disk is not None
        self._disk.sync()
        self._open_file().write_manifest(manifest)
        self._disk.sync()
        if self._drafting:
            os.replace(self._draft_path, self._path)
            self._drafting = False
            sync_path(self._path.parent)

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
        self._forget()
        self._path.unlink(missing_ok=True)
        self._draft_path.unlink(missing_ok=True)

    def close(self) -> None:
        try:
            self._forget()
        finally:
            if self._lock is not None:
                self._lock.release()

    def _open_file(self) -> TraceFile:
        if self._file is None:
            self.manifest()
        if self._file is None:
            raise TargetError(f"There is no trace at {self._target}. Check the path.")
        return self._file

    def _forget(self) -> None:
        if self._disk is not None:
            self._disk.handle.close()
        if self._drafting:
            self._draft_path.unlink(missing_ok=True)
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
        self._draft_path.unlink(missing_ok=True)  # an earlier draft stays readable while open
        disk = None
        try:
            slot_bytes = max(slot_bytes, estimate, old.slot_bytes if old else 0)
            structure.build(self._draft_path, layout, slot_bytes, counts)
            disk = LocalFile(self._draft_path, writable=True)
            new = TraceFile(disk, self._target)
            for array in layout.arrays:
                if old and array.path in kept:
                    self._carry_over(old, kept[array.path], new, array)
        except BaseException:
            if disk is not None:
                disk.handle.close()
            self._draft_path.unlink(missing_ok=True)
            raise
        if old_disk is not None:
            old_disk.handle.close()
        self._file, self._disk, self._layout, self._drafting = new, disk, layout, True

    def _carry_over(self, old: TraceFile, was: ArraySpec, new: TraceFile, array: ArraySpec) -> None:
        if array.dtype == "str":
            both = (slice(0, min(was.shape[0], array.shape[0])),)
            _write_text(self._draft_path, Piece(array, both, old.read(was, both)))
        else:
            for region in old.written(was):
                try:
                    values = old.read(was, region)
                except ChecksumError:
                    if array.role != "state":
                        raise
                    continue  # a kill tore the spare slot; a live one would now read as missing
                new.write(Piece(array, region, values))


def _write_text(path: Path, piece: Piece) -> None:
    with h5py.File(path, "r+", locking=False) as file:
        file[piece.array.path][piece.region] = piece.values
