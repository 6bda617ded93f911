"""Where a trace lives, and how to reach it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote

from tracekit.checks import mapping, printable
from tracekit.errors import InputError

Location: TypeAlias = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)(?:://|::(?=.*://))")


@dataclass(frozen=True, repr=False)
class Target:
    """A location with the user's options. `str(target)` is safe to show: it has no credentials."""

    location: str
    """An absolute local path, or a URL."""
    storage_options: Mapping[str, Any] = field(default_factory=dict)
    sink_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def scheme(self) -> str | None:
        """The URL's scheme, or None for a local path."""
        match = _SCHEME.match(self.location)
        return match[1].lower() if match else None

    def __str__(self) -> str:
        if self.scheme is None:
            return printable(self.location)
        # A secret may hold slashes, and a bucket's key an "@".
        return printable(re.sub(r"://(?=[^/]*[:@]).*@", "://", self.location).split("?")[0])

    def __repr__(self) -> str:
        return f"Target({str(self)!r})"


def resolve_target(
    location: Location,
    storage_options: Mapping[str, Any] | None = None,
    sink_options: Mapping[str, Any] | None = None,
) -> Target:
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise InputError(f"The target must be a path or URL such as 'run.zarr', not {location!r}.")
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    if not _SCHEME.match(text):
        # Absolute, so that a lazy trace survives a change of working directory.
        text = str(Path(os.path.expanduser(text)).absolute())
    return Target(
        text, mapping("storage_options", storage_options), mapping("sink_options", sink_options)
    )
