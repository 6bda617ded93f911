"""Every use of Bambi's internals. tests/libraries checks them against Bambi itself.

Bambi samples with centred predictors, and corrects each intercept only after `pm.sample` returns.
"""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeGuard

import numpy as np

OFFSET, SCALE = "_offset", "_sigma"
"""A group effect is the product of two variables, whose names are its own with these endings."""
CENTRED = "_centered"
"""The ending that tracekit gives to the name of an intercept as it is sampled."""


class CentredIntercept(NamedTuple):
    """An intercept that Bambi samples at the means of some predictors."""

    name: str
    coefficients: list[str]
    means: np.ndarray
    """One for each column of those coefficients' terms."""


def is_bambi(caller: object) -> bool:
    """Return whether the object whose method called `pm.sample` is Bambi's backend."""
    return type(caller).__module__.startswith("bambi.backend")


def is_bambi_model(model: object) -> TypeGuard[Any]:
    """Return whether this is a `bambi.Model`, without importing Bambi."""
    return isinstance(model, getattr(sys.modules.get("bambi"), "Model", ()))


def pymc_model_of(model: object) -> object:
    """Return the PyMC model inside a Bambi model, and any other model as it is."""
    if not is_bambi_model(model):
        return model
    if not model.built:
        model.build()
    return model.backend.model


def centred_intercepts(backend: Any) -> Iterator[CentredIntercept]:
    """Yield the intercept of each of a model's formulas, if Bambi will correct it."""
    from bambi.utils import get_aliased_name

    for part in backend.distributional_components.values():
        formula = part.component
        if formula.intercept_term and formula.common_terms and backend.spec.center_predictors:
            yield CentredIntercept(
                get_aliased_name(formula.intercept_term),
                [get_aliased_name(term) for term in formula.common_terms.values()],
                np.asarray(part.design_matrix_without_intercept.mean(0), float),
            )
