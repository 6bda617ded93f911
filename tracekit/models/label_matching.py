"""Matching a latent site's stored draws to a model whose labels have changed."""

import functools
from collections.abc import Mapping

import numpy as np
import pandas as pd

from tracekit.errors import ModelError, warn
from tracekit.format.coords import as_stored
from tracekit.format.fit import fit_of
from tracekit.models.identity import label_digests
from tracekit.models.interface import Model
from tracekit.read.trace import Trace, view_of
from tracekit.validation import listing


class LabelMatcher:
    """Matches a latent site's stored draws to the model by label, where its labels have changed.

    The labels are the model's own, or else the caller's `coords`.
    """

    def __init__(
        self,
        trace: Trace,
        model: Model,
        coords: Mapping[str, object],
        *,
        same_data: bool,
        new_groups: bool,
    ) -> None:
        self._trace, self._model, self._coords = trace, model, coords
        self._new_groups = new_groups
        fit = fit_of(view_of(trace).manifest)
        fitted = (fit.labels if fit else None) or {}
        self._unchanged = {d for d, now in label_digests(model).items() if fitted.get(d) == now}
        # If the model's own labels are unknown, the run may have stored others in their place.
        self._may_be_renamed = fit is not None and fit.labels is None and same_data

    def flat_indexes(self, name: str) -> np.ndarray | None:
        """Return where each of a site's values lies in a stored draw, or None for as stored.

        A new group's values are at -1.
        """
        stored = self._trace.posterior[name]
        shape = stored.shape[2:]
        own_dims = [*self._model.sites[name].dims, *[None] * len(shape)]
        axes = [
            self._indexes(name, str(dim), own)
            for dim, own in zip(stored.dims[2:], own_dims, strict=False)
        ]
        if all(axis is None for axis in axes):
            return None
        every = [np.arange(n) if at is None else at for at, n in zip(axes, shape, strict=True)]
        grid = np.ix_(*every)
        is_new = functools.reduce(np.logical_or, [axis < 0 for axis in grid])
        return np.where(is_new, -1, np.ravel_multi_index(grid, shape, mode="clip"))

    def _indexes(self, name: str, dim: str, own_dim: str | None) -> np.ndarray | None:
        is_models = own_dim in self._model.coords
        if own_dim in self._unchanged or not (is_models or dim in self._coords):
            return None
        given = self._model.coords[str(own_dim)] if is_models else self._coords[dim]
        labels, stored = as_stored(dim, given), self._trace.posterior.indexes[dim]
        if stored.tolist() == labels.tolist():
            return None
        if stored.is_unique:
            indexes: np.ndarray = stored.get_indexer(labels)
            is_unlabelled = isinstance(stored, pd.RangeIndex) and labels.dtype.kind not in "iu"
            if (indexes >= 0).all() or (self._new_groups and not is_unlabelled):
                return indexes
            if isinstance(stored, pd.RangeIndex):  # The fit had no labels to go by.
                return None
            fault = f"has no draws for {listing(labels[indexes < 0].tolist())} of {dim!r}"
            is_fatal = is_models and not (self._may_be_renamed and (indexes < 0).all())
        else:
            fault, is_fatal = f"has repeated labels of {dim!r}", is_models
        advice = "Use the labels of the fit, and give any new groups a site of their own."
        if is_fatal:
            raise ModelError(f"The stored site {name!r} {fault}. {advice}")
        warn(
            f"The stored site {name!r} {fault}, so its draws are taken in their stored order. "
            f"{advice}"
        )
        return None
