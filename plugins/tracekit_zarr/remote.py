"""Files at an fsspec URL, with a bounded number of retries."""

import base64
import contextlib
import hashlib
import time
from collections.abc import Callable
from typing import Any

from tracekit import Target, TracekitError, note_progress
from tracekit_zarr.fencing import ObjectFiles

_PAUSES = (0.5, 2.0, 8.0)  # on top of any retries that the file system's own client makes
_PERMANENT = (
    *(FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError),
    *(TypeError, ValueError, NotImplementedError, TracekitError),
)


def retry(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    for pause in _PAUSES:
        try:
            return call(*arguments, **options)
        except _PERMANENT:
            raise
        except Exception as error:
            if "Credentials" in type(error).__name__:
                raise
            time.sleep(pause)
    return call(*arguments, **options)


def body_checksum(fs: Any, data: bytes) -> dict[str, str]:
    """Return the option that has an S3 server check a PUT's body; for other stores, none.

    Without it, SeaweedFS replaces an object with an empty one if the client dies after the headers.
    """
    if "s3" not in _protocols(fs):
        return {}
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    return {"ContentMD5": base64.b64encode(digest).decode()}


class RemoteFiles(ObjectFiles):
    """Not every file system is atomic, and only on S3 are writes conditional."""

    def __init__(self, target: Target) -> None:
        import fsspec

        super().__init__(target.scheme)
        self._fs, root = fsspec.core.url_to_fs(target.location, **target.storage_options)
        self._root = root.rstrip("/")
        self._has_folders = not {"s3", "gs", "abfs", "az"} & set(_protocols(self._fs))
        self._reads_from_end = bool({"s3", "gs", "http", "https"} & set(_protocols(self._fs)))

    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        path = f"{self._root}/{key}"
        self._fs.invalidate_cache()  # an old listing would answer for the store
        try:
            if start < 0 and not self._reads_from_end:  # Azure, for one, has no such request
                start = max(retry(self._fs.size, path) + start, 0)
            data = bytes(retry(self._fs.cat_file, path, start=start or None, end=stop))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            _unlink_frames(error)
            return None
        note_progress()
        return data

    def store(self, key: str, data: bytes) -> None:
        path = f"{self._root}/{key}"
        if self._has_folders:
            retry(self._fs.makedirs, path.rpartition("/")[0], exist_ok=True)
        retry(self._fs.pipe_file, path, data, **body_checksum(self._fs, data))

    def version(self, key: str) -> Any:
        """The condition that holds until the object changes."""
        if "s3" not in _protocols(self._fs):
            return None
        try:
            return {"IfMatch": retry(self._call_s3, "head_object", key)["ETag"]}
        except FileNotFoundError as error:
            _unlink_frames(error)
            return {"IfNoneMatch": "*"}

    def store_if(self, key: str, data: bytes, version: Any) -> bool:
        return bool(retry(self._put_if, key, data, version))

    def names(self, key: str = "") -> list[str]:
        self._fs.invalidate_cache()
        folder = f"{self._root}/{key}".rstrip("/")
        try:
            found = retry(self._fs.ls, folder, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        # Consoles and some libraries store an empty object under a folder's own name.
        paths = ((entry["name"].rstrip("/"), entry.get("size")) for entry in found)
        return sorted(
            {p.rpartition("/")[2] for p, size in paths if p != folder or (size and not key)}
        )

    def remove_if_empty(self, key: str) -> None:
        if self._has_folders:
            with contextlib.suppress(OSError):
                self._fs.rmdir(f"{self._root}/{key}")

    def delete(self, key: str) -> None:
        self._fs.invalidate_cache()
        path = f"{self._root}/{key}"
        # One by one, because `rm` would read brackets in a variable's name as a pattern.
        for file in retry(self._fs.find, path):
            with contextlib.suppress(FileNotFoundError):
                retry(self._fs.rm_file, file)
            note_progress()
        self.remove_if_empty(key)

    def close(self) -> None:
        """fsspec keeps its connections for the next use."""

    def _call_s3(self, method: str, key: str, **options: Any) -> Any:
        bucket, path, _ = self._fs.split_path(f"{self._root}/{key}")
        return self._fs.call_s3(method, Bucket=bucket, Key=path, **options)

    def _put_if(self, key: str, data: bytes, condition: dict[str, str]) -> bool:
        try:
            self._call_s3(
                "put_object", key, Body=data, **condition, **body_checksum(self._fs, data)
            )
        except OSError as error:
            answer = getattr(error.__cause__, "response", None) or {}
            if answer.get("ResponseMetadata", {}).get("HTTPStatusCode") not in (404, 409, 412):
                raise
            _unlink_frames(error)
            return False
        return True


def _unlink_frames(error: BaseException | None) -> None:
    """s3fs leaves its errors in reference cycles, which would keep our caller's shard alive."""
    while error is not None:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


def _protocols(fs: Any) -> list[str]:
    return [fs.protocol] if isinstance(fs.protocol, str) else list(fs.protocol)
