"""Tracing a model to learn what it does with its arguments, and which of them it lacks."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from tracekit.errors import InputError, ModelError, held_warnings, warn
from tracekit.models.checks import in_float64_if_possible
from tracekit.models.frontends import load_model
from tracekit.tables.signature import parameters_of
from tracekit.validation import listing

if TYPE_CHECKING:
    from tracekit.models.data_flow import LabelUses
    from tracekit.models.interface import Model, Site

T = TypeVar("T")


def sites_of(model: object, kwargs: Mapping[str, object]) -> "dict[str, Site]":
    """Return a model's sites, or none if it fails with these arguments. Running it says why."""
    return _examine(model, kwargs, lambda loaded: loaded.sites) or {}


def uses_of_labels(model: object, kwargs: Mapping[str, object]) -> "LabelUses":
    """Return what a model does with these arguments, which is nothing if it fails with them."""
    from tracekit.models.data_flow import LabelUses, label_uses

    return _examine(model, kwargs, label_uses) or LabelUses(set(), [])


def require_outcomes(model: object, kwargs: Mapping[str, object], unused: Collection[str]) -> None:
    """Raise if a site would be observed at an argument that is left at None, as with `y=None`.

    If the data have nothing `unused` that could be meant for it, only warn.
    """
    named, _ = parameters_of(model)
    unfilled = [name for name in named if name not in kwargs and named[name].default is None]
    if not unfilled or not (sites := sites_of(model, kwargs)):
        return
    lengths = {np.shape(value)[:1] for value in kwargs.values() if isinstance(value, np.ndarray)}
    observed = {name for name, site in sites.items() if site.kind == "observed"}

    def is_outcome(name: str) -> bool:
        if name in sites and sites[name].kind in ("continuous", "discrete"):
            return True
        trials = (
            sites_of(model, {**kwargs, name: np.zeros(shape, int)}) for shape in (*lengths, ())
        )
        filled = next(filter(None, trials), {})
        return any(site.kind == "observed" and own not in observed for own, site in filled.items())

    if (name := next(filter(is_outcome, unfilled), None)) is None:
        return
    fault = f"The data give no {name!r}, so the model would be sampled without those observations."
    on_purpose = f'If that is meant, add a JSON file that has "{name}": null.'
    if unused:
        raise InputError(
            f"{fault} It takes {listing(named, 30)}, and the data have "
            f"{listing([*kwargs, *unused], 30)}. Rename a column or an argument. {on_purpose}"
        )
    warn(f"{fault} {on_purpose}")


@contextlib.contextmanager
def naming_whole_floats(model: object, kwargs: Mapping[str, object]) -> Iterator[None]:
    """If the model fails, but would not with integers in place of floats like 3.0, say which."""
    try:
        yield
    except ModelError as error:
        whole = {
            name: int(value) if isinstance(value, float) else np.asarray(value, int)
            for name, value in kwargs.items()
            if isinstance(value, float | np.ndarray)
            and np.asarray(value).dtype.kind == "f"
            and np.all((np.abs(value) < 2**53) & (np.round(value) == value))
        }
        if not whole or not sites_of(model, {**kwargs, **whole}):
            raise
        guilty = [n for n in whole if not sites_of(model, {**kwargs, **whole, n: kwargs[n]})]
        if not guilty:
            raise
        example = float(np.asarray(kwargs[guilty[0]]).flat[0])
        raise ModelError(
            f"The model needs integers in {listing(guilty)}, and the data has floats such as "
            f"{example}. Write them without a decimal point. {error}"
        ) from error


def _examine(model: object, kwargs: Mapping[str, object], look: "Callable[[Model], T]") -> T | None:
    from tracekit.models.arguments import Call
    from tracekit.models.checks import model_errors
    from tracekit.models.compiling import Arithmetic
    from tracekit.models.preparation import preparing

    def attempt(precision: str) -> T:
        arithmetic = Arithmetic.current()._replace(x64=precision == "float64")
        with arithmetic.active(), preparing(), model_errors("Tracing"):
            return look(load_model(model, Call((), kwargs), sampled=False))

    token = held_warnings.set([])  # Running the model gives them again.
    try:
        return in_float64_if_possible(attempt)
    except (ModelError, InputError):
        return None
    finally:
        held_warnings.reset(token)
