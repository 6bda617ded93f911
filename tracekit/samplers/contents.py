"""The schema of a run: which of the model's values are stored, and under which dimensions."""

import numpy as np

from tracekit.errors import InputError, ModelError, warn
from tracekit.format.fit import Kind
from tracekit.format.manifest import Manifest
from tracekit.format.migrate import stores_both_names
from tracekit.format.schema import SAMPLE_DIMS, Schema, Variable
from tracekit.format.stat_names import with_both_names
from tracekit.models.interface import Model
from tracekit.models.variables import dimensions
from tracekit.samplers.programs import Programs
from tracekit.samplers.settings import Contents
from tracekit.samplers.values import DrawValues
from tracekit.validation import listing, suggestion

_DATA_GROUPS: dict[Kind, str] = {"observed": "observed_data", "constant": "constant_data"}


def build_schema(programs: Programs, contents: Contents, stored: Manifest | None) -> Schema:
    """Describe all that the run stores. `stored` is the trace that it resumes, if any."""
    model, settings, values = programs.kernel.model, programs.kernel.settings, programs.values
    data = {
        name: _as_data(model.sites[name].value)
        for name in model.names(*_DATA_GROUPS)
        if model.sites[name].value is not None
    }
    shapes = {name: value.shape for name, value in {**values.shapes, **data}.items()}
    dims = dimensions(model, shapes, contents.dims)
    storable, chosen = _posterior_names(model, values, contents)
    groups = dict.fromkeys(model.own_likelihoods, "log_likelihood")
    chosen += [name for name in groups if settings.log_likelihood and name not in chosen]
    # No generated value can be computed again from the latent sites.
    left_out = {*values.generated, *groups}
    computable = [] if contents.deterministics else [n for n in storable if n not in left_out]
    posterior = {
        name: Variable(
            name, shapes[name], values.shapes[name].dtype, dims[name], groups.get(name, "posterior")
        )
        for name in storable
        if name in chosen or name in computable
    }
    variables = [posterior.pop(name) for name in chosen]
    stats = programs.stats
    if stored is None or stores_both_names(stored):
        stats = with_both_names(stats)
    variables += [
        Variable(name, stat.shape[2:], stat.dtype, group="sample_stats")
        for name, stat in stats.items()
    ]
    variables += [
        Variable(name, dims=dims[name], group=_DATA_GROUPS[model.sites[name].kind], value=value)
        for name, value in data.items()
    ]
    if settings.log_likelihood and not programs.likelihoods and not groups:
        raise ModelError(
            "log_likelihood=True needs an observed site, so pass the model its data. A Stan "
            "program needs a variable log_lik."
        )
    for name, term in programs.likelihoods.items():
        same = shapes.get(name, ())[: term.ndim] == term.shape
        own = dims[name][: term.ndim] if same and name in dims else None
        variables.append(Variable(name, term.shape, term.dtype, own, "log_likelihood"))
    known = {dim or f"{name}_dim_{i}" for name in dims for i, dim in enumerate(dims[name])}
    for dim in contents.coords.keys() - known - set(SAMPLE_DIMS):
        warn(
            f"coords has {dim!r}, but no site has that dimension, so its labels are not stored. "
            f"{suggestion(dim, sorted(known)) if known else 'Name dimensions with dims.'}"
        )
    return Schema(
        chains=settings.chains,
        draws=settings.draws // settings.thin,
        warmup=settings.warmup // settings.thin if settings.save_warmup else 0,
        variables=variables,
        coords={**model.coords, **contents.coords},
        attrs={"inference_library": model.library, **contents.attrs},
        unstored=list(posterior.values()),
    )


def _as_data(value: object) -> np.ndarray:
    """Return a site's data as an array that a sink can store. bfloat16 is widened."""
    data = np.asarray(value)
    return data.astype("float32") if data.dtype.kind == "V" else data


def _posterior_names(
    model: Model, values: DrawValues, contents: Contents
) -> tuple[list[str], list[str]]:
    """Return the values that could be stored, and those that the user has chosen to store."""
    asked = contents.var_names
    unstorable = {
        **dict.fromkeys(model.names("deterministic"), "is not an array of numbers"),
        **dict.fromkeys(model.names("enumerated"), "is summed out"),
        **dict.fromkeys(model.names("observed"), "is data, which observed_data holds"),
    }
    unstorable = {name: why for name, why in unstorable.items() if name not in values.shapes}
    unstorable |= dict.fromkeys(values.from_enumerated, "depends on a site that is summed out")
    storable = [name for name in values.shapes if name not in unstorable]
    if asked is None and contents.deterministics:
        for name in model.names("deterministic"):
            if name in unstorable:
                warn(f"The site {name!r} {unstorable[name]}, so it is not stored.")
    for name in asked or ():
        if name not in storable:
            why = unstorable.get(name, "is not a site of the model")
            raise InputError(f"var_names has {name!r}, which {why}. {suggestion(name, storable)}")
    if not contents.deterministics and model.sites:
        asked = asked or [*model.latents, *values.generated, *model.own_likelihoods]
        if missing := [name for name in model.latents if name not in asked]:
            raise InputError(
                f"With deterministics=False the rest is computed from the latent sites, so "
                f"var_names must have them all. Add {listing(missing)}, or leave var_names out."
            )
    chosen = [name for name in storable if asked is None or name in asked]
    shown = chosen if contents.deterministics else storable
    if reserved := [name for name in shown if name in SAMPLE_DIMS]:
        raise ModelError(
            f"The site {reserved[0]!r} has the name of a dimension that every trace has. "
            "Rename it, or leave it out with var_names."
        )
    return storable, chosen
