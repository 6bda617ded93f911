"""The files of one run of Stan, as a tree with ArviZ's groups and names."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tracekit.budget import FLOAT64_BYTES, KIB
from tracekit.errors import NoTraceError, TargetError
from tracekit.format.arrays import Region, flat_positions, split_region
from tracekit.format.chunks import MAX_CHUNK_BYTES, tile_of
from tracekit.format.schema import SAMPLE_DIMS, WARMUP_PREFIX
from tracekit.format.stat_names import SATURATED
from tracekit.read.importers.cmdstan.columns import (
    LOG_LIKELIHOOD,
    Columns,
    StanVariable,
    parse_header,
)
from tracekit.read.importers.cmdstan.files import ChainFile, NotDrawsError, csv_files, scan
from tracekit.read.importers.cmdstan.values import ParsedValues
from tracekit.read.importers.interface import Array, Group, Interpretation, Tree
from tracekit.target import Target
from tracekit.validation import listing

_STATISTICS = {
    "accept_stat__": ("acceptance_rate", "float64"),
    "stepsize__": ("step_size", "float64"),
    "treedepth__": ("tree_depth", "int64"),
    "n_leapfrog__": ("n_steps", "int64"),
    "divergent__": ("diverging", "bool"),
}
_READ_BYTES = 32 * KIB  # A chunk is so wide that it takes this much from each block.


class _Placement(NamedTuple):
    """How one of Stan's variables appears in a trace."""

    group: str
    name: str
    dtype: str
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray


@dataclass(frozen=True)
class StanRun:
    """Some files that have been scanned, one for each chain. It can be pickled."""

    files: tuple[ChainFile, ...]
    columns: Columns
    notes: tuple[str, ...]

    @contextlib.contextmanager
    def open_tree(self) -> Iterator[Tree]:
        """Yield the groups. Their numbers are parsed when they are first read."""
        settings = self.files[0].settings
        attrs: dict[str, object] = {"inference_library": "stan"}
        attrs |= {name: settings[name] for name in ("model", "thin") if name in settings}
        arrays: dict[str, dict[str, Array]] = {"": {}, "posterior": {}}
        with contextlib.closing(ParsedValues(self.files, self.columns.order)) as values:
            for prefix, rows in self._phases().items():
                for variable, placement in self._placements():
                    group = arrays.setdefault(prefix + placement.group, {})
                    group[placement.name] = _array(values, variable, placement, rows)
            yield {name: Group(attrs, group) for name, group in arrays.items()}

    def interpret(self, tree: Tree) -> Interpretation:
        """Return how many draws each chain has, with notes on those that are not whole."""
        result = Interpretation.as_stored("Stan", tree)
        result.notes += self.notes
        phases = self._phases()
        for group in result.groups:
            rows = phases[WARMUP_PREFIX if group.startswith(WARMUP_PREFIX) else ""]
            result.counts[group] = list(map(len, rows))
        if cut := [Path(str(file.target)).name for file in self.files if file.is_cut]:
            result.notes.append(f"the unfinished last line of {listing(cut)} is left out")
        counts = [file.draws for file in self.files]
        if any(file.draws < file.planned_draws for file in self.files):
            planned = max(file.planned_draws for file in self.files)
            result.note_missing_draws(counts, planned, "stopped")
        if min(counts) < max(counts):
            result.notes.append(
                f"its chains have {listing(counts)} draws, and an analysis uses the first "
                f"{min(counts):,} of each; select_chains (--chains) leaves out the short ones"
            )
        return result

    def _phases(self) -> dict[str, list[range]]:
        """Return each file's rows of draws and of any warmup, by the prefix of their groups."""
        phases = {"": [range(file.warmup, file.rows) for file in self.files]}
        if any(file.warmup for file in self.files):
            phases[WARMUP_PREFIX] = [range(file.warmup) for file in self.files]
        return phases

    def _placements(self) -> Iterator[tuple[StanVariable, _Placement]]:
        """Yield each variable with its place, and the tree depth again as whether it saturated."""
        variables = self.columns.variables
        has_parameters = any(not n.endswith("__") and n != LOG_LIKELIHOOD for n in variables)
        for name, variable in variables.items():
            dtype = "complex128" if variable.is_complex else "float64"
            if name.endswith("__"):
                ours, dtype = _STATISTICS.get(name, (name.removesuffix("__"), dtype))
                yield variable, _Placement("sample_stats", ours, dtype)
                continue
            if name == LOG_LIKELIHOOD:
                yield variable, _Placement("log_likelihood", name, dtype)
            if name != LOG_LIKELIHOOD or not has_parameters:  # A trace must have a posterior.
                yield variable, _Placement("posterior", name, dtype)
        limits = {f.settings.get("max_depth", f.settings.get("max_treedepth")) for f in self.files}
        if "treedepth__" in variables and len(limits) == 1 and (limit := limits.pop()):
            is_saturated = functools.partial(np.less_equal, int(limit))
            placement = _Placement("sample_stats", SATURATED, "bool", is_saturated)
            yield variables["treedepth__"], placement


