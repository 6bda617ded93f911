"""What each library's store really holds: which draws are there, and which are warmup."""

import bisect
import math
import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tracekit.format.arrays import whole
from tracekit.format.manifest import Status
from tracekit.format.stat_names import with_both_names
from tracekit.read.importers.nodes import Array, Tree
from tracekit.read.importers.stats import arviz_name
from tracekit.read.importers.variables import Place, View, read_all
from tracekit.schema import SAMPLE_DIMS, WARMUP_PREFIX

_NEVER_EMPTY = ("logp", "energy", "step_size", "mean_tree_accept", "n_steps")
_LAG = 8  # chunks by which the writing of one array may trail another's


@dataclass
class Reading:
    """How to read a store as a trace."""

    library: str
    groups: dict[str, dict[str, Place]]
    counts: dict[str, list[int]] = field(default_factory=dict)
    """For groups that claim more draws than they have."""
    status: Status = "complete"
    notes: list[str] = field(default_factory=list)


def read_as_trace(tree: Tree) -> Reading:
    groups = {
        group: {name: Place(group, name) for name in node.arrays}
        for group, node in tree.items()
        if group and not group.startswith("_")
    }
    if "_sampling_state" in tree:
        reading = _zarr_trace(tree, Reading("ZarrTrace", groups))
    elif tree[""].attrs.get("sampler") == "nuts-rs" and "logp" in groups.get("sample_stats", ()):
        reading = _nutpie(tree, Reading("nutpie", groups))
    else:
        reading = _arviz(tree, Reading("ArviZ", groups))
        _show_old_log_likelihood(tree, reading)
    for group in (group for group in groups if "sample_stats" in group):
        groups[group] = _renamed(groups[group])
    return reading


def _renamed(stats: dict[str, Place]) -> dict[str, Place]:
    """A name keeps ZarrTrace's prefix only if several step methods report it."""
    bare = {name: re.sub(r"^sampler_\d+__", "", name) for name in stats}
    wanted = {name: arviz_name(bare[name]) for name in stats}
    taken, renamed = Counter(wanted.values()), {}
    for name, place in stats.items():
        if (new := wanted[name]) is not None:
            prefix = name.removesuffix(bare[name])
            renamed[new if taken[new] == 1 else prefix + new if prefix else name] = place
    return with_both_names(renamed)


def _show_old_log_likelihood(tree: Tree, reading: Reading) -> None:
    """ArviZ once kept the log likelihood in sample_stats, and still reads it from there."""
    array = _drawn(tree, "sample_stats").get("log_likelihood")
    if array is None or "log_likelihood" in reading.groups:
        return
    stats = reading.groups["sample_stats"]
    reading.groups["log_likelihood"] = {
        name: stats[name] for name in ("log_likelihood", *array.dims) if name in stats
    }
    if "sample_stats" in reading.counts:
        reading.counts["log_likelihood"] = reading.counts["sample_stats"]


def _drawn(tree: Tree, group: str) -> dict[str, Array]:
    arrays = tree[group].arrays.items() if group in tree else ()
    return {name: array for name, array in arrays if array and array.dims[:2] == SAMPLE_DIMS}


def _has_row(array: Array, chain: int, row: int) -> bool:
    return array.has_chunk((chain, row, *[0] * (len(array.shape) - 2)))


def _nutpie(tree: Tree, reading: Reading) -> Reading:
    """Each array is written by itself, and a chunk that holds only NaN is never stored."""
    for prefix in ("", WARMUP_PREFIX):
        stats, values = (_drawn(tree, prefix + group) for group in ("sample_stats", "posterior"))
        if "logp" not in stats:
            continue
        witnesses = [stats[name] for name in _NEVER_EMPTY if name in stats]
        witnesses += [array for array in values.values() if array.dtype.kind == "f"]
        chains, claimed = stats["logp"].shape
        events = tree[prefix + "sample_stats"].arrays.get("divergence_draw")
        if events and events.shape[1] != claimed:  # which are cut to size once all is written
            witnesses = []
        counts = [_nutpie_count(stats["logp"], witnesses, chain) for chain in range(chains)]
        reading.counts |= dict.fromkeys((prefix + "posterior", prefix + "sample_stats"), counts)
        if not prefix:
            _note_missing(reading, counts, claimed, "running")
        # It declares every statistic that it could store, and lists events along other axes.
        reading.groups[prefix + "sample_stats"] = {
            name: place
            for name, place in reading.groups[prefix + "sample_stats"].items()
            if name not in stats or len(stats[name].shape) == 2 or _has_row(stats[name], 0, 0)
        }
    return reading


