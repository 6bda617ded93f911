"""`tracekit.prior_predictive`: draws from the prior, beside a fit or before there is one."""

import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tracekit.analysis.derived import plan_group_writes
from tracekit.analysis.inputs import trace_and_model, with_a_store
from tracekit.budget import Budget
from tracekit.errors import NoTraceError
from tracekit.format.arrays import Layout
from tracekit.format.manifest import NO_POSTERIOR, Manifest
from tracekit.format.schema import Schema, Variable
from tracekit.models.frontends import ModelCall
from tracekit.progress import byte_progress
from tracekit.protocol import SinkInfo
from tracekit.read.source import StoredSource
from tracekit.read.view import TraceView
from tracekit.registry import choose_sink
from tracekit.target import resolve_target
from tracekit.trace import Trace, TraceLike, is_location, move_to_commit, open, view_of
from tracekit.validation import mapping, names_of, whole_number
from tracekit.waiting import preserve_interrupts
from tracekit.write.addition import adding_to, create_prior
from tracekit.write.destination import Destination
from tracekit.write.replacing import check_target

if TYPE_CHECKING:
    from tracekit.models.replay import Replay
    from tracekit.models.replay_program import ReplayProgram


@preserve_interrupts()
def prior_predictive(
    trace: TraceLike,
    model: object,
    model_args: Sequence[object] = (),
    model_kwargs: Mapping[str, object] | None = None,
    draws: int = 1000,
    seed: int = 0,
    *,
    var_names: str | Sequence[str] | None = None,
    coords: Mapping[str, object] | None = None,
    dims: Mapping[str, Sequence[str | None]] | None = None,
    sink: str | SinkInfo | None = None,
    storage_options: Mapping[str, object] | None = None,
    memory_budget: int | str = "256MiB",
    progress: bool = True,
) -> Trace:
    """Store one chain of draws from the model's prior, and return the trace.

    The observed sites go to the group `prior_predictive`, and all others to `prior`. The two
    appear whole or not at all, and replace earlier ones only once they are whole.

    Args:
        trace: A fit, or a location with none. There it makes a trace that has no posterior, but
            has the `observed_data`. Another call replaces such a trace.
        model_args, model_kwargs: The data. Sites with `obs=` are drawn afresh too.
        var_names: The sites to store. The default is all of them, deterministics included.
        coords, dims, sink, storage_options: As for `sample`. A fit's own labels are reused.
    """
    try:
        given = open(trace, sink, storage_options) if is_location(trace) else trace
    except NoTraceError:
        given = None
    fit, model = (None, model) if given is None else trace_and_model(given, model)
    labels = mapping("coords", coords), mapping("dims", dims)
    prior = _Prior(
        ModelCall(
            model, model_args, mapping("model_kwargs", model_kwargs), labels[0], dims=labels[1]
        ),
        names=names_of("var_names", var_names),
        draws=whole_number("draws", draws, 1, 2**31),
        seed=whole_number("seed", seed, 0, 2**64 - 1),
        budget=Budget.parse(memory_budget),
        progress=progress,
    )
    if fit is None:
        assert is_location(trace)
        where = resolve_target(trace, storage_options)
        return prior.create(Destination(choose_sink(where, sink), where, overwrite=False))
    fit = with_a_store(fit, prior.budget, progress)
    store = view_of(fit).source.stores[0]
    if "posterior" not in fit.groups:
        fit.close()
        return prior.create(Destination(store.info, store.target, overwrite=True))
    with adding_to(store) as addition:
        move_to_commit(fit, prior.store(TraceView(addition.source), addition.add_prior))
    return fit


@dataclass(frozen=True)
class _Prior:
    """The draws that a call of `prior_predictive` asks for."""

    call: ModelCall
    names: Sequence[str] | None
    draws: int
    seed: int
    budget: Budget
    progress: bool

    def create(self, destination: Destination) -> Trace:
        """Store them as a trace of their own."""
        check_target(destination)
        nothing = Manifest(uuid.uuid4().hex, "complete", Layout(()), NO_POSTERIOR)
        source = functools.partial(StoredSource, destination.info, destination.target)
        write = functools.partial(create_prior, destination)
        return Trace(source(self.store(TraceView(source(nothing)), write)))

    def store(self, view: TraceView, write: Callable[..., Manifest]) -> Manifest:
        """Draw them with a view's labels, and have them written with any data that it lacks."""
        from tracekit.models.replay import replaying

        def compile_program(replay: "Replay") -> "ReplayProgram":
            return replay.predictive(self.names, self.budget.total, self.seed)

        with replaying(view, self.call, compile_program, self.draws) as program:
            outline = program.outline()
            first = outline.variables[0].group  # A schema must have a "posterior".
            variables = [
                Variable(v.name, v.shape, v.dtype, v.dims, None if v.group == first else v.group)
                for v in outline.variables
            ]
            variables += [] if view.own_groups else program.observed_data()
            coords = {**outline.coords, **self.call.coords}
            schema = Schema(chains=1, draws=self.draws, variables=variables, coords=coords)
            plan = plan_group_writes(schema, outline, self.budget)
            with byte_progress("Drawing from the prior", schema.nbytes, self.progress) as advance:
                return write(schema, {"posterior": first}, plan, program.of_chains, advance)
