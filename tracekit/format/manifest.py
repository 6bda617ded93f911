"""The manifest: the one document that says what a trace holds. A commit replaces it."""

import base64
import json
import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from tracekit.errors import FormatError
from tracekit.format.arrays import MAX_DIMENSIONS, NUMERIC_DTYPES, STAND_IN, ArraySpec, Layout, Role
from tracekit.format.attrs import decode_attrs
from tracekit.format.schema import is_prior
from tracekit.validation import describe

FORMAT_VERSION = 2
NO_POSTERIOR = {"posterior": (0,)}
"""The counts of a trace that has only a prior."""

# A manifest may come from anywhere, and these are far beyond what tracekit writes.
_MAX_SIZE = 2**63 - 1
_MAX_SHARD_BYTES = 2**30  # reading allocates a shard
_MAX_LABEL_BYTES = 2**34  # opening a group reads its labels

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


class Page(NamedTuple):
    """One page of the table of checksums: which of its two slots is live, and its own checksum."""

    slot: int
    checksum: int


Checksums: TypeAlias = bytes | tuple[Page | None, ...]
"""A short table itself, or the pages of a long one. None stands for a page of zeros."""


class Replaces(NamedTuple):
    """The trace whose place another is being written to take."""

    id: str
    """Empty if that trace's manifest is damaged."""
    is_due: bool
    """Whether the new trace has come far enough to take that place."""


