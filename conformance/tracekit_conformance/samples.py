"""A simple trace in which every value says where it belongs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

import tracekit
from tracekit_conformance.rules import require_same


def schema(chains: int, count: int, width: int, warmup: int = 0) -> tracekit.Schema:
    variables = [tracekit.Variable("x", (width,)), tracekit.Variable("lp", group="sample_stats")]
    return tracekit.Schema(chains=chains, draws=count, warmup=warmup, variables=variables)


def draws(chain: int, start: int, stop: int, width: int) -> dict[str, Any]:
    """Arguments for `TraceWriter.append`."""
    lp = 1 + chain * 1e6 + np.arange(start, stop)
    x = lp[:, None] + np.arange(width) / width
    return {"posterior": {"x": x}, "sample_stats": {"lp": lp}, "chain": chain}


def append(sink: Any, chain: int, start: int, stop: int, width: int, error: float = 0) -> None:
    """Those draws, with `error` added, straight into a sink whose trace has `schema`'s arrays."""
    given = draws(chain, start, stop, width)
    for array in sink.manifest().sampled_arrays():
        values = given[array.group][array.label][None] + error
        region = slice(chain, chain + 1), slice(start, stop), *map(slice, [0], array.shape[2:])
        for part in tracekit.split_region(region, array.shards):
            sink.append((tracekit.Piece(array, part.in_array, values[part.in_region]),))


def require_draws(trace: tracekit.Trace, width: int, last: int | None = None) -> None:
    """Each chain holds what `draws` gave for it; with `last`, look only at so many."""
    for chain, count in enumerate(trace.chain_draws):
        start = 0 if last is None else max(count - last, 0)
        view, expected = trace.select_chains([chain]), draws(chain, start, count, width)
        for group, name in (("posterior", "x"), ("sample_stats", "lp")):
            found = view[group][name][0, start:].values
            require_same(found, expected[group][name], f"{name!r} of chain {chain}")


def intercepted(info: tracekit.SinkInfo, around: Callable[..., Any]) -> tracekit.SinkInfo:
    """The sink, with each call made through `around(name, method, *arguments)`."""

    class Intercepted:
        def __init__(self, target: tracekit.Target, writable: bool) -> None:
            self._sink = info.open(target, writable)

        def __getattr__(self, name: str) -> Any:
            return lambda *arguments: around(name, getattr(self._sink, name), *arguments)

    opener: Any = Intercepted
    return dataclasses.replace(info, open=opener)
