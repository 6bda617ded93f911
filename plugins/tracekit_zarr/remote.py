"""The files of a trace at an fsspec URL."""

import contextlib

from tracekit import Target, note_progress
from tracekit.sinkkit import ObjectStore, open_filesystem, retry, s3_checksum_options

_PARTIAL = ".partial"
_NO_OBJECT = ""  # the version of an object that does not exist
_CONDITION_FAILED = (404, 409, 412)  # HTTP statuses


class FsspecStore(ObjectStore):
    """Files on any fsspec file system. Only S3 has conditional writes."""

    def __init__(self, target: Target) -> None:
        import fsspec

        super().__init__(target)
        self._fs, root = open_filesystem(target)
        self._root = root.rstrip("/")
        names = self._fs.protocol
        protocols = {names} if isinstance(names, str) else set(names)
        self._is_s3 = "s3" in protocols
        self._has_folders = not protocols & {"s3", "gs", "abfs", "az"}
        # On such a file system, as over SFTP, a write is not atomic but a rename is.
        self._renames = self._has_folders and type(self._fs).mv is not fsspec.AbstractFileSystem.mv
        self._reads_from_end = bool(protocols & {"s3", "gs", "http", "https"})

    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        """Read an object, or a range of it."""
        path = f"{self._root}/{key}"
        self._fs.invalidate_cache()  # an old listing would answer for the store
        try:
            if start < 0 and not self._reads_from_end:  # Azure, for one, has no such request
                start = max(retry(self._fs.size, path) + start, 0)
            data = bytes(retry(self._fs.cat_file, path, start=start or None, end=stop))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            _drop_tracebacks(error)
            return None
        note_progress()
        return data

    def store(self, key: str, data: bytes) -> None:
        """Write an object, and its folder if the file system has folders."""
        path = f"{self._root}/{key}"
        if self._has_folders:
            retry(self._fs.makedirs, path.rpartition("/")[0], exist_ok=True)
        if self._renames:
            retry(self._fs.pipe_file, path + _PARTIAL, data)
            retry(self._fs.mv, path + _PARTIAL, path)
        else:
            retry(self._fs.pipe_file, path, data, **s3_checksum_options(self._fs, data))

    def version(self, key: str) -> object:
        """Return an S3 object's ETag."""
        if not self._is_s3:
            return None
        try:
            return retry(self._fs.call_s3, "head_object", **self._s3_address(key))["ETag"]
        except FileNotFoundError as error:
            _drop_tracebacks(error)
            return _NO_OBJECT

    def store_if(self, key: str, data: bytes, version: object) -> bool:
        """Write an S3 object if its ETag is still `version`."""
        condition = {"IfNoneMatch": "*"} if version == _NO_OBJECT else {"IfMatch": version}
        options = {**self._s3_address(key), **condition, **s3_checksum_options(self._fs, data)}

        def attempt() -> bool:
            try:
                self._fs.call_s3("put_object", Body=data, **options)
            except OSError as error:
                answer = getattr(error.__cause__, "response", None) or {}
                status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
                if status not in _CONDITION_FAILED:
                    raise
                _drop_tracebacks(error)
                return False
            return True

        return retry(attempt)

    def list_folder(self, key: str) -> list[str]:
        """List what is directly under a prefix."""
        self._fs.invalidate_cache()
        folder = f"{self._root}/{key}".rstrip("/")
        try:
            found = retry(self._fs.ls, folder, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        # Consoles and some libraries store an empty object under a folder's own name.
        paths = ((entry["name"].rstrip("/"), entry.get("size")) for entry in found)
        names = {p.rpartition("/")[2] for p, size in paths if p != folder or (size and not key)}
        return sorted(names - {"zarr.json" + _PARTIAL})

    def delete(self, key: str) -> None:
        """Delete objects one by one: `rm` would read brackets in a variable's name as a pattern."""
        self._fs.invalidate_cache()
        for file in retry(self._fs.find, f"{self._root}/{key}"):
            with contextlib.suppress(FileNotFoundError):
                retry(self._fs.rm_file, file)
            note_progress()
        if self._has_folders:
            folders = [folder for folder, _, _ in self._fs.walk(f"{self._root}/{key}")]
            for folder in reversed(folders):
                with contextlib.suppress(OSError):
                    self._fs.rmdir(folder)
        self.remove_if_empty(key)

    def remove_if_empty(self, key: str) -> None:
        """Remove a folder if it holds nothing."""
        if self._has_folders:
            with contextlib.suppress(OSError):
                self._fs.rmdir(f"{self._root}/{key}")

    def _s3_address(self, key: str) -> dict[str, str]:
        bucket, path, _ = self._fs.split_path(f"{self._root}/{key}")
        return {"Bucket": bucket, "Key": path}


def _drop_tracebacks(error: BaseException | None) -> None:
    """Break the reference cycles in an error from s3fs, which would keep a shard in memory."""
    while error is not None:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
