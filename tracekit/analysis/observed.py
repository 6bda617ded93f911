"""The observed values that belong to a log likelihood, and what tells two sets of them apart."""

import numpy as np

from tracekit.format.schema import FOR_NEW_DATA
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView

OBSERVED, GROUPS = "observed_checksum", "groups_checksum"
"""The attributes of a result's `elpd_i` by which `compare` knows what it is about."""


def observed_values(view: TraceView, site: str) -> np.ndarray | None:
    """Return a site's stored data. If there are only one site's, they may have another name."""
    if "observed_data" not in view.own_groups:
        return None
    observed = view.dataset("observed_data")
    name = next(iter(observed)) if len(observed) == 1 else site
    return observed[name].values if name in observed else None


def is_for_the_fits_data(draws: Draws) -> bool:
    """Return False for a variable that was computed with new data."""
    return FOR_NEW_DATA not in draws.array.attrs


def identity_of_data(
    view: TraceView, site: str, groups: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Return checksums of a site's data and of their groups, as far as there are any."""
    known = {OBSERVED: observed_values(view, site), GROUPS: groups}
    return {name: _checksum(values) for name, values in known.items() if values is not None}


def _checksum(values: np.ndarray) -> np.ndarray:
    """Return the sum of some values with random weights, and their norm. Both survive rounding."""
    flat = np.nan_to_num(np.ravel(values).astype(float), posinf=0, neginf=0)
    return np.array(
        [np.random.RandomState(0).standard_normal(flat.size) @ flat, np.linalg.norm(flat)]
    )
