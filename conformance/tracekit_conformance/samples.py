"""A simple trace in which every value says where it belongs, and helpers to write and check it."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, cast

import numpy as np

import tracekit
from tracekit_conformance.harness import Child, Harness
from tracekit_conformance.rules import RuleFailed, require, require_same

WIDTH = 500
"""The size of `x`, unless a rule needs another."""
STEP = 7
"""The number of draws in a typical append. It is odd, so that commits fall inside shards."""
_COMMIT_TIMEOUT = 120  # seconds


def schema(chains: int, count: int, width: int = WIDTH, warmup: int = 0) -> tracekit.Schema:
    """Return a schema with a vector `x` and a statistic `lp`."""
    variables = [tracekit.Variable("x", (width,)), tracekit.Variable("lp", group="sample_stats")]
    return tracekit.Schema(chains=chains, draws=count, warmup=warmup, variables=variables)


def draws(chain: int, start: int, stop: int, width: int = WIDTH) -> dict[str, Any]:
    """Return the arguments of `TraceWriter.append` for some draws of one chain."""
    lp = 1 + chain * 1e6 + np.arange(start, stop)
    x = lp[:, None] + np.arange(width) / width
    return {"posterior": {"x": x}, "sample_stats": {"lp": lp}, "chain": chain}


def append(sink: tracekit.TraceSink, chain: int, start: int, stop: int, error: float = 0) -> None:
    """Append those draws, with `error` added to them, straight to a sink."""
    given = draws(chain, start, stop)
    for array in manifest_of(sink).sampled_arrays():
        values = given[array.group][array.label][None] + error
        for part in tracekit.split_region(region(array, chain, start, stop), array.shards):
            sink.append((tracekit.Piece(array, part.in_array, values[part.in_region]),))


def region(array: tracekit.ArraySpec, chain: int, start: int, stop: int) -> tracekit.Region:
    """Return the region of an array that holds some draws of one chain."""
    return slice(chain, chain + 1), slice(start, stop), *(slice(0, n) for n in array.shape[2:])


def manifest_of(sink: tracekit.TraceSink) -> tracekit.Manifest:
    """Return the manifest of a sink that must have one."""
    manifest = sink.manifest()
    if manifest is None:
        raise RuleFailed("the committed manifest is gone")
    return manifest


def require_draws(trace: tracekit.Trace, width: int = WIDTH, last: int | None = None) -> None:
    """Fail unless each chain holds what `draws` gave for it. `last` limits how many are read."""
    for chain, count in enumerate(trace.chain_draws):
        start = 0 if last is None else max(count - last, 0)
        view, expected = trace.select_chains([chain]), draws(chain, start, count, width)
        for group, name in (("posterior", "x"), ("sample_stats", "lp")):
            found = view[group][name][0, start:].values
            require_same(found, expected[group][name], f"{name!r} of chain {chain}")


def require_trace(harness: Harness, status: str, *chain_draws: int, width: int = WIDTH) -> None:
    """Fail unless the trace opens with this status and these lengths, and has the right draws."""
    with harness.open() as trace:
        found, expected = (trace.status, trace.chain_draws), (status, chain_draws)
        require(found == expected, f"the trace's status and draws are {found}, not {expected}")
        require_draws(trace, width)


def intercept(info: tracekit.SinkInfo, around: Callable[..., object]) -> tracekit.SinkInfo:
    """Return the sink with each of its calls made through `around(name, method, *arguments)`."""

    class Wrapper:
        def __init__(self, target: tracekit.Target, writable: bool) -> None:
            self._sink = info.open(target, writable)

        def __getattr__(self, name: str) -> Callable[..., object]:
            return lambda *arguments: around(name, getattr(self._sink, name), *arguments)

    return dataclasses.replace(info, open=cast(type[tracekit.TraceSink], Wrapper))


def whole(shape: tuple[int, ...]) -> tracekit.Region:
    """Return the region that covers an array of this shape."""
    return tuple(slice(0, size) for size in shape)


def describe(array: tracekit.ArraySpec, region: tracekit.Region) -> str:
    """Name a region of an array, as in "posterior/x[0:1, 4:8]"."""
    return f"{array.path}[{', '.join(f'{axis.start}:{axis.stop}' for axis in region)}]"


def describe_call(method: str, *arguments: Any) -> str:
    """Name a call of a sink's, with what tells it from the other calls of that method."""
    if method == "append" and arguments[0]:
        return f"`append` of {describe(*arguments[0][0][:2])}"
    if method in ("commit", "finalize"):
        return f"`{method}` of the draws {arguments[0].counts['posterior']}"
    if method == "declare":
        return f"`declare` of {', '.join(arguments[0].groups)}"
    return f"`{method}`"


def await_commit(harness: Harness, writer: Child) -> None:
    """Wait until a reader sees a new commit of this writer's."""

    def manifest() -> tracekit.Manifest | None:
        with harness.open_sink(writable=False) as reader:
            return reader.manifest()

    first, deadline = manifest(), time.monotonic() + _COMMIT_TIMEOUT
    while manifest() == first:
        if writer.process.poll() is not None:
            list(writer.reports())
            writer.receive()  # raises, with the writer's error
        require(time.monotonic() < deadline, f"a reader saw no commit for {_COMMIT_TIMEOUT} s")
