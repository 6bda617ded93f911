"""Interpreting ArviZ's layout, which is assumed when no other library recognises a store."""

import numpy as np

from tracekit.format.arrays import whole
from tracekit.format.schema import WARMUP_PREFIX
from tracekit.read.importers.decoding import DecodedArray
from tracekit.read.importers.interface import Interpretation, Tree, sampled_arrays


def interpret(tree: Tree) -> Interpretation:
    """Return how to read a file of ArviZ's, from any of its versions."""
    result = Interpretation.as_stored("ArviZ", tree)
    for prefix in ("", WARMUP_PREFIX):
        _leave_out_padding(tree, result, prefix)
    _show_old_log_likelihood(tree, result)
    return result


def _leave_out_padding(tree: Tree, result: Interpretation, prefix: str) -> None:
    """Count the real draws of an interrupted run, whose shorter chains may be padded with NaN.

    The log density tells, because that of a real draw is never NaN.
    """
    stats = sampled_arrays(tree, prefix + "sample_stats")
    density = stats.get("lp") or stats.get("logp")
    if density is None or len(density.shape) > 2 or density.dtype.kind != "f":
        return
    is_real = ~np.isnan(DecodedArray(density).read(whole(density.shape)))
    if not is_real.any() or is_real[:, -1].all():
        return
    counts = [int(np.flatnonzero(chain).max(initial=-1)) + 1 for chain in is_real]
    for group in tree:
        shapes = {array.shape[:2] for array in sampled_arrays(tree, group).values()}
        if group.startswith(WARMUP_PREFIX) == bool(prefix) and density.shape in shapes:
            result.counts[group] = counts
    if not prefix:
        result.note_missing_draws(counts, density.shape[1], "stopped")


def _show_old_log_likelihood(tree: Tree, result: Interpretation) -> None:
    """Give the log likelihood a group if it is in sample_stats, where ArviZ once kept it."""
    array = sampled_arrays(tree, "sample_stats").get("log_likelihood")
    if array is None or "log_likelihood" in result.groups:
        return
    stats = result.groups["sample_stats"]
    result.groups["log_likelihood"] = {
        name: stats[name] for name in ("log_likelihood", *array.dims) if name in stats
    }
    if "sample_stats" in result.counts:
        result.counts["log_likelihood"] = result.counts["sample_stats"]
