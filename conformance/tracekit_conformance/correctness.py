"""Rules for correctness: what goes in comes back.

The first rules write through `TraceWriter`, as a sampler does. The rest call the sink directly.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from hypothesis import HealthCheck, Phase, settings, stateful
from hypothesis import strategies as st

from tracekit import Schema, Trace, Variable
from tracekit_conformance import samples
from tracekit_conformance.harness import Harness
from tracekit_conformance.model import CHAINS, MAX_DRAWS, ModelledSink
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


@rule("correctness.dtypes", "Store each array in `array.numpy_dtype`, or in a wider type.")
def dtypes(harness: Harness) -> None:
    """Store the extremes of every dtype, and whole chunks of what may be a store's fill value."""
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


@rule("correctness.shapes", "Allow arrays with no axes, and axes of length 0.")
def shapes(harness: Harness) -> None:
    """Store scalars, empty arrays and arrays of many axes."""
    kinds = [(), (0,), (1,), (2, 0, 3), (2, 1, 3, 2)]
    _round_trip(harness, {f"v{i}": _noise(*shape) for i, shape in enumerate(kinds)})


@rule("correctness.names", "Key arrays by `array.path`, and treat it as text, not as a pattern.")
def names(harness: Harness) -> None:
    """Store variables whose names a file system, a pattern or a query could confuse."""
    labels = ["a/b", "a.b", "a_b", "A_b", "a\\b", "θ", "..", "zarr.json", "x" * 300, "a b", "c"]
    labels += ["v[0]", "v0", "it's; --", "a+b=c&d", "posterior"]
    _round_trip(harness, {n: _noise(2) + i for i, n in enumerate(labels)}, dims={"c": ["k/θ"]})


@rule("correctness.coordinates", 'Store arrays of the dtype "str" as text of any length.')
def coordinates(harness: Harness) -> None:
    """Store labels that are text, dates or of several levels."""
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


@rule("correctness.attributes", "Store `manifest.to_json()` whole, however long it is.")
def attributes(harness: Harness) -> None:
    """Store attributes of several types, and very long ones."""
    attrs = {"none": None, "flag": True, "nested": {"a": [1, "θ"]}, "n": np.int8(3), "empty": ""}
    attrs |= {"long": "x" * 100_000, "_hidden": "y" * 300_000}
    found = _round_trip(harness, {"x": _noise()}, attrs=attrs).attrs
    for key, value in attrs.items():
        require(repr(found.get(key)) == repr(value), f"the attribute {key!r} came back changed")


@rule("correctness.uneven-blocks", "Store every piece at its region, even part of a shard.")
def uneven_blocks(harness: Harness) -> None:
    """Append blocks of many sizes, with commits inside shards."""
    with harness.writer(samples.schema(1, 23, _WIDE, warmup=2), memory_budget="4MiB") as writer:
        writer.append(**samples.draws(0, 50, 52, _WIDE), warmup=True)
        for start, stop in itertools.pairwise((0, 1, 1, 8, 10, 22, 23)):
            writer.append(**samples.draws(0, start, stop, _WIDE))
            if stop < 20:
                writer.flush()
    samples.require_trace(harness, "complete", 23, width=_WIDE)
    with harness.open() as trace:
        require_same(trace["warmup_sample_stats"]["lp"].values, [[51.0, 52.0]], "warmup")


@rule("correctness.shared-shards", "Allow shards, chunks and regions that span several chains.")
def shared_shards(harness: Harness) -> None:
    """Write many chains in lockstep, stop inside a shard, and resume."""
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


@rule("correctness.chain-speeds", "In `finalize`, keep the draws of chains that ran ahead.")
def chain_speeds(harness: Harness) -> None:
    """Read back a run whose chains ended at different lengths."""
    _write_uneven_chains(harness)
    samples.require_trace(harness, "stopped", 7, 4, 12, width=_WIDE)


@rule(
    "correctness.independent-reader",
    "In `finalize`, cut each array to `manifest.shape_of`.",
    needs="plain_reader",
)
def independent_reader(harness: Harness) -> None:
    """Compare what the plain reader sees of such a run with what tracekit sees."""
    _write_uneven_chains(harness)
    assert harness.info.plain_reader is not None
    with harness.open() as trace, harness.info.plain_reader(harness.target) as tree:
        for group in trace.groups:
            for name, expected in trace[group].variables.items():
                require(tree[group][name].dims == expected.dims, f"{name!r} has other dims")
                require_same(tree[group][name].values, expected.values, f"to that reader, {name!r}")


