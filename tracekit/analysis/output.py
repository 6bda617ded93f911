"""A text file that is checked before the work starts, and replaced only when that is done."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tracekit.checks import describe, printable
from tracekit.errors import InputError
from tracekit.target import Location
from tracekit.trace.trace import Trace

_TRACE_ENDINGS = (".nc", ".h5", ".hdf5", ".zarr")


@contextlib.contextmanager
def output_file(location: Location, trace: Trace) -> Iterator[tuple[Path, TextIO]]:
    path = Path(os.path.realpath(os.path.expanduser(location)))
    inside = path.is_relative_to(os.path.realpath(trace._source.target.location))
    if inside or path.is_dir() or path.suffix.lower() in _TRACE_ENDINGS:
        raise InputError(f"{printable(location)} is a folder or a trace. Name another output file.")
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield path, file
        os.replace(partial, path)
    except OSError as error:
        raise InputError(
            f"Could not write {printable(location)}: {error.strerror or describe(error)}. "
            "Choose another file."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
