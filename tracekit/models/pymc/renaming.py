"""A copy of a PyMC model in which some free variables have other names."""

import pickle
from collections.abc import Mapping

import cloudpickle
import pymc as pm

_RENAMED = "tracekit_renamed"


def renamed_copy(model: pm.Model, names: Mapping[str, str]) -> pm.Model:
    """Return the copy. `names` has each new name under the old one."""
    # PyMC's own `copy` refuses a model that has initial values.
    copy = pickle.loads(cloudpickle.dumps(model))
    for old, new in names.items():
        variable = copy.named_vars[new] = copy.named_vars.pop(old)
        value = copy.rvs_to_values[variable]
        variable.name, value.name = new, new + value.name.removeprefix(old)
        if old in copy.named_vars_to_dims:
            copy.named_vars_to_dims[new] = copy.named_vars_to_dims.pop(old)
        vars(copy).pop(old, None)
    setattr(copy, _RENAMED, dict(names))
    return copy


def renamed_in(model: pm.Model) -> dict[str, str]:
    """Return the names that `renamed_copy` has changed, if it made this model."""
    return dict(getattr(model, _RENAMED, {}))
