"""A run from end to end: prepare, open the trace, sample."""

import contextlib
from typing import Any

import jax

from tracekit.budget import format_size
from tracekit.executors.dask import DaskExecutor
from tracekit.models.frontends import own_precision
from tracekit.read.source import Source
from tracekit.read.trace import Trace
from tracekit.run.cluster import OnCluster
from tracekit.run.convergence import check_convergence
from tracekit.run.display import Display, choose_display
from tracekit.run.host import Host
from tracekit.run.outline import Outline
from tracekit.run.process import ThisProcess
from tracekit.run.sampling import Sampling
from tracekit.run.stopping import Stop
from tracekit.samplers.settings import Request
from tracekit.validation import plural
from tracekit.write.create import create_trace
from tracekit.write.destination import Destination
from tracekit.write.queue import WriteQueue
from tracekit.write.resume import ExistingTrace
from tracekit.write.session import WriteSession
from tracekit.write.view import running_trace


def run(
    request: Request,
    destination: Destination,
    stored: ExistingTrace | None,
    stop: Stop,
    progress: bool,
    client: Any,
) -> Trace:
    precision = request.settings.precision or own_precision(request.model)
    display = choose_display(progress)
    with contextlib.ExitStack() as stack:
        if precision:
            stack.enter_context(jax.enable_x64(precision == "float64"))
        host: Host = ThisProcess()
        if client is not None:
            crew = stack.enter_context(DaskExecutor(client))
            host = stack.enter_context(OnCluster(crew, destination, jax.enable_x64.value))
        with display.preparing():
            outline = host.prepare(request, stored)
        if outline is None:
            assert stored is not None
            display.say(f"{destination.target} already has these draws.")
            trace = Trace(Source(destination.info, destination.target, stored.manifest))
            check_convergence(host, trace, request.budget, stop, display)
            return trace
        stop.defer()
        pipeline = WriteQueue(_open_store(destination, stored, outline), outline.writes)
        stack.callback(pipeline.abandon)  # it is closed by then, unless Ctrl-C came twice
        _announce(display, outline, host.place(), resuming=stored is not None)
        display.say(
            f"The trace will take {format_size(outline.schema.nbytes)} at {destination.target} "
            f"(memory budget {format_size(request.budget)})."
        )
        Sampling(request, destination, outline, pipeline, stop, display).run(host)
    return running_trace(pipeline, destination)


def _open_store(
    destination: Destination, stored: ExistingTrace | None, outline: Outline
) -> WriteSession:
    schema, plan = outline.schema, outline.writes
    if stored:
        return stored.reopen(schema, plan, stored.manifest.counts, run=outline.record)
    entries = 1 + len(outline.settings.chain_groups)
    fields = {"run": outline.record, "fingerprint": outline.fingerprint}
    return create_trace(destination, schema, plan, entries, outline.state_bytes, **fields)


def _announce(display: Display, outline: Outline, place: str, *, resuming: bool) -> None:
    settings, record = outline.settings, outline.record
    kind = "vectorized chain" if settings.vectorized else "chain"
    display.say(
        f"{'Resuming' if resuming else 'Sampling'} {plural(settings.chains, kind)} of "
        f"{settings.warmup:,} warmup + {settings.draws:,} draws with {record['kernel']}, "
        f"in {record['precision']} on {place}."
    )
