"""The one document that says what a trace holds. Replacing it is what a commit is."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from tracekit.arrays import NUMERIC_DTYPES, STAND_IN, ArraySpec, Layout, Role
from tracekit.checks import describe
from tracekit.errors import FormatError

FORMAT_VERSION = 1

Status: TypeAlias = Literal["running", "stopped", "failed", "complete"]


class Saved(NamedTuple):
    """One entry of a checkpoint: which of its two slots is live, and what that holds."""

    slot: int
    size: int
    checksum: int


@dataclass(frozen=True)
class Manifest:
    """A sink stores `to_json()`, and gives back `Manifest.from_json(text)`."""

    id: str
    """Made when the trace is created, so that a reader can tell that it was overwritten."""
    status: Status
    layout: Layout
    counts: Mapping[str, tuple[int, ...]]
    """For each group of draws, how many are committed in each chain."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """The user's attributes with their exact types, as tagged JSON."""
    run: Mapping[str, Any] = field(default_factory=dict)
    """The sampler's settings, as JSON."""
    fingerprint: Mapping[str, Any] = field(default_factory=dict)
    """What else must be the same for the run to go on, as JSON."""
    progress: Mapping[str, Any] = field(default_factory=dict)
    """How far the sampler had come at the checkpoint, and why it ended, as JSON."""
    checkpoint: tuple[Saved | None, ...] = ()
    derived: Mapping[str, str] = field(default_factory=dict)
    """The groups that were added after sampling, each with a token that is new each time."""

    def shape_of(self, array: ArraySpec) -> tuple[int, ...]:
        """The part of `array` that is committed in every chain."""
        counts = self.counts.get(array.group)
        return tuple(
            min(counts) if counts and dim == "draw" else size
            for dim, size in zip(array.dims, array.shape, strict=True)
        )

    def sampled_arrays(self) -> list[ArraySpec]:
        """The draws that the sampler itself appends."""
        drawn = (array for array in self.layout.arrays if array.role == "draws")
        return [
            a for a in drawn if a.group not in self.derived and not a.group.startswith(STAND_IN)
        ]

    def to_json(self) -> str:
        layout = {"attrs": self.layout.attrs, "arrays": [vars(a) for a in self.layout.arrays]}
        document = {"format_version": FORMAT_VERSION, **vars(self), "layout": layout}
        return json.dumps(document, allow_nan=False, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Manifest":
        try:
            document = json.loads(text)
            _check_version(document["format_version"])
            arrays = tuple(_parse_array(entry) for entry in document["layout"]["arrays"])
            manifest = cls(
                id=str(document["id"]),
                status=document["status"],
                layout=Layout(arrays, dict(document["layout"]["attrs"])),
                counts={group: _sizes(row, 0) for group, row in document["counts"].items()},
                attrs=dict(document["attrs"]),
                run=dict(document["run"]),
                fingerprint=dict(document["fingerprint"]),
                progress=dict(document["progress"]),
                checkpoint=tuple(row and Saved(*_sizes(row, 0)) for row in document["checkpoint"]),
                derived=dict(document["derived"]),
            )
            _check_consistent(manifest)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise FormatError(
                f"The trace's manifest is damaged ({describe(error)}). Restore it from a copy."
            ) from error
        return manifest


def _check_version(version: Any) -> None:
    if _sizes([version], 1)[0] > FORMAT_VERSION:
        raise FormatError(
            f"The trace is in format {version}, and this tracekit reads up to format "
            f"{FORMAT_VERSION}. Upgrade tracekit to open it."
        )


def _sizes(values: Any, least: int) -> tuple[int, ...]:
    if not all(type(value) is int and least <= value < 2**63 for value in values):
        raise ValueError(f"{values!r} are not sizes")
    return tuple(values)


def _name(name: Any) -> str:
    # Names become paths, and a manifest may come from anywhere.
    if not isinstance(name, str) or not name or name[0] == "." or set(name) & set("/\\\0"):
        raise ValueError(f"{name!r} is not a stored name")
    return name


def _parse_array(entry: Mapping[str, Any]) -> ArraySpec:
    array = ArraySpec(
        group=_name(entry["group"]),
        name=_name(entry["name"]),
        dims=tuple(map(_name, entry["dims"])),
        shape=_sizes(entry["shape"], 0),
        dtype=entry["dtype"],
        chunks=_sizes(entry["chunks"], 1),
        shards=_sizes(entry["shards"], 1),
        role=entry["role"],
        label=str(entry["label"]),
        attrs=dict(entry["attrs"]),
    )
    if array.dtype not in (*NUMERIC_DTYPES, "str") or array.role not in get_args(Role):
        raise ValueError(f"{array.path} has an unknown dtype or role")
    if len({len(array.dims), len(array.shape), len(array.chunks), len(array.shards)}) > 1:
        raise ValueError(f"{array.path} has no one number of dimensions")
    # Reading allocates a shard, and opening a group its labels.
    labels = array.nbytes if array.role == "coordinate" else 0
    if (
        array.shard_bytes > 2**30
        or labels > 2**34
        or array.nbytes >= 2**63
        or len(array.shape) > 32
    ):
        raise ValueError(f"{array.path} is absurdly large")
    return array


def _check_consistent(manifest: Manifest) -> None:
    if manifest.status not in get_args(Status):
        raise ValueError(f"unknown status {manifest.status!r}")
    chains = len(manifest.counts["posterior"])
    if not chains or any(len(counts) != chains for counts in manifest.counts.values()):
        raise ValueError("its groups have no one number of chains")
    axes = {(a.group, a.name): a.shape for a in manifest.layout.arrays if a.dims == (a.name,)}
    for array in (a for a in manifest.layout.arrays if a.role != "state"):
        for dim, size in zip(array.dims, array.shape, strict=True):
            if axes.get((array.group, dim)) != (size,):
                raise ValueError(f"{array.path} does not fit the coordinate {dim!r}")
            if array.role != "draws" and array.group not in manifest.counts:
                continue  # such as a prior's, whose chains and draws are its own
            if (dim == "chain" and size != chains) or (
                dim == "draw" and size < max(manifest.counts[array.group])
            ):
                raise ValueError(f"{array.path} is smaller than what is committed")
