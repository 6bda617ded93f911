"""A run from end to end, and each way in which it can end."""

import contextlib

import jax

from tracekit.runner.checkpoints import Checkpoints
from tracekit.runner.compiling import preparing
from tracekit.runner.faults import model_errors
from tracekit.runner.frontends import own_precision
from tracekit.runner.loop import BlockLoop
from tracekit.runner.prepare import Prepared, prepare
from tracekit.runner.progress import Display, choose_display
from tracekit.runner.settings import Request
from tracekit.runner.stopping import Stop
from tracekit.runner.tally import Tally, plural
from tracekit.runner.until import check_points
from tracekit.runner.values import nbytes
from tracekit.runner.worker import Job
from tracekit.schema import Schema
from tracekit.sizes import MIB, format_size
from tracekit.trace.source import Source
from tracekit.trace.trace import Trace
from tracekit.writer.create import Destination, create_trace
from tracekit.writer.pipeline import Pipeline
from tracekit.writer.resume import Stored
from tracekit.writer.store import Store
from tracekit.writer.view import running_trace
from tracekit.writer.writer import noted_on

_QUICK_TO_COPY = 256 * MIB
_HEADER_BYTES = 128  # for each array in a checkpoint


def run(
    request: Request, destination: Destination, stored: Stored | None, stop: Stop, progress: bool
) -> Trace:
    precision = request.settings.precision or own_precision(request.model)
    display = choose_display(progress)
    with jax.enable_x64(precision == "float64") if precision else contextlib.nullcontext():
        with preparing(), display.preparing(), model_errors("Preparing the model", request.model):
            prepared = prepare(request, stored)
        if prepared is None:
            assert stored is not None
            display.say(f"{destination.target} already has these draws.")
            return Trace(Source(destination.info, destination.target, stored.manifest))
        stop.defer()
        request = prepared.request
        store = _open_store(request, destination, stored, prepared)
        pipeline = Pipeline(store, destination.target, prepared.plan.writes)
        try:
            _announce(display, request, destination, prepared, stored)
            _Sampling(request, destination, prepared, pipeline, stop, display).run()
        finally:
            pipeline.abandon()  # it is closed by now, unless Ctrl-C came twice
    return running_trace(pipeline, destination)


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


class _Sampling:
    """From the first transition to the verdict."""

    def __init__(
        self,
        request: Request,
        destination: Destination,
        prepared: Prepared,
        pipeline: Pipeline,
        stop: Stop,
        display: Display,
    ) -> None:
        self._request, self._destination, self._prepared = request, destination, prepared
        self._pipeline, self._stop, self._display = pipeline, stop, display
        settings, programs = request.settings, prepared.programs
        self._tally = tally = Tally(settings, pipeline, _draws_size(prepared.schema))
        self._checkpoints = Checkpoints(
            pipeline, programs, settings, prepared.behaviour, prepared.probes
        )
        job = Job(
            settings,
            programs.depth_limits,
            prepared.engines,
            pipeline,
            self._checkpoints,
            tally,
            stop,
            destination.commit_interval,
        )
        self._loop = BlockLoop(job, prepared.plan, lambda: display.update(tally), self._call_back)
        self._shortfall: str | None = None

    def run(self) -> None:
        try:
            with self._display.following(self._tally):
                self._stop.start_sampling()
                if reason := self._advance():
                    self._checkpoints.close("complete", reason)
                else:
                    quick = _finalizes_quickly(self._destination, self._tally)
                    self._checkpoints.close("stopped", str(self._stop.reason), finalize=quick)
        except BaseException as error:
            if not self._stop.forced:
                with noted_on(error):
                    failed = isinstance(error, Exception)
                    self._checkpoints.close("failed" if failed else "stopped", "error")
                self._display.say(self._tally.outcome())
            raise
        self._give_verdict()
        self._call_back()

    def _advance(self) -> str | None:
        """Why the run is complete; None if it was stopped."""
        settings, until, plan = self._request.settings, self._request.until, self._prepared.plan
        groups = {group.chains: group for group in self._checkpoints.groups}
        done = max(chain.draws for chain in self._tally.chains)
        for draws in (
            check_points(done, settings.draws, settings.thin) if until else [settings.draws]
        ):
            for chains in plan.rounds:
                self._loop.run([groups[each] for each in chains], draws)
            if any(chain.draws < draws for chain in self._tally.chains):
                return None
            if until is None:
                return "draws"
            self._loop.commit()
            with self._so_far() as trace:
                self._shortfall = until.shortfall(trace, plan.checks, self._is_stopping)
            if self._shortfall is None:
                return "converged"
            if self._stop.reason:
                return None
        return "unconverged"

    def _is_stopping(self) -> bool:
        self._stop.check_clock()
        return self._stop.reason is not None

    def _so_far(self) -> Trace:
        return running_trace(self._pipeline, self._destination)

    def _call_back(self) -> None:
        if self._request.callback is not None:
            try:
                answer = self._request.callback(self._so_far())
            except StopIteration:
                answer = True
            # Not just any truthy value: a callback may return what it drew or logged.
            single = (
                getattr(answer, "shape", None) == () and getattr(answer, "dtype", None) == "bool"
            )
            if answer is True or (single and answer):
                self._stop.request("callback")

    def _give_verdict(self) -> None:
        display, limits = self._display, self._prepared.programs.depth_limits
        self._stop.advice = outcome = self._tally.outcome()
        if self._pipeline.store.committed.status == "stopped":
            display.warn(outcome)
            return
        display.say(outcome)
        problems = self._tally.problems(limits and limits[1])
        if self._shortfall:
            problems.append(
                f"The run reached its cap of draws unconverged: {self._shortfall}. Resume it with "
                "more draws, or look at tracekit.summary for chains that disagree."
            )
        elif self._request.until:
            display.say("Every parameter meets the targets for ESS and R-hat.")
        for line in problems:
            display.warn(line)
        if not problems and limits:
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
    workers = prepared.plan.workers
    count = len(set(workers)) if len(set(workers)) > 1 else len(workers)
    where = f"{count} {'devices' if len(set(workers)) > 1 else 'threads'} of " * (count > 1)
    display.say(
        f"{'Resuming' if stored else 'Sampling'} {plural(settings.chains, kind)} of "
        f"{settings.warmup:,} warmup + {settings.draws:,} draws with {record['kernel']}, "
        f"in {record['precision']} on {where}{record['device']}."
    )
    display.say(
        f"The trace will take {format_size(prepared.schema.nbytes)} at {destination.target} "
        f"(memory budget {format_size(request.budget)})."
    )