def _nutpie_count(logp: Array, witnesses: list[Array], chain: int) -> int:
    assert logp.chunks is not None
    height, claimed = logp.chunks[1], logp.shape[1]
    every = range(math.ceil(claimed / height))
    rows = len(every)
    if rows and not _has_row(logp, chain, rows - 1):
        rows = bisect.bisect(every, False, key=lambda row: not _has_row(logp, chain, row))
    all_there = rows == len(every)
    recent = every[max(rows - (2 if all_there else _LAG), 0) : rows]
    for array in (array for array in witnesses if all(array.shape)):
        missing = [row for row in recent if not _has_row(array, chain, row)]
        if (
            missing
            and (missing[0] or not all_there)
            and not _is_often_nan(array, chain, missing[0])
        ):
            rows = min(rows, missing[0])
    last = slice(max(rows - 1, 0) * height, min(rows * height, claimed))
    (values,) = View(logp).read((slice(chain, chain + 1), last))
    return last.start + int((~np.isnan(values)).sum())


def _is_often_nan(array: Array, chain: int, row: int) -> bool:
    """Whether its first value is NaN in any of the chunks before `row`."""
    assert array.chunks is not None
    draws = slice(max(row - _LAG, 0) * array.chunks[1], row * array.chunks[1])
    first = [slice(0, 1)] * (len(array.shape) - 2)
    return bool(np.isnan(View(array).read((slice(chain, chain + 1), draws, *first))).any())


def _arviz(tree: Tree, reading: Reading) -> Reading:
    """An interrupted run's shorter chains may be padded with NaN, which no log density is."""
    for prefix in ("", WARMUP_PREFIX):
        stats = _drawn(tree, prefix + "sample_stats")
        density = stats.get("lp") or stats.get("logp")
        if density is None or len(density.shape) > 2 or np.dtype(density.dtype).kind != "f":
            continue
        real = ~np.isnan(View(density).read(whole(density.shape)))
        if real.any() and not real[:, -1].all():
            counts = [int(np.flatnonzero(chain).max(initial=-1)) + 1 for chain in real]
            for group in (g for g in tree if g.startswith(WARMUP_PREFIX) == bool(prefix)):
                if any(array.shape[:2] == real.shape for array in _drawn(tree, group).values()):
                    reading.counts[group] = counts
            if not prefix:
                _note_missing(reading, counts, real.shape[1], "stopped")
    return reading


def _zarr_trace(tree: Tree, reading: Reading) -> Reading:
    """Warmup lies before the draws until the end, when it is moved out one array at a time."""
    state = tree["_sampling_state"].arrays
    if not (tuning := state.get("tuning_steps")) or not (position := state.get("draw_idx")):
        return reading
    tune, done = int(read_all(tuning)), read_all(position).clip(0)
    groups = [g for g in ("posterior", "sample_stats", "unconstrained_posterior") if g in tree]
    arrays = {(g, name): array for g in groups for name, array in _drawn(tree, g).items()}
    moved = {(g, name) for g in groups for name in _drawn(tree, WARMUP_PREFIX + g)}
    lengths = {array.shape[1] for array in arrays.values()}
    is_split = not tune or (moved >= arrays.keys() and len(lengths) == 1)
    total = max(lengths, default=0) + (tune if is_split else 0)
    draws = (done - tune).clip(0)
    for group in groups if not is_split else ():
        warmup = reading.groups[WARMUP_PREFIX + group] = dict(reading.groups[group])
        for name, array in _drawn(tree, group).items():
            if array.shape[1] == total:
                reading.groups[group][name] = Place(group, name, tune)
                continue
            warmup[name] = Place(WARMUP_PREFIX + group, name)
            if group == "posterior" and array.dtype.kind == "f":  # a kill may have cut it short
                draws = np.minimum(draws, [_written(array, chain) for chain in range(len(done))])
    if not is_split:
        reading.notes.append(f"its first {tune:,} draws are warmup, and are shown as such")
    reading.counts |= dict.fromkeys(groups, draws.tolist())
    reading.counts |= {WARMUP_PREFIX + group: done.clip(0, tune).tolist() for group in groups}
    _note_missing(
        reading, draws.tolist(), total - tune, "stopped" if is_split and tune else "running"
    )
    return reading


def _written(array: Array, chain: int) -> int:
    assert array.chunks is not None
    starts = range(0, array.shape[1], array.chunks[1])
    lost = (start for row, start in enumerate(starts) if not _has_row(array, chain, row))
    return next(lost, array.shape[1])


def _note_missing(reading: Reading, counts: list[int], claimed: int, status: Status) -> None:
    if min(counts) < claimed:
        reading.status = status
        have = f"{min(counts):,} to {max(counts):,}" if len(set(counts)) > 1 else f"{counts[0]:,}"
        reading.notes.append(
            f"it claims {claimed:,} draws a chain but holds {have}, and only those are shown"
        )