@rule("correctness.overwrite", "Have `clear` remove the whole trace, and `manifest` return None.")
def overwrite(harness: Harness) -> None:
    """Replace a trace by one with fewer groups and other shapes."""
    with harness.open_sink(writable=False) as sink:
        require(sink.manifest() is None, "a target that does not exist has a manifest")
    for count, width, warmup in ((9, 3, 1), (4, 5, 0)):
        with harness.writer(samples.schema(1, count, width, warmup), overwrite=True) as writer:
            writer.append(**samples.draws(0, 0, count, width))
    samples.require_trace(harness, "complete", 4, width=5)
    with harness.open() as trace:
        require(len(trace.groups) == 2, f"it opened with the groups {trace.groups}")


@contextlib.contextmanager
def _partly_written(harness: Harness) -> Iterator[ModelledSink]:
    """Start a trace with 7 and 3 of its 10 draws committed. Afterwards, commit it and check it."""
    with contextlib.closing(ModelledSink(harness)) as model:
        model.append(0, 7)
        model.append(1, 3)
        model.commit()
        yield model
        model.check()  # nothing so far may have harmed the last commit
        model.commit()
        model.check()


@rule("correctness.repeated-append", "Let a piece replace what its region holds.")
def repeated_append(harness: Harness) -> None:
    """Store committed and uncommitted draws again."""
    with _partly_written(harness) as model:
        model.repeat(0, 2, 7)
        model.append(1, 4)
        model.repeat(1, 0, 7)


@rule("correctness.reopen", "Opening for writing must keep the trace, and `close` must not commit.")
def reopen(harness: Harness) -> None:
    """Resume after `close`, and after `finalize`."""
    with _partly_written(harness) as model:
        model.append(0, 3)
        model.reopen()
        model.append(0, 2)
        model.commit(final=True)
        model.append(1, 7)


@rule("correctness.extend", "When `declare` lengthens an array, keep its values.")
def extend(harness: Harness) -> None:
    """Lengthen arrays that hold uncommitted draws."""
    with _partly_written(harness) as model:
        model.append(0, 3)
        model.resize(25)
        model.append(0, 15)


@rule("correctness.trim", "When `declare` shortens an array, keep the values that still fit.")
def trim(harness: Harness) -> None:
    """Shorten arrays, and lengthen them again."""
    with _partly_written(harness) as model:
        model.resize(7)
        model.commit()
        model.check()
        model.resize(14)
        model.append(0, 7)


@rule("correctness.add-group", "When `declare` adds arrays, leave the others as they are.")
def add_group(harness: Harness) -> None:
    """Add a group, and append to it."""
    with _partly_written(harness) as model:
        model.add_group("log_likelihood")
        model.append(1, 5, "log_likelihood")


@rule("correctness.state-machine", "Repeat the listed steps, and fix the first that goes wrong.")
def state_machine(harness: Harness) -> None:
    """Run random sequences of all of these steps, and check the last commit after each step."""
    chains, groups = st.integers(0, CHAINS - 1), st.sampled_from(["posterior", "extra"])

    class Machine(stateful.RuleBasedStateMachine):
        def __init__(self) -> None:
            super().__init__()
            self.model = ModelledSink(harness)

        @stateful.rule(chain=chains, size=st.integers(1, 9), group=groups, commit=st.booleans())
        def append(self, chain: int, size: int, group: str, commit: bool) -> None:
            if group not in self.model.counts:
                self.model.add_group(group)
            self.model.append(chain, size, group)
            if commit:
                self.model.commit()

        @stateful.rule(chain=chains, start=st.integers(0, 9))
        def repeat(self, chain: int, start: int) -> None:
            self.model.repeat(chain, start, self.model.counts["posterior"][chain])

        @stateful.rule(draws=st.integers(1, MAX_DRAWS))
        def resize(self, draws: int) -> None:
            self.model.resize(draws)

        @stateful.rule(finalize=st.booleans())
        def reopen(self, finalize: bool) -> None:
            if finalize:
                self.model.commit(final=True)
            else:
                self.model.reopen()

        @stateful.invariant()
        def holds_its_last_commit(self) -> None:
            self.model.check()

        def teardown(self) -> None:
            self.model.close()

    run = settings(
        max_examples=8,
        stateful_step_count=12,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking against a real store takes minutes
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    stateful.run_state_machine_as_test(Machine, settings=run)
