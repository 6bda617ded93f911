"""The sample statistic that has two names: tracekit's own, and the one that ArviZ reads."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

SATURATED = "reached_max_tree_depth"
SATURATED_IN_ARVIZ = "reached_max_treedepth"


def with_both_names(stats: Mapping[str, T]) -> dict[str, T]:
    """Return these statistics, with that of trees at the maximum depth under ArviZ's name too."""
    if SATURATED not in stats or SATURATED_IN_ARVIZ in stats:
        return dict(stats)
    return {**stats, SATURATED_IN_ARVIZ: stats[SATURATED]}
