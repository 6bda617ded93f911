"""Opening the file of emcee's `HDFBackend`, also that of a killed run. A walker is a chain."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from fsspec import AbstractFileSystem

from tracekit.errors import TargetError
from tracekit.format.arrays import Region
from tracekit.read.importers.interface import Array, Group, Interpretation, Tree
from tracekit.read.importers.netcdf import open_hdf5
from tracekit.target import Target
from tracekit.validation import listing

if TYPE_CHECKING:
    import h5py

_DEFAULT_RUN = "mcmc"
_FACTS = "_emcee"  # a hidden group, through which `open_tree` tells `interpret` about the run


@contextlib.contextmanager
def open_tree(target: Target, fs: AbstractFileSystem, path: str) -> Iterator[Tree | None]:
    """Yield emcee's arrays in ArviZ's groups, or None if the target is not its file."""
    with open_hdf5(fs, path) as stored:
        runs = [n for n in stored or () if {"nwalkers", "iteration"} <= set(stored[n].attrs)]
        if not runs:
            yield None
            return
        if len(runs) > 1 and _DEFAULT_RUN not in runs:
            raise TargetError(
                f"{target} has several of emcee's runs, {listing(runs)}, and none is "
                f"{_DEFAULT_RUN!r}. Copy one to a file of its own, as with h5copy."
            )
        name = _DEFAULT_RUN if len(runs) > 1 else runs[0]
        run = stored[name]
        facts: dict[str, object] = {
            "others": listing(other for other in runs if other != name) if len(runs) > 1 else "",
            "steps": int(run.attrs["iteration"]),
        }
        tree = {
            "": Group({"inference_library": "emcee"}),
            _FACTS: Group(facts),
            "posterior": Group({}, {"x": _array("x", run["chain"])}),
            "sample_stats": Group({}, {"lp": _array("lp", run["log_prob"])}),
        }
        if (blobs := run.get("blobs")) is not None:
            fields = blobs.dtype.names or [None]
            arrays = {field or "blobs": _array(field or "blobs", blobs, field) for field in fields}
            tree["blobs"] = Group({}, arrays)
        yield tree


def interpret(tree: Tree) -> Interpretation | None:
    """Count the steps that emcee has taken. It gives its arrays their full length beforehand."""
    if _FACTS not in tree or (positions := tree["posterior"].arrays["x"]) is None:
        return None
    result, facts = Interpretation.as_stored("emcee", tree), tree[_FACTS].attrs
    planned, walkers = positions.shape[:2]
    counts = [int(str(facts["steps"]))] * walkers
    result.counts = dict.fromkeys(result.groups, counts)
    result.note_missing_draws(counts, planned, "running")
    result.notes.append(
        "its walkers are shown as chains, but are not independent, so R-hat and ESS can look "
        "better than they are; any burn-in is among the draws, until you use split_warmup"
    )
    if facts["others"]:
        result.notes.append(f"its other runs, {facts['others']}, are left out")
    return result


def _array(name: str, dataset: "h5py.Dataset", field: str | None = None) -> Array:
    """Describe a dataset of (step, walker, ...), or one field of it. Its items may be arrays."""
    item = dataset.dtype[field] if field else dataset.dtype
    shape = (*dataset.shape, *item.shape)

    def read_into(region: Region, out: np.ndarray) -> None:
        values = (dataset.fields(field) if field else dataset)[region[: dataset.ndim]]
        out[...] = values[..., *region[dataset.ndim :]]

    dims = ("draw", "chain", *(f"{name}_dim_{axis}" for axis in range(len(shape) - 2)))
    chunks = dataset.chunks and (*dataset.chunks, *item.shape)
    return Array(dims, shape, item.base, chunks, {}, read_into)
