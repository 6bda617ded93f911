"""The arguments that a model takes, and which of some named data it is to be given."""

import functools
import inspect
from collections.abc import Collection
from typing import Any

from tracekit.errors import InputError, warn
from tracekit.models.frontends import LogDensity
from tracekit.validation import listing, near_match


def parameters_of(model: object) -> tuple[dict[str, inspect.Parameter], bool]:
    """Return the parameters that a model takes by name, and whether it takes any other too."""
    function: Any = getattr(model, "model", None) if hasattr(model, "sample_field") else model
    if isinstance(model, LogDensity):
        function = functools.partial(model.fn, None)
    while hasattr(function, "process_message") and function.fn is not None:
        function = function.fn  # an effect handler passes its arguments on
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return {}, True
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, any(p.kind == p.VAR_KEYWORD for p in parameters)


def taken_names(model: object, given: Collection[str], spare_columns: Collection[str]) -> list[str]:
    """Return those of the `given` names that the model takes, or raise if it needs another.

    Files often hold more, such as sizes for Stan. A table's `spare_columns` get no warning.
    """
    named, open_ended = parameters_of(model)
    unfilled = [name for name in named if name not in given]
    unused = [] if open_ended else [name for name in given if name not in named]
    for name in [*unused, *spare_columns]:
        # With the usual `y=None`, a misspelt `y` would silently sample the prior.
        if match := near_match(name, unfilled):
            raise InputError(
                f"The data has {name!r}, but the model takes {match!r}. Rename one of them."
            )
    if missing := [name for name in unfilled if named[name].default is inspect.Parameter.empty]:
        has = [*given, *spare_columns]
        advice = f"The data has {listing(has)}." if has else "Pass a file with --data."
        raise InputError(f"The model needs {listing(missing)}. {advice}")
    if unused:
        warn(f"The model does not take {listing(unused)}; that data is not used.")
    return [name for name in given if name not in unused]
