"""Making the labels of text columns the coordinates of a fit, and of predictions from it."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tracekit.errors import InputError
from tracekit.format.labels import CODINGS_ATTRIBUTE
from tracekit.tables.arguments import COUNT_PREFIX, ModelData, decoded
from tracekit.tables.codings import Coding
from tracekit.tables.columns import Text, as_coordinate, plain_name
from tracekit.tables.model_uses import sites_of
from tracekit.tables.rows import DROPPED_ATTRIBUTE
from tracekit.trace import Trace
from tracekit.validation import listing, mapping

if TYPE_CHECKING:
    import xarray as xr

    from tracekit.models.interface import Site


def fit_labels(model: object, data: ModelData, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `sample`'s `coords`, `dims` and `attrs`: the `given` ones, with the data's labels."""
    coords, dims, attrs = (mapping(name, given[name]) for name in ("coords", "dims", "attrs"))
    dropped = data.rows.dropped if data.rows else 0
    sites = sites_of(model, data.kwargs) if data.codings or data.unused or dropped else {}
    axes = {name: _axis_names(site, dims.get(name)) for name, site in sites.items()}
    sizes = _dim_sizes(sites, axes)
    records = {}
    for column, coding in data.codings.items():
        own = [column] if sizes.get(column) == len(coding.labels) else []
        for site, axis in _axes_that_grow(model, data, column, sites):
            is_free = sizes.get(column, len(coding.labels)) == len(coding.labels)
            if axes[site][axis] is None and is_free and column not in (*sites, *axes[site]):
                axes[site][axis], dims[site] = column, axes[site]
            own += filter(None, [axes[site][axis]])
        own = [dim for dim in dict.fromkeys(own) if dim not in coords]
        coords |= dict.fromkeys(own, as_coordinate(coding.labels))
        records[column] = {"labels": coding.labels, "has_table": coding.has_table, "dims": own}
    if records:
        attrs[CODINGS_ATTRIBUTE] = json.dumps(records)
    coords = _row_coords(data, sizes) | coords
    if dropped:
        attrs[DROPPED_ATTRIBUTE] = dropped
        coords = _row_positions(model, data, axes) | coords
    return {"coords": coords, "dims": dims, "attrs": attrs}


def fitted_codings(trace: Trace) -> dict[str, Coding]:
    """Return the codings that a fit has stored."""
    try:
        records = json.loads(trace.attrs.get(CODINGS_ATTRIBUTE, "{}"))
        return {n: Coding(r["labels"], r["has_table"], r["dims"]) for n, r in records.items()}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(
            f"The trace's attribute {CODINGS_ATTRIBUTE!r} is not as tracekit writes it, so the "
            "fit's codes are unknown. Restore it."
        ) from None


def prediction_coords(model: object, data: ModelData, trace: Trace) -> dict[str, Any]:
    """Return the labels by which the stored draws are matched to the model with these data."""
    posterior, fitted = trace.posterior, fitted_codings(trace)
    sites = sites_of(model, data.kwargs)
    sizes = {
        str(dim): size
        for name, site in sites.items()
        if name in posterior
        for dim, size in zip(posterior[name].dims[2:], site.shape or (), strict=False)
    }
    coords: dict[str, Any] = {}
    for column, coding in data.codings.items():
        needed = int(np.asarray(data.kwargs.get(column, len(coding.labels) - 1)).max()) + 1
        shared = [
            dim
            for each in data.codings.values()
            if each.labels == coding.labels
            for dim in each.dims
        ]
        smallest = min((sizes[dim] for dim in shared if dim in sizes), default=None)
        if needed > (len(fitted[column].labels) if smallest is None else smallest):
            raise InputError(
                f"With these data the model has no place for {coding.labels[needed - 1]!r} of "
                f"{column!r}, which has the code {needed - 1}. Take the number of groups from an "
                f"argument named {COUNT_PREFIX + column!r}, which counts all the labels."
            )
        labels, known = as_coordinate(coding.labels), as_coordinate(fitted[column].labels)
        if labels[: len(known)] != known:
            raise InputError(
                f"In the fit the labels of {column!r} were whole numbers, and among the new ones, "
                f"{listing(coding.labels[len(known) :])}, is one that is not. Give it a number."
            )
        coords |= {dim: labels[: sizes[dim]] for dim in coding.dims if dim in sizes}
    return _new_row_coords(model, data, sites, posterior, sizes) | coords


