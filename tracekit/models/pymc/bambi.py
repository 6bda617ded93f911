"""The values that Bambi has sampled, from those that its `fit` returns."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
import xarray as xr

from tracekit.models.pymc.bambi_private import CENTRED, OFFSET, SCALE, CentredIntercept
from tracekit.models.pymc.renaming import renamed_copy


class SampledValues:
    """A function for `Trace.derive` that gives the centred intercepts, and the missing offsets."""

    def __init__(
        self, model: pm.Model, intercepts: Sequence[CentredIntercept], posterior: xr.Dataset
    ) -> None:
        self._intercepts = [
            each for each in intercepts if {each.name, *each.coefficients} <= set(posterior)
        ]
        lacking = (rv.name for rv in model.free_RVs if rv.name not in posterior)
        effects = (name.removesuffix(OFFSET) for name in lacking)
        self._effects = [name for name in effects if {name, name + SCALE} <= set(posterior)]
        self._renamed = {each.name: each.name + CENTRED for each in self._intercepts}
        self.names = [*self._renamed.values(), *(name + OFFSET for name in self._effects)]

    def model_of(self, model: pm.Model) -> pm.Model:
        """Return the model in which each intercept has the name of the centred one."""
        return renamed_copy(model, self._renamed) if self._renamed else model

    def __call__(self, posterior: xr.Dataset) -> dict[str, xr.DataArray]:
        found = {n + OFFSET: posterior[n] / posterior[n + SCALE] for n in self._effects}
        for name, coefficients, means in self._intercepts:
            chains, draws, *shape = posterior[name].shape
            rows = [posterior[c].values.reshape(chains, draws, -1, *shape) for c in coefficients]
            shift = np.tensordot(np.concatenate(rows, axis=2), means, (2, 0))
            found[name + CENTRED] = posterior[name] + shift
        return found