@dataclass(frozen=True)
class Manifest:
    """The contents of a trace at one commit.

    A sink stores `to_json()`, and gives back `Manifest.from_json(text)`.
    """

    id: str
    """Made when the trace is created, so that a reader can tell that it was overwritten."""
    status: Status
    layout: Layout
    counts: Mapping[str, tuple[int, ...]]
    """For each group of draws, how many are committed in each chain."""
    attrs: Mapping[str, object] = field(default_factory=dict)
    """The user's attributes with their exact types, as tagged JSON."""
    run: Mapping[str, Any] = field(default_factory=dict)
    """The sampler's settings, as JSON."""
    fingerprint: Mapping[str, Any] = field(default_factory=dict)
    """The record of the fit, as JSON."""
    progress: Mapping[str, Any] = field(default_factory=dict)
    """How far the sampler had come at the checkpoint, and why it ended, as JSON."""
    checkpoint: tuple[Saved | None, ...] = ()
    """The live slot of each entry of the checkpoint, or None for one that was never saved."""
    derived: Mapping[str, str] = field(default_factory=dict)
    """The groups that were added after sampling, each with a token that is new each time."""
    writer: str = ""
    """Random for each writer, so that one can tell that another has committed since."""
    rewinds: tuple[Mapping[str, int], ...] = ()
    """For each time that a resume took draws back, the first such draw of each group."""
    checksums: Checksums | None = None
    """The table of the chunks' checksums. A trace in format 1 has none."""
    serial: int = 0
    """Rises with each commit, so that the later of two manifests of one trace can be told."""
    replaces: Replaces | None = None

    @property
    def format_version(self) -> int:
        """The format that the trace is in."""
        return 1 if self.checksums is None else FORMAT_VERSION

    def shape_of(self, array: ArraySpec) -> tuple[int, ...]:
        """Return the shape of the part of `array` that is committed in every chain."""
        counts = self.counts.get(array.group)
        return tuple(
            min(counts) if counts and dim == "draw" else size
            for dim, size in zip(array.dims, array.shape, strict=True)
        )

    def sampled_arrays(self) -> list[ArraySpec]:
        """Return the arrays of draws that the sampler itself appends, unlike those added later."""
        drawn = (array for array in self.layout.arrays if array.role == "draws")
        return [
            a for a in drawn if a.group not in self.derived and not a.group.startswith(STAND_IN)
        ]

    def to_json(self) -> str:
        """Return the stored document. Its keys are the format, whatever the fields are called."""
        arrays = [_array_to_json(array) for array in self.layout.arrays]
        document = {
            "format_version": self.format_version,
            "id": self.id,
            "status": self.status,
            "layout": {"attrs": self.layout.attrs, "arrays": arrays},
            "counts": self.counts,
            "attrs": self.attrs,
            "run": self.run,
            "fingerprint": self.fingerprint,
            "progress": self.progress,
            "checkpoint": [s and [s.slot, s.size, s.checksum] for s in self.checkpoint],
            "derived": self.derived,
            "writer": self.writer,
            "rewinds": self.rewinds,
            "checksums": _checksums_to_json(self.checksums),
            "serial": self.serial,
            "replaces": self.replaces and [self.replaces.id, self.replaces.is_due],
        }
        document["checksum"] = _checksum(document)
        return json.dumps(document, allow_nan=False, separators=(",", ":"))

    @property
    def has_only_a_prior(self) -> bool:
        """Whether this is a prior check. Its posterior has two axes, and no variable."""
        has_draws = any(array.role == "draws" for array in self.layout.arrays)
        return (
            not has_draws and self.counts == NO_POSTERIOR and any(map(is_prior, self.layout.groups))
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> "Manifest":
        """Parse a stored document, or raise a `FormatError` if it is damaged or too new."""
        try:
            document = json.loads(text, parse_constant=_finite, parse_float=_finite)
            _check_version(document["format_version"])
            arrays = tuple(map(_array_from_json, document["layout"]["arrays"]))
            manifest = cls(
                id=str(document["id"]),
                status=document["status"],
                layout=Layout(arrays, dict(document["layout"].get("attrs", {}))),
                counts={group: _sizes(row, 0) for group, row in document["counts"].items()},
                attrs=dict(document.get("attrs", {})),
                run=dict(document.get("run", {})),
                fingerprint=dict(document.get("fingerprint", {})),
                progress=dict(document.get("progress", {})),
                checkpoint=tuple(map(_saved_from_json, document.get("checkpoint", ()))),
                derived=dict(document.get("derived", {})),
                writer=str(document.get("writer", "")),
                rewinds=tuple(map(dict, document.get("rewinds", ()))),
                checksums=_checksums_from_json(document.get("checksums")),
                serial=_sizes([document.get("serial", 0)], 0)[0],
                replaces=Replaces(*found) if (found := document.get("replaces")) else None,
            )
            _check_consistent(manifest)
            _check_records(manifest)
            has_checksum = "checksum" in document or document["format_version"] > 1
            if has_checksum and document.pop("checksum") != _checksum(document):
                raise ValueError("it fails its checksum")
        except _SIGNS_OF_DAMAGE as error:
            raise FormatError(
                f"The trace's manifest is damaged ({describe(error)}). Restore it from a copy."
            ) from error
        return manifest


def _checksum(document: Mapping[str, object]) -> int:
    """Return a manifest's own checksum. It holds for a sink that spaces or orders JSON anew."""
    return zlib.crc32(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())


def _checksums_to_json(table: Checksums | None) -> object:
    """Return the table in base64, or the list of its pages."""
    if isinstance(table, bytes):
        return base64.b64encode(table).decode()
    return table and [page and [page.slot, page.checksum] for page in table]


def _checksums_from_json(table: str | list[list[int] | None] | None) -> Checksums | None:
    """Undo `_checksums_to_json`."""
    if isinstance(table, str):
        return base64.b64decode(table, validate=True)
    return None if table is None else tuple(Page(*_sizes(p, 0)) if p else None for p in table)


def _check_version(version: int) -> None:
    """Raise a `FormatError` if the trace is in a newer format than this code reads."""
    if _sizes([version], 1)[0] > FORMAT_VERSION:
        raise FormatError(
            f"The trace is in format {version}, and this tracekit reads up to format "
            f"{FORMAT_VERSION}. Upgrade tracekit to open it."
        )


def _finite(text: str) -> float:
    """Parse a JSON number, refusing NaN and infinity."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _sizes(values: Collection[int], least: int) -> tuple[int, ...]:
    """Return whole numbers of at least `least` as a tuple, or raise a `ValueError`."""
    if not all(type(value) is int and least <= value <= _MAX_SIZE for value in values):
        raise ValueError(f"{values!r} are not sizes")
    return tuple(values)


def _name(name: object) -> str:
    """Return a name if it is safe as part of a path, or raise a `ValueError`."""
    if not isinstance(name, str) or not name or name[0] == "." or set(name) & set("/\\\0"):
        raise ValueError(f"{name!r} is not a stored name")
    return name


def _saved_from_json(row: list[int] | None) -> Saved | None:
    """Parse one entry of the checkpoint."""
    if row is None:
        return None
    slot, size, checksum = _sizes(row, 0)
    return Saved(slot=slot, size=size, checksum=checksum)


def _array_to_json(array: ArraySpec) -> dict[str, object]:
    """Return an array's entry in the stored document."""
    return {
        "group": array.group,
        "name": array.name,
        "dims": array.dims,
        "shape": array.shape,
        "dtype": array.dtype,
        "chunks": array.chunks,
        "shards": array.shards,
        "role": array.role,
        "label": array.label,
        "attrs": array.attrs,
    }


def _array_from_json(entry: Mapping[str, Any]) -> ArraySpec:
    """Parse an array's entry, or raise a `ValueError` if no reader could use it."""
    array = ArraySpec(
        group=_name(entry["group"]),
        name=_name(entry["name"]),
        dims=tuple(map(_name, entry["dims"])),
        shape=_sizes(entry["shape"], 0),
        dtype=entry["dtype"],
        chunks=_sizes(entry["chunks"], 1),
        shards=_sizes(entry["shards"], 1),
        role=entry["role"],
        label=str(entry.get("label", entry["name"])),
        attrs=dict(entry.get("attrs", {})),
    )
    if array.dtype not in (*NUMERIC_DTYPES, "str") or array.role not in get_args(Role):
        raise ValueError(f"{array.path} has an unknown dtype or role")
    if len({len(array.dims), len(array.shape), len(array.chunks), len(array.shards)}) > 1:
        raise ValueError(f"{array.path} has tiles or dims that do not match its shape")
    if array.role == "draws" and array.dims[:2] != ("chain", "draw"):
        raise ValueError(f"{array.path} does not lead with chain and draw")
    limit = _MAX_LABEL_BYTES if array.role == "coordinate" else _MAX_SIZE
    if (
        array.shard_bytes > _MAX_SHARD_BYTES
        or array.nbytes > limit
        or len(array.shape) > MAX_DIMENSIONS
    ):
        raise ValueError(f"{array.path} is absurdly large")
    if any(shard % chunk for shard, chunk in zip(array.shards, array.chunks, strict=True)):
        raise ValueError(f"the chunks of {array.path} do not fit its shards")
    return array


def _check_consistent(manifest: Manifest) -> None:
    """Raise a `ValueError` if the arrays, their coordinates and the counts disagree."""
    if manifest.status not in get_args(Status):
        raise ValueError(f"unknown status {manifest.status!r}")
    chains, arrays = len(manifest.counts["posterior"]), manifest.layout.arrays
    if not chains or any(len(counts) != chains for counts in manifest.counts.values()):
        raise ValueError("its groups differ in their number of chains")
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
    if not ("posterior" in drawn or manifest.has_only_a_prior) or "posterior" in manifest.derived:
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
            dict(manifest.fingerprint.get(entry) or {})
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
