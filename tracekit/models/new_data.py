"""What can be checked of a model that is given new data, and so cannot be evaluated as fitted."""

from collections.abc import Collection, Mapping

from tracekit.errors import ModelError
from tracekit.format.fit import Kind, fit_of
from tracekit.models.arguments import PyTree
from tracekit.models.interface import Model
from tracekit.read.view import TraceView
from tracekit.validation import listing


def fitted_kinds(view: TraceView) -> dict[str, Kind]:
    """Return the kind that each site had in the fit, as far as that is known."""
    if fit := fit_of(view.manifest):
        return {name: site.kind for name, site in fit.sites.items()}
    observed = view.dataset("observed_data") if "observed_data" in view.own_groups else ()
    return dict.fromkeys(map(str, observed), "observed")


def refuse_renamed_latents(view: TraceView, model: Model, asked_for: Collection[str]) -> None:
    """Raise if a site that would be drawn from its prior may be a stored one, renamed."""
    stored, fit = view.variables("posterior"), view.fit
    lost = [n for n in (fit.latents if fit else stored) if n in stored and n not in model.sites]
    known = {*stored, *fitted_kinds(view), *asked_for}
    for name in (name for name in model.latents if name not in known):
        if alike := [old for old in lost if stored[old].shape == model.sites[name].shape]:
            raise ModelError(
                f"This is not the model that was fitted: it lacks the latent {alike[0]!r}, and has "
                f"{name!r}, of which the trace has no draws. Nothing was changed. Use the fit's "
                f"names. If {name!r} is to be drawn from its prior, add it to var_names."
            )


def refuse_latents_of_other_rows(
    view: TraceView, model: Model, changed_data: Collection[str], labelled: Collection[str]
) -> None:
    """Raise if the predictors have new rows, and a latent has a stored value for each old one.

    Labels say which rows are which, so the `labelled` dimensions are left to `LabelMatcher`.
    """
    fit, data = view.fit, model.data
    if fit is None:
        return
    outcomes = [model.sites[name].value for name in model.names("observed")]
    predictors = [n for n in changed_data if n in data and not any(data[n] is y for y in outcomes)]
    lengths = {length for name in predictors for length in _lengths_in(data[name])}
    rows = [
        (site.shape[0], _dim(model, name, 0))
        for name, site in fit.sites.items()
        if site.kind == "observed" and site.shape and site.shape[0] in lengths - {1}
    ]
    for name in (name for name in model.latents if rows and name in view.dataset("posterior")):
        for axis, size in enumerate(model.sites[name].shape or ()):
            own, stored = _dim(model, name, axis), view.dataset("posterior")[name].dims[2 + axis]
            is_row = any(size == n and (own == dim or None in (own, dim)) for n, dim in rows)
            has_labels = list(model.coords.get(str(own), range(size))) != list(range(size))
            if is_row and not has_labels and stored not in labelled:
                raise ModelError(
                    f"{name!r} has a value for each row of the fit, and the data in "
                    f"{listing(predictors)} differ. Nothing was changed. For predictions, say "
                    f"which rows these are with coords={{{stored!r}: ...}}: the fit's labels for "
                    "the same rows, or other labels and new_groups=True for new ones."
                )


def _dim(model: Model, name: str, axis: int) -> str | None:
    """Return the name that a model gives to an axis of a site, if any."""
    dims = model.sites[name].dims if name in model.sites else ()
    return dims[axis] if axis < len(dims) else None


def _lengths_in(data: PyTree) -> set[int]:
    """Return the numbers of rows of the arrays, lists and tables in an argument."""
    if isinstance(data, Mapping):
        return {length for value in data.values() for length in _lengths_in(value)}
    return {len(data)} if isinstance(data, list | tuple) else set(getattr(data, "shape", ())[:1])
