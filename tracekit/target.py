"""Where a trace lives, and how to reach it."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote

from tracekit.errors import InputError
from tracekit.validation import mapping, printable, split_credentials, without_credentials

Location: TypeAlias = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)(?:://|::(?=.*://))")
_KEYLESS_SCHEMES = ("s3", "s3a", "gs", "gcs")


@dataclass(frozen=True, repr=False)
class Target:
    """A location with the user's options. `str(target)` is safe to show: it has no credentials."""

    location: str
    """An absolute local path with its symbolic links resolved, or a URL."""
    storage_options: Mapping[str, Any] = field(default_factory=dict)
    """fsspec's options for reaching a URL."""
    sink_options: Mapping[str, Any] = field(default_factory=dict)
    """The user's options for the sink, such as compression."""
    given_path: str | None = field(default=None, compare=False)
    """A local path as the user named it. It is the one that messages show."""
    replaces: "Target | None" = field(default=None, compare=False)
    """If tracekit chose this location, for a trace that is to replace another: where that is.

    `clear` may then remove all that is here.
    """

    @property
    def scheme(self) -> str | None:
        """The URL's scheme, or None for a local path."""
        match = _SCHEME.match(self.location)
        return match[1].lower() if match else None

    def __str__(self) -> str:
        if self.scheme is None:
            return printable(self.given_path or self.location)
        return printable(split_credentials(self.location)[0])

    def __repr__(self) -> str:
        return f"Target({str(self)!r})"


def location_beside(target: Target, addition: str) -> str:
    """Return a target's location with an addition before its ending, as in "run-2.zarr"."""
    location = target.given_path or target.location
    path, mark, query = location.partition("?") if target.scheme else (location, "", "")
    stem, ending = posixpath.splitext(path.rstrip("/"))
    return f"{stem}{addition}{ending}{mark}{query}"


def resolve_target(
    location: Location,
    storage_options: Mapping[str, object] | None = None,
    sink_options: Mapping[str, object] | None = None,
) -> Target:
    """Check a location and its options, and return them as a target. Links are followed now."""
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        shown = without_credentials(repr(location))
        raise InputError(f"The target must be a path or URL such as 'run.zarr', not {shown}.")
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    options = mapping("storage_options", storage_options), mapping("sink_options", sink_options)
    if not _SCHEME.match(text):
        # Absolute, so that a lazy trace survives a change of working directory.
        path = str(Path(os.path.expanduser(text)).absolute())
        return Target(os.path.realpath(path), *options, given_path=path)
    target = Target(text, *options)
    if target.scheme in _KEYLESS_SCHEMES and ":" in split_credentials(text)[1]:
        raise InputError(
            f"{target} was given with keys in its URL, which {target.scheme}:// does not take. "
            "Pass them in storage_options (--storage-options), or in the environment."
        )
    return target
