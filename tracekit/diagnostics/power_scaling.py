"""How far a posterior moves when its prior or its likelihood is raised to a power near 1.

This follows Kallioinen, Paananen, Bürkner and Vehtari (2024). So near 1, no weight needs smoothing.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

POWERS = 0.99, 1.01
THRESHOLD = 0.05
"""The paper takes a sensitivity above this as worth a look."""


def sensitivities(draws: np.ndarray, log_densities: Sequence[np.ndarray]) -> np.ndarray:
    """Return, as (density, parameter), the distance that a doubled power would give at this rate.

    `draws` are (parameter, draw), and each log density has one value for each draw.
    """
    order = draws.argsort(axis=1)
    gaps = np.diff(np.take_along_axis(draws, order, axis=1))
    usual = np.arange(1, draws.shape[1]) / draws.shape[1]
    found = np.zeros((len(log_densities), len(draws)))
    for row, log_density in zip(found, log_densities, strict=True):
        for power in POWERS:
            moved = special.softmax((power - 1) * log_density)[order].cumsum(axis=1)[:, :-1]
            sides = _distance(usual, moved, gaps), _distance(1 - usual, abs(1 - moved), gaps)
            row += np.maximum(*sides) / abs(math.log2(power)) / len(POWERS)
    return found


def _distance(one: np.ndarray, other: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Return the cumulative Jensen-Shannon distance of two distribution functions, from 0 to 1."""
    middle = (one + other) / 2
    divergence = (special.rel_entr(one, middle) + special.rel_entr(other, middle)) / math.log(2)
    bound = (2 * gaps * middle).sum(axis=1)
    return np.asarray(np.sqrt(abs((gaps * divergence).sum(axis=1)) / bound))
