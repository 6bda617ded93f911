"""Correctness, as a sampler meets it: what goes in through `TraceWriter` comes back."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

import tracekit
from tracekit import Schema, Variable
from tracekit_conformance import samples
from tracekit_conformance.rules import NotApplicable, require, require_same, rule
from tracekit_conformance.subject import Subject

_DTYPES = "bool i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16"
_WIDTH = 20_000  # under the budget below, several shards along both draws and parameters
_BUDGET = "4MiB"


def _round_trip(subject: Subject, values: Mapping[str, Any], **options: Any) -> tracekit.Trace:
    """Store each array, which leads with (2 chains, 3 draws), as draws and as a constant."""
    dims = options.pop("dims", {})
    variables = [Variable(n, v.shape[2:], v.dtype, dims.get(n)) for n, v in values.items()]
    variables += [Variable(n, dims=dims.get(n), value=v[0, 0]) for n, v in values.items()]
    location = subject.new_location()
    schema = Schema(chains=2, draws=3, variables=variables, **options)
    with subject.writer(location, schema) as writer:
        writer.append(posterior=values)
    with subject.open(location) as trace:
        for name, expected in values.items():
            require_same(trace.posterior[name].values, expected, repr(name))
            require_same(trace.observed_data[name].values, expected[0, 0], f"the constant {name!r}")
        return trace


def _noise(*shape: int) -> Any:
    return np.random.default_rng(shape).random((2, 3, *shape))


@rule(
    "correctness.dtypes", "Store each array in `array.numpy_dtype`, or a type that loses nothing."
)
def dtypes(subject: Subject) -> None:
    values: dict[str, Any] = {}
    for dtype in map(np.dtype, _DTYPES.split()):
        row: list[Any] = [True, False, False, True, True, False]
        if dtype.kind in "iu":
            whole = np.iinfo(dtype)
            row = [whole.min, whole.max, whole.max - 1, 0, 1, 2]
        elif dtype.kind in "fc":
            real = np.finfo(dtype)
            row = [real.max, real.smallest_subnormal, 1 + real.eps, -0.0, np.nan, -np.inf]
            row[3] = -1j / 3 if dtype.kind == "c" else row[3]
        values[dtype.name] = np.resize(np.array(row, dtype), (2, 3, len(row)))
    # Whole chunks of what a store may take for its fill value.
    fills = {"nans": np.full((2, 3), np.nan), "zeros": np.zeros((2, 3), "int32")}
    _round_trip(subject, values | fills)


@rule("correctness.shapes", "Allow arrays with no axes, and axes of length 0.")
def shapes(subject: Subject) -> None:
    kinds = [(), (0,), (1,), (2, 0, 3), (2, 1, 3, 2)]
    _round_trip(subject, {f"v{i}": _noise(*shape) for i, shape in enumerate(kinds)})


@rule("correctness.names", "Key arrays by `array.path`, and treat it as text, not as a pattern.")
def names(subject: Subject) -> None:
    labels = ["a/b", "a.b", "a_b", "A_b", "a\\b", "θ", "..", "zarr.json", "x" * 300, "a b", "c"]
    labels += ["v[0]", "v0", "it's; --", "a+b=c&d", "posterior"]
    _round_trip(subject, {n: _noise(2) + i for i, n in enumerate(labels)}, dims={"c": ["k/θ"]})


@rule("correctness.coordinates", 'Store arrays of the dtype "str" as text of any length.')
def coordinates(subject: Subject) -> None:
    coords: dict[str, Any] = {
        "town": pd.Index(["Łódź", "東京", "", "x" * 5000]),
        "day": pd.date_range("2024-02-28", periods=2),
        "cell": pd.MultiIndex.from_product([["a", "é"], [1]], names=["letter", "number"]),
        "many": pd.Index([f"label {i}" for i in range(20_000)]),
    }
    values = {"x": _noise(4, 2, 2), "y": _noise(20_000)}
    dims = {"x": ["town", "day", "cell"], "y": ["many"]}
    trace = _round_trip(subject, values, dims=dims, coords=coords)
    for dim, labels in coords.items():
        found = trace.posterior.indexes[dim].tolist()
        require(found == labels.tolist(), f"the labels of {dim!r} came back changed")


@rule("correctness.attributes", "Store `manifest.to_json()` whole, however long it is.")
def attributes(subject: Subject) -> None:
    attrs = {"none": None, "flag": True, "nested": {"a": [1, "θ"]}, "n": np.int8(3), "empty": ""}
    attrs |= {"long": "x" * 100_000, "_hidden": "y" * 300_000}
    found = _round_trip(subject, {"x": _noise()}, attrs=attrs).attrs
    for key, value in attrs.items():
        require(repr(found.get(key)) == repr(value), f"the attribute {key!r} came back changed")


@rule(
    "correctness.uneven-blocks", "Store every piece at its region, also when it is part of a shard."
)
def uneven_blocks(subject: Subject) -> None:
    location, at = subject.new_location(), 0
    schema = samples.schema(1, 23, _WIDTH, warmup=2)
    with subject.writer(location, schema, memory_budget=_BUDGET) as writer:
        writer.append(**samples.draws(0, 50, 52, _WIDTH), warmup=True)
        for size in (1, 0, 7, 2, 12, 1):
            writer.append(**samples.draws(0, at, at + size, _WIDTH))
            if (at := at + size) < 20:
                writer.flush()
    with subject.open(location) as trace:
        require((trace.status, trace.draws) == ("complete", 23), f"it opened as {trace!r}")
        samples.require_draws(trace, _WIDTH)
        require_same(trace["warmup_sample_stats"]["lp"].values, [[51.0, 52.0]], "warmup")


def _uneven_chains(subject: Subject) -> str:
    location, counts = subject.new_location(), [0, 0, 0]
    with subject.writer(location, samples.schema(3, 12, _WIDTH), memory_budget="8MiB") as writer:
        for chain, size in ((2, 9), (0, 2), (1, 4), (2, 3), (0, 5)):
            writer.append(**samples.draws(chain, counts[chain], counts[chain] + size, _WIDTH))
            counts[chain] += size
    return location


@rule("correctness.chain-speeds", "In `finalize`, keep the draws of chains that ran ahead.")
def chain_speeds(subject: Subject) -> None:
    with subject.open(_uneven_chains(subject)) as trace:
        require(trace.chain_draws == (7, 4, 12), f"its chains have {trace.chain_draws} draws")
        samples.require_draws(trace, _WIDTH)


@rule("correctness.independent-reader", "In `finalize`, cut each array to `manifest.shape_of`.")
def independent_reader(subject: Subject) -> None:
    if subject.info.plain_reader is None:
        raise NotApplicable("the sink offers no plain_reader")
    location = _uneven_chains(subject)
    with (
        subject.open(location) as trace,
        subject.info.plain_reader(subject.target(location)) as tree,
    ):
        for group in trace.groups:
            for name, expected in trace[group].variables.items():
                require(tree[group][name].dims == expected.dims, f"{name!r} has other dims")
                require_same(tree[group][name].values, expected.values, f"to that reader, {name!r}")


@rule(
    "correctness.overwrite", "`manifest` returns None where there is no trace; `clear` removes it."
)
def overwrite(subject: Subject) -> None:
    location = subject.new_location()
    with contextlib.closing(subject.info.open(subject.target(location), False)) as sink:
        require(sink.manifest() is None, "a target that does not exist has a manifest")
    for count, width, warmup in ((9, 3, 1), (4, 5, 0)):
        schema = samples.schema(1, count, width, warmup)
        with subject.writer(location, schema, overwrite=True) as writer:
            writer.append(**samples.draws(0, 0, count, width))
    with subject.open(location) as trace:
        require(trace.draws == 4 and len(trace.groups) == 2, f"it opened as {trace!r}")
        samples.require_draws(trace, 5)
