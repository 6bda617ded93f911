"""Turning the points and statistics of PyMC's step methods into draws for a `TraceWriter`."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pymc
from numpy.typing import ArrayLike, DTypeLike
from pytensor.tensor import TensorVariable

from tracekit.format.schema import Schema, Variable
from tracekit.format.stat_names import with_both_names
from tracekit.models.pymc.labels import Labels
from tracekit.models.pymc.pymc_private import is_transformed_name
from tracekit.read.importers.stat_names import arviz_name
from tracekit.target import Target
from tracekit.trace import Trace
from tracekit.write.writer import TraceWriter

Point: TypeAlias = Mapping[str, ArrayLike]
"""The values of a model's free variables at one draw, by name."""
Stats: TypeAlias = Sequence[Mapping[str, ArrayLike]]
"""The statistics of one draw, for each step method."""
_Arrays: TypeAlias = dict[str, np.ndarray]


class RecordingOptions(NamedTuple):
    """What the user asked of `pymc_backend`."""

    target: Target
    open_writer: Callable[[Schema], TraceWriter]
    save_warmup: bool
    attrs: Mapping[str, object]


class RunSize(NamedTuple):
    """The number of chains, and of each one's iterations in warmup and after it."""

    chains: int
    tune: int
    draws: int


class Recording:
    """Stores the draws of one call of `pm.sample`.

    The trace is created at the first draw. By then every statistic has shown its shape, and PyMC
    has forked its workers, so they inherit neither the writer's thread nor its lock.
    """

    def __init__(
        self,
        options: RecordingOptions,
        size: RunSize,
        model: pymc.Model,
        variables: Sequence[TensorVariable] | None,
        stats_dtypes: Sequence[Mapping[str, DTypeLike]],
    ) -> None:
        self._options, self.size, self._labels = options, size, Labels.of(model)
        self.iterations = np.zeros(size.chains, int)
        """How many iterations each chain has made, warmup included."""
        self._writer: TraceWriter | None = None
        hidden = {v.name for v in model.value_vars if is_transformed_name(v.name)}
        variables = [v for v in variables or model.unobserved_value_vars if v.name not in hidden]
        self.names = [variable.name for variable in variables]
        self._input_names = [value.name for value in model.value_vars]
        self._evaluate = model.compile_fn(
            variables, inputs=model.value_vars, on_unused_input="ignore", point_fn=False
        )
        self._stat_sources: dict[str, list[tuple[int, str, DTypeLike]]] = {}
        """For each stored statistic, the step methods that report it, with their name and type."""
        for method, dtypes in enumerate(stats_dtypes):
            for pymc_name, dtype in dtypes.items():
                if np.dtype(dtype).kind in "biuf" and (name := arviz_name(pymc_name)):
                    self._stat_sources.setdefault(name, []).append((method, pymc_name, dtype))

    def record(self, chain: int, point: Point, stats: Stats) -> None:
        """Store a chain's next draw."""
        is_warmup = bool(self.iterations[chain] < self.size.tune)
        is_stored = self._options.save_warmup or not is_warmup
        if is_stored or self._writer is None:
            posterior, sample_stats = self._posterior(point), self._sample_stats(stats)
            if self._writer is None:
                self._writer = self._options.open_writer(self._schema(posterior, sample_stats))
            if is_stored:
                self._writer.append(
                    posterior=posterior, sample_stats=sample_stats, chain=chain, warmup=is_warmup
                )
        self.iterations[chain] += 1

    def flush(self) -> None:
        """Commit the draws so far."""
        if self._writer is not None:
            self._writer.flush()

    def end(self, error: BaseException | None = None) -> Trace | None:
        """Close the trace. Return it, unless there was an error or no draw. It may be repeated."""
        if self._writer is None:
            return None
        self._writer.__exit__(None, error, None)
        return None if error else self._writer.finalize()

    def _posterior(self, point: Point) -> _Arrays:
        values = self._evaluate(*(point[name] for name in self._input_names))
        return {name: np.asarray(v)[None] for name, v in zip(self.names, values, strict=True)}

    def _sample_stats(self, stats: Stats) -> _Arrays:
        found = {}
        for name, sources in self._stat_sources.items():
            each = [np.asarray(stats[i].get(key, 0), dtype) for i, key, dtype in sources]
            # As in PyMC, a statistic that several step methods report has an axis for them.
            found[name] = (each[0] if len(each) == 1 else np.concatenate(each, axis=None))[None]
        return with_both_names(found)

    def _schema(self, posterior: _Arrays, sample_stats: _Arrays) -> Schema:
        """Describe the trace, given its first draw."""
        labels, size = self._labels, self.size
        variables = [
            Variable(name, values.shape[1:], values.dtype, labels.dims.get(name))
            for name, values in posterior.items()
        ]
        variables += [
            Variable(name, values.shape[1:], values.dtype, group="sample_stats")
            for name, values in sample_stats.items()
        ]
        data = {"observed_data": labels.observed, "constant_data": labels.constants}
        variables += [
            Variable(name, dims=labels.dims.get(name), group=group, value=value)
            for group in data
            for name, value in data[group].items()
        ]
        library = {"inference_library": "pymc", "inference_library_version": pymc.__version__}
        return Schema(
            chains=size.chains,
            draws=size.draws,
            warmup=size.tune if self._options.save_warmup else 0,
            variables=variables,
            coords=labels.coords,
            attrs={**library, "tuning_steps": size.tune, **self._options.attrs},
        )
