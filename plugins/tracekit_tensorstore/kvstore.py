"""TensorStore's own drivers for a target, configured by the storage options that s3fs takes."""

import os
import tempfile
from typing import IO, Any

import tensorstore

from tracekit import InputError, Target
from tracekit_zarr.fencing import ObjectFiles

_RETRIES = {"max_retries": 6, "initial_delay": "0.25s", "max_delay": "8s"}
_S3_OPTIONS = {"key", "secret", "token", "anon", "profile", "endpoint_url", "region_name"}


class KvFiles(ObjectFiles):
    """Files under a key prefix."""

    def __init__(self, target: Target) -> None:
        super().__init__(target.scheme)
        self._credentials: IO[str] | None = None
        # Each thread that copies data keeps freed shards in an allocator arena of its own.
        context: dict[str, Any] = {"data_copy_concurrency": {"limit": 1}}
        bucket, _, path = target.location.partition("://")[2].partition("/")
        remote = {"bucket": bucket, "path": path.rstrip("/") + "/" if path.strip("/") else ""}
        if target.scheme is None:
            spec = {"driver": "file", "path": os.path.realpath(target.location) + "/"}
        elif target.scheme == "s3":
            context["s3_request_retries"] = _RETRIES
            spec = {"driver": "s3", **remote, **self._s3_settings(target)}
        elif target.storage_options:
            raise InputError(
                "For gs:// the tensorstore sink takes no storage_options. "
                "Set GOOGLE_APPLICATION_CREDENTIALS instead."
            )
        else:
            context["gcs_request_retries"] = _RETRIES
            spec = {"driver": "gcs", **remote}
        self.context = tensorstore.Context(context)
        self.kv = tensorstore.KvStore.open(spec, context=self.context).result()

    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        found = self.kv.read(key).result()
        return bytes(found.value[start:stop]) if found.state == "value" else None

    def store(self, key: str, data: bytes) -> None:
        self.kv.write(key, data).result()

    def version(self, key: str) -> Any:
        return self.kv.read(key, byte_range=slice(0, 0)).result().stamp.generation

    def store_if(self, key: str, data: bytes, version: Any) -> bool:
        return bool(self.kv.write(key, data, if_equal=version).result().generation)

    def names(self, key: str = "") -> list[str]:
        keys = (self.kv + (key and key + "/")).list().result()
        return sorted({found.decode().split("/")[0] for found in keys} - {""})

    def delete(self, key: str) -> None:
        self.kv.write(key, None).result()
        (self.kv + f"{key}/").delete_range(tensorstore.KvStore.KeyRange()).result()

    def close(self) -> None:
        if self._credentials is not None:
            self._credentials.close()

    def _s3_settings(self, target: Target) -> dict[str, Any]:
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
            # Or it would ask first, in a way that servers other than AWS answer differently.
            "use_conditional_write": True,
        }
        return {name: value for name, value in settings.items() if value}

    def _s3_credentials(self, options: dict[str, Any]) -> dict[str, str] | None:
        if options.get("anon"):
            return {"type": "anonymous"}
        if not options.get("key"):
            return (
                {"type": "profile", "profile": options["profile"]} if "profile" in options else None
            )
        # The driver takes keys only from a file. This one has no name, so a kill leaves nothing.
        fields = {"access_key_id": "key", "secret_access_key": "secret", "session_token": "token"}
        lines = [
            f"aws_{field} = {options[name]}\n"
            for field, name in fields.items()
            if options.get(name)
        ]
        file = self._credentials = tempfile.TemporaryFile("w+")  # noqa: SIM115
        file.writelines(["[tracekit]\n", *lines])
        file.seek(0)
        path = f"/dev/fd/{file.fileno()}"
        files = {"credentials_file": path, "config_file": os.devnull}
        return {"type": "profile", "profile": "tracekit", **files}
