"""What must be known of the traces of earlier releases in order to continue them."""

from typing import Literal, TypeAlias

import numpy as np

from tracekit.format.manifest import Manifest

Support: TypeAlias = Literal["unit interval", "positive", "simplex"]

FIRST_RUNNER_WITH_EXACT_EDGES = 4

_MAX_SHARE_AT_THE_EDGE = 1e-3
_MIN_VALUES_AT_THE_EDGE = 5


def is_later_in_format_1(spare: Manifest, in_root: Manifest) -> bool:
    """Return whether a Zarr store's spare manifest is later than the root's. Neither has a serial.

    Every writer stored the spare one first, except those of version 0.1.0, which have no name.
    """
    has_more = sum(spare.counts["posterior"]) > sum(in_root.counts["posterior"])
    return has_more or in_root.writer not in ("", spare.writer)


def was_cut_at_the_edge(draws: np.ndarray, support: Support) -> bool:
    """Return whether an earlier runner's draws of a site show that it lost mass at an edge.

    It computed a density from the rounded value, so it missed most of the mass that lies closer
    to an edge than floats can. Whatever it found there is only a small part of what it lost.
    """
    limits = np.finfo(draws.dtype)
    smallest = float(limits.tiny) / float(limits.eps)
    at_edge = (draws < smallest) | (draws > 1 / smallest)
    if support == "unit interval":
        at_edge |= draws >= 1 - limits.eps
    elif support == "simplex":  # It broke a stick, and each break was clipped like a Beta.
        rest = np.cumsum(draws[..., :0:-1], axis=-1, dtype=float)[..., ::-1]
        at_edge[..., :-1] |= np.isclose(rest, limits.eps * draws[..., :-1], rtol=0.01, atol=0)
    return bool(at_edge.sum() > max(_MAX_SHARE_AT_THE_EDGE * draws.size, _MIN_VALUES_AT_THE_EDGE))
