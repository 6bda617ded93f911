"""Loading a model for a trace, and matching its latent sites to the stored draws."""

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np
import pandas as pd

from tracekit.errors import ModelError, warn
from tracekit.format.coords import as_stored
from tracekit.format.fit import Difference, Topic, record_differences
from tracekit.format.run_record import precision_of, unstored_dims
from tracekit.format.schema import SAMPLE_DIMS, Variable
from tracekit.models.arguments import Call, PyTree
from tracekit.models.checks import model_errors
from tracekit.models.comparison import (
    differences_from_fit,
    digest_unstored,
    require_draws_as_sampled,
)
from tracekit.models.compiling import Arithmetic
from tracekit.models.frontends import ModelCall, load_model, with_stored_names
from tracekit.models.identity import describe_model, label_digests
from tracekit.models.interface import HostValues, Model
from tracekit.models.preparation import preparing
from tracekit.models.stan.source import StanModel
from tracekit.models.variables import dimensions
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView
from tracekit.read.views.arrays import groups_of
from tracekit.validation import check_model_args, listing


def fitted_arithmetic(view: TraceView, call: ModelCall) -> Arithmetic:
    """Return the precision of the stored draws, whatever JAX's own setting is."""
    products = call.matmul_precision or Arithmetic.current().matmul_precision
    x64 = precision_of(view.source.stores[0].manifest) == "float64"
    return Arithmetic(x64, products, needs_cpu=isinstance(call.model, StanModel))


def digest_unstored_of(call: ModelCall, view: TraceView) -> Mapping[str, object]:
    """Return `digest_unstored` for the model that has just been fitted."""
    with fitted_arithmetic(view, call).active(), preparing(), model_errors("Running the model"):
        return digest_unstored(view, _load_model(call, view))


def _load_model(call: ModelCall, view: TraceView) -> Model:
    fit = view.fit
    model = with_stored_names(call.model, fit.renamed if fit else {})
    return load_model(model, Call(call.args, call.kwargs), sampled=False)


