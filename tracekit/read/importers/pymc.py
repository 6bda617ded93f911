"""Interpreting the stores of PyMC's `ZarrTrace`, also those of killed runs.

While PyMC samples, each array holds warmup followed by the draws. At the end it moves warmup to
groups of its own, one array at a time, so a kill can leave arrays of both kinds.
"""

import numpy as np

from tracekit.format.schema import WARMUP_PREFIX
from tracekit.read.importers.decoding import read_all
from tracekit.read.importers.interface import Array, Interpretation, Place, Tree, sampled_arrays


def interpret(tree: Tree) -> Interpretation | None:
    """Return how to read a `ZarrTrace` store, or None if it is not one."""
    if "_sampling_state" not in tree:
        return None
    result = Interpretation.as_stored("ZarrTrace", tree)
    state = tree["_sampling_state"].arrays
    if not (tuning := state.get("tuning_steps")) or not (position := state.get("draw_idx")):
        return result
    tune, iterations = int(read_all(tuning)), read_all(position).clip(0)
    groups = [g for g in ("posterior", "sample_stats", "unconstrained_posterior") if g in tree]
    arrays = {(g, name): array for g in groups for name, array in sampled_arrays(tree, g).items()}
    moved = {(g, name) for g in groups for name in sampled_arrays(tree, WARMUP_PREFIX + g)}
    lengths = {array.shape[1] for array in arrays.values()}
    is_split = not tune or (moved >= arrays.keys() and len(lengths) == 1)
    total = max(lengths, default=0) + (tune if is_split else 0)
    draws = (iterations - tune).clip(0)
    if not is_split:
        result.notes.append(f"its first {tune:,} draws are warmup, and are shown as such")
        result.groups |= {WARMUP_PREFIX + group: dict(result.groups[group]) for group in groups}
        for (group, name), array in arrays.items():
            if array.shape[1] == total:
                result.groups[group][name] = Place(group, name, first_draw=tune)
                continue
            result.groups[WARMUP_PREFIX + group][name] = Place(WARMUP_PREFIX + group, name)
            if group == "posterior" and array.dtype.kind == "f":  # a kill may have cut it short
                draws = np.minimum(draws, [_written(array, chain) for chain in range(len(draws))])
    for group in groups:
        result.counts[group] = draws.tolist()
        result.counts[WARMUP_PREFIX + group] = iterations.clip(0, tune).tolist()
    result.note_missing_draws(
        draws.tolist(), total - tune, "stopped" if is_split and tune else "running"
    )
    return result


def _written(array: Array, chain: int) -> int:
    """Count the draws of a chain up to its first missing chunk."""
    starts = range(0, array.shape[1], array.chunk_draws)
    missing = (start for row, start in enumerate(starts) if not array.has_draws(chain, row))
    return next(missing, array.shape[1])
