"""A NumPy model of a trace, which calls a sink as tracekit would, and knows what it holds.

No checksum of tracekit's stands between it and the sink.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tracekit import ArraySpec, Layout, Manifest, Piece, Region, TraceSink, split_region
from tracekit_conformance import samples
from tracekit_conformance.rules import RuleFailed, explain, require_same

CHAINS = 2
MAX_DRAWS = 40
WIDTH = 96
"""The size of `x`. One of its draws is longer than a disk's sector."""
STATE_GROUP = "tracekit_state"
_STRIPE = 1500  # the bytes of a chunk of the checkpoint


@dataclass(frozen=True)
class Commit:
    """A manifest and the values that it counts. With no manifest, there is no trace."""

    manifest: Manifest | None
    values: Mapping[str, np.ndarray]

    def regions(self) -> Iterator[tuple[ArraySpec, Region]]:
        """Yield all that is committed, in regions that cross no shard's edge."""
        if (manifest := self.manifest) is None:
            return
        for array in manifest.layout.arrays:
            if array.role == "draws":
                counts = enumerate(manifest.counts[array.group])
                regions = [samples.region(array, chain, 0, count) for chain, count in counts]
            elif array.role == "state":
                regions = _stripes(manifest.progress["slot"], manifest.progress["stripes"])
            else:
                regions = [samples.whole(manifest.shape_of(array))]
            for region in regions:
                yield from ((array, part.in_array) for part in split_region(region, array.shards))

    def require_values(self, sink: TraceSink) -> None:
        """Fail unless the sink reads every committed value."""
        for array, region in self.regions():
            what = samples.describe(array, region)
            try:
                found = sink.read(array, region)
            except Exception as error:
                raise RuleFailed(f"reading {what} raised {explain(error)}") from error
            require_same(found, self.values[array.path][region], what)


NO_TRACE = Commit(None, {})