def _new_row_coords(
    model: object,
    data: ModelData,
    sites: "Mapping[str, Site]",
    posterior: "xr.Dataset",
    latent_sizes: Mapping[str, int],
) -> dict[str, Any]:
    """Return labels for the rows of new data: from a column, or else their places in the table."""
    predicted = {name: site for name, site in sites.items() if name not in posterior}
    axes = {name: _axis_names(site, None) for name, site in predicted.items()}
    positions = _row_positions(model, data, axes) if data.rows and data.rows.dropped else {}
    # The place of a new row says nothing about which row of the fit it is.
    positions = {dim: labels for dim, labels in positions.items() if dim not in latent_sizes}
    # Nor does its number, if the fit's rows had no labels.
    unlabelled = [
        dim for dim in latent_sizes if np.array_equal(posterior[dim], range(posterior.sizes[dim]))
    ]
    sizes = {**_dim_sizes(predicted, axes), **latent_sizes}
    return positions | {
        dim: labels
        for dim, labels in _row_coords(data, sizes).items()
        if dim not in unlabelled or isinstance(labels[0], str)
    }


def _dim_sizes(sites: "Mapping[str, Site]", axes: Mapping[str, list[str | None]]) -> dict[Any, int]:
    return {
        dim: size
        for name, site in sites.items()
        for dim, size in zip(axes[name], site.shape or (), strict=True)
    }


def row_axes(model: object, data: ModelData) -> dict[str, int]:
    """Return the axis of each site that has one entry for each row of the table.

    An axis may have that length by chance, so the model is traced again with one row more.
    """
    if data.rows is None:
        return {}
    count, arrays = len(data.rows.positions), {n: np.asarray(data.kwargs[n]) for n in data.columns}
    longer = {name: np.append(values, values[-1]) for name, values in arrays.items()}
    grown, axes = sites_of(model, data.kwargs | longer), dict[str, int]()
    for name, site in sites_of(model, data.kwargs).items():
        for axis, size in enumerate(site.shape or ()):
            if size == count and (name not in grown or (grown[name].shape or ())[axis] > count):
                axes.setdefault(name, axis)
    return axes


def _row_positions(
    model: object, data: ModelData, axes: Mapping[str, list[str | None]]
) -> dict[str, list[int]]:
    """Label the dimensions of the rows with their places in the table, which dropping has moved."""
    assert data.rows is not None
    found = ((site, axis) for site, axis in row_axes(model, data).items() if site in axes)
    dims = (axes[site][axis] or f"{site}_dim_{axis}" for site, axis in found)
    return dict.fromkeys(dims, data.rows.positions.tolist())


def _axis_names(site: "Site", given: object) -> list[str | None]:
    """Return a name or None for each of a site's axes. The user's names come first."""
    rank = len(site.shape or ())
    users = [given] if isinstance(given, str) else given if isinstance(given, list) else []
    users = users[2:] if users[:2] == ["chain", "draw"] else users
    users, own = [*users, *[None] * rank], [*site.dims, *[None] * rank]
    return [users[axis] if isinstance(users[axis], str) else own[axis] for axis in range(rank)]


def _axes_that_grow(
    model: object, data: ModelData, column: str, sites: "Mapping[str, Site]"
) -> Iterator[tuple[str, int]]:
    """Yield each site and axis that has one entry for each label.

    An axis may have that length by chance, so the model is traced again with one label more.
    """
    count, kwargs = len(data.codings[column].labels), dict(data.kwargs)
    table = data.label_tables.get(column, [])
    for name in table:
        values = np.asarray(kwargs[name])
        kwargs[name] = np.append(values, count if name == column else values[-1])
    if column in kwargs and column not in table:
        codes = np.array(kwargs[column])
        codes[np.flatnonzero(codes == np.bincount(codes).argmax())[-1]] = count
        kwargs[column] = codes
    if COUNT_PREFIX + column in kwargs:
        kwargs[COUNT_PREFIX + column] = count + 1
    for name, grown in sites_of(model, kwargs).items():
        shape = sites[name].shape if name in sites else None
        for axis, sizes in enumerate(zip(shape or (), grown.shape or (), strict=False)):
            if sizes == (count, count + 1):
                yield name, axis


def _row_coords(data: ModelData, sizes: Mapping[Any, int]) -> dict[str, Any]:
    """Return the unused columns that have a dimension's name, and a label for each of its rows."""
    coords = {}
    spelt = {plain_name(dim): dim for dim in sizes if dim}
    for name in (name for name in data.unused if plain_name(name) in spelt):
        with contextlib.suppress(InputError):  # The model does not need it to be valid.
            column, dim = data.unused[name].read([name])[name], spelt[plain_name(name)]
            if data.rows and column.source in data.rows.tables:
                column = column.take(data.rows.positions)
            text = decoded(column, as_labels=True)
            if isinstance(text, Text) and len(text.codes) == len(set(text.codes)) == sizes[dim]:
                coords[dim] = as_coordinate([text.labels[code] for code in text.codes])
    return coords
