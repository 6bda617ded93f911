"""The data of `hierarchies.nested`, in a file that a run of nutpie can import without JAX."""

import numpy as np


def school_results():
    """Return each class's school, its number of pupils, and how many of them passed."""
    rng = np.random.default_rng(2)
    school, pupils = np.repeat(np.arange(12), 6), np.geomspace(2, 200, 72).astype(int)
    logits = 0.5 * rng.normal(size=12)[school] + 0.2 * rng.normal(size=72)
    return school, pupils, rng.binomial(pupils, 1 / (1 + np.exp(-logits)))
