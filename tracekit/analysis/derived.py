"""`tracekit.log_likelihood` and `tracekit.posterior_predictive`."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tracekit.analysis.passes import AnalysisContext, means_for
from tracekit.budget import budget_too_small, format_size, parse_budget
from tracekit.errors import InputError
from tracekit.executors.local import LocalExecutor
from tracekit.executors.remote import DaskTaskContext
from tracekit.format.chunks import WritePattern, WritePlan, plan_writes, smallest_budget
from tracekit.models.call import ModelCall
from tracekit.progress import byte_progress
from tracekit.read.opening import as_trace
from tracekit.read.trace import Trace, move_to_commit, view_of
from tracekit.schema import Schema, Variable
from tracekit.target import Location
from tracekit.validation import mapping, names_of, whole_number
from tracekit.waiting import preserve_interrupts
from tracekit.write.addition import Advance, adding_to
from tracekit.write.guests import require_concurrent

_THE_RUNS = ("posterior", "sample_stats", "observed_data", "constant_data")


@preserve_interrupts()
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
    client: Any = None,
) -> Trace:
    """Store each observation's log likelihood at every draw, and return the trace.

    The group appears whole or not at all, and replaces an earlier one only once it is whole.
    `var_names` are the observed sites to take; by default, all. Another `group` keeps the values
    for held-out data apart. With a Dask `client`, its workers compute and store the values.
    """
    names, budget = names_of("var_names", var_names), parse_budget(memory_budget)
    call = ModelCall(model, model_args, mapping("model_kwargs", model_kwargs))
    held_out = group != "log_likelihood"
    recipe = _Recipe(
        call, operator.methodcaller("log_likelihood", names, budget, held_out=held_out)
    )
    with means_for(trace := as_trace(trace), budget, progress, client) as means:
        return _derive(trace, recipe, group, means, {})


@preserve_interrupts()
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
    client: Any = None,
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
    call = ModelCall(model, model_args, mapping("model_kwargs", model_kwargs), labels)
    if group == "log_likelihood":
        raise InputError(
            f"Predictions cannot replace {group!r}. Choose a group such as 'predictions'."
        )
    recipe = _Recipe(call, operator.methodcaller("predictive", names, budget, seed))
    with means_for(trace := as_trace(trace), budget, progress, client) as means:
        return _derive(trace, recipe, group, means, labels)


@dataclass(frozen=True)
class _Recipe:
    """How to compute a group. It holds nothing compiled, so a worker can follow it too."""

    call: ModelCall
    build: Callable[[Any], Any]
    """From a `Replay` to its `Program`."""

    @contextlib.contextmanager
    def program(self, trace: Trace) -> Iterator[Any]:
        with self.call.replaying(trace) as replay:
            yield self.build(replay)

    def outline(self, trace: Trace, _: DaskTaskContext) -> Any:
        with self.program(trace) as program:
            return program.outline()

    def blocks(self, trace: Trace, chains: range, advance: Advance) -> Iterator[Any]:
        with self.program(trace) as program:
            yield from program.of_chains(chains, advance)


def _derive(
    trace: Trace, recipe: _Recipe, group: str, means: AnalysisContext, coords: Mapping[str, Any]
) -> Trace:
    if Variable("x", group=group).group in _THE_RUNS:
        raise InputError(f"The group {group!r} is the run's own. Choose another.")
    crew, info = means.crew, view_of(trace).source.info
    with adding_to(view_of(trace).source) as addition, contextlib.ExitStack() as stack:
        latest = Trace(addition.source)
        if not any(counts := latest.chain_draws):
            raise InputError("The trace has no draws after warmup yet. Resume its run first.")
        if crew is None:
            program = stack.enter_context(recipe.program(latest))
            outline, blocks_of = program.outline(), program.of_chains
        else:
            require_concurrent(info)
            outline = crew.run(functools.partial(recipe.outline, latest))
            blocks_of = functools.partial(recipe.blocks, latest)
        schema = Schema(
            chains=len(counts),
            draws=max(counts),
            variables=outline.variables,
            coords={**outline.coords, **coords},
        )
        plan = _plan(schema, means.budget, outline.host_bytes)
        total = sum(counts) * sum(variable.nbytes for variable in outline.variables)
        with byte_progress(f"Storing {group}", total, means.progress) as advance:
            manifest = addition.add(
                group,
                schema,
                plan,
                blocks_of,
                same_data=outline.same_data,
                executor=crew or LocalExecutor(),
                advance=advance,
            )
    move_to_commit(trace, manifest)
    return trace


def _plan(schema: Schema, budget: int, computing: int) -> WritePlan:
    if budget < (least := computing + smallest_budget(schema, WritePattern(1))):
        raise budget_too_small(budget, least, f"computing a draw takes {format_size(computing)}")
    return plan_writes(schema, budget - computing, WritePattern(1))
