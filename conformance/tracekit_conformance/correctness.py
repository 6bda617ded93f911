"""Rules for what goes in through `TraceWriter`, as a sampler's draws do, and must come back."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tracekit import Schema, Trace, Variable
from tracekit_conformance import samples
from tracekit_conformance.harness import Harness
from tracekit_conformance.rules import require, require_same, rule

_DTYPES = "bool i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16"
_WIDE = 20_000  # under a budget of a few MiB, this gives several shards along every axis


def _round_trip(harness: Harness, values: Mapping[str, np.ndarray], **options: Any) -> Trace:
    """Store and check each array, which leads with (2 chains, 3 draws), as draws and a constant."""
    dims = options.pop("dims", {})
    variables = [Variable(n, v.shape[2:], v.dtype, dims.get(n)) for n, v in values.items()]
    variables += [Variable(n, dims=dims.get(n), value=v[0, 0]) for n, v in values.items()]
    with harness.writer(Schema(chains=2, draws=3, variables=variables, **options)) as writer:
        writer.append(posterior=values)
    with harness.open() as trace:
        for name, expected in values.items():
            require_same(trace.posterior[name].values, expected, repr(name))
            require_same(trace.observed_data[name].values, expected[0, 0], f"the constant {name!r}")
        return trace


def _noise(*shape: int) -> np.ndarray:
    """Return random draws of a variable of this shape, for `_round_trip`."""
    return np.random.default_rng(shape).random((2, 3, *shape))


@rule(
    "correctness.basics",
    "Have `read` return what `append` was given, and `manifest` what `finalize` was given.",
    works_staged=True,
)
def basics(harness: Harness) -> None:
    """A small trace that is written in one go comes back.

    Write a small trace in one go, and read it. Most other rules need this much to work.
    """
    with harness.writer(samples.schema(1, 3, 2)) as writer:
        writer.append(**samples.draws(0, 0, 3, 2))
    samples.require_trace(harness, "complete", 3, width=2)


@rule(
    "correctness.dtypes",
    "Store each array in `array.numpy_dtype`, or in a wider type.",
    works_staged=True,
)
def dtypes(harness: Harness) -> None:
    """Every dtype comes back bit for bit, at its extremes and where it equals a fill value.

    Store the extremes of every dtype, and whole chunks of what may be a store's fill value.
    """
    values = {"nans": np.full((2, 3), np.nan), "zeros": np.zeros((2, 3), "int32")}
    for dtype in map(np.dtype, _DTYPES.split()):
        row: list[object] = [True, False, False, True, True, False]
        if dtype.kind in "iu":
            whole = np.iinfo(dtype)
            row = [whole.min, whole.max, whole.max - 1, 0, 1, 2]
        elif dtype.kind in "fc":
            real, signed = np.finfo(dtype), -1j / 3 if dtype.kind == "c" else -0.0
            row = [real.max, real.smallest_subnormal, 1 + real.eps, signed, np.nan, -np.inf]
        values[dtype.name] = np.resize(np.array(row, dtype), (2, 3, len(row)))
    _round_trip(harness, values)


@rule(
    "correctness.nan-bits", "Store a float's bytes, and take no NaN for a gap.", works_staged=True
)
def nan_bits(harness: Harness) -> None:
    """A NaN keeps its sign and its payload.

    Store NaNs with signs and payloads, alone in their chunks and beside numbers.
    """
    values = {}
    for dtype in map(np.dtype, ("f2", "f4", "f8")):
        bits = np.array([np.nan, -np.nan] * 3, dtype).view(f"u{dtype.itemsize}")
        nans = (bits + np.arange(6, dtype=bits.dtype)).view(dtype)
        values[f"only_{dtype}"] = np.resize(nans[1:], (2, 3, 5))
        values[f"some_{dtype}"] = np.resize(np.append(nans, dtype.type(1)), (2, 3, 7))
    _round_trip(harness, values)


@rule("correctness.shapes", "Allow arrays with no axes, and axes of length 0.", works_staged=True)
def shapes(harness: Harness) -> None:
    """Scalars and axes of length 0 are stored, as draws and as constants.

    Store scalars, empty arrays and arrays of many axes.
    """
    kinds = [(), (0,), (1,), (2, 0, 3), (2, 1, 3, 2)]
    _round_trip(harness, {f"v{i}": _noise(*shape) for i, shape in enumerate(kinds)})


@rule(
    "correctness.names",
    "Key arrays by `array.path`, and treat it as text, not as a pattern.",
    works_staged=True,
)
def names(harness: Harness) -> None:
    """Names with slashes, brackets, quotes, other scripts or only another case stay apart.

    Store variables whose names a file system, a pattern or a query could confuse.
    """
    labels = ["a/b", "a.b", "a_b", "A_b", "a\\b", "θ", "..", "zarr.json", "x" * 300, "a b", "c"]
    labels += ["v[0]", "v0", "it's; --", "a+b=c&d", "posterior"]
    _round_trip(harness, {n: _noise(2) + i for i, n in enumerate(labels)}, dims={"c": ["k/θ"]})


@rule(
    "correctness.coordinates",
    'Store arrays of the dtype "str" as text of any length.',
    works_staged=True,
)
def coordinates(harness: Harness) -> None:
    """Labels of text, dates and several levels come back, however long or many.

    Store labels that are text, dates or of several levels.
    """
    import pandas as pd  # Each child process imports this module, and few need pandas.

    coords: dict[str, pd.Index] = {
        "town": pd.Index(["Łódź", "東京", "", "x" * 5000]),
        "day": pd.date_range("2024-02-28", periods=2),
        "cell": pd.MultiIndex.from_product([["a", "é"], [1]], names=["letter", "number"]),
        "many": pd.Index([f"label {i}" for i in range(20_000)]),
    }
    dims = {"x": ["town", "day", "cell"], "y": ["many"]}
    values = {"x": _noise(4, 2, 2), "y": _noise(20_000)}
    found = _round_trip(harness, values, dims=dims, coords=coords).posterior.indexes
    for dim, labels in coords.items():
        require(found[dim].tolist() == labels.tolist(), f"the labels of {dim!r} came back changed")


@rule(
    "correctness.attributes",
    "Store `manifest.to_json()` whole, however long it is.",
    works_staged=True,
)
def attributes(harness: Harness) -> None:
    """Attributes and the manifest's other fields come back with their types, however large.

    Store attributes of several types and very long ones, and a manifest's other fields.
    """
    attrs = {"none": None, "flag": True, "nested": {"a": [1, "θ"]}, "n": np.int8(3), "empty": ""}
    attrs |= {"long": "x" * 100_000, "_hidden": "y" * 300_000}
    found = _round_trip(harness, {"x": _noise()}, attrs=attrs).attrs
    for key, value in attrs.items():
        require(repr(found.get(key)) == repr(value), f"the attribute {key!r} came back changed")
    harness.use_new_location()
    with harness.writer(samples.schema(1, 2)) as writer:
        writer.append(**samples.draws(0, 0, 1))
        writer.flush(state={"step": 0.25})
    with harness.open_sink(writable=False) as reader:
        manifest = samples.manifest_of(reader)
    require(any(manifest.checkpoint), "the manifest has lost its field `checkpoint`")


@rule(
    "correctness.uneven-blocks",
    "Store every piece at its region, even part of a shard.",
    works_staged=True,
)
def uneven_blocks(harness: Harness) -> None:
    """Blocks of any size, with commits inside a shard, give the same trace.

    Append blocks of many sizes, with commits inside shards.
    """
    with harness.writer(samples.schema(1, 23, _WIDE, warmup=2), memory_budget="4MiB") as writer:
        writer.append(**samples.draws(0, 50, 52, _WIDE), warmup=True)
        for start, stop in itertools.pairwise((0, 1, 1, 8, 10, 22, 23)):
            writer.append(**samples.draws(0, start, stop, _WIDE))
            if stop < 20:
                writer.flush()
    samples.require_trace(harness, "complete", 23, width=_WIDE)
    with harness.open() as trace:
        require_same(trace["warmup_sample_stats"]["lp"].values, [[51.0, 52.0]], "warmup")


@rule(
    "correctness.shared-shards",
    "Allow shards, chunks and regions that span several chains.",
    works_staged=True,
)
def shared_shards(harness: Harness) -> None:
    """Chains that share shards and chunks can be stopped, read and resumed.

    Write many chains in lockstep, stop inside a shard, and resume.
    """
    # Under this budget, neither the chains nor the commits divide evenly among the shards.
    schema, options = samples.schema(3001, 12, 7), {"memory_budget": "8MiB", "lockstep": True}
    x = np.random.default_rng(0).random((3001, 12, 7))
    for stops in ((0, 2, 7), (7, 8, 12)):
        with harness.writer(schema, resume=True, **options) as writer:
            for start, stop in itertools.pairwise(stops):
                part = x[:, start:stop]
                writer.append(posterior={"x": part}, sample_stats={"lp": part[..., 0]})
                writer.flush()
        with harness.open() as trace:
            require_same(trace.posterior["x"].values, x[:, :stop], "'x'")
            require_same(trace.sample_stats["lp"][1600].values, x[1600, :stop, 0], "a chain's 'lp'")


def _write_uneven_chains(harness: Harness) -> None:
    """Write a run that stops with 7, 4 and 12 draws in its chains."""
    with harness.writer(samples.schema(3, 12, _WIDE), memory_budget="8MiB") as writer:
        for chain, start, stop in ((2, 0, 9), (0, 0, 2), (1, 0, 4), (2, 9, 12), (0, 2, 7)):
            writer.append(**samples.draws(chain, start, stop, _WIDE))


@rule(
    "correctness.chain-speeds",
    "In `finalize`, keep the draws of chains that ran ahead.",
    works_staged=True,
)
def chain_speeds(harness: Harness) -> None:
    """A run that ends with uneven chains keeps every chain's draws.

    Read back a run whose chains ended at different lengths.
    """
    _write_uneven_chains(harness)
    samples.require_trace(harness, "stopped", 7, 4, 12, width=_WIDE)


@rule(
    "correctness.independent-reader",
    "In `finalize`, cut each array to `manifest.shape_of`.",
    needs="plain_reader",
    works_staged=True,
)
def independent_reader(harness: Harness) -> None:
    """The sink's `plain_reader` sees exactly the finalized trace, with the layout's attributes.

    Compare what the plain reader sees of such a run with what tracekit sees.
    """
    _write_uneven_chains(harness)
    assert harness.info.plain_reader is not None
    with harness.open() as trace, harness.info.plain_reader(harness.target) as tree:
        for group in trace.groups:
            for name, expected in trace[group].variables.items():
                require(tree[group][name].dims == expected.dims, f"{name!r} has other dims")
                require_same(tree[group][name].values, expected.values, f"to that reader, {name!r}")
        with harness.open_sink(writable=False) as reader:
            layout = samples.manifest_of(reader).layout
        for node in (tree, *(tree[group] for group in trace.groups)):
            missing = [key for key, value in layout.attrs.items() if node.attrs.get(key) != value]
            hint = "Put `layout.attrs` on the root and on every group."
            require(
                not missing, f"to that reader, {node.path} lacks the attributes {missing}", hint
            )


@rule(
    "correctness.overwrite",
    "Have `clear` remove the whole trace, and `manifest` return None.",
    works_staged=True,
)
def overwrite(harness: Harness) -> None:
    """A missing target has no manifest, and nothing of a replaced trace remains.

    Replace a trace by one with fewer groups and other shapes.
    """
    with harness.open_sink(writable=False) as sink:
        require(sink.manifest() is None, "a target that does not exist has a manifest")
    for count, width, warmup in ((9, 3, 1), (4, 5, 0)):
        with harness.writer(samples.schema(1, count, width, warmup), overwrite=True) as writer:
            writer.append(**samples.draws(0, 0, count, width))
    samples.require_trace(harness, "complete", 4, width=5)
    with harness.open() as trace:
        require(len(trace.groups) == 2, f"it opened with the groups {trace.groups}")
