"""Ranking models by their leave-one-out predictive accuracy."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tracekit.analysis.loo import loo
from tracekit.analysis.observed import GROUPS, OBSERVED, observed_values
from tracekit.errors import InputError, TracekitError, held_warnings, warn
from tracekit.read.view import TraceView
from tracekit.trace import Trace, as_trace, view_of
from tracekit.waiting import preserve_interrupts

if TYPE_CHECKING:
    import pandas as pd
    from distributed import Client

_ROUNDING = 1e-6  # One fit may have stored its data in float32.


@preserve_interrupts()
def compare(
    fits: Mapping[str, Any],
    *,
    var_name: str | None = None,
    groups: object = None,
    memory_budget: int | str = "256MiB",
    progress: bool = True,
    client: "Client | None" = None,
) -> "pd.DataFrame":
    """Rank fits to the same observations by their LOO, and return a row for each, the best first.

    `elpd_diff` is the distance from the best, and `se_diff` is its standard error, from the
    differences at each observation. `weight` is the fit's share in the mixture that predicts best
    (stacking), and `warning` says that its LOO is unreliable. Fits to different observations are
    refused, and that includes the same ones on another scale or in another order.

    Args:
        fits: By name, a trace that has a `log_likelihood` group, or a result of `loo`.
        var_name, groups: As for `loo`.
    """
    if not isinstance(fits, Mapping) or len(fits) < 2:
        raise InputError("compare takes a dict of two or more fits, such as {'a': trace, ...}.")
    traces = {name: as_trace(fit) for name, fit in fits.items() if not _is_result(fit)}
    require_same_observations({name: view_of(trace) for name, trace in traces.items()}, var_name)
    results = dict(fits)
    for name, trace in traces.items():
        with messages_about(name):
            results[name] = loo(
                trace,
                var_name=var_name,
                groups=groups,
                memory_budget=memory_budget,
                progress=progress,
                client=client,
            )
    return _rank(results)


def _is_result(fit: object) -> bool:
    return not isinstance(fit, Trace) and hasattr(fit, "elpd_i")


@contextlib.contextmanager
def messages_about(name: str) -> Iterator[None]:
    """Say which of several traces a warning or an error is about."""
    held: list[str] = []
    token = held_warnings.set(held)
    try:
        yield
    except TracekitError as error:
        error.args = (f"{name}: {error}",)
        raise
    finally:
        held_warnings.reset(token)
        for message in held:
            warn(f"{name}: {message}")


def require_same_observations(views: Mapping[str, TraceView], var_name: str | None) -> None:
    """Refuse fits whose stored observations differ, before any LOO is computed."""
    known = {}
    for fit, view in views.items():
        sites = list(view.dataset("log_likelihood")) if "log_likelihood" in view.own_groups else []
        site = var_name or (str(sites[0]) if len(sites) == 1 else "")
        if (values := observed_values(view, site)) is not None:
            known[fit] = values
    for (first, expected), (other, found) in zip(known.items(), [*known.items()][1:], strict=False):
        if expected.size != found.size:
            raise _different(first, other, f"they have {expected.size:,} and {found.size:,} values")
        same = np.isclose(expected.ravel(), found.ravel(), _ROUNDING, 0, equal_nan=True)
        if expected.dtype.kind != "f" and found.dtype.kind != "f":
            same = expected.ravel() == found.ravel()
        if not same.all():
            at = int(same.argmin())
            both = f"{expected.flat[at]:.7g} and {found.flat[at]:.7g}"
            raise _different(first, other, f"value {at + 1:,} is {both}")


def _rank(results: Mapping[str, Any]) -> "pd.DataFrame":
    """Return a row for each result of `loo`, the best first, with its distance from the best.

    The error of a difference comes from the differences at each observation. It is far smaller
    than the two models' own errors would suggest, because they tend to fail at the same ones.
    """
    import pandas as pd

    if unknown := [str(fit) for fit in results if OBSERVED not in results[fit].elpd_i.attrs]:
        warn(
            f"The observed values are not stored in {', '.join(unknown)}, so only their number is "
            "checked. The comparison is wrong unless they are the same, in the same order."
        )
    for first, other in itertools.combinations(results, 2):
        _require_same_points(first, other, results[first].elpd_i, results[other].elpd_i)
    best = max(results, key=lambda fit: np.nan_to_num(results[fit].elpd, nan=-math.inf))
    leader, rows = results[best].elpd_i, {}
    pointwise = np.array(
        [each.elpd_i.values.ravel()[_unmasked(leader)] for each in results.values()]
    )
    best_points, weights = pointwise[list(results).index(best)], _stacking_weights(pointwise)
    for (fit, result), points, weight in zip(results.items(), pointwise, weights, strict=True):
        differences = points - best_points
        count = len(differences)
        rows[fit] = {
            "elpd": result.elpd,
            "se": result.se,
            "p": result.p,
            "elpd_diff": differences.sum(),
            "se_diff": math.sqrt(count * differences.var(ddof=1)) if count > 1 else math.nan,
            "weight": weight,
            "warning": bool(result.warning),
        }
    return pd.DataFrame.from_dict(rows, "index").sort_values("elpd", ascending=False, kind="stable")


def _stacking_weights(pointwise: np.ndarray) -> np.ndarray:
    """Return the weights of the fits' mixture that has the best score (Yao et al. 2018)."""
    from scipy import optimize

    count, densities = len(pointwise), np.exp(pointwise - pointwise.max(axis=0))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        mixed = np.maximum(weights @ densities, np.finfo(float).eps)
        return -np.log(mixed).mean(), -densities @ (1 / mixed) / len(mixed)

    found = optimize.minimize(
        loss,
        np.full(count, 1 / count),
        method="SLSQP",
        jac=True,
        bounds=[(0, 1)] * count,
        constraints=optimize.LinearConstraint(np.ones(count), 1, 1),
        options={"ftol": 1e-14, "maxiter": 1000},
    )
    return np.asarray(found.x.round(12).clip(0))


def _unmasked(elpd_i: Any) -> np.ndarray:
    """Return which observations count."""
    return np.isin(np.arange(elpd_i.size), elpd_i.attrs.get("masked", ()), invert=True)


def _require_same_points(first: str, other: str, expected: Any, found: Any) -> None:
    """Refuse two pointwise results unless each entry of one is the same observation's."""
    if expected.size != found.size:
        raise _different(first, other, f"they leave out {expected.size:,} and {found.size:,}")
    for key, how in {GROUPS: "their groups differ", OBSERVED: "their values differ"}.items():
        one, another = (each.attrs.get(key) for each in (expected, found))
        if (
            one is not None
            and another is not None
            and abs(one - another).max() > _ROUNDING * one[1]
        ):
            raise _different(first, other, how)
    if (_unmasked(expected) != _unmasked(found)).any():
        raise _different(first, other, "they mask different ones")
    for one, another in zip(expected.indexes.values(), found.indexes.values(), strict=False):
        if (
            one.dtype.kind not in "iu"
            and another.dtype.kind not in "iu"
            and not one.equals(another)
        ):
            raise _different(first, other, "their labels differ")


def _different(first: str, other: str, how: str) -> InputError:
    return InputError(
        f"{first} and {other} were fitted to different observations: {how}. Models can be compared "
        "only on the same values, on the same scale and in the same order."
    )
