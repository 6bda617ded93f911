"""A sink that is driven call by call, beside a NumPy model of what it should hold."""

import numpy as np

from tracekit import ArraySpec, Layout, Manifest, Piece, Region, split_region
from tracekit_conformance import samples
from tracekit_conformance.harness import Harness
from tracekit_conformance.rules import require, require_same

CHAINS = 2
MAX_DRAWS = 40
_LABELS = list("abcde")


def _arrays(group: str, draws: int) -> list[ArraySpec]:
    """Return a group's arrays, in shards so small that a few draws cross every kind of edge.

    Each chain has its own shards of `x`, and the chains share those of `n`.
    """
    dims, shape = ("chain", "draw", "k"), (CHAINS, draws, len(_LABELS))
    return [
        ArraySpec(group, "chain", dims[:1], shape[:1], "int64", (2,), (2,), "range", "chain"),
        ArraySpec(group, "draw", dims[1:2], shape[1:2], "int64", (16,), (16,), "range", "draw"),
        ArraySpec(group, "k", dims[2:], shape[2:], "str", (5,), (5,), "coordinate", "k"),
        ArraySpec(group, "x", dims, shape, "float64", (1, 4, 2), (1, 4, 4), "draws", "x"),
        ArraySpec(group, "n", dims[:2], shape[:2], "int32", (2, 6), (2, 6), "draws", "n"),
    ]


class ModelledSink:
    """A writable sink at a new location, which starts with an empty trace of ten draws committed.

    `values` holds what each array should, and `counts` each group's appended draws by chain.
    """

    def __init__(self, harness: Harness) -> None:
        harness.use_new_location()
        self._harness, self._sink = harness, harness.info.open(harness.target, True)
        self._rng = np.random.default_rng(0)
        self.values: dict[str, np.ndarray] = {}
        self.draws, self.counts = 10, {"posterior": [0] * CHAINS}
        self.committed = Manifest("model", "running", Layout(()), {})
        try:
            self._sink.clear()
            self._declare()
            self.commit()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the sink."""
        self._sink.close()

    def append(self, chain: int, size: int, group: str = "posterior") -> None:
        """Append random values, which differ from those of an earlier, uncommitted attempt."""
        start = self.counts[group][chain]
        stop = self.counts[group][chain] = min(start + size, self.draws)
        for array in self._sampled_arrays(group):
            shape = (CHAINS, MAX_DRAWS, *array.shape[2:])
            values = self.values.setdefault(array.path, np.zeros(shape, array.dtype))[chain]
            values[start:stop] = self._rng.integers(1, 10**6, values[start:stop].shape)
        self.repeat(chain, start, stop, group)

    def repeat(self, chain: int, start: int, stop: int, group: str = "posterior") -> None:
        """Store the model's values of some draws."""
        for array in self._sampled_arrays(group) if start < stop else ():
            self._store(array, samples.region(array, chain, start, stop), self.values[array.path])

    def resize(self, draws: int) -> None:
        """Declare room for this many draws, but never for fewer than have been appended."""
        self.draws = max(draws, *(max(counts) for counts in self.counts.values()))
        self._declare()

    def add_group(self, name: str) -> None:
        """Declare another group."""
        self.counts.setdefault(name, [0] * CHAINS)
        self._declare()

    def commit(self, *, final: bool = False) -> None:
        """Commit all that was appended. With `final`, finalize and then reopen."""
        counts = {group: tuple(row) for group, row in self.counts.items()}
        manifest = Manifest("model", "stopped" if final else "running", self._layout(), counts)
        (self._sink.finalize if final else self._sink.commit)(manifest)
        self.committed = manifest
        if final:
            self.reopen()

    def reopen(self) -> None:
        """Close without a commit, and resume from the last one."""
        self._sink.close()
        self._sink = self._harness.info.open(self._harness.target, True)
        require(self._sink.manifest() == self.committed, "on reopening, the manifest differs")
        self.counts = {group: list(row) for group, row in self.committed.counts.items()}
        self.draws = next(a.shape[0] for a in self.committed.layout.arrays if a.name == "draw")
        self._declare()

    def check(self) -> None:
        """Fail unless a new reader sees the last commit, and every value that it counts."""
        with self._harness.open_sink(writable=False) as reader:
            require(reader.manifest() == self.committed, "a reader's manifest is not the last one")
            for array in self.committed.layout.arrays:
                if array.dtype == "str":
                    labels = reader.read(array, (slice(0, len(_LABELS)),)).tolist()
                    require(labels == _LABELS, f"the labels in {array.path} were lost")
                counts = self.committed.counts[array.group] if array.role == "draws" else ()
                for chain, count in enumerate(counts):
                    draws = samples.region(array, chain, 0, count)
                    for _, part, _, _ in split_region(draws, array.shards):
                        what = f"{array.path} at chain {chain}, draw {part[1].start}"
                        require_same(reader.read(array, part), self.values[array.path][part], what)

    def _layout(self) -> Layout:
        return Layout(tuple(a for group in self.counts for a in _arrays(group, self.draws)))

    def _sampled_arrays(self, group: str) -> list[ArraySpec]:
        return [array for array in _arrays(group, self.draws) if array.role == "draws"]

    def _declare(self) -> None:
        """Declare the layout and store its coordinates, as a writer does."""
        self._sink.declare(layout := self._layout())
        for array in layout.arrays:
            if array.role == "range":
                self._store(array, (slice(0, array.shape[0]),), np.arange(array.shape[0]))
            elif array.role == "coordinate" and array.group not in self.committed.counts:
                self._store(array, (slice(0, len(_LABELS)),), np.array(_LABELS, object))

    def _store(self, array: ArraySpec, region: Region, values: np.ndarray) -> None:
        parts = (overlap.in_array for overlap in split_region(region, array.shards))
        self._sink.append(tuple(Piece(array, part, values[part].copy()) for part in parts))
