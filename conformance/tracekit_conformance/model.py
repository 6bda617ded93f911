"""A sink driven call by call, beside a NumPy model of what it should hold."""

import contextlib
from typing import Any

import numpy as np

from tracekit import ArraySpec, Layout, Manifest, Piece, Region, split_region
from tracekit_conformance.rules import require, require_same
from tracekit_conformance.subject import Subject

CHAINS = 2
MOST_DRAWS = 40
_WIDTH = 5


def _group(name: str, draws: int) -> list[ArraySpec]:
    """Tiny shards, so that a few draws cross every kind of edge. Chains share those of `n`."""

    def spec(label: str, dims: str, dtype: str, role: Any, tiles: tuple[Any, Any]) -> ArraySpec:
        sizes = {"chain": CHAINS, "draw": draws, "k": _WIDTH}
        shape = tuple(sizes[dim] for dim in dims.split())
        return ArraySpec(name, label, tuple(dims.split()), shape, dtype, *tiles, role, label)

    return [
        spec("chain", "chain", "int64", "range", ((2,), (2,))),
        spec("draw", "draw", "int64", "range", ((16,), (16,))),
        spec("k", "k", "str", "coordinate", ((5,), (5,))),
        spec("x", "chain draw k", "float64", "draws", ((1, 4, 2), (1, 4, 4))),
        spec("n", "chain draw", "int32", "draws", ((2, 6), (2, 6))),
    ]


class Model:
    def __init__(self, subject: Subject, draws: int = 10) -> None:
        self._subject = subject
        self._target = subject.target(subject.new_location())
        self._sink = subject.info.open(self._target, True)
        self._rng = np.random.default_rng(0)
        self._values: dict[str, Any] = {}
        self._committed: Manifest | None = None
        self.draws = draws
        self.counts = {"posterior": [0] * CHAINS}
        try:
            self._sink.clear()
            self._declare()
            self.commit()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._sink.close()

    def append(self, chain: int, size: int, group: str = "posterior") -> None:
        """New values, also where an earlier attempt was not committed."""
        start = self.counts[group][chain]
        stop = self.counts[group][chain] = min(start + size, self.draws)
        for array in self._drawn(group):
            shape = (CHAINS, MOST_DRAWS, *array.shape[2:])
            values = self._values.setdefault(array.path, np.zeros(shape, array.dtype))[chain]
            values[start:stop] = self._rng.integers(1, 10**6, values[start:stop].shape)
        self.repeat(chain, start, stop, group)

    def repeat(self, chain: int, start: int, stop: int, group: str = "posterior") -> None:
        for array in self._drawn(group) if start < stop else ():
            self._store(array, _region(array, chain, start, stop), self._values[array.path])

    def resize(self, draws: int) -> None:
        self.draws = max(draws, *(max(counts) for counts in self.counts.values()))
        self._declare()

    def add_group(self, name: str) -> None:
        self.counts.setdefault(name, [0] * CHAINS)
        self._declare()

    def commit(self) -> None:
        self._sink.commit(manifest := self._manifest("running"))
        self._committed = manifest

    def finalize(self) -> None:
        self._sink.finalize(manifest := self._manifest("stopped"))
        self._committed = manifest
        self.reopen()

    def reopen(self) -> None:
        """Close without a commit, and go on from the last one."""
        self._sink.close()
        self._sink = self._subject.info.open(self._target, True)
        assert self._committed is not None
        require(self._sink.manifest() == self._committed, "on reopening, the manifest differs")
        self.counts = {group: list(row) for group, row in self._committed.counts.items()}
        self.draws = self._drawn("posterior", self._committed.layout)[0].shape[1]
        self._declare()

    def check(self) -> None:
        """A new reader sees the last commit, and every value that it counts."""
        assert self._committed is not None
        with contextlib.closing(self._subject.info.open(self._target, False)) as reader:
            require(reader.manifest() == self._committed, "a reader's manifest is not the last one")
            for array in self._committed.layout.arrays:
                if array.dtype == "str":
                    labels = reader.read(array, (slice(0, _WIDTH),)).tolist()
                    require(labels == list("abcde"), f"the labels in {array.path} were lost")
                counts = self._committed.counts[array.group] if array.role == "draws" else ()
                for chain, count in enumerate(counts):
                    for _, region, _, _ in split_region(
                        _region(array, chain, 0, count), array.shards
                    ):
                        what = f"{array.path} at chain {chain}, draw {region[1].start}"
                        require_same(
                            reader.read(array, region), self._values[array.path][region], what
                        )

    def _layout(self) -> Layout:
        return Layout(tuple(a for group in self.counts for a in _group(group, self.draws)))

    def _drawn(self, group: str, layout: Layout | None = None) -> list[ArraySpec]:
        arrays = (layout or self._layout()).arrays
        return [array for array in arrays if array.group == group and array.role == "draws"]

    def _manifest(self, status: Any) -> Manifest:
        counts = {group: tuple(row) for group, row in self.counts.items()}
        return Manifest("model", status, self._layout(), counts)

    def _declare(self) -> None:
        self._sink.declare(layout := self._layout())
        known = self._committed.counts if self._committed else {}
        for array in layout.arrays:
            if array.role == "range":
                self._store(array, (slice(0, array.shape[0]),), np.arange(array.shape[0]))
            elif array.role == "coordinate" and array.group not in known:
                self._store(array, (slice(0, _WIDTH),), np.array(list("abcde"), object))

    def _store(self, array: ArraySpec, region: Region, values: Any) -> None:
        parts = (overlap.in_array for overlap in split_region(region, array.shards))
        self._sink.append(tuple(Piece(array, part, values[part].copy()) for part in parts))


def _region(array: ArraySpec, chain: int, start: int, stop: int) -> Region:
    return (slice(chain, chain + 1), slice(start, stop), *(slice(0, n) for n in array.shape[2:]))
