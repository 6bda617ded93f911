"""What the step sizes and the energies of a Hamiltonian sampler say about its chains."""

import math

import numpy as np

from tracekit.diagnostics.agreement import FALSE_ALARM_RATE, normal_limit
from tracekit.diagnostics.wording import join_words, name_chains
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView

MIN_BFMI = 0.3
_HEALTHY_BFMI = 0.6  # A chain is flagged only if one with this E-BFMI would seldom look so bad.
_MAX_STEP_SIZE_RATIO = 10
_MAX_ENERGIES_PER_CHAIN = 4000
_MAX_VALUES_PER_READ = 2**15


def scalar_stats(view: TraceView) -> dict[str, Draws]:
    """Return the sampler's statistics that have one value for each draw."""
    # In another library's store they may be absent, or belong to other draws than the posterior's.
    if "sample_stats" not in view.own_groups or "sample_stats" not in view.manifest.counts:
        return {}
    stats = view.real_variables("sample_stats")
    return {name: d for name, d in stats.items() if d.shape == () and d.count == view.draws}


def step_size_problems(view: TraceView) -> list[str]:
    """Return a warning if the last step size of some chains is far from that of the others."""
    if (stored := scalar_stats(view).get("step_size")) is None:
        return []
    sizes = stored.read(range(stored.chains), range(stored.count)[-1:]).ravel().astype(float)
    # This is the upper quartile, because stuck chains have small steps and may be the majority.
    usual = float(np.quantile(np.nan_to_num(sizes), 0.75, method="higher"))
    is_usual = (usual / _MAX_STEP_SIZE_RATIO <= sizes) & (sizes <= usual * _MAX_STEP_SIZE_RATIO)
    if usual <= 0 or is_usual.all():
        return []
    return [
        f"The step size of {name_chains(view, np.flatnonzero(~is_usual))} is far from the others' "
        f"({join_words([f'{size:.2g}' for size in sizes[~is_usual]])}, against {usual:.2g}), so "
        "warmup ended in another part of the posterior there. Lengthen the warmup, give "
        "initial_values, or reparameterise the model."
    ]


def bfmi_problems(view: TraceView) -> list[str]:
    """Return a warning if the recent E-BFMI is low in most chains, or clearly low in some."""
    if (energy := scalar_stats(view).get("energy")) is None:
        return []
    chains, recent = range(energy.chains), range(energy.count)[-_MAX_ENERGIES_PER_CHAIN:]
    step = max(_MAX_VALUES_PER_READ // len(recent), 1)
    parts = (energy.read(chains[first : first + step], recent) for first in chains[::step])
    bfmi = np.concatenate([estimate_bfmi(part[..., 0]) for part in parts])
    limit = MIN_BFMI
    if np.count_nonzero(bfmi < MIN_BFMI) <= len(chains) / 2:
        # Short chains give noisy estimates. For an AR(1) series, this is the standard error of the
        # estimate's logarithm.
        error = math.sqrt((4 / _HEALTHY_BFMI - 1) / len(recent))
        by_chance = _HEALTHY_BFMI * math.exp(-normal_limit(FALSE_ALARM_RATE / len(chains)) * error)
        limit = min(limit, by_chance)
    if not len(low := np.flatnonzero(bfmi < limit)):
        return []
    return [
        f"E-BFMI is below {MIN_BFMI} in {name_chains(view, low)}, down to "
        f"{bfmi[low].min():.2g}, so the sampler may miss the posterior's tails. "
        "Reparameterise the model: a hierarchy whose centring was not learnt may need its "
        "non-centred form."
    ]


def estimate_bfmi(energies: np.ndarray) -> np.ndarray:
    """Estimate the Bayesian fraction of missing information (Betancourt 2016) along the last axis.

    It is NaN where the energy never changes.
    """
    energies = energies.astype(float)
    with np.errstate(all="ignore"):
        jumps = np.square(np.diff(energies)).mean(axis=-1)
        return np.asarray(jumps / energies.var(axis=-1, ddof=1))
