"""The result of `loo`, as the class that the installed ArviZ takes for one."""

import functools
import importlib
import importlib.metadata
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Loo:
    """Where there is no ArviZ. It has the fields of ArviZ's `ELPDData`."""

    elpd: float
    se: float
    p: float
    n_samples: int
    n_data_points: int
    scale: str
    warning: bool
    good_k: float
    elpd_i: Any = field(repr=False)
    pareto_k: Any = field(repr=False)


def as_result(**fields: Any) -> Any:
    try:
        first_generation = importlib.metadata.version("arviz").startswith("0.")
        module = importlib.import_module("arviz" if first_generation else "arviz_stats.utils")
    except ImportError:
        return Loo(**fields)
    if first_generation:
        order = ("elpd", "se", "p", "n_samples", "n_data_points", "warning", "elpd_i", "pareto_k")
        names = [*order, "scale", "good_k"]
        theirs = {"elpd": "elpd_loo", "p": "p_loo", "elpd_i": "loo_i"}
        index = [theirs.get(name, name) for name in names]
        return _with_new_names(module.ELPDData)([fields[name] for name in names], index)
    if hasattr(module, "ELPDDataLOO"):
        return module.ELPDDataLOO(**fields)
    return module.ELPDData(kind="loo", **fields)


@functools.cache
def _with_new_names(base: type) -> Any:
    members = {
        "elpd": property(lambda self: self["elpd_loo"]),
        "p": property(lambda self: self["p_loo"]),
        "elpd_i": property(lambda self: self["loo_i"]),
        "__reduce__": lambda self: (base, (list(self.values), list(self.index))),
    }
    return type(base.__name__, (base,), members)
