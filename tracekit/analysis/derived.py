"""Running a model at a trace's draws, and storing its log likelihood or predictions as a group."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tracekit.analysis.context import AnalysisContext, analysis_context
from tracekit.budget import Budget
from tracekit.errors import InputError
from tracekit.executors.interface import TaskContext
from tracekit.format.chunks import WritePattern, plan_writes, smallest_budget
from tracekit.models.call import ModelCall
from tracekit.progress import byte_progress
from tracekit.read.opening import as_trace
from tracekit.read.trace import Trace, move_to_commit, view_of
from tracekit.schema import Schema, Variable
from tracekit.target import Location
from tracekit.validation import mapping, names_of, whole_number
from tracekit.waiting import preserve_interrupts
from tracekit.write.addition import adding_to
from tracekit.write.guests import Advance, require_concurrent

if TYPE_CHECKING:
    from distributed import Client

    from tracekit.models.replay import Replay
    from tracekit.models.replay_program import GroupOutline, ReplayProgram

_GROUPS_OF_THE_RUN = ("posterior", "sample_stats", "observed_data", "constant_data")


@preserve_interrupts()
def log_likelihood(
    trace: Trace | Location,
    model: object,
    model_args: Sequence[object] = (),
    model_kwargs: Mapping[str, object] | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
    group: str = "log_likelihood",
    memory_budget: int | str = "256MiB",
    progress: bool = True,
    client: "Client | None" = None,
) -> Trace:
    """Store each observation's log likelihood at every draw, and return the trace.

    The group appears whole or not at all, and replaces an earlier one only once it is whole.

    Args:
        var_names: The observed sites to store. The default is all of them.
        group: Name another group to keep the values for held-out data apart.
        client: A Dask client. Its workers then compute and store the values.
    """
    names, budget = names_of("var_names", var_names), Budget.parse(memory_budget)
    call = ModelCall(model, model_args, mapping("model_kwargs", model_kwargs))

    def compile_program(replay: "Replay") -> "ReplayProgram":
        return replay.log_likelihood(names, budget.total, held_out=group != "log_likelihood")

    with analysis_context(trace := as_trace(trace), budget, progress, client) as context:
        return _store_group(trace, group, call, compile_program, context)


@preserve_interrupts()
def posterior_predictive(
    trace: Trace | Location,
    model: object,
    model_args: Sequence[object] = (),
    model_kwargs: Mapping[str, object] | None = None,
    seed: int = 0,
    *,
    var_names: str | Sequence[str] | None = None,
    group: str = "posterior_predictive",
    coords: Mapping[str, object] | None = None,
    memory_budget: int | str = "256MiB",
    progress: bool = True,
    client: "Client | None" = None,
) -> Trace:
    """Store a prediction at every draw, and return the trace.

    The group appears whole or not at all, and replaces an earlier one only once it is whole.

    Args:
        model_args, model_kwargs: The data, old or new. Sites with `obs=` are drawn afresh too.
        var_names: The sites to store, which may be deterministics. The default is those drawn.
        group: Name another, such as "predictions", to keep the predictions for new data apart.
        coords: Labels for new data. With the original data, the trace's labels are reused.
    """
    names, budget = names_of("var_names", var_names), Budget.parse(memory_budget)
    seed, labels = whole_number("seed", seed, 0, 2**64 - 1), mapping("coords", coords)
    call = ModelCall(model, model_args, mapping("model_kwargs", model_kwargs), labels)
    if group == "log_likelihood":
        raise InputError(
            f"Predictions cannot replace {group!r}. Choose a group such as 'predictions'."
        )
    with analysis_context(trace := as_trace(trace), budget, progress, client) as context:
        return _store_group(
            trace, group, call, lambda replay: replay.predictive(names, budget.total, seed), context
        )


def _store_group(
    trace: Trace,
    group: str,
    call: ModelCall,
    compile_program: Callable[["Replay"], "ReplayProgram"],
    context: AnalysisContext,
) -> Trace:
    """Run a program at every draw of the latest commit, and add its results to the trace."""
    if Variable("x", group=group).group in _GROUPS_OF_THE_RUN:  # `Variable` checks the name.
        raise InputError(f"The group {group!r} is the run's own. Choose another.")

    @contextlib.contextmanager
    def open_program() -> Iterator["ReplayProgram"]:
        with call.replaying(latest) as replay:
            yield compile_program(replay)

    def describe(_: TaskContext) -> "GroupOutline":
        with open_in_task() as program:
            return program.outline()

    def compute(chains: range, advance: Advance) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        with open_in_task() as program:
            yield from program.of_chains(chains, advance)

    executor, source = context.executor, view_of(trace).source
    with adding_to(source) as addition:
        latest = Trace(addition.source)
        if not any(counts := latest.chain_draws):
            raise InputError("The trace has no draws after warmup yet. Resume its run first.")
        if executor.is_remote:
            require_concurrent(source.info)
        with executor.keep_open(open_program) as open_in_task:
            outline = executor.run(describe)
            schema = Schema(
                chains=len(counts),
                draws=max(counts),
                variables=outline.variables,
                coords={**outline.coords, **call.coords},
            )
            budget = context.budget.reserve(outline.host_bytes, "computing a draw")
            budget.reserve(smallest_budget(schema, WritePattern(1)), "storing it").check()
            plan = plan_writes(schema, budget.free, WritePattern(1))
            total = sum(counts) * sum(variable.nbytes for variable in outline.variables)
            with byte_progress(f"Storing {group}", total, context.progress) as advance:
                manifest = addition.add(
                    group,
                    schema,
                    plan,
                    compute,
                    same_data=outline.same_data,
                    executor=executor,
                    advance=advance,
                )
    move_to_commit(trace, manifest)
    return trace
