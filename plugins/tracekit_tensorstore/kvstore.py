"""TensorStore's own drivers for a target, configured by the storage options that s3fs takes."""

import os
import tempfile
from collections.abc import Mapping
from typing import IO

import tensorstore

from tracekit import InputError, Target
from tracekit.sinkkit import ObjectStore

RETRIES = {"max_retries": 6, "initial_delay": "0.25s", "max_delay": "8s"}
_S3_OPTIONS = {"key", "secret", "token", "anon", "profile", "endpoint_url", "region_name"}


class KvStoreFiles(ObjectStore):
    """The files at a target as a TensorStore key-value store, which is `kvstore`."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._credentials: IO[str] | None = None
        # Each thread that copies data keeps freed shards in an allocator arena of its own.
        context: dict[str, object] = {"data_copy_concurrency": {"limit": 1}}
        bucket, _, path = target.location.partition("://")[2].partition("/")
        remote = {"bucket": bucket, "path": path.rstrip("/") + "/" if path.strip("/") else ""}
        spec: dict[str, object]
        if target.scheme is None:
            spec = {"driver": "file", "path": os.path.realpath(target.location) + "/"}
        elif target.scheme == "s3":
            context["s3_request_retries"] = RETRIES
            spec = {"driver": "s3", **remote, **self._s3_settings(target)}
        elif target.storage_options:
            raise InputError(
                "For gs:// the tensorstore sink takes no storage_options. "
                "Set GOOGLE_APPLICATION_CREDENTIALS instead."
            )
        else:
            context["gcs_request_retries"] = RETRIES
            spec = {"driver": "gcs", **remote}
        self.context = tensorstore.Context(context)
        self.kvstore = tensorstore.KvStore.open(spec, context=self.context).result()

    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        """Read a whole object, and return the range that was asked for."""
        found = self.kvstore.read(key).result()
        return bytes(found.value[start:stop]) if found.state == "value" else None

    def store(self, key: str, data: bytes) -> None:
        """Write an object."""
        self.kvstore.write(key, data).result()

    def version(self, key: str) -> object:
        """Return an object's generation."""
        return self.kvstore.read(key, byte_range=slice(0, 0)).result().stamp.generation

    def store_if(self, key: str, data: bytes, version: object) -> bool:
        """Write an object if its generation is still `version`."""
        assert isinstance(version, bytes)
        return bool(self.kvstore.write(key, data, if_equal=version).result().generation)

    def list_folder(self, key: str) -> list[str]:
        """List what is directly under a prefix."""
        keys = (self.kvstore + (f"{key}/" if key else "")).list().result()
        return sorted({found.decode().split("/")[0] for found in keys} - {""})

    def delete(self, key: str) -> None:
        """Delete an object, and all that are under its name."""
        self.kvstore.write(key, None).result()
        (self.kvstore + f"{key}/").delete_range(tensorstore.KvStore.KeyRange()).result()

    def close(self) -> None:
        """Give up the ticket, and drop the file of credentials."""
        super().close()
        if self._credentials is not None:
            self._credentials.close()

    def _s3_settings(self, target: Target) -> dict[str, object]:
        """Translate s3fs's options, and the AWS variables, for TensorStore's S3 driver."""
        options = dict(target.storage_options)
        options |= options.pop("client_kwargs", {})
        if unknown := options.keys() - _S3_OPTIONS:
            raise InputError(
                f"The tensorstore sink does not know the storage option {min(unknown)!r}. "
                f"It takes: {', '.join(sorted(_S3_OPTIONS))}."
            )
        env = os.environ
        settings = {
            "endpoint": options.get("endpoint_url")
            or env.get("AWS_ENDPOINT_URL_S3")
            or env.get("AWS_ENDPOINT_URL"),
            "aws_region": options.get("region_name")
            or env.get("AWS_REGION", env.get("AWS_DEFAULT_REGION")),
            "aws_credentials": self._s3_credentials(options),
            # Otherwise the driver would probe for this, which only AWS answers as it expects.
            "use_conditional_write": True,
        }
        return {name: value for name, value in settings.items() if value}

    def _s3_credentials(self, options: Mapping[str, str]) -> dict[str, str] | None:
        if options.get("anon"):
            return {"type": "anonymous"}
        if not options.get("key"):
            profile = options.get("profile")
            return None if profile is None else {"type": "profile", "profile": profile}
        # The driver takes keys only from a file. This one has no name, so a kill leaves nothing.
        fields = {"access_key_id": "key", "secret_access_key": "secret", "session_token": "token"}
        lines = [f"aws_{k} = {options[name]}\n" for k, name in fields.items() if options.get(name)]
        file = self._credentials = tempfile.TemporaryFile("w+")  # noqa: SIM115
        file.writelines(["[tracekit]\n", *lines])
        file.seek(0)
        path = f"/dev/fd/{file.fileno()}"
        files = {"credentials_file": path, "config_file": os.devnull}
        return {"type": "profile", "profile": "tracekit", **files}
