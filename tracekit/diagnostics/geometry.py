"""Notes on the posterior's shape: sums that alone are identified, and draws piled on a bound."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from tracekit.diagnostics.evidence import LOG_DENSITY, Evidence, Parameter, Score
from tracekit.diagnostics.wording import join_words, mean_and_sd, rounded
from tracekit.format.arrays import flat_positions
from tracekit.format.chunks import tile_of
from tracekit.format.verdict import Finding

_MAX_PAIRED_PARAMETERS = 128
_MAX_PAIRED_VALUES = 2**16
_NARROW_SUM = 0.1
"""Only a sum is identified if its sd is less than this share of each term's."""
# Rounding alone moves a sum that is fixed, as a simplex's is, by less than these shares of its
# terms' size: in float64, and in values that have been through float32 or text.
_FINE_ROUNDING, _COARSE_ROUNDING = 1e-14, 1e-5
_VALUES_CHECKED_FOR_ROUNDING = 8
_MIN_PILING = 10
"""Many sound posteriors are densest at 0, so an edge counts only if it is well away from there."""
_MAX_NAMED = 3


def unidentified_sums(evidence: Evidence) -> Iterator[Finding]:
    """Find the pair of parameters whose sum is narrowest beside their own spreads."""
    parameters, values = _some_parameters(evidence)
    if len(parameters) < 2:
        return
    spreads = values.std(axis=1)
    # Flat priors let the terms reach 1e12, and then a covariance is too rough to give these.
    of_sums = np.array([(values + row).std(axis=1) for row in values])
    ratios = of_sums / np.minimum(spreads, spreads[:, None])
    is_free = _is_free(evidence, parameters, values, of_sums)
    ratios = np.where(is_free & (ratios < _NARROW_SUM), ratios, np.inf)
    if np.isinf(ratios.min()):
        return
    i, j = sorted(divmod(int(ratios.argmin()), len(parameters)))
    one, other = (evidence.describe(parameters[at]) for at in (i, j))
    message = (
        f"The data identify only the sum of {one} and {other}. It is "
        f"{mean_and_sd(values[i] + values[j])}, while they are {mean_and_sd(values[i])} and "
        f"{mean_and_sd(values[j])}, so the value of each rests on its prior. Drop one of them, or "
        "make group effects sum to zero."
    )
    pair = [parameters[i], parameters[j]]
    yield evidence.finding("unidentified", message, pair, is_fault=False)


def piled_draws(evidence: Evidence, left_out: Collection[str]) -> Iterator[Finding]:
    """Find parameters whose draws press against a bound other than 0."""
    piled: list[Parameter] = []
    places = []
    for each, score in evidence.worst(Score.PILING).items():
        draws = evidence.variables[each.name]
        if score < _MIN_PILING or len(piled) == _MAX_NAMED:
            break
        if each.name in (LOG_DENSITY, *left_out) or draws.dtype.kind != "f":
            continue
        low, median, high = np.quantile(evidence.read(each), [0, 0.5, 1])
        edge, side = (low, "lower") if median - low < high - median else (high, "upper")
        # The diagonal of a correlation matrix's Cholesky factor is densest at 1 by its nature.
        if len(draws.shape) < 2 or abs(edge - 1) > abs(median - edge):
            bound = rounded(edge, abs(median - edge))
            piled.append(each)
            places.append(f"{evidence.describe(each)} at its {side} end, {bound}")
    if places:
        message = (
            f"The draws pile up against a bound: {join_words(places)}. The data may favour values "
            "beyond it. Widen the prior, unless the bound is a real one."
        )
        yield evidence.finding("boundary", message, piled, is_fault=False)


def _is_free(
    evidence: Evidence, parameters: list[Parameter], values: np.ndarray, of_sums: np.ndarray
) -> np.ndarray:
    """Return for each pair whether its sum, whose sd is given, is not fixed by a constraint."""
    sizes = np.abs(values.mean(axis=1)) + values.std(axis=1)
    errors = sizes * [_COARSE_ROUNDING if _is_rounded(row) else _FINE_ROUNDING for row in values]
    # No constraint ties two latent variables together, however little their sum varies.
    names = np.array([each.name for each in parameters])
    is_latent = np.isin(names, list(evidence.view.fit.latents if evidence.view.fit else ()))
    are_separate = is_latent & is_latent[:, None] & (names != names[:, None])
    return np.asarray(are_separate | (of_sums > errors + errors[:, None]))


def _is_rounded(values: np.ndarray) -> bool:
    """Return whether some draws have fewer digits than float64 gives."""
    some = values[:_VALUES_CHECKED_FOR_ROUNDING]
    is_text = all(float(f"{value:.14g}") == value for value in some)
    return is_text or np.array_equal(some.astype("float32"), some)


def _some_parameters(evidence: Evidence) -> tuple[list[Parameter], np.ndarray]:
    """Read all of each small variable and the start of each large one, as (parameter, draw)."""
    variables = {n: d for n, d in evidence.variables.items() if n != LOG_DENSITY}
    names = sorted(variables, key=lambda name: variables[name].size)[:_MAX_PAIRED_PARAMETERS]
    parameters: list[Parameter] = []
    parts = [np.zeros((0, 0))]
    for done, name in enumerate(names):
        draws = variables[name]
        share = (_MAX_PAIRED_PARAMETERS - len(parameters)) // (len(names) - done)
        region = tuple(slice(0, length) for length in tile_of(draws.shape, share))
        wanted = _MAX_PAIRED_VALUES // _MAX_PAIRED_PARAMETERS
        chains = range(draws.chains)[:wanted]
        step = math.ceil(draws.count * len(chains) / wanted)
        values = draws.read(chains, range(0, draws.count, step), region)
        parameters += [Parameter(name, int(at)) for at in flat_positions(region, draws.shape)]
        parts.append(values.reshape(-1, values.shape[2]).T)
    return parameters, np.concatenate(parts[1:] or parts, dtype=float)
