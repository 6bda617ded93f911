"""Replacing a trace with a copy, so that the old one stays until the new one is whole."""

import contextlib
import dataclasses
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from tracekit.errors import TargetError
from tracekit.format.arrays import Layout
from tracekit.protocol import SwappingSink, as_swapping
from tracekit.target import Target
from tracekit.write.destination import Destination


def why_no_swap(destination: Destination, layout: Layout) -> str | None:
    """Say why a copy cannot be written beside the destination and swapped in, if it cannot."""
    path = Path(destination.target.location)
    if destination.target.scheme is not None:
        return "traces at a URL cannot be swapped"
    with contextlib.closing(destination.open()) as sink:
        if as_swapping(destination.info, sink) is None:
            return f"the sink {destination.info.name!r} cannot swap traces"
    if os.path.ismount(path) or not os.access(path.parent, os.W_OK):
        return "no copy can be written beside it"
    try:
        destination.check_room(layout.arrays)
    except TargetError:
        return "its disk has no room for both"
    return None


@contextlib.contextmanager
def swapping_into(destination: Destination, sources: Sequence[Target]) -> Iterator[Destination]:
    """Hold the destination's lock, and yield another beside it that replaces it at the end."""
    target = destination.target
    path = Path(target.location)
    staged = dataclasses.replace(target, location=f"{path}.{uuid.uuid4().hex[:8]}.incoming")
    with contextlib.closing(destination.open()) as sink:
        destination.holds_trace(sink)
        with destination.errors("replace", "It is unchanged."):
            _remove_unfinished_copies(path, sources)
            try:
                yield dataclasses.replace(destination, target=staged)
                cast(SwappingSink, sink).replace_with(staged)
            finally:
                with contextlib.suppress(OSError):  # The next conversion tries again.
                    _remove(Path(staged.location))


def _remove_unfinished_copies(path: Path, sources: Sequence[Target]) -> None:
    """Remove what conversions to this path left beside it when they were killed."""
    pattern = re.compile(re.escape(path.name) + r"\.[0-9a-f]{8}\.incoming(\..+)?")
    for name in filter(pattern.fullmatch, os.listdir(path.parent)):
        if (left := path.with_name(name)) not in [Path(source.location) for source in sources]:
            _remove(left)


def _remove(path: Path) -> None:
    """Remove a file or a folder, if it exists."""
    if path.is_dir():
        # It is renamed first, so that no writer can swap in a folder that is half removed.
        shutil.rmtree(path.rename(f"{path}.removed"))
    else:
        path.unlink(missing_ok=True)
