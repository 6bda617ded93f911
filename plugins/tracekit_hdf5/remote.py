"""Remote targets. HDF5 cannot be written in place there, so a run is staged and then uploaded."""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import fsspec
import numpy as np
from platformdirs.unix import Unix

import tracekit
from tracekit import ArraySpec, Block, Layout, Manifest, Region, Target, note_progress
from tracekit.sinkkit import open_filesystem, retry, s3_checksum_options
from tracekit_hdf5.additions import AdditionsReader, users_data
from tracekit_hdf5.sink import HDF5Sink
from tracekit_hdf5.tracefile import TraceFile

if TYPE_CHECKING:
    import xarray as xr

_MIN_PART_BYTES = 8 * 2**20
_MAX_PARTS = 9000  # S3 takes at most 10,000 parts in one upload


class _RemoteFile:
    """A remote file as read-only `Storage`."""

    def __init__(self, fs: fsspec.AbstractFileSystem, path: str) -> None:
        self._fs, self._path = fs, path
        self.handle = fs.open(path, "rb", block_size=2**16)

    def read_at(self, offset: int, size: int) -> bytes:
        return bytes(retry(self._fs.cat_file, self._path, start=offset, end=offset + size))

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        raise OSError("a remote file is written only by uploading it whole")

    def sync(self) -> None:
        """Do nothing, as nothing is ever written."""


def _staged_path(name: str, folder: str | os.PathLike[str] | None) -> Path:
    """Return where a run is staged. Temporary folders and caches may not outlast a restart."""
    if folder is not None:
        return Path(folder, name)
    folders = Unix("tracekit")
    from_before = folders.user_cache_path / name  # where versions before 0.3.0 left a killed run
    return from_before if from_before.exists() else folders.user_state_path / name


