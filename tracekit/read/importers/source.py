"""Another library's store behind the interface of a sink that only reads."""

import contextlib
import functools
import uuid
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit.budget import MIB
from tracekit.errors import TargetError, warn
from tracekit.format.arrays import ArraySpec, Region
from tracekit.format.manifest import Manifest
from tracekit.protocol import PROTOCOL_VERSION, SinkInfo
from tracekit.read.importers.describe import Contents, Description
from tracekit.read.importers.dialects import read_as_trace
from tracekit.read.importers.files import open_tree
from tracekit.read.importers.nodes import Tree
from tracekit.read.importers.variables import Place, View
from tracekit.read.source import Source
from tracekit.redaction import errors_without_secrets
from tracekit.registry import sink_errors
from tracekit.target import Target

_MOST_LEFTOVERS = 32 * MIB  # malloc keeps what is freed only up to this size


class ForeignSource(Source):
    is_foreign = True

    def reading_bytes(self, array: ArraySpec) -> int:
        """A chunk as it is stored, decoded and returned. It can be far larger than ours."""
        return 3 * array.shard_bytes + min(3 * array.shard_bytes, _MOST_LEFTOVERS)


def foreign_source(target: Target) -> Source | None:
    """None if the target is not such a store."""
    with (
        sink_errors(f"open {target}", "Check that it is whole."),
        errors_without_secrets(target),
        open_tree(target) as tree,
    ):
        if not tree:
            return None
        reading = read_as_trace(tree)
        description = Description(tree, reading)
        if "posterior" not in description.counts:
            raise TargetError(
                f"The posterior of {target} has no variable with the dimensions chain and draw. "
                "Unstack them, or read it with xarray."
            )
        manifest = description.manifest(uuid.uuid4().hex)
    if description.notes:
        said = f"{reading.library} wrote {target}: {'; '.join(description.notes)}. It is unchanged."
        warn(said)
    reader: Any = functools.partial(_Reader, manifest, description.contents)
    info = SinkInfo(name=reading.library, open=reader, protocol_version=PROTOCOL_VERSION)
    return ForeignSource(info, target, manifest)


class _Reader:
    def __init__(
        self, manifest: Manifest, contents: Contents, target: Target, writable: bool
    ) -> None:
        if writable:
            raise TargetError(
                f"Another library wrote {target}, and tracekit does not change it. "
                "Make a copy with tracekit.convert, and use that."
            )
        self._manifest, self._contents, self._target = manifest, contents, target
        self._files = contextlib.ExitStack()
        self._tree: Tree | None = None

    def manifest(self) -> Manifest:
        return self._manifest

    def read(self, array: ArraySpec, region: Region) -> NDArray[Any]:
        place = self._contents.get(array.path)
        if place is None:
            return np.arange(region[0].start, region[0].stop)
        if not isinstance(place, Place):
            return place[region].copy()
        self._tree = self._tree or self._files.enter_context(open_tree(self._target))
        stored = self._tree[place.group].arrays[place.name]
        if stored is None:
            raise OSError("it has changed since it was opened")
        return View(stored, place.first).read(region)

    def close(self) -> None:
        self._tree = None
        self._files.close()
