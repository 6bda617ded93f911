"""What the step sizes and the energies of a Hamiltonian sampler say about its chains."""

import math

import numpy as np

from tracekit.diagnostics.agreement import FALSE_ALARM_RATE, normal_limit
from tracekit.diagnostics.series import Array
from tracekit.read.draws import Draws

MIN_BFMI = 0.3
MAX_STEP_SIZE_RATIO = 10
_SOUND_BFMI = 0.6  # A chain is flagged only if one with this E-BFMI would seldom look so bad.
_MAX_ENERGIES = 4000  # of one chain, from its end
_READ_AT_ONCE = 2**15


def last_step_sizes(step_size: Draws) -> Array:
    last = range(step_size.count - 1, step_size.count)
    return step_size.read(range(step_size.chains), last).ravel().astype(float)


def usual_step_size(step_sizes: Array) -> float:
    """Return the upper quartile. Stuck chains have small steps, and may be the majority."""
    return float(np.quantile(np.nan_to_num(step_sizes), 0.75, method="higher"))


def odd_step_sizes(step_sizes: Array) -> list[int]:
    usual = usual_step_size(step_sizes)
    alike = (usual / MAX_STEP_SIZE_RATIO <= step_sizes) & (
        step_sizes <= usual * MAX_STEP_SIZE_RATIO
    )
    return list(map(int, np.flatnonzero(~alike))) if usual > 0 else []


def estimate_bfmi(energies: Array) -> Array:
    """Estimate the Bayesian fraction of missing information (Betancourt 2016) along the last axis.

    It is NaN where the energy never changes.
    """
    energies = energies.astype(float)
    with np.errstate(all="ignore"):
        jumps = np.square(np.diff(energies)).mean(axis=-1)
        return np.asarray(jumps / energies.var(axis=-1, ddof=1))


def recent_bfmi(energy: Draws) -> Array:
    """Estimate each chain's E-BFMI from a bounded number of its last draws."""
    span = range(max(energy.count - _MAX_ENERGIES, 0), energy.count)
    together, chains, found = max(_READ_AT_ONCE // len(span), 1), range(energy.chains), []
    for first in chains[::together]:
        found.append(estimate_bfmi(energy.read(chains[first : first + together], span)[..., 0]))
    return np.concatenate(found)


def low_bfmi(estimates: Array, draws: int) -> list[int]:
    """Return the chains whose E-BFMI is low by more than chance. Short chains give noisy ones."""
    limit = MIN_BFMI
    if np.count_nonzero(estimates < MIN_BFMI) <= len(estimates) / 2:
        # For an AR(1) series, this is the standard error of the estimate's logarithm.
        error = math.sqrt((4 / _SOUND_BFMI - 1) / min(draws, _MAX_ENERGIES))
        chance = _SOUND_BFMI * math.exp(-normal_limit(FALSE_ALARM_RATE / len(estimates)) * error)
        limit = min(limit, chance)
    return list(map(int, np.flatnonzero(estimates < limit)))