def find_run(targets: Sequence[Target]) -> StanRun | None:
    """Scan the files of some paths, patterns or folders. Return None if there is no CSV file."""
    files: list[ChainFile] = []
    unstarted: list[str] = []
    header = b""
    for target in targets:
        found = csv_files(target)
        if not found and len(targets) > 1:
            raise NoTraceError(
                f"There is no CSV file at {target}. Several targets can only be the files of one "
                "run of Stan. To join traces, use tracekit.concat."
            )
        for path in found:
            try:
                own_header, file = scan(path)
            except NotDrawsError:
                if target.scheme or not Path(target.location).is_dir():
                    raise
                continue
            if not own_header:
                unstarted.append(Path(str(path)).name)
                continue
            header = header or own_header
            files.append(file)
            _require_same_run(files[0], file, has_same_columns=own_header == header)
    if not files and unstarted:
        raise TargetError(f"There is no header of Stan's draws in {listing(unstarted)} yet.")
    if not files:
        return None
    notes = [f"{listing(unstarted)} has no header, and is left out"] if unstarted else []
    return StanRun(tuple(files), parse_header(header, files[0].target), (*notes, *_doubts(files)))


def _require_same_run(first: ChainFile, other: ChainFile, *, has_same_columns: bool) -> None:
    """Refuse two files that cannot be chains of one posterior."""
    if first.settings.get("model") != other.settings.get("model") or not has_same_columns:
        difference = "models" if has_same_columns else "columns"
        raise TargetError(
            f"{first.target} and {other.target} have different {difference}, so they are not of "
            "one run. Choose the files of one with a pattern such as 'output_*.csv'."
        )


def _doubts(files: Sequence[ChainFile]) -> Iterator[str]:
    """Yield the signs that files are of different runs, or are copies of one chain."""
    if len(data := {file.settings.get("file") for file in files}) > 1:
        yield f"its chains were given different data files, {listing(sorted(map(str, data)))}"
    ends: dict[tuple[int, int], ChainFile] = {}
    for file in (file for file in files if file.rows):
        if (twin := ends.setdefault((file.rows, file.last_row_checksum), file)) is not file:
            names = [Path(str(each.target)).name for each in (twin, file)]
            yield (
                f"{listing(names)} end with the same draw, and if they are one chain twice, R-hat "
                "and ESS look better than they are"
            )
            return


def _array(
    values: ParsedValues, variable: StanVariable, placement: _Placement, rows: Sequence[range]
) -> Array:
    """Describe one variable at these rows of each chain."""
    parts = 2 if variable.is_complex else 1
    itemsize = parts * FLOAT64_BYTES
    tile = tile_of(variable.shape, _READ_BYTES // (values.block_rows * itemsize))
    height = max(MAX_CHUNK_BYTES // (math.prod(tile) * itemsize), 1)

    def read_into(region: Region, out: np.ndarray) -> None:
        # The values of a tile are in consecutive columns, so each tile takes one read.
        for part in split_region(region[2:], tile):
            positions = flat_positions(part.in_array, variable.shape)
            first, last = (variable.first + parts * int(positions[at]) for at in (0, -1))
            for i, chain in enumerate(range(region[0].start, region[0].stop)):
                numbers = values.read(chain, rows[chain][region[1]], range(first, last + parts))
                numbers = numbers.view(complex) if variable.is_complex else numbers
                if numbers.shape[1] > len(positions):
                    numbers = numbers[:, positions - positions[0]]
                into = out[i][(slice(None), *part.in_region)]
                into[...] = placement.convert(numbers).reshape(into.shape)

    dims = (*SAMPLE_DIMS, *(f"{placement.name}_dim_{axis}" for axis in range(len(tile))))
    shape = (len(rows), max(map(len, rows)), *variable.shape)
    return Array(dims, shape, np.dtype(placement.dtype), (1, height, *tile), {}, read_into)
