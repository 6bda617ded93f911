"""The schema of a run: which of the model's values are stored, and under which dimensions."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tracekit.errors import InputError, ModelError, warn
from tracekit.format.manifest import Manifest
from tracekit.format.stat_names import SATURATED_IN_ARVIZ, with_both_names
from tracekit.models.numpyro import Problem
from tracekit.models.sites import Kind
from tracekit.samplers.programs import Programs
from tracekit.samplers.values import Values
from tracekit.schema import SAMPLE_DIMS, Schema, Variable
from tracekit.validation import listing, suggestion

_Dims = list[str | None]
_DATA_GROUPS: dict[Kind, str] = {"observed": "observed_data", "constant": "constant_data"}


def build_schema(problem: Problem, programs: Programs, stored: Manifest | None) -> Schema:
    """Describe all that the run stores. `stored` is the trace that it resumes, if any."""
    contents, settings = problem.request.contents, problem.request.settings
    values = programs.values
    data = {
        name: _as_data(problem.sites[name].value)
        for name in problem.names(*_DATA_GROUPS)
        if problem.sites[name].value is not None
    }
    shapes = {name: value.shape for name, value in {**values.shapes, **data}.items()}
    dims = dimensions(problem, shapes, contents.dims)
    variables = [
        Variable(name, shapes[name], values.shapes[name].dtype, dims[name])
        for name in _chosen(problem, values)
    ]
    stats = programs.stats
    # A run that the first release began keeps the statistics that it has.
    if stored is None or any(a.label == SATURATED_IN_ARVIZ for a in stored.sampled_arrays()):
        stats = with_both_names(stats)
    variables += [
        Variable(name, stat.shape, stat.dtype, group="sample_stats") for name, stat in stats.items()
    ]
    variables += [
        Variable(name, dims=dims[name], group=_DATA_GROUPS[problem.sites[name].kind], value=value)
        for name, value in data.items()
    ]
    if settings.log_likelihood and not programs.likelihoods:
        raise ModelError("log_likelihood=True needs an observed site. Pass the model its data.")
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
        coords={**problem.coords, **contents.coords},
        attrs={"inference_library": problem.library, **contents.attrs},
    )


def _as_data(value: Any) -> Any:
    data = np.asarray(value)
    return data.astype("float32") if data.dtype.kind == "V" else data


def _chosen(problem: Problem, values: Values) -> list[str]:
    unstorable = {
        **dict.fromkeys(problem.names("deterministic"), "is not an array of numbers"),
        **dict.fromkeys(problem.names("enumerated"), "is summed out"),
        **dict.fromkeys(problem.names("observed"), "is data, which observed_data holds"),
    }
    unstorable = {name: why for name, why in unstorable.items() if name not in values.shapes}
    unstorable |= dict.fromkeys(values.from_enumerated, "depends on a site that is summed out")
    storable = [name for name in values.shapes if name not in unstorable]
    asked = problem.request.contents.var_names
    if asked is None:
        for name in problem.names("deterministic"):
            if name in unstorable:
                warn(f"The site {name!r} {unstorable[name]}, so it is not stored.")
    for name in asked or ():
        if name not in storable:
            why = unstorable.get(name, "is not a site of the model")
            raise InputError(f"var_names has {name!r}, which {why}. {suggestion(name, storable)}")
    chosen = [name for name in storable if asked is None or name in asked]
    for name in set(chosen) & set(SAMPLE_DIMS):
        raise ModelError(
            f"The site {name!r} has the name of a dimension that every trace has. "
            "Rename it, or leave it out with var_names."
        )
    return chosen


def dimensions(
    problem: Problem, shapes: Mapping[str, tuple[int, ...]], given: Mapping[str, Any]
) -> dict[str, _Dims]:
    for name in given.keys() - shapes.keys() - problem.sites.keys():
        raise InputError(f"dims has {name!r}, which is not a site. {suggestion(name, shapes)}")
    dims = {name: _given_dims(name, given[name], shapes[name]) for name in given if name in shapes}
    # Names that the user did not choose must not get a run refused, so any that would clash
    # give way to the default.
    sizes = {dim: n for name in dims for dim, n in zip(dims[name], shapes[name], strict=True)}
    for name, shape in shapes.items():
        own = dims.setdefault(name, [None] * len(shape))
        site = problem.sites.get(name)
        # A log likelihood has the site's shape without its event axes.
        fits = site is not None and (site.shape or ())[: len(shape)] == shape
        for axis, dim in enumerate(site.dims[: len(shape)] if site and fits else ()):
            free = own[axis] is None and dim not in (*SAMPLE_DIMS, *own) and dim not in shapes
            if free and sizes.setdefault(dim, shape[axis]) == shape[axis]:
                own[axis] = dim
    return dims


def _given_dims(name: str, given: Any, shape: tuple[int, ...]) -> _Dims:
    dims = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if tuple(dims[:2]) == SAMPLE_DIMS:
        dims = dims[2:]
    if len(dims) > len(shape) or not all(dim is None or isinstance(dim, str) for dim in dims):
        raise InputError(
            f"dims gives {name!r} the dimensions {listing(dims)}, but one draw of it has the "
            f"shape {shape}. Give at most one name for each axis."
        )
    return dims + [None] * (len(shape) - len(dims))
