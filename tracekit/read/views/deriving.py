"""The formula behind `Trace.derive`: a user's function of a block of one group's draws."""

import contextlib
import itertools
import logging
import sys
import tracemalloc
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr

from tracekit.errors import InputError, TracekitError, TracekitWarning, warn
from tracekit.format.schema import SAMPLE_DIMS, Variable
from tracekit.read.source import Positions
from tracekit.read.views.arrays import Group
from tracekit.read.views.computing import Block, Inputs, Output, block_draws
from tracekit.read.views.reductions import Watch, WatchedArray, telling_length
from tracekit.read.views.snapshot import Snapshot
from tracekit.read.xarray_private import lazy_array
from tracekit.validation import describe

Function = Callable[[xr.Dataset], Any]
Results = dict[str, xr.DataArray]

_log = logging.getLogger(__name__)

_MAX_TRIED_ALONE = 4  # of the draws in a block
_MIXING_ADVICE = (
    "derive computes a few draws at a time, so the function must treat each draw by itself. "
    "Compute a mean or the like first, say with tracekit.summary, and use it as a constant."
)


class DerivedFormula:
    """A `Formula` that learns its outputs by trying the function on a few draws."""

    def __init__(self, function: Function, posterior: Group, labelled: xr.Dataset) -> None:
        """`labelled` is the same posterior as a Dataset, from which only the labels are taken."""
        assert posterior.counts
        self._function = Snapshot(function)
        self._labels = labelled.coords.to_dataset().drop_dims("draw")
        self._specs = {
            name: (dims, array.spec)
            for name, array in posterior.variables.items()
            if (dims := posterior.dims(name))[:2] == SAMPLE_DIMS
        }
        self._expected: Results = {}
        """The results for the first draw that was tried."""
        self.inputs: set[str] = set()
        chains, inputs = np.flatnonzero(posterior.counts), Inputs(posterior, ())
        if not len(chains):
            raise InputError("The trace has no draws to derive from yet. Resume its run first.")
        count = min(posterior.counts[chain] for chain in chains)
        last = np.array([count - 1])
        first = Block(chains[:1], last, inputs)
        self._expected, working = self._measure(first, read_first := cache(first.read))
        most = min(max(block_draws(working), 2), _MAX_TRIED_ALONE)
        for block in (
            Block(chains[:1], _spread(count, most), inputs),
            Block(chains[:most], last, inputs),
        ):
            results, peak = self._measure(block, read := cache(block.read))
            self._check_rows_are_independent(block, read, results)
            working = min(working, peak // (len(block.chains) * len(block.draws)))
        # A window, as in `rolling`, may show only in a block as tall as those that will be read.
        tall = Block(chains[:1], np.arange(count)[-block_draws(working) :], inputs)
        results = self._apply(tall, read := cache(tall.read))
        self._check_rows_are_independent(tall, read, results)
        self._refuse_reductions(first, read_first)
        for name, result in results.items():
            if result.size and result.isnull().all():
                warn(
                    f"{name!r} is NaN at every draw that derive tried. If it comes from a window "
                    f"of draws, it will be wrong. {_MIXING_ADVICE}"
                )
        self.outputs = [Output(_describe(*item), working) for item in self._expected.items()]
        self.coords = _new_labels(self._expected, labelled)

    def compute(self, name: str, block: Block) -> np.ndarray:
        """Return one output at a block, as (chain, draw, ...)."""
        return self._apply(block, block.read, name)[name].values

    def _apply(
        self, block: Block, read: Callable[[str], np.ndarray], only: str | None = None
    ) -> Results:
        """Call the function on a block, of which only the variables that it uses are read."""
        posterior = self._dataset(block, cache(read))
        lead = len(block.chains), len(block.draws)
        try:
            with _jax_in_float64():
                returned = self._function.call(posterior)
        except (TracekitError, TracekitWarning, MemoryError):
            raise
        except Exception as error:
            raise InputError(
                f"The function given to derive failed on {lead[0]} by {lead[1]} chains and draws "
                f"({describe(error)}). It must work for any number of either."
            ) from error
        if not isinstance(returned, Mapping) or not returned:
            raise InputError(
                "The function given to derive must return a dict of DataArrays, such as "
                f"{{'total': posterior.a + posterior.b}}, not {type(returned).__name__}"
                f"{' with nothing in it' if isinstance(returned, Mapping) else ''}."
            )
        if self._expected and returned.keys() != self._expected.keys():
            raise InputError("The function given to derive must always return the same names.")
        names = returned if only is None else [only]
        return {name: self._checked(name, returned[name], posterior) for name in names}

    def _dataset(self, block: Block, read: Callable[[str], np.ndarray]) -> xr.Dataset:
        """Return a block of the posterior, whose variables are read when they are used."""
        variables = {}
        for name, (dims, spec) in self._specs.items():
            shape = (len(block.chains), len(block.draws), *spec.shape[2:])
            data = lazy_array(partial(_read_part, read, name), shape, spec.numpy_dtype)
            variables[name] = xr.Variable(dims, data)
        labels = self._labels.isel(chain=block.chains).assign_coords(draw=block.draws)
        return xr.Dataset(variables, labels.coords)

    def _refuse_reductions(self, one: Block, read: Callable[[str], np.ndarray]) -> None:
        """Raise if a result depends on a reduction over chains or draws, even by no amount here.

        `x.fillna(x.mean())` is one. The function is given one draw several times over.
        """
        length = telling_length(self._specs[name][1].shape[2:] for name in self.inputs)
        for axis, dim in enumerate(SAMPLE_DIMS):
            watch, single = Watch(length), self._dataset(one, read)
            posterior = single.isel({dim: [0] * length}).assign_coords({dim: np.arange(length)})
            for name in self.inputs:
                values = WatchedArray(read(name).repeat(length, axis), watch)
                posterior[name] = posterior[name].dims, values
            try:
                with _jax_in_float64():
                    returned = self._function.call(posterior)
            except Exception as error:  # A library may take only NumPy's own arrays.
                _log.debug("derive could not watch for reductions: %s", describe(error))
                return
            for name, result in returned.items():
                if watch.has_escaped or getattr(result.data, "is_reduced", False):
                    raise InputError(
                        f"The function given to derive mixes {dim}s in {name!r}, as it reduces "
                        f"over them. {_MIXING_ADVICE}"
                    )

    def _checked(self, name: str, result: object, posterior: xr.Dataset) -> xr.DataArray:
        """Return a result with chain and draw first, or raise unless it is like the first."""
        if not isinstance(result, xr.DataArray):
            raise InputError(
                f"The function given to derive returned {type(result).__name__} for {name!r}. "
                "Return a DataArray, so that its dimensions have names."
            )
        for dim in SAMPLE_DIMS:
            has_all = result.sizes.get(dim) == posterior.sizes[dim]
            labels = posterior.indexes[dim]
            if not has_all or not result.indexes.get(dim, labels).equals(labels):
                raise InputError(
                    f"The function given to derive drops, mixes or reorders {dim}s in {name!r}. "
                    f"{_MIXING_ADVICE}"
                )
        result = result.transpose(*SAMPLE_DIMS, ...).compute()
        first = self._expected.get(name, result)
        dims = first.dims[len(SAMPLE_DIMS) :]
        is_alike = (result.dims, result.dtype) == (first.dims, first.dtype)
        if not is_alike or not all(result.get_index(d).equals(first.get_index(d)) for d in dims):
            raise InputError(
                f"The shape, labels or dtype of {name!r} change from draw to draw. {_MIXING_ADVICE}"
            )
        return result

    def _measure(self, block: Block, held: Callable[[str], np.ndarray]) -> tuple[Results, int]:
        """Return a block's results, and the memory that NumPy and Python take to compute them."""

        def read(name: str) -> np.ndarray:
            self.inputs.add(name)
            return held(name).copy()

        self._apply(block, read)  # The first call also reads, and may import.
        was_tracing = tracemalloc.is_tracing()
        tracemalloc.start()
        try:
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            results = self._apply(block, read)
            peak = tracemalloc.get_traced_memory()[1] - before
        finally:
            if not was_tracing:
                tracemalloc.stop()
        return results, max(peak, sum(result.nbytes for result in results.values()), 1)

    def _check_rows_are_independent(
        self, block: Block, read: Callable[[str], np.ndarray], together: Results
    ) -> None:
        """Raise unless some draws of a block give the same results alone as with the others."""
        places = (_spread(len(axis), _MAX_TRIED_ALONE) for axis in (block.chains, block.draws))
        for i, j in itertools.product(*places):
            single = block._replace(chains=block.chains[i : i + 1], draws=block.draws[j : j + 1])
            for name, alone in self._apply(single, partial(_read_one, read, i, j)).items():
                if not _agree(together[name].values[i, j], alone.values[0, 0]):
                    mixed = "chains" if len(block.chains) > 1 else "draws"
                    raise InputError(
                        f"The function given to derive mixes {mixed} in {name!r}, or is random: a "
                        f"draw gives another value alone than among others. {_MIXING_ADVICE}"
                    )


def _spread(count: int, most: int) -> np.ndarray:
    """Return at most so many evenly spaced numbers below `count`, with the first and the last."""
    return np.unique(np.linspace(0, count - 1, most).astype(np.intp))


def _read_one(read: Callable[[str], np.ndarray], chain: int, draw: int, name: str) -> np.ndarray:
    """Return one draw of a block's variable."""
    return read(name)[chain : chain + 1, draw : draw + 1]


def _read_part(
    read: Callable[[str], np.ndarray], name: str, positions: Sequence[Positions]
) -> np.ndarray:
    """Return part of a block's variable, which the function cannot change for its later reads."""
    values = read(name)
    for axis, wanted in enumerate(positions):
        if not isinstance(wanted, range) or wanted != range(values.shape[axis]):
            values = values.take(np.asarray(wanted, np.intp), axis)
    return values.copy() if values is read(name) else values


def _agree(one: np.ndarray, other: np.ndarray) -> bool:
    """Return whether two results are equal, apart from the order in which sums were rounded."""
    if one.dtype.kind not in "fc":
        return bool(np.array_equal(one, other))
    tolerance = float(np.finfo(one.dtype).eps) ** 0.5
    typical = float(np.abs(one[np.isfinite(one)]).sum(dtype=float)) / max(one.size, 1)
    return bool(np.allclose(one, other, tolerance, tolerance * typical, equal_nan=True))


def _describe(name: str, result: xr.DataArray) -> Variable:
    """Describe one draw of a result. This refuses a name or a dtype that cannot be stored."""
    own = slice(len(SAMPLE_DIMS), None)
    return Variable(name, result.shape[own], result.dtype, [str(dim) for dim in result.dims[own]])


def _new_labels(results: Results, posterior: xr.Dataset) -> dict[str, object]:
    """Return the labels of the results' new dimensions. Refuse one name for different labels."""
    known = {dim: posterior.get_index(dim) for dim in posterior.dims}
    labels: dict[str, object] = {}
    for name, result in results.items():
        for dim in result.dims[len(SAMPLE_DIMS) :]:
            own = result.get_index(dim)
            index = known.setdefault(dim, own)
            if len(index) != len(own) or (dim in result.indexes and not index.equals(own)):
                raise InputError(
                    f"{name!r} has other labels of {dim!r} than the posterior's other variables. "
                    f"Give its dimension a name of its own, with .rename({{{dim!r}: ...}})."
                )
            if dim in result.indexes and dim not in posterior.dims:
                labels[str(dim)] = own
    return labels


def _jax_in_float64() -> contextlib.AbstractContextManager[object]:
    """Return the context in which a function that uses JAX does not round the draws to float32."""
    jax = sys.modules.get("jax")
    return jax.enable_x64(True) if jax else contextlib.nullcontext()
