"""Running a model at a trace's draws, and storing its log densities or predictions as a group."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tracekit.analysis.context import AnalysisContext, analysis_context
from tracekit.analysis.inputs import trace_and_model, with_a_store
from tracekit.budget import MIB, Budget
from tracekit.errors import InputError
from tracekit.executors.interface import TaskContext
from tracekit.format.chunks import WritePattern, WritePlan, draw_bytes, plan_writes, smallest_budget
from tracekit.format.manifest import Manifest
from tracekit.format.schema import Schema, Variable
from tracekit.models.frontends import ModelCall
from tracekit.progress import byte_progress
from tracekit.read.source import StoredSource
from tracekit.read.view import TraceView
from tracekit.trace import Trace, TraceLike, move_to_commit, view_of
from tracekit.validation import mapping, names_of, whole_number
from tracekit.waiting import preserve_interrupts
from tracekit.write.addition import adding_to
from tracekit.write.guests import Advance, require_concurrent

if TYPE_CHECKING:
    from distributed import Client

    from tracekit.models.replay import Replay
    from tracekit.models.replay_program import GroupOutline, ReplayProgram

_GROUPS_OF_THE_RUN = ("posterior", "sample_stats", "observed_data", "constant_data")
# Taller shards would take more memory, and be no faster to write or to read.
_ENOUGH_DRAWS_IN_A_ROW = 256
_MIN_ROW_BYTES = 1 * MIB


@preserve_interrupts()
def log_likelihood(
    trace: TraceLike,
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
    trace, model = trace_and_model(trace, model)
    trace = with_a_store(trace, budget, progress)
    call = ModelCall(model, model_args, mapping("model_kwargs", model_kwargs))

    def compile_program(replay: "Replay") -> "ReplayProgram":
        return replay.log_likelihood(names, budget.total, held_out=group != "log_likelihood")

    return _store_group(trace, group, call, compile_program, budget, progress, client)


@preserve_interrupts()
def log_prior(
    trace: TraceLike,
    model: object,
    model_args: Sequence[object] = (),
    model_kwargs: Mapping[str, object] | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
    memory_budget: int | str = "256MiB",
    progress: bool = True,
    client: "Client | None" = None,
) -> Trace:
    """Store each latent site's log prior density at every draw, and return the trace.

    ArviZ's analysis of prior sensitivity takes this group, `log_prior`, with the log likelihood.

    Args:
        var_names: The latent sites to store. The default is all of them.
        client: A Dask client. Its workers then compute and store the values.
    """
    names, budget = names_of("var_names", var_names), Budget.parse(memory_budget)
    trace, model = trace_and_model(trace, model)
    trace = with_a_store(trace, budget, progress)
    call = ModelCall(model, model_args, mapping("model_kwargs", model_kwargs))

    def compile_program(replay: "Replay") -> "ReplayProgram":
        return replay.log_prior(names, budget.total)

    return _store_group(trace, "log_prior", call, compile_program, budget, progress, client)


@preserve_interrupts()
def posterior_predictive(
    trace: TraceLike,
    model: object,
    model_args: Sequence[object] = (),
    model_kwargs: Mapping[str, object] | None = None,
    seed: int = 0,
    *,
    var_names: str | Sequence[str] | None = None,
    group: str = "posterior_predictive",
    coords: Mapping[str, object] | None = None,
    new_groups: bool = False,
    infer_discrete: bool = False,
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
        new_groups: Take a label in `coords` that the fit lacked as a new group, and draw its latent
            values from their prior, given the stored ones. It needs a NumPyro model.
        infer_discrete: Draw every enumerated site given the observations, and store it too. By
            default only those that several observations share are, and the rest are drawn afresh.
    """
    names, budget = names_of("var_names", var_names), Budget.parse(memory_budget)
    trace, model = trace_and_model(trace, model)
    trace = with_a_store(trace, budget, progress)
    seed, labels = whole_number("seed", seed, 0, 2**64 - 1), mapping("coords", coords)
    kwargs = mapping("model_kwargs", model_kwargs)
    call = ModelCall(model, model_args, kwargs, labels, new_groups=bool(new_groups))
    if group == "log_likelihood":
        raise InputError(
            f"Predictions cannot replace {group!r}. Choose a group such as 'predictions'."
        )
    stores = [store.manifest.id for store in view_of(trace).source.stores]

    def compile_program(replay: "Replay") -> "ReplayProgram":
        # Each of several joined traces numbers its chains from 0, so they cannot share a seed.
        own_seed = (seed + stores.index(replay.view.manifest.id)) % 2**64
        return replay.predictive(
            names,
            budget.total,
            own_seed,
            infer_discrete=infer_discrete,
            for_new_data=group != "posterior_predictive",
        )

    return _store_group(trace, group, call, compile_program, budget, progress, client)


def _store_group(
    trace: Trace,
    group: str,
    call: ModelCall,
    compile_program: Callable[["Replay"], "ReplayProgram"],
    budget: Budget,
    progress: bool,
    client: "Client | None",
) -> Trace:
    """Add a program's results to each store behind a trace, for all its chains and draws."""
    if Variable("x", group=group).group in _GROUPS_OF_THE_RUN:  # `Variable` checks the name.
        raise InputError(f"The group {group!r} is the run's own. Choose another.")
    with analysis_context(view := view_of(trace), budget, progress, client) as context:
        for store in {store.manifest.id: store for store in view.source.stores}.values():
            move_to_commit(trace, _add_to(store, group, call, compile_program, context))
    return trace


def _add_to(
    source: StoredSource,
    group: str,
    call: ModelCall,
    compile_program: Callable[["Replay"], "ReplayProgram"],
    context: AnalysisContext,
) -> Manifest:
    """Run a program at every draw of a store's latest commit, and add its results as a group."""

    def open_program() -> contextlib.AbstractContextManager["ReplayProgram"]:
        from tracekit.models.replay import replaying  # Only the workers import JAX.

        return replaying(latest, call, compile_program)

    def describe(_: TaskContext) -> "GroupOutline":
        with open_in_task() as program:
            return program.outline()

    def compute(chains: range, advance: Advance) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        with open_in_task() as program:
            yield from program.of_chains(chains, advance)

    executor = context.executor
    with adding_to(source) as addition:
        latest = TraceView(addition.source)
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
            plan = plan_group_writes(schema, outline, context.budget)
            total = sum(counts) * sum(variable.nbytes for variable in outline.variables)
            with byte_progress(f"Storing {group}", total, context.progress) as advance:
                return addition.add(
                    group,
                    schema,
                    plan,
                    compute,
                    same_data=outline.same_data,
                    executor=executor,
                    advance=advance,
                )


def plan_group_writes(schema: Schema, outline: "GroupOutline", budget: Budget) -> WritePlan:
    """Share the budget between computing and storing, or raise a `BudgetError`."""
    budget = budget.reserve(outline.host_bytes, "computing a draw")
    budget.reserve(smallest_budget(schema, WritePattern(1)), "storing it").check()
    plan = plan_writes(schema, budget.free, WritePattern(1))
    enough = max(_ENOUGH_DRAWS_IN_A_ROW * draw_bytes(schema), _MIN_ROW_BYTES)
    return dataclasses.replace(plan, row_bytes=min(plan.row_bytes, enough))