class StagedSink(AdditionsReader):
    """A trace at a URL. Commits are durable on the local disk only, until `finalize` uploads it."""

    def __init__(self, target: Target, writable: bool) -> None:
        if target.sink_options.keys() - {"staging_dir"}:
            raise tracekit.InputError(
                "For a URL, the hdf5 sink's only entry in sink_options is staging_dir."
            )
        self._target, options = target, target.storage_options
        self._fs, self._remote_path = open_filesystem(target)
        self._remote: TraceFile | None = None
        self._remote_version: object = None
        endpoint = {**options, **options.get("client_kwargs", {})}.get("endpoint_url")
        name = hashlib.sha256(f"{target.location} {endpoint}".encode()).hexdigest()[:16] + ".nc"
        self._staged = _staged_path(name, target.sink_options.get("staging_dir"))
        self._local = HDF5Sink(target, True, self._staged) if writable else None
        self._is_writing = False
        self._replaced_version: object = None  # the only version that the upload may replace
        self._is_unchanged_download = False

    def manifest(self) -> Manifest | None:
        """Read the manifest of the staged file if that is the latest, or else of the remote one."""
        if (local := self._local_if_latest()) is None:
            return self._remote_manifest()
        staged = local.manifest()
        if staged and staged.status == "complete":  # its upload failed, or was killed
            return dataclasses.replace(staged, status="stopped")
        return staged

    def declare(self, layout: Layout) -> None:
        """Declare the arrays in the staged file."""
        self._writer().declare(layout)

    def append(self, block: Block) -> None:
        """Append to the staged file."""
        self._writer().append(block)

    def commit(self, manifest: Manifest) -> None:
        """Commit in the staged file."""
        self._writer().commit(manifest)
        self._is_unchanged_download = False

    def finalize(self, manifest: Manifest) -> None:
        """Finalize the staged file, upload it, and remove it."""
        self._writer().finalize(manifest)
        self._is_unchanged_download = False
        try:
            if is_ours := self._version() == self._replaced_version:
                retry(self._upload)
        except Exception as error:
            raise tracekit.SinkError(
                f"The upload failed ({type(error).__name__}). The trace is kept at {self._staged}"
            ) from error
        if not is_ours:
            raise tracekit.TargetError(
                f"Another writer has replaced it. This trace is kept at {self._staged}"
            )
        self._writer().discard()
        self._is_writing = False

    def read(self, array: ArraySpec, region: Region) -> np.ndarray:
        """Return one region of whichever file is the latest."""
        if local := self._local_if_latest():
            return local.read(array, region)
        if self._remote is None:
            self._remote_manifest()
        if self._remote is None:
            raise tracekit.TargetError(f"There is no trace at {self._target}. Check the path.")
        return self._remote.read(array, region)

    def clear(self) -> None:
        """Remove both the staged file and the remote one, except for the user's own data."""
        if self._has_users_data():
            self._download()
            self._replaced_version, self._is_writing = self._version(), True
            self._writer().clear()
            self._writer().manifest()  # what it last read was the old trace's
            retry(self._upload)
            self._replaced_version = self._version()
            return
        self._replaced_version, self._is_writing = None, True
        self._writer().discard()
        # Find out now, not after the run, whether the upload will be allowed.
        probe = self._remote_path + ".partial"
        retry(self._fs.pipe_file, probe, b"")
        for path in (probe, self._remote_path):
            with contextlib.suppress(FileNotFoundError):
                retry(self._fs.rm_file, path)

    def close(self) -> None:
        """Close the staged file, and remove it if it is only a copy of the remote one."""
        if self._local is not None:
            with contextlib.closing(self._local):
                if self._is_unchanged_download:
                    self._is_unchanged_download = False
                    self._local.discard()

    def store_additions(
        self,
        group: str,
        attrs: Mapping[str, Mapping[str, object]],
        variables: "xr.Dataset | None",
        block_bytes: int,
    ) -> None:
        """Add attributes and variables to the staged file."""
        self._writer().store_additions(group, attrs, variables, block_bytes)

    def current_file(self) -> TraceFile | None:
        """Return whichever file is the latest."""
        if local := self._local_if_latest():
            return local.current_file()
        return self._remote if self._remote_manifest() else None

    def _writer(self) -> HDF5Sink:
        """Return the staged file's sink. The first call downloads a newer remote file."""
        assert self._local is not None, "the sink was opened for reading"
        if not self._is_writing:
            if not self._local_if_latest() and self._remote_manifest() is not None:
                self._download()
            self._replaced_version, self._is_writing = self._version(), True
        return self._local

    def _download(self) -> None:
        """Make the staged file a copy of the remote one."""
        assert self._local is not None
        partial = self._staged.with_suffix(".download")
        context = contextvars.copy_context()  # fsspec may call back on another thread
        progress = fsspec.Callback(hooks={"": lambda *_: context.copy().run(note_progress)})
        try:
            partial.touch(0o600)
            retry(self._fs.get_file, self._remote_path, str(partial), callback=progress)
            os.replace(partial, self._staged)
        finally:
            partial.unlink(missing_ok=True)
        self._is_unchanged_download = True
        with contextlib.suppress(tracekit.FormatError):  # a damaged trace may be replaced too
            self._local.manifest()  # lets go of any stale file that it had open

    def _has_users_data(self) -> bool:
        """Return whether the remote file holds anything that outlives its trace."""
        with contextlib.suppress(tracekit.FormatError):
            self._remote_manifest()
        if self._remote is None or self._target.replaces:
            return False
        with self._remote.open_h5() as file:
            return bool(users_data(file, self._remote.layout))

    def _local_if_latest(self) -> HDF5Sink | None:
        """Return the staged file's sink, unless the remote file is the one that counts.

        A staged file may be left from a killed run that has since been resumed elsewhere.
        """
        if self._local is None or self._is_writing:
            return self._local
        if (staged := self._local.manifest()) is None:
            return None
        if (remote := self._remote_manifest()) is None:
            return self._local
        if remote.id != staged.id:
            raise tracekit.TargetError(
                f"{self._target} holds one run, and another for it is staged at {self._staged}. "
                "Move or remove the staged file."
            )
        ours, theirs = (sum(map(sum, each.counts.values())) for each in (staged, remote))
        is_latest = ours > theirs or (ours == theirs and remote.status != "complete")
        return self._local if is_latest else None

    def _version(self) -> object:
        """Return a token that changes when the remote file does, or None if it is missing."""
        self._fs.invalidate_cache()
        try:
            return retry(self._fs.ukey, self._remote_path)
        except FileNotFoundError:
            return None

    def _remote_manifest(self) -> Manifest | None:
        if (version := self._version()) is None:
            self._remote = None
            return None
        if self._remote is None or self._remote_version != version:
            reopen = functools.partial(self._fs.open, self._remote_path)
            self._remote = TraceFile(_RemoteFile(self._fs, self._remote_path), self._target, reopen)
            self._remote_version = version
        return self._remote.manifest()

    def _upload(self) -> None:
        """Send the staged file in a way that leaves the old object as it is if it fails."""
        size = self._staged.stat().st_size
        if size <= _MIN_PART_BYTES:
            data = self._staged.read_bytes()
            if checksum := s3_checksum_options(self._fs, data):
                self._fs.pipe_file(self._remote_path, data, **checksum)
                return
        # With autocommit off, a failed upload leaves no object.
        part = max(_MIN_PART_BYTES, size // _MAX_PARTS)
        remote = self._fs.open(self._remote_path, "wb", block_size=part, autocommit=False)
        try:
            with self._staged.open("rb") as local:
                while data := local.read(2**20):
                    remote.write(data)
                    note_progress()
            remote.close()
            remote.commit()
        except BaseException:
            with contextlib.suppress(Exception):  # the upload's own error is the one to report
                remote.discard()
            if isinstance(remote, fsspec.spec.AbstractBufferedFile):
                remote.closed = True  # Azure ignores autocommit, and closing would publish a part
            raise
