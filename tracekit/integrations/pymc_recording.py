"""From the points and statistics of PyMC's step methods to draws in a `TraceWriter`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc
from pymc.util import is_transformed_name

from tracekit.format.stat_names import with_both_names
from tracekit.models.pymc_labels import Labels
from tracekit.read.importers.stat_names import arviz_name
from tracekit.read.trace import Trace
from tracekit.schema import Schema, Variable
from tracekit.write.destination import Destination
from tracekit.write.writer import TraceWriter

Stats = Sequence[Mapping[str, Any]]
"""One draw's, for each step method."""


@dataclass(frozen=True)
class Order:
    destination: Destination
    budget: int
    save_warmup: bool
    attrs: Mapping[str, Any]


class Recording:
    """The trace is created at the first draw. By then PyMC has forked its workers, which so
    inherit neither the writer's thread nor its lock, and every statistic has shown its shape."""

    def __init__(
        self, order: Order, model: Any, variables: Any, step: Any, sizes: tuple[int, int, int]
    ) -> None:
        self._order, self._labels = order, Labels.of(model)
        self.chains, self.tune, self.draws = sizes
        self.counts = np.zeros(self.chains, int)
        """Each chain's iterations, warmup included."""
        self._writer: TraceWriter | None = None
        hidden = {v.name for v in model.value_vars if is_transformed_name(v.name)}
        variables = [v for v in variables or model.unobserved_value_vars if v.name not in hidden]
        self.names = [variable.name for variable in variables]
        self._inputs = [value.name for value in model.value_vars]
        self._values = model.compile_fn(
            variables, inputs=model.value_vars, on_unused_input="ignore", point_fn=False
        )
        self._stats: dict[str, list[tuple[int, str, Any]]] = {}
        for method, dtypes in enumerate(step.stats_dtypes):
            for theirs, dtype in dtypes.items():
                if np.dtype(dtype).kind in "biuf" and (name := arviz_name(theirs)):
                    self._stats.setdefault(name, []).append((method, theirs, dtype))

    def record(self, chain: int, point: Mapping[str, Any], stats: Stats) -> None:
        warmup = bool(self.counts[chain] < self.tune)
        if not warmup or self._order.save_warmup or self._writer is None:
            groups: Any = self._draw(point, stats)
            self._writer = self._writer or self._open(groups)
            if not warmup or self._order.save_warmup:
                self._writer.append(chain=chain, warmup=warmup, **groups)
        self.counts[chain] += 1

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def end(self, error: BaseException | None = None) -> Trace | None:
        """May be called again. None if nothing was drawn."""
        if self._writer is None:
            return None
        self._writer.__exit__(None, error, None)
        return None if error else self._writer.finalize()

    def _draw(self, point: Mapping[str, Any], stats: Stats) -> dict[str, dict[str, Any]]:
        values = self._values(*(point[name] for name in self._inputs))
        found = {}
        for name, sources in self._stats.items():
            each = [np.asarray(stats[i].get(theirs, 0), dtype) for i, theirs, dtype in sources]
            # As in PyMC, what several step methods report has an axis for them.
            found[name] = each[0] if len(each) == 1 else np.concatenate(each, axis=None)
        return {
            "posterior": {n: np.asarray(v)[None] for n, v in zip(self.names, values, strict=True)},
            "sample_stats": with_both_names({name: value[None] for name, value in found.items()}),
        }

    def _open(self, groups: Mapping[str, Mapping[str, Any]]) -> TraceWriter:
        labels, order, destination = self._labels, self._order, self._order.destination
        variables = [
            Variable(n, v.shape[1:], v.dtype, labels.dims.get(n) if g == "posterior" else None, g)
            for g, values in groups.items()
            for n, v in values.items()
        ]
        variables += [
            Variable(name, dims=labels.dims.get(name), group=group, value=value)
            for group, data in (
                ("observed_data", labels.observed),
                ("constant_data", labels.constants),
            )
            for name, value in data.items()
        ]
        about = {"inference_library": "pymc", "inference_library_version": pymc.__version__}
        schema = Schema(
            chains=self.chains,
            draws=self.draws,
            warmup=self.tune if order.save_warmup else 0,
            variables=variables,
            coords=labels.coords,
            attrs={**about, "tuning_steps": self.tune, **order.attrs},
        )
        return TraceWriter(
            destination.target.location,
            schema,
            destination.info,
            order.budget,
            storage_options=destination.target.storage_options,
            sink_options=destination.target.sink_options,
            overwrite=destination.overwrite,
            commit_interval=destination.commit_interval,
        )
