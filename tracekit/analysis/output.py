"""Output files, which are checked before the work starts and replaced only when it is done."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tracekit.errors import InputError
from tracekit.read.trace import Trace, view_of
from tracekit.sinkkit.disk import copy_permissions
from tracekit.target import Location
from tracekit.validation import describe, printable

_TRACE_ENDINGS = (".nc", ".h5", ".hdf5", ".zarr")


def is_stream(location: Location) -> bool:
    """Return whether this is a pipe or a device, which is written to and never replaced."""
    path = os.path.expanduser(location)
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextlib.contextmanager
def output_file(
    location: Location, trace: Trace, *, binary: bool = False
) -> Iterator[tuple[Path, IO[Any]]]:
    """Yield the output's path, and a file whose contents are at that path once the block ends."""
    given = Path(os.path.expanduser(location))
    path = given if is_stream(given) else Path(os.path.realpath(given))
    stores = view_of(trace).source.stores
    inside = any(path.is_relative_to(store.target.location) for store in stores)
    if inside or path.is_dir() or path.suffix.lower() in _TRACE_ENDINGS:
        raise InputError(f"{printable(location)} is a folder or a trace. Name another output file.")
    try:
        with _open(path, binary) if is_stream(path) else _replacing(path, binary) as file:
            yield path, file
    except OSError as error:
        raise InputError(
            f"Could not write {printable(location)}: {error.strerror or describe(error)}. "
            "Choose another file."
        ) from error


@contextlib.contextmanager
def _replacing(path: Path, binary: bool) -> Iterator[IO[Any]]:
    """Yield a temporary file that then replaces `path`, and keeps its mode and its group."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with _open(partial, binary) as file:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                copy_permissions(path.stat(), partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def spreadsheet_text(text: str) -> str:
    """Return a cell's text with a leading quote if a spreadsheet would run it as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return "'" + text if is_formula else text


def _open(path: Path, binary: bool) -> IO[Any]:
    """Open a file for bytes, or for UTF-8 in which a name that is not valid Unicode is escaped."""
    if binary:
        return open(path, "wb")
    return open(path, "w", encoding="utf-8", errors="backslashreplace", newline="")
