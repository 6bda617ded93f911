"""Interpreting nutpie's Zarr stores, also those of killed runs.

nutpie declares every array at its full length, writes each one by itself, and never stores a chunk
that holds only NaN. So the real draws have to be worked out from which chunks exist.
"""

import bisect
import math

import numpy as np

from tracekit.format.schema import WARMUP_PREFIX
from tracekit.read.importers.decoding import DecodedArray
from tracekit.read.importers.interface import Array, Interpretation, Tree, sampled_arrays

_ALWAYS_WRITTEN = ("logp", "energy", "step_size", "mean_tree_accept", "n_steps")
_MAX_LAG = 8  # rows of chunks by which the writing of one array may trail another's


def interpret(tree: Tree) -> Interpretation | None:
    """Return how to read a store of nutpie's, or None if it is not one."""
    result = Interpretation.as_stored("nutpie", tree)
    is_nuts_rs = tree[""].attrs.get("sampler") == "nuts-rs"
    if not is_nuts_rs or "logp" not in result.groups.get("sample_stats", ()):
        return None
    for prefix in ("", WARMUP_PREFIX):
        posterior_group, stats_group = prefix + "posterior", prefix + "sample_stats"
        stats = sampled_arrays(tree, stats_group)
        if "logp" not in stats:
            continue
        chains, claimed = stats["logp"].shape
        others = [stats[name] for name in _ALWAYS_WRITTEN if name in stats]
        others += [a for a in sampled_arrays(tree, posterior_group).values() if a.dtype.kind == "f"]
        events = tree[stats_group].arrays.get("divergence_draw")
        if events and events.shape[1] != claimed:  # it is cut to size once everything is written
            others = []
        counts = [_count_draws(stats["logp"], others, chain) for chain in range(chains)]
        result.counts[posterior_group] = result.counts[stats_group] = counts
        if not prefix:
            result.note_missing_draws(counts, claimed, "running")
        for name, array in stats.items():  # it declares every statistic that it could store
            if len(array.shape) > 2 and not array.has_draws(0, 0):
                del result.groups[stats_group][name]
    return result


def _count_draws(logp: Array, others: list[Array], chain: int) -> int:
    """Count the draws of a chain that have reached both `logp` and all the other arrays."""
    height, claimed = logp.chunk_draws, logp.shape[1]
    all_rows = range(math.ceil(claimed / height))
    rows = len(all_rows)
    if rows and not logp.has_draws(chain, rows - 1):
        rows = bisect.bisect(all_rows, False, key=lambda row: not logp.has_draws(chain, row))
    is_whole = rows == len(all_rows)
    recent = all_rows[max(rows - (2 if is_whole else _MAX_LAG), 0) : rows]
    for array in others:
        missing = [row for row in recent if all(array.shape) and not array.has_draws(chain, row)]
        if not missing or (is_whole and missing[0] == 0):
            continue
        if not _has_nan_before(array, chain, missing[0]):  # or the chunk may just be all NaN
            rows = min(rows, missing[0])
    last_row = slice(max(rows - 1, 0) * height, min(rows * height, claimed))
    (values,) = DecodedArray(logp).read((slice(chain, chain + 1), last_row))
    return last_row.start + int((~np.isnan(values)).sum())


def _has_nan_before(array: Array, chain: int, row: int) -> bool:
    """Return whether the array's first parameter is ever NaN in the few rows before `row`."""
    draws = slice(max(row - _MAX_LAG, 0) * array.chunk_draws, row * array.chunk_draws)
    first = [slice(0, 1)] * (len(array.shape) - 2)
    return bool(np.isnan(DecodedArray(array).read((slice(chain, chain + 1), draws, *first))).any())
