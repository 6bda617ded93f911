"""What a chain had learnt in warmup, read from the arrays of its stored state.

The keys are those of tracekit's own NUTS, and of NumPyro's `HMCState`.
"""

import ast
import contextlib
import itertools
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from tracekit.format.migrate import upgrade_state

BySite: TypeAlias = dict[str, np.ndarray]

_METRIC = ".adapt_state.metric."
_CENTRING_PARTS = ("precision", "pull", "prior_weight")


class LowRankMetric(NamedTuple):
    """A metric's scale and the directions that are in use, over all sites in sorted order."""

    scale: np.ndarray
    directions: np.ndarray
    stretches: np.ndarray


class Learnt(NamedTuple):
    """One chain's last position and its adaptation. Sites are on the unconstrained scale."""

    position: BySite
    potential: float
    step_size: float
    scales: BySite
    """The best diagonal metric, as standard deviations. A site with a centring has its score's."""
    low_rank: LowRankMetric | None
    centrings: dict[str, tuple[np.ndarray, ...]]
    """The precision, the pull and the prior's weight."""


def decode_learnt(state: Mapping[str, np.ndarray]) -> Learnt | None:
    """Return what one chain's state holds, or None if that is not a state of HMC or NUTS."""
    state = upgrade_state(state)
    position = {str(name): value for name, value in _entries(state, ".z").items()}
    if not position or not {".adapt_state.step_size", ".potential_energy"} <= state.keys():
        return None
    scales, low_rank = BySite(), None
    for names, matrix in _entries(state, ".adapt_state.inverse_mass_matrix").items():
        variances = matrix if matrix.ndim == 1 else matrix.diagonal()
        scales |= _by_site(np.sqrt(variances), {name: position[name] for name in names})
    if (scale := state.get(_METRIC + "scale")) is not None:
        stretches, directions = state[_METRIC + "stretches"], state[_METRIC + "rows"]
        if (in_use := stretches != 1).any():
            low_rank = LowRankMetric(scale, directions[in_use], stretches[in_use])
            scale = state[".adapt_state.diagonal"]
        scales = _by_site(scale, dict(sorted(position.items())))
    parts = [_entries(state, ".reparameterization.centrings", f".{p}") for p in _CENTRING_PARTS]
    return Learnt(
        position=position,
        potential=float(state[".potential_energy"]),
        step_size=float(state[".adapt_state.step_size"]),
        scales=scales,
        low_rank=low_rank,
        centrings={str(name): tuple(part[name] for part in parts) for name in parts[0]},
    )


def _entries(
    state: Mapping[str, np.ndarray], prefix: str, suffix: str = ""
) -> dict[str | tuple[str, ...], np.ndarray]:
    """Return copies of the arrays whose paths are like `prefix['name']suffix`, by those names."""
    found = {}
    for path, array in state.items():
        if path.startswith(prefix + "[") and path.endswith("]" + suffix):
            with contextlib.suppress(ValueError, SyntaxError):  # It is deeper in a tree.
                found[ast.literal_eval(path[len(prefix) + 1 : -len(suffix) - 1])] = np.array(array)
    return found


def _by_site(flat: np.ndarray, like: BySite) -> BySite:
    """Cut a flat vector into the shapes of some sites."""
    edges = itertools.pairwise(itertools.accumulate((v.size for v in like.values()), initial=0))
    return {
        name: np.array(flat[start:stop]).reshape(value.shape)
        for (name, value), (start, stop) in zip(like.items(), edges, strict=True)
    }
