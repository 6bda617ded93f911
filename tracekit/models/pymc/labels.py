"""A PyMC model's dimensions, coordinates and data, in the form that a schema takes."""

from dataclasses import dataclass

import numpy as np
import pymc as pm

from tracekit.models.pymc.pymc_private import find_constants, find_observations


@dataclass(frozen=True)
class Labels:
    """What a PyMC model says about its variables, apart from their distributions."""

    dims: dict[str, tuple[str | None, ...]]
    coords: dict[str, list[object]]
    observed: dict[str, np.ndarray]
    constants: dict[str, np.ndarray]

    @classmethod
    def of(cls, model: pm.Model) -> "Labels":
        """Read them from a model. A dimension that a variable has twice becomes "k" and "k_2"."""
        coords = {dim: list(labels) for dim, labels in model.coords.items() if labels is not None}
        dims = {}
        for name, given in model.named_vars_to_dims.items():
            own = list(given)
            for axis, dim in enumerate(given):  # PyMC allows one twice, and xarray does not
                if dim is not None and (earlier := given[:axis].count(dim)):
                    own[axis] = f"{dim}_{earlier + 1}"
                    coords |= {own[axis]: coords[dim]} if dim in coords else {}
            dims[name] = tuple(own)
        return cls(dims, coords, _dense(find_observations(model)), _dense(find_constants(model)))


def _dense(data: dict[str, object]) -> dict[str, np.ndarray]:
    """Return those of the data that are plain arrays, and not sparse matrices."""
    arrays = {name: np.asarray(value) for name, value in data.items()}
    return {name: array for name, array in arrays.items() if array.dtype != object}
