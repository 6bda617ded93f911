"""Ranking models by their leave-one-out predictive accuracy."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tracekit.errors import InputError, warn

if TYPE_CHECKING:
    import pandas as pd

_ROUNDING = 1e-6  # One fit may have stored its data in float32.


def require_same_observations(observed: Mapping[str, np.ndarray | None]) -> None:
    """Refuse fits whose observed values differ, and warn of those that did not store any."""
    known = {fit: values for fit, values in observed.items() if values is not None}
    if unknown := [fit for fit in observed if fit not in known]:
        warn(
            f"The observed values are not stored in {', '.join(unknown)}, so only their number is "
            "checked. The comparison is wrong unless they are the same, in the same order."
        )
    for (first, expected), (other, found) in zip(known.items(), [*known.items()][1:], strict=False):
        if expected.size != found.size:
            raise _different(first, other, f"they have {expected.size:,} and {found.size:,} values")
        same = np.isclose(expected.ravel(), found.ravel(), _ROUNDING, 0, equal_nan=True)
        if expected.dtype.kind != "f" and found.dtype.kind != "f":
            same = expected.ravel() == found.ravel()
        if not same.all():
            at = int(same.argmin())
            values = f"{expected.flat[at]:.7g} and {found.flat[at]:.7g}"
            raise _different(first, other, f"value {at + 1:,} is {values}")


def rank(results: Mapping[str, Any]) -> "pd.DataFrame":
    """Return a row for each result of `loo`, the best first, with its distance from the best.

    The error of a difference comes from the differences at each observation. It is far smaller
    than the two models' own errors would suggest, because they tend to fail at the same ones.
    """
    import pandas as pd

    best = max(results, key=lambda fit: np.nan_to_num(results[fit].elpd, nan=-math.inf))
    leader, rows = results[best].elpd_i, {}
    for fit, result in results.items():
        _require_same_points(best, fit, leader, result.elpd_i)
        differences = (result.elpd_i.values.ravel() - leader.values.ravel())[_unmasked(leader)]
        count = len(differences)
        rows[fit] = {
            "elpd": result.elpd,
            "se": result.se,
            "p": result.p,
            "elpd_diff": differences.sum(),
            "se_diff": math.sqrt(count * differences.var(ddof=1)) if count > 1 else math.nan,
            "warning": bool(result.warning),
        }
    return pd.DataFrame.from_dict(rows, "index").sort_values("elpd", ascending=False, kind="stable")


def _unmasked(elpd_i: Any) -> np.ndarray:
    """Return which observations count."""
    return np.isin(np.arange(elpd_i.size), elpd_i.attrs.get("masked", ()), invert=True)


def _require_same_points(first: str, other: str, expected: Any, found: Any) -> None:
    """Refuse two pointwise results unless each entry of one is the same observation's."""
    if expected.size != found.size:
        raise _different(first, other, f"they leave out {expected.size:,} and {found.size:,}")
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