class TraceModel:
    """One writer after another at one target. Each call goes to `call(method, *arguments)`.

    `values` holds what each array should, and `counts` each group's appended draws by chain.
    A `compact` trace has few files, so that its crashes are few enough to try them all.
    """

    def __init__(self, call: Callable[..., Any], seed: int = 0, *, compact: bool = False) -> None:
        self.call, self._is_compact = call, compact
        self._rng = np.random.default_rng(seed)
        self.committed = NO_TRACE
        self.data_groups = [] if compact else ["observed_data"]

    @property
    def layout(self) -> Layout:
        """The arrays as they are declared now."""
        arrays = [array for group in self.counts for array in self._arrays(group)]
        if self._stripe_count:
            shape, stripe = (2 * self._stripe_count * _STRIPE,), (_STRIPE,)
            name = "slots"
            arrays.append(
                ArraySpec(STATE_GROUP, name, (name,), shape, "uint8", stripe, stripe, "state", name)
            )
        for group in self.data_groups:
            arrays.append(ArraySpec(group, "i", ("i",), (3,), "int64", (3,), (3,), "range", "i"))
            arrays.append(
                ArraySpec(group, "y", ("i",), (3,), "float32", (3,), (3,), "constant", "y")
            )
        return Layout(tuple(arrays), {"made_by": "a model"})

    def create(self, draws: int = 10) -> None:
        """Replace whatever is there by an empty trace, and commit that."""
        self.draws, self.counts = draws, {"posterior": [0] * CHAINS}
        self.values: dict[str, np.ndarray] = {}
        self._manifest = Manifest(self._token(), "running", Layout(()), {}, writer=self._token())
        self._slot, self._stripe_count = 1, 0
        self.call("manifest")
        self.call("clear")
        self.committed = NO_TRACE
        self.declare()
        self.commit()

    def resume(self, commit: Commit | None = None, draws: int | None = None) -> None:
        """Begin as a new writer, from a commit or else the last one, perhaps at another length."""
        self.committed = commit = commit or self.committed
        assert commit.manifest is not None
        self._manifest = manifest = replace(commit.manifest, writer=self._token())
        self.values = {path: values.copy() for path, values in commit.values.items()}
        self.counts = {group: list(row) for group, row in manifest.counts.items()}
        self._slot, self._stripe_count = manifest.progress["slot"], manifest.progress["stripes"]
        self.call("manifest")
        self.resize(draws or len(self.values["posterior/draw"]))

    def declare(self, *, numbers_draws: bool = False) -> None:
        """Declare the layout, and store the coordinates and constants that are new in it."""
        self.call("declare", layout := self.layout)
        old, self.values = self.values, {}
        for array in layout.arrays:
            self.values[array.path] = values = self._random(array, array.shape)
            if (before := old.get(array.path)) is not None:
                both = samples.whole(tuple(map(min, before.shape, array.shape)))
                values[both] = before[both]
            if array.role == "range":
                values[:] = np.arange(len(values))
            is_new = before is None or (numbers_draws and array.name == "draw")
            if is_new and array.role not in ("draws", "state"):
                self.store([(array, samples.whole(array.shape))])

    def resize(self, draws: int) -> None:
        """Declare room for this many draws, but never for fewer than have been appended."""
        self.draws = max(draws, *(max(counts) for counts in self.counts.values()))
        self.declare(numbers_draws=True)

    def add_group(self, name: str) -> None:
        """Declare another group."""
        self.counts.setdefault(name, [0] * CHAINS)
        self.declare()

    def drop_group(self, name: str) -> None:
        """Commit without a group, and then declare the layout without it."""
        del self.counts[name]
        self.commit()
        self.declare()

    def append(self, chain: int, size: int, group: str = "posterior") -> None:
        """Append random values, which differ from those of an earlier, uncommitted attempt."""
        start = self.counts[group][chain]
        stop = self.counts[group][chain] = min(start + size, self.draws)
        for array, region in self.draw_regions(chain, start, stop, group):
            values = self.values[array.path][region]
            values[...] = self._random(array, values.shape)
        self.repeat(chain, start, stop, group)

    def repeat(self, chain: int, start: int, stop: int, group: str = "posterior") -> None:
        """Store the model's values of some draws."""
        if start < stop:
            self.store(self.draw_regions(chain, start, stop, group))

    def rewind(self, chain: int, count: int) -> None:
        """Commit fewer draws of a chain than before."""
        self.counts["posterior"][chain] = count
        rewinds = (*self._manifest.rewinds, {"posterior": count})
        self._manifest = replace(self._manifest, rewinds=rewinds)
        self.commit()

    def save_state(self, stripes: int = 1) -> None:
        """Store a checkpoint of at least this many chunks, in the slot that is not committed."""
        if stripes > self._stripe_count:
            self._stripe_count = stripes
            self.declare()
        (array,) = (array for array in self.layout.arrays if array.role == "state")
        self._slot = 1 - self._manifest.progress["slot"]
        regions = _stripes(self._slot, self._stripe_count)
        for region in regions:
            self.values[array.path][region] = self._random(array, (_STRIPE,))
        self.store([(array, region) for region in regions])

    def commit(self, *, final: bool = False) -> None:
        """Commit all that was appended, or with `final` finalize it."""
        is_full = all(count == self.draws for row in self.counts.values() for count in row)
        self._manifest = manifest = replace(
            self._manifest,
            status=("complete" if is_full else "stopped") if final else "running",
            layout=self.layout,
            counts={group: tuple(row) for group, row in self.counts.items()},
            progress={"slot": self._slot, "stripes": self._stripe_count},
            checksums=self._rng.bytes(12),
            serial=self._manifest.serial + 1,
        )
        self.call("finalize" if final else "commit", manifest)
        self.committed = Commit(manifest, {path: v.copy() for path, v in self.values.items()})

    def repeat_commit(self) -> None:
        """Commit the last manifest once more."""
        self.call("commit", self._manifest)

    def draw_regions(
        self, chain: int, start: int, stop: int, group: str = "posterior"
    ) -> list[tuple[ArraySpec, Region]]:
        """Return where some draws of one chain are, in each of a group's arrays."""
        arrays = (array for array in self._arrays(group) if array.role == "draws")
        return [(array, samples.region(array, chain, start, stop)) for array in arrays]

    def store(self, regions: list[tuple[ArraySpec, Region]]) -> None:
        """Append the model's values of these regions, in one block."""
        parts = ((a, p.in_array) for a, region in regions for p in split_region(region, a.shards))
        self.call("append", tuple(Piece(a, p, self.values[a.path][p].copy()) for a, p in parts))

    def _arrays(self, group: str) -> list[ArraySpec]:
        """Return a group's arrays, in shards so small that a few draws cross every kind of edge.

        Each chain has its own shards of `x`, and the chains share those of `n`.
        """
        dims, shape = ("chain", "draw", "k"), (CHAINS, self.draws, WIDTH)
        chunks, shards = ((1, 4, WIDTH),) * 2 if self._is_compact else ((1, 4, 40), (1, 4, 80))
        chain, draw, k, x, n = (
            ArraySpec(group, "chain", dims[:1], shape[:1], "int64", (2,), (2,), "range", "chain"),
            ArraySpec(group, "draw", dims[1:2], shape[1:2], "int64", (16,), (16,), "range", "draw"),
            ArraySpec(
                group, "k", dims[2:], shape[2:], "str", (WIDTH,), (WIDTH,), "coordinate", "k"
            ),
            ArraySpec(group, "x", dims, shape, "float64", chunks, shards, "draws", "x"),
            ArraySpec(group, "n", dims[:2], shape[:2], "int32", (2, 6), (2, 6), "draws", "n"),
        )
        if not self._is_compact:
            return [chain, draw, k, x, n]
        return [chain, draw, k, x] if group == "posterior" else [chain, draw, n]

    def _random(self, array: ArraySpec, shape: tuple[int, ...]) -> np.ndarray:
        """Return values of random bits, which even a compressor stores as they are."""
        if array.dtype == "str":
            return np.array([f"é{n}" for n in self._rng.permutation(shape[0])], object)
        size = int(np.prod(shape)) * array.numpy_dtype.itemsize
        values = np.frombuffer(self._rng.bytes(size), array.dtype).reshape(shape)
        return np.where(np.isfinite(values), values, np.ones_like(values))

    def _token(self) -> str:
        return self._rng.bytes(16).hex()


def _stripes(slot: int, count: int) -> list[Region]:
    """Return the regions of one of the checkpoint's two slots, which are interleaved."""
    starts = itertools.islice(itertools.count(slot * _STRIPE, 2 * _STRIPE), count)
    return [(slice(start, start + _STRIPE),) for start in starts]
