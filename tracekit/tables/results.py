"""Putting the figures of predictions beside the rows of the user's table."""

import math
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import numpy as np

from tracekit.errors import warn
from tracekit.tables.arguments import ModelData
from tracekit.validation import listing

if TYPE_CHECKING:
    import xarray as xr

Columns = dict[str, list[object]]
"""The cells of a table, by the name of the column. An empty cell is None."""


def input_columns(data: ModelData) -> Columns:
    """Return all columns as they were saved. Those that the model took as numbers are numbers."""
    if data.rows is None:
        return {}
    columns: Columns = {}
    for table in data.rows.tables.values():
        columns |= {name: cells for name, cells in table.as_saved().items() if name not in columns}
    for name in (name for name in data.columns if name not in data.codings):
        cells = np.array(columns[data.columns[name].name], object)
        cells[data.rows.positions] = np.asarray(data.kwargs[name]).tolist()
        columns[data.columns[name].name] = cells.tolist()
    return columns


def figures_by_row(
    figures: "xr.Dataset", axes: dict[str, int], data: ModelData, taken: Collection[str]
) -> Columns:
    """Return a column for each figure of each prediction that has an entry for each row.

    Args:
        figures: As `summary(fmt="xarray")` gives them.
        axes: The axis of the rows, for each site that has one.
        taken: The names of the table's own columns.
    """
    series = dict(_series(figures, axes))
    if data.rows is None or not series:
        return {}
    if others := [name for name in figures if name not in axes]:
        warn(f"{listing(others)} has no entry for each row. `tracekit summary --group` shows it.")
    names, columns = figures["summary"].values.tolist(), Columns()
    is_plain = len(series) == 1 and not set(names) & set(taken)
    for label, values in series.items():
        for figure, own in zip(names, values, strict=True):
            cells = np.full(data.rows.total, math.nan)
            cells[data.rows.positions] = own
            name = figure if is_plain else f"{label}_{figure}"
            while name in taken:
                name += "_"
            columns[name] = cells.tolist()
    return columns


def _series(figures: "xr.Dataset", axes: dict[str, int]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a name, and the figures by row, for each entry that a site has in a row."""
    for name in (str(name) for name in figures if name in axes):
        variable = figures[name].transpose("summary", ...)
        variable = variable.transpose(..., "summary", variable.dims[1 + axes[name]])
        labels = [variable[dim].values for dim in variable.dims[:-2]]
        for index in np.ndindex(variable.shape[:-2]):
            entry = ", ".join(str(own[at]) for own, at in zip(labels, index, strict=True))
            yield f"{name}[{entry}]" if index else name, variable.values[index]
