"""Coordinate labels as arrays of numbers or text, with dates in the CF convention."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from tracekit.errors import InputError
from tracekit.format.arrays import NUMERIC_DTYPES, Attributes
from tracekit.validation import describe

_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


@dataclass(frozen=True)
class Labels:
    """One array of labels, ready to store."""

    values: np.ndarray
    attrs: Attributes = field(default_factory=dict)

    @property
    def dtype(self) -> str:
        """The dtype as an `ArraySpec` names it."""
        return "str" if self.values.dtype == object else self.values.dtype.name


def encode_coord(dim: str, labels: object) -> dict[str, Labels]:
    """Return the labels of `dim` by its name or, for a MultiIndex, by those of its levels."""
    try:
        index = _as_index(labels)
        if not isinstance(index, pd.MultiIndex):
            return {dim: _encode_index(index)}
        names = [f"{dim}_level_{i}" if n is None else str(n) for i, n in enumerate(index.names)]
        if dim in names or len(set(names)) < len(names) or not all(names):
            raise ValueError("its levels need names that differ from each other and from it")
        return {name: _encode_index(index.get_level_values(i)) for i, name in enumerate(names)}
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"The coordinate {dim!r} cannot be stored ({describe(error)}). Give a flat list of "
            "numbers, text or dates, all of one kind, or a pandas MultiIndex."
        ) from error


def decode_coord(values: np.ndarray, attrs: Attributes) -> pd.Index:
    """Return stored labels as a pandas index."""
    if "tracekit_period" in attrs:
        return pd.PeriodIndex.from_ordinals(values, freq=str(attrs["tracekit_period"]))
    if "tracekit_dtype" in attrs:
        values = values.view(str(attrs["tracekit_dtype"]))
    index: pd.Index = pd.Index(values, dtype=values.dtype)
    if "tracekit_timezone" in attrs:
        zone = str(attrs["tracekit_timezone"])
        index = pd.DatetimeIndex(index).tz_localize("UTC").tz_convert(zone)
    return index


def as_stored(dim: str, labels: object) -> pd.Index:
    """Return the labels as a trace would give them back."""
    levels = [decode_coord(each.values, each.attrs) for each in encode_coord(dim, labels).values()]
    return levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)


def _as_index(labels: Any) -> pd.Index:
    """Return labels as a pandas index, whatever kind of sequence they come in."""
    if isinstance(labels, pd.Index):
        return labels
    if hasattr(labels, "to_index"):  # an xarray coordinate
        return _as_index(labels.to_index())
    if isinstance(labels, Mapping | set | frozenset):
        raise TypeError(f"a {type(labels).__name__} gives no order of labels")
    if hasattr(labels, "__array_namespace__"):  # NumPy's and JAX's arrays
        labels = np.asarray(labels)
        labels = labels.astype("float32") if labels.dtype == "float16" else labels
    index: pd.Index = pd.Index(labels)
    return index


def _encode_index(index: pd.Index) -> Labels:
    """Encode a flat index, or raise a `TypeError` or `ValueError` that says why it cannot be."""
    if isinstance(index, pd.CategoricalIndex):
        index = pd.Index(list(index))
    if isinstance(index, pd.PeriodIndex):
        return Labels(np.array(index.asi8), {"tracekit_period": index.freqstr})
    if index.inferred_type in ("date", "datetime"):
        index = pd.DatetimeIndex(index)
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        return _encode_times(index)
    items = index.tolist() if index.dtype.kind in "OT" else None
    if items is not None and all(isinstance(item, str) for item in items):
        if any("\0" in item for item in items):
            raise ValueError("a label holds a NUL character")
        return Labels(np.array([item.encode().decode() for item in items], dtype=object))
    values = np.array(index if items is None else items)
    if values.dtype.name not in NUMERIC_DTYPES or values.ndim != 1:
        raise TypeError(f"its labels are {index.inferred_type}, or some are missing")
    return Labels(values)


def _encode_times(index: pd.DatetimeIndex | pd.TimedeltaIndex) -> Labels:
    """Encode dates or durations as integers with CF units."""
    attrs = {"units": _UNITS[index.unit]}
    if isinstance(index, pd.DatetimeIndex):
        attrs = {"units": f"{attrs['units']} since 1970-01-01", "calendar": "proleptic_gregorian"}
        if index.tz is not None:
            attrs["tracekit_timezone"] = str(index.tz)
            index = index.tz_convert(None)
            try:
                index.tz_localize("UTC").tz_convert(attrs["tracekit_timezone"])
            except (LookupError, ValueError):
                raise ValueError("its time zone has no standard name") from None
    values = np.array(index)
    return Labels(values.view("int64"), {**attrs, "tracekit_dtype": values.dtype.name})
