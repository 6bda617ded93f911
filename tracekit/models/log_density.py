"""`tracekit.LogDensity`. Making one imports no JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tracekit.errors import InputError


@dataclass(frozen=True, eq=False)
class LogDensity:
    """Any JAX log density, to pass to `sample` in place of a model.

    Args:
        fn: `fn(position, *model_args, **model_kwargs)` gives the log density, up to a constant.
        initial: A pytree of real arrays, which is where every chain starts. Its leaves are stored
            under their paths, such as "prior.scale"; a bare array is "x".
        derived: Called like `fn`, it gives a dict of further values to store.
    """

    fn: Callable[..., Any]
    initial: Any
    derived: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn) or not (self.derived is None or callable(self.derived)):
            raise InputError(
                "LogDensity takes a function of the position, the first position, and optionally "
                "a function that gives derived values, in that order."
            )
