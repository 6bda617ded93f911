"""The result of `loo`, in the class that the installed ArviZ uses for one.

This is the only file that relies on how ArviZ builds `ELPDData`, which it does not document.
"""

import functools
import importlib
import importlib.metadata
import operator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import xarray as xr

# ArviZ 0's result is a pandas Series, which it prints by position. So this order matters.
_ARVIZ_0_FIELDS = (
    *("elpd", "se", "p", "n_samples", "n_data_points"),
    *("warning", "elpd_i", "pareto_k", "scale", "good_k"),
)
_ARVIZ_0_NAMES = {"elpd": "elpd_loo", "p": "p_loo", "elpd_i": "loo_i"}


@dataclass(frozen=True)
class Loo:
    """The result of `loo` when ArviZ is not installed. It has the fields of `ELPDData`."""

    elpd: float
    se: float
    p: float
    n_samples: int
    n_data_points: int
    scale: str
    warning: bool
    good_k: float
    elpd_i: "xr.DataArray" = field(repr=False)
    pareto_k: "xr.DataArray" = field(repr=False)


def make_loo_result(**fields: Any) -> object:
    """Return the fields of `Loo` as ArviZ's `ELPDData` or, without ArviZ, as a `Loo`."""
    try:
        is_arviz_0 = importlib.metadata.version("arviz").startswith("0.")
        module = importlib.import_module("arviz" if is_arviz_0 else "arviz_stats.utils")
    except ImportError:
        return Loo(**fields)
    if is_arviz_0:
        series = {_ARVIZ_0_NAMES.get(name, name): fields[name] for name in _ARVIZ_0_FIELDS}
        return _with_arviz_1_names(module.ELPDData)(list(series.values()), list(series))
    if hasattr(module, "ELPDDataLOO"):
        return module.ELPDDataLOO(**fields)
    return module.ELPDData(kind="loo", **fields)


@functools.cache
def _with_arviz_1_names(base: type) -> type:
    """Subclass ArviZ 0's `ELPDData` to add `.elpd`, `.p` and `.elpd_i`. It pickles as the base."""
    aliases = {new: property(operator.itemgetter(old)) for new, old in _ARVIZ_0_NAMES.items()}
    pickling = {"__reduce__": lambda self: (base, (list(self.values), list(self.index)))}
    return type(base.__name__, (base,), {**aliases, **pickling})
