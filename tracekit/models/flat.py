"""A density over unconstrained arrays, dressed as a NumPyro model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpyro
from numpyro.distributions import ImproperUniform, constraints

from tracekit.errors import InputError
from tracekit.samplers.settings import Request

OfPosition = Callable[..., Mapping[str, Any]]
"""From the position's arrays by name, and the model's arguments, to values by name."""


def with_flat_model(
    request: Request, shapes: Mapping[str, tuple[int, ...]], terms: OfPosition, derived: OfPosition
) -> Request:
    """The log density is the sum of `terms`. Programs that do not need `derived` drop it."""
    if request.nuts.init_strategy is not None:
        raise InputError("init_strategy is for NumPyro models. Give initial_values instead.")

    def model(*args: Any, **kwargs: Any) -> None:
        position = {
            name: numpyro.sample(name, ImproperUniform(constraints.real, (), shape))
            for name, shape in shapes.items()
        }
        for name, term in terms(position, *args, **kwargs).items():
            numpyro.factor(name, term)
        for name, value in derived(position, *args, **kwargs).items():
            numpyro.deterministic(name, value)

    return dataclasses.replace(request, model=model)
