"""A run from end to end, and each way in which it can end."""

import contextlib

import jax

from tracekit.runner.checkpoints import Checkpoints
from tracekit.runner.compiling import preparing
from tracekit.runner.faults import model_errors
from tracekit.runner.loop import BlockLoop
from tracekit.runner.prepare import Prepared, prepare
from tracekit.runner.progress import Display, choose_display
from tracekit.runner.settings import Request
from tracekit.runner.stopping import Stop
from tracekit.runner.tally import Tally, plural
from tracekit.runner.values import nbytes
from tracekit.schema import Schema
from tracekit.sizes import MIB, format_size
from tracekit.trace.source import Source
from tracekit.trace.trace import Trace
from tracekit.writer.create import Destination, create_trace
from tracekit.writer.pipeline import Pipeline
from tracekit.writer.resume import Stored
from tracekit.writer.store import Store
from tracekit.writer.writer import finished_trace, noted_on

_QUICK_TO_COPY = 256 * MIB
_HEADER_BYTES = 128  # for each array in a checkpoint


def run(
    request: Request, destination: Destination, stored: Stored | None, stop: Stop, progress: bool
) -> Trace:
    precision, display = request.settings.precision, choose_display(progress)
    with jax.enable_x64(precision == "float64") if precision else contextlib.nullcontext():
        with preparing(), display.preparing(), model_errors("Preparing the model"):
            prepared = prepare(request, stored)
        if prepared is None:
            assert stored is not None
            display.say(f"{destination.target} already has these draws.")
            return Trace(Source(destination.info, destination.target, stored.manifest))
        stop.defer()
        store = _open_store(request, destination, stored, prepared)
        pipeline = Pipeline(store, destination.target, prepared.plan.writes)
        _announce(display, request, destination, prepared, stored)
        _sample(request, destination, prepared, pipeline, stop, display)
    return finished_trace(pipeline, destination)


def _open_store(
    request: Request, destination: Destination, stored: Stored | None, prepared: Prepared
) -> Store:
    schema, plan, programs = prepared.schema, prepared.plan.writes, prepared.programs
    if stored:
        return stored.reopen(schema, plan, stored.manifest.counts, run=prepared.record)
    probes = [programs.position, prepared.probes[0]["digests"]] * 2
    size = max(
        sum(_HEADER_BYTES + nbytes(leaf) for leaf in jax.tree.leaves(tree))
        for tree in (programs.state, probes)
    )
    entries = 1 + len(request.settings.chain_groups)
    fields = {"run": prepared.record, "fingerprint": prepared.fingerprint}
    return create_trace(destination, schema, plan, entries, size, **fields)


def _sample(
    request: Request,
    destination: Destination,
    prepared: Prepared,
    pipeline: Pipeline,
    stop: Stop,
    display: Display,
) -> None:
    settings, programs = request.settings, prepared.programs
    tally = Tally(settings, pipeline, _draws_size(prepared.schema))
    checkpoints = Checkpoints(pipeline, programs, settings, prepared.behaviour, prepared.probes)
    loop = BlockLoop(
        programs,
        pipeline,
        checkpoints,
        settings,
        tally,
        stop,
        lambda: display.update(tally),
        destination.commit_interval,
    )
    groups = {group.chains: group for group in checkpoints.groups}
    try:
        try:
            with display.following(tally), model_errors("Sampling"):
                stop.start_sampling()
                for chains in prepared.plan.rounds:
                    loop.run([groups[each] for each in chains])
                if all(chain.draws == settings.draws for chain in tally.chains):
                    checkpoints.close("complete", "draws")
                else:
                    quick = _finalizes_quickly(destination, tally)
                    checkpoints.close("stopped", str(stop.reason), finalize=quick)
        except BaseException as error:
            if not stop.forced:
                with noted_on(error):
                    failed = isinstance(error, Exception)
                    checkpoints.close("failed" if failed else "stopped", "error")
                display.say(tally.outcome())
            raise
    finally:
        pipeline.abandon()  # unless it is closed, Ctrl-C came twice
    stop.advice = tally.outcome()
    if pipeline.store.committed.status == "stopped":
        display.warn(stop.advice)
        return
    display.say(stop.advice)
    problems = tally.problems(programs.depth_limits and programs.depth_limits[1])
    for line in problems:
        display.warn(line)
    if not problems and programs.depth_limits:
        display.say("No divergences, and no tree reached the maximum depth.")


def _finalizes_quickly(destination: Destination, tally: Tally) -> bool:
    """A format in which other readers see past a commit may need a copy to be cut short.

    There is no time for that when a scheduler says stop. An upload is worth trying all the same.
    """
    info = destination.info
    uploads = info.stages_remote and destination.target.scheme is not None
    return info.plain_readers_see_commits or uploads or tally.written <= _QUICK_TO_COPY


def _draws_size(schema: Schema) -> int:
    return schema.nbytes - sum(v.nbytes for v in schema.variables if v.value is not None)


def _announce(
    display: Display,
    request: Request,
    destination: Destination,
    prepared: Prepared,
    stored: Stored | None,
) -> None:
    settings, record = request.settings, prepared.record
    kind = "vectorized chain" if settings.vectorized else "chain"
    display.say(
        f"{'Resuming' if stored else 'Sampling'} {plural(settings.chains, kind)} of "
        f"{settings.warmup:,} warmup + {settings.draws:,} draws with {record['kernel']}, "
        f"in {record['precision']} on {record['device']}."
    )
    display.say(
        f"The trace will take {format_size(prepared.schema.nbytes)} at {destination.target} "
        f"(memory budget {format_size(request.budget)})."
    )
