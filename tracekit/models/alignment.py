"""Matching a latent's stored draws to the model by label, where its labels have changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tracekit.errors import ModelError, warn
from tracekit.format.coords import as_stored
from tracekit.models.fingerprint import label_digests
from tracekit.models.numpyro import Problem
from tracekit.read.trace import Trace, view_of
from tracekit.validation import listing


class Alignment:
    """Compares the stored labels with the model's own, or else with the caller's `coords`."""

    def __init__(
        self, trace: Trace, problem: Problem, coords: Mapping[str, Any], *, same_data: bool
    ) -> None:
        self._trace, self._problem, self._coords = trace, problem, coords
        fingerprint = view_of(trace).manifest.fingerprint
        fitted = fingerprint.get("labels", {})
        self._unchanged = {d for d, now in label_digests(problem).items() if fitted.get(d) == now}
        # The first release did not record the model's labels, so it may have stored others.
        self._may_be_renamed = bool(fingerprint) and "labels" not in fingerprint and same_data

    def flat_positions(self, name: str) -> NDArray[np.intp] | None:
        """Return where each of a site's values lies in a stored draw, or None for as stored."""
        stored, site = self._trace.posterior[name], self._problem.sites[name]
        shape = stored.shape[2:]
        own_dims = [*site.dims, *[None] * len(shape)]
        axes = [
            self._positions(name, str(dim), own)
            for dim, own in zip(stored.dims[2:], own_dims, strict=False)
        ]
        if all(axis is None for axis in axes):
            return None
        every = [np.arange(n) if at is None else at for at, n in zip(axes, shape, strict=True)]
        return np.asarray(np.ravel_multi_index(np.ix_(*every), shape))

    def _positions(self, name: str, dim: str, own_dim: str | None) -> NDArray[np.intp] | None:
        is_models = own_dim in self._problem.coords
        if own_dim in self._unchanged or not (is_models or dim in self._coords):
            return None
        given = self._problem.coords[str(own_dim)] if is_models else self._coords[dim]
        labels = as_stored(dim, given)
        stored = self._trace.posterior.indexes[dim]
        if stored.tolist() == labels.tolist():
            return None
        if not stored.is_unique:
            return self._unmatched(f"{name!r} has repeated labels of {dim!r}", refuse=is_models)
        positions: NDArray[np.intp] = stored.get_indexer(labels)
        if (positions >= 0).all():
            return positions
        if isinstance(stored, pd.RangeIndex):  # the fit had no labels to go by
            return None
        renamed = self._may_be_renamed and (positions < 0).all()
        return self._unmatched(
            f"{name!r} has no draws for {listing(labels[positions < 0].tolist())} of {dim!r}",
            refuse=is_models and not renamed,
        )

    def _unmatched(self, fault: str, *, refuse: bool) -> NDArray[np.intp] | None:
        advice = "Use the labels of the fit, and give any new groups a site of their own."
        if refuse:
            raise ModelError(f"The stored site {fault}. {advice}")
        warn(f"The stored site {fault}, so its draws are taken in their stored order. {advice}")
        return None