class MatchedModel:
    """A model whose latent sites have been matched to the draws of a trace."""

    def __init__(self, view: TraceView, call: ModelCall) -> None:
        check_model_args(call.args)
        self.view, self.chain_draws = view, view.chain_draws
        self._call, self._fitted = call, fitted_arithmetic(view, call)
        self.model = model = _load_model(call, view)
        self.observed = model.names("observed")
        self.fit = fit = view.fit
        with self._fitted.active():
            found = record_differences(fit, describe_model(model)) if fit else ()
            self._changed_data = [each.name for each in found if each.topic is Topic.DATA]
        self.has_stored_data = not self._changed_data
        """Whether every array that the model is given now is what the run was given."""
        self.latents: dict[str, Draws] = {}
        self._indexes: dict[str, np.ndarray | None] = {}
        self._match_latents(call)
        self.unstored = [name for name in model.latents if name not in self.latents]

    def differences(self, topics: Collection[Topic]) -> list[Difference]:
        """Return how the model differs on these topics from that of any store behind the trace."""
        stores = {store.manifest.id: store for store in self.view.source.stores}.values()
        # The stored numbers have the rounding of the fit's own precision.
        is_other_precision = self.fit is not None and self._fitted.x64 != jax.enable_x64.value
        arithmetic = self._fitted.active() if is_other_precision else contextlib.nullcontext()
        with arithmetic, preparing(self.model), model_errors("Comparing the model with the fit"):
            model = _load_model(self._call, self.view) if is_other_precision else self.model
            return [each for store in stores for each in differences_from_fit(store, model, topics)]

    def _match_latents(self, call: ModelCall) -> None:
        model, posterior = self.model, self.view.variables("posterior")
        require_draws_as_sampled(self.view, model)
        self.latents = {name: posterior[name] for name in model.latents if name in posterior}
        matcher = LabelMatcher(
            self.view,
            model,
            call.coords,
            same_data=self.has_stored_data,
            new_groups=call.new_groups,
        )
        self._indexes = {name: matcher.flat_indexes(name) for name in self.latents}
        for name, indexes in self._indexes.items():
            shape = self.latents[name].shape if indexes is None else indexes.shape
            if shape != model.sites[name].shape:
                raise ModelError(
                    f"The site {name!r} has the shape {model.sites[name].shape}, and its stored "
                    f"draws {shape}. To predict for new groups, give their labels in coords "
                    "with new_groups=True, or give them sites with names of their own."
                )
        if not self.latents:
            raise ModelError(
                f"The trace has none of the model's latent sites ({listing(model.latents)}). "
                "Pass the model that was sampled, and store its latent sites."
            )

    def read(self, chain: int, span: range) -> HostValues:
        """Read some draws of the latent sites, in the model's shapes and order of labels."""
        return {
            name: self.arrange(name, draws.read(range(chain, chain + 1), span)[0])
            for name, draws in self.latents.items()
        }

    def arrange(self, name: str, draws: np.ndarray) -> np.ndarray:
        """Give a site's stored draws, which are (draw, parameter), the model's shape and order."""
        if (indexes := self._indexes[name]) is not None:
            draws = draws[:, indexes.ravel()]
        return np.reshape(draws, (len(draws), *(self.model.sites[name].shape or ())))

    def variables(self, results: Mapping[str, PyTree]) -> list[Variable]:
        """Describe one draw of some sites, with the dimensions that the run gave them."""
        view, shapes = self.view, {name: each.shape for name, each in results.items()}
        known: dict[str, Sequence[object]] = dict(unstored_dims(view.manifest))
        for name, group in groups_of(view.source).items():
            if name in ("posterior", "observed_data"):
                leading = len(SAMPLE_DIMS) if group.counts else 0
                for label in group.variables.keys() & shapes.keys():
                    known[label] = group.dims(label)[leading:]
        given = {name: known[name][: len(shapes[name])] for name in shapes if name in known}
        given |= {name: dims for name, dims in self._call.dims.items() if name in shapes}
        dims = dimensions(self.model, shapes, given)
        return [Variable(n, each.shape, each.dtype, dims[n]) for n, each in results.items()]

    def coords(self, sizes: Mapping[str, int]) -> dict[str, object]:
        """Return the labels of these dimensions: the model's, or for the fit's data the trace's."""
        labels: dict[str, object] = {}
        if self.has_stored_data:
            labels |= self.view.coords(sizes)
        own = self.model.coords
        return labels | {dim: own[dim] for dim in sizes if len(own.get(dim, ())) == sizes[dim] > 0}

    def require_stored(self, missing: Sequence[str]) -> None:
        """Raise if there are any of these latent sites, of which the trace has no draws."""
        if missing:
            raise ModelError(
                f"The trace has no draws of {listing(missing)}. Give the model its data if that "
                "is observed; otherwise sample again with every latent site in var_names."
            )


class LabelMatcher:
    """Matches a latent site's stored draws to the model by label, where its labels have changed.

    The labels are the model's own, or else the caller's `coords`.
    """

    def __init__(
        self,
        view: TraceView,
        model: Model,
        coords: Mapping[str, object],
        *,
        same_data: bool,
        new_groups: bool,
    ) -> None:
        self._view, self._model, self._coords = view, model, coords
        self._new_groups = new_groups
        fit = view.fit
        fitted = (fit.labels if fit else None) or {}
        self._unchanged = {d for d, now in label_digests(model).items() if fitted.get(d) == now}
        # If the model's own labels are unknown, the run may have stored others in their place.
        self._may_be_renamed = fit is not None and fit.labels is None and same_data

    def flat_indexes(self, name: str) -> np.ndarray | None:
        """Return where each of a site's values lies in a stored draw, or None for as stored.

        A new group's values are at -1.
        """
        stored = self._view.dataset("posterior")[name]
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
        labels, stored = as_stored(dim, given), self._view.dataset("posterior").indexes[dim]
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
