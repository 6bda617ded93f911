"""The one document that says what a trace holds. Replacing it is what a commit is."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from tracekit.errors import FormatError
from tracekit.format.arrays import MAX_DIMENSIONS, NUMERIC_DTYPES, STAND_IN, ArraySpec, Layout, Role
from tracekit.format.attrs import decode_attrs
from tracekit.validation import describe

FORMAT_VERSION = 1

_SIGNS_OF_DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError),
    *(ArithmeticError, RecursionError, SyntaxError),
)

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
    writer: str = ""
    """Random for each writer, so that one can tell that another has committed since."""
    rewinds: tuple[Mapping[str, int], ...] = ()
    """For each time that a resume took draws back, the first such draw of each group."""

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
            document = json.loads(text, parse_constant=_finite, parse_float=_finite)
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
                checkpoint=tuple(map(_parse_saved, document["checkpoint"])),
                derived=dict(document["derived"]),
                writer=str(document.get("writer", "")),
                rewinds=tuple(map(dict, document.get("rewinds", ()))),
            )
            _check_consistent(manifest)
            _check_records(manifest)
        except _SIGNS_OF_DAMAGE as error:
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


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _sizes(values: Any, least: int) -> tuple[int, ...]:
    if not all(type(value) is int and least <= value < 2**63 for value in values):
        raise ValueError(f"{values!r} are not sizes")
    return tuple(values)


def _name(name: Any) -> str:
    # Names become paths, and a manifest may come from anywhere.
    if not isinstance(name, str) or not name or name[0] == "." or set(name) & set("/\\\0"):
        raise ValueError(f"{name!r} is not a stored name")
    return name


def _parse_saved(row: Any) -> Saved | None:
    return None if row is None else Saved(*_sizes(row, 0))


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
    if array.role == "draws" and array.dims[:2] != ("chain", "draw"):
        raise ValueError(f"{array.path} does not lead with chain and draw")
    # Reading allocates a shard, and opening a group its labels.
    labels = array.nbytes if array.role == "coordinate" else 0
    if (
        array.shard_bytes > 2**30
        or labels > 2**34
        or array.nbytes >= 2**63
        or len(array.shape) > MAX_DIMENSIONS
    ):
        raise ValueError(f"{array.path} is absurdly large")
    if any(shard % chunk for shard, chunk in zip(array.shards, array.chunks, strict=True)):
        raise ValueError(f"the chunks of {array.path} do not fit its shards")
    return array


def _check_consistent(manifest: Manifest) -> None:
    if manifest.status not in get_args(Status):
        raise ValueError(f"unknown status {manifest.status!r}")
    chains, arrays = len(manifest.counts["posterior"]), manifest.layout.arrays
    if not chains or any(len(counts) != chains for counts in manifest.counts.values()):
        raise ValueError("its groups have no one number of chains")
    for names in ([a.path for a in arrays], [(a.group, a.label) for a in arrays]):
        if len(set(names)) < len(arrays):
            raise ValueError("two of its arrays have one name")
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


def _check_records(manifest: Manifest) -> None:
    """Check the entries that readers compute with, so that an edited one fails here."""
    decode_attrs(manifest.attrs)
    drawn = {array.group for array in manifest.layout.arrays if array.role == "draws"}
    if "posterior" not in drawn or "posterior" in manifest.derived:
        raise ValueError("it has no posterior")
    room = sum(array.nbytes for array in manifest.layout.arrays if array.role == "state")
    for saved in filter(None, manifest.checkpoint):
        if saved.slot > 1 or 2 * len(manifest.checkpoint) * saved.size > room:
            raise ValueError("its checkpoint does not fit its slots")
    for rewind in manifest.rewinds:
        _sizes(rewind.values(), 0)
    run, progress, chains = manifest.run, manifest.progress, len(manifest.counts["posterior"])
    if manifest.fingerprint:
        _sizes([run["warmup"]], 0)
        _sizes([run["draws"]], 1)
        for entry in ("sites", "data", "labels"):
            dict(manifest.fingerprint.get(entry, {}))
    _sizes([run.get("thin", 1)], 1)
    if type(progress.get("time", 0)) not in (int, float) or abs(progress.get("time", 0)) > 2**53:
        raise ValueError("the time of its checkpoint is not a time")
    if "draws" in progress:
        for name in ("warmup", "draws", "divergences", "saturated"):
            if len(_sizes(progress[name], 0)) != chains:
                raise ValueError(f"its progress has no {name} for each chain")
        steps = progress["step_size"]
        if len(steps) != chains or not all(s is None or type(s) is float for s in steps):
            raise ValueError("its progress has no step size for each chain")
