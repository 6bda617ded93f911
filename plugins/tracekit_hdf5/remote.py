"""Remote targets. HDF5 cannot be written in place there, so a run is staged and then uploaded."""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fsspec
from numpy.typing import NDArray

from tracekit import (
    ArraySpec,
    Block,
    InputError,
    Layout,
    Manifest,
    Region,
    SinkError,
    Target,
    TargetError,
    note_progress,
)
from tracekit_hdf5.reading import OpenTrace, ReadsAdditions
from tracekit_hdf5.sink import HDF5Sink
from tracekit_hdf5.tracefile import TraceFile
from tracekit_zarr.remote import body_checksum, retry

if TYPE_CHECKING:
    import xarray as xr

_PART_BYTES = 8 * 2**20


class _RemoteFile:
    def __init__(self, fs: Any, path: str) -> None:
        self._fs, self._path = fs, path
        self.handle = fs.open(path, "rb", block_size=2**16)

    def read_at(self, offset: int, size: int) -> bytes:
        return bytes(retry(self._fs.cat_file, self._path, start=offset, end=offset + size))

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        raise OSError("a remote file is written only by uploading it whole")

    def sync(self) -> None:
        """Nothing is ever written."""


class _Progress(fsspec.Callback):  # type: ignore[misc]
    """fsspec may call this on a thread of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._context = contextvars.copy_context()

    def call(self, *_: Any, **__: Any) -> None:
        self._context.copy().run(note_progress)


class StagedSink(ReadsAdditions):
    """Commits are durable on the local disk only, until `finalize` uploads the file."""

    def __init__(self, target: Target, writable: bool) -> None:
        if target.sink_options.keys() - {"staging_dir"}:
            raise InputError(
                "For a URL, the hdf5 sink's only entry in sink_options is staging_dir."
            )
        self._target = target
        self._fs, self._remote_path = fsspec.core.url_to_fs(
            target.location, **target.storage_options
        )
        self._remote: tuple[Any, TraceFile] | None = None
        # Not the temporary folder, which may be memory, and may not outlast a reboot.
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tracekit")
        options = {**target.storage_options, **target.storage_options.get("client_kwargs", {})}
        endpoint = options.get("endpoint_url")
        name = hashlib.sha256(f"{target.location} {endpoint}".encode()).hexdigest()[:16] + ".nc"
        self._staged = Path(target.sink_options.get("staging_dir", cache), name)
        self._local = HDF5Sink(target, True, self._staged) if writable else None
        self._replacing = False
        self._replaces: Any = None
        """The version of the remote file that an upload may replace."""
        self._as_downloaded = False

    def manifest(self) -> Manifest | None:
        if self._local is None or not (self._replacing or self._staged_is_latest(self._local)):
            return self._remote_manifest()
        staged = self._local.manifest()
        if staged and staged.status == "complete":  # its upload failed, or was killed
            return dataclasses.replace(staged, status="stopped")
        return staged

    def declare(self, layout: Layout) -> None:
        self._writer().declare(layout)

    def append(self, block: Block) -> None:
        self._writer().append(block)

    def commit(self, manifest: Manifest) -> None:
        self._writer().commit(manifest)
        self._as_downloaded = False

    def finalize(self, manifest: Manifest) -> None:
        self._writer().finalize(manifest)
        self._as_downloaded = False
        try:
            if not (overtaken := self._version() != self._replaces):
                retry(self._upload)
        except Exception as error:
            raise SinkError(
                f"The upload failed ({type(error).__name__}). The trace is kept at {self._staged}"
            ) from error
        if overtaken:
            raise TargetError(
                f"Another writer has replaced it. This trace is kept at {self._staged}"
            )
        self._writer().discard()
        self._replacing = False

    def read(self, array: ArraySpec, region: Region) -> NDArray[Any]:
        if self._local and (self._replacing or self._staged_is_latest(self._local)):
            return self._local.read(array, region)
        if self._remote is None:
            self._remote_manifest()
        if self._remote is None:
            raise TargetError(f"There is no trace at {self._target}. Check the path.")
        return self._remote[1].read(array, region)

    def clear(self) -> None:
        self._replaces, self._replacing = None, True
        self._writer().discard()
        # Find out now, not after the run, whether the upload will be allowed.
        probe = self._remote_path + ".partial"
        retry(self._fs.pipe_file, probe, b"")
        for path in (probe, self._remote_path):
            with contextlib.suppress(FileNotFoundError):
                retry(self._fs.rm_file, path)

    def close(self) -> None:
        if self._local is not None:
            if self._as_downloaded:
                self._local.discard()
                self._as_downloaded = False
            self._local.close()

    def store_additions(
        self,
        group: str,
        attrs: Mapping[str, Mapping[str, Any]],
        variables: "xr.Dataset | None",
        block_bytes: int,
    ) -> None:
        self._writer().store_additions(group, attrs, variables, block_bytes)

    def open_trace(self) -> OpenTrace | None:
        if self._local and (self._replacing or self._staged_is_latest(self._local)):
            return self._local.open_trace()
        manifest = self._remote_manifest()
        if manifest is None or self._remote is None:
            return None
        reopen = functools.partial(self._fs.open, self._remote_path)
        return OpenTrace(self._remote[1], manifest.layout, reopen)

    def _writer(self) -> HDF5Sink:
        assert self._local is not None, "the sink was opened for reading"
        if not self._replacing:
            if not self._staged_is_latest(self._local) and self._remote_manifest() is not None:
                partial = self._staged.with_suffix(".download")
                retry(self._fs.get_file, self._remote_path, str(partial), callback=_Progress())
                os.replace(partial, self._staged)
                self._local.manifest()  # lets go of any stale file that it had open
                self._as_downloaded = True
            self._replaces, self._replacing = self._version(), True
        return self._local

    def _staged_is_latest(self, local: HDF5Sink) -> bool:
        """A file may be left from a killed run that has since gone on elsewhere."""
        if (staged := local.manifest()) is None:
            return False
        if (remote := self._remote_manifest()) is None:
            return True
        if remote.id != staged.id:
            raise TargetError(
                f"{self._target} holds one run, and another for it is staged at {self._staged}. "
                "Move or remove the staged file."
            )
        ours, theirs = (sum(map(sum, each.counts.values())) for each in (staged, remote))
        return ours > theirs or (ours == theirs and remote.status != "complete")

    def _version(self) -> Any:
        self._fs.invalidate_cache()
        try:
            return retry(self._fs.ukey, self._remote_path)
        except FileNotFoundError:
            return None

    def _remote_manifest(self) -> Manifest | None:
        if (version := self._version()) is None:
            self._remote = None
            return None
        if self._remote is None or self._remote[0] != version:
            file = _RemoteFile(self._fs, self._remote_path)
            self._remote = version, TraceFile(file, self._target)
        return self._remote[1].manifest()

    def _upload(self) -> None:
        if self._staged.stat().st_size <= _PART_BYTES:
            data = self._staged.read_bytes()
            if checksum := body_checksum(self._fs, data):
                self._fs.pipe_file(self._remote_path, data, **checksum)
                return
        # S3 takes at most 10,000 parts. With autocommit off, a failed upload leaves no object.
        part = max(_PART_BYTES, self._staged.stat().st_size // 9000)
        remote = self._fs.open(self._remote_path, "wb", block_size=part, autocommit=False)
        try:
            with self._staged.open("rb") as local:
                while data := local.read(2**20):
                    remote.write(data)
                    note_progress()
            remote.close()
            remote.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                remote.discard()
            if isinstance(remote, fsspec.spec.AbstractBufferedFile):
                remote.closed = True  # Azure ignores autocommit, and closing would publish a part
            raise
