"""`tracekit.log_likelihood` and `tracekit.posterior_predictive`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tracekit.checks import mapping, names_of, whole_number
from tracekit.errors import InputError
from tracekit.layout.chunks import Arrival, plan_writes, smallest_budget
from tracekit.meter import meter
from tracekit.opening import as_trace
from tracekit.schema import Schema, Variable
from tracekit.sizes import budget_too_small, format_size, parse_budget
from tracekit.target import Location
from tracekit.trace.trace import Trace
from tracekit.writer.addition import adding_to

_THE_RUNS = ("posterior", "sample_stats", "observed_data", "constant_data")


def log_likelihood(
    trace: Trace | Location,
    model: Any,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
    group: str = "log_likelihood",
    memory_budget: int | str = "256MiB",
    progress: bool = True,
) -> Trace:
    """Store each observation's log likelihood at every draw, and return the trace.

    The group appears whole or not at all, and replaces an earlier one only once it is whole.
    `var_names` are the observed sites to take; by default, all. Another `group` keeps the values
    for held-out data apart.
    """
    names, budget = names_of("var_names", var_names), parse_budget(memory_budget)
    call = model, model_args, mapping("model_kwargs", model_kwargs)
    return _derive(trace, call, group, lambda r: r.log_likelihood(names, budget), budget, progress)


def posterior_predictive(
    trace: Trace | Location,
    model: Any,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
    *,
    var_names: str | Sequence[str] | None = None,
    group: str = "posterior_predictive",
    coords: Mapping[str, Any] | None = None,
    memory_budget: int | str = "256MiB",
    progress: bool = True,
) -> Trace:
    """Store a prediction at every draw, as `log_likelihood` stores its group.

    Args:
        model_args, model_kwargs: The data, old or new. Sites with `obs=` are drawn afresh too.
        var_names: The sites to store, deterministics included; by default those that are drawn.
        group: Such as "predictions", to keep those for new data apart.
        coords: Labels for new data.
    """
    names, budget = names_of("var_names", var_names), parse_budget(memory_budget)
    seed, labels = whole_number("seed", seed, 0, 2**64 - 1), mapping("coords", coords)
    call = model, model_args, mapping("model_kwargs", model_kwargs)
    if group == "log_likelihood":
        raise InputError(
            f"Predictions cannot replace {group!r}. Choose a group such as 'predictions'."
        )
    return _derive(
        trace, call, group, lambda r: r.predictive(names, budget, seed), budget, progress, labels
    )


def _derive(
    trace: Trace | Location,
    call: tuple[Any, Any, Any],
    group: str,
    build: Callable[[Any], Any],
    budget: int,
    progress: bool,
    coords: Mapping[str, Any] | None = None,
) -> Trace:
    from tracekit.runner.replay import replaying

    if Variable("x", group=group).group in _THE_RUNS:
        raise InputError(f"The group {group!r} is the run's own. Choose another.")
    trace = as_trace(trace)
    with adding_to(trace._source) as addition, replaying(Trace(addition.source), *call) as replay:
        counts = replay.trace.chain_draws
        if not any(counts):
            raise InputError("The trace has no draws after warmup yet. Resume its run first.")
        program = build(replay)
        sizes = {dim: n for v in program.variables for dim, n in zip(v.dims, v.shape, strict=True)}
        schema = Schema(
            chains=len(counts),
            draws=max(counts),
            variables=program.variables,
            coords={**replay.coords(sizes), **(coords or {})},
        )
        storing = smallest_budget(schema, Arrival(1))
        if budget < program.host_bytes + storing:
            why = f"computing a draw takes {format_size(program.host_bytes)}"
            raise budget_too_small(budget, program.host_bytes + storing, why)
        plan = plan_writes(schema, budget - program.host_bytes, Arrival(1))
        total = sum(counts) * sum(variable.nbytes for variable in program.variables)
        with meter(f"Storing {group}", total, progress) as advance:
            blocks = (
                (chain, block)
                for chain, count in enumerate(counts)
                for block in program.blocks(chain, count, advance)
            )
            manifest = addition.add(group, schema, plan, blocks, same_data=replay.has_stored_data())
    trace._refresh(manifest)
    return trace
