"""A run from end to end: prepare the sampler, open the trace, sample, and give a verdict."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from tracekit.budget import MIB, Budget, format_size
from tracekit.diagnostics.verdict import calls_for_warning, judge, judged_variables
from tracekit.errors import FormatError, ModelError, StalledError, TargetError, TracekitError
from tracekit.executors.dask import DaskExecutor
from tracekit.executors.interface import Executor, TaskContext
from tracekit.format.run_record import FIRST_BATCH_ENTRY, UNSTORED_DIGESTS
from tracekit.format.verdict import (
    UNMET_TARGET,
    VERDICT,
    Verdict,
    as_line,
    headline,
    stored_verdict,
)
from tracekit.machine import release_free_memory
from tracekit.progress import Display
from tracekit.read.source import StoredSource
from tracekit.read.view import TraceView
from tracekit.run.advice import advice_on
from tracekit.run.checkpoints import CheckpointManager
from tracekit.run.cluster import cluster_driver
from tracekit.run.loop import BlockLoop, RunContext
from tracekit.run.prepare import RunPlan, RunSpec, prepare_run
from tracekit.run.status import RunProgress
from tracekit.run.stopping import StopSignal
from tracekit.run.until import CHECK_CUT_SHORT, Until, check_points
from tracekit.samplers.interface import SamplerFactory
from tracekit.trace import Trace
from tracekit.validation import listing, plural, printable
from tracekit.write.create import create_trace
from tracekit.write.destination import Destination
from tracekit.write.queue import WriteQueue
from tracekit.write.resume import ExistingTrace
from tracekit.write.session import WriteSession
from tracekit.write.view import committed_source
from tracekit.write.writer import noted_on

MAX_QUICK_COPY_BYTES = 256 * MIB


class Driver(Protocol):
    """Advances a run's chains: `BlockLoop` in this process, or `ClusterDriver` on workers."""

    plan: RunPlan

    def describe_place(self) -> str:
        """Say where the chains run, such as "2 threads of cpu"."""

    def advance(self, run: RunContext, draws: int) -> None:
        """Take every chain to `draws` iterations, committing on the way, unless told to stop.

        However this ends, `run.checkpoints` then has all states that are worth committing.
        """


@dataclass
class Runner:
    """One call of `tracekit.sample`, after its arguments have been checked."""

    factory: SamplerFactory
    spec: RunSpec
    destination: Destination
    executor: Executor
    display: Display
    stop: StopSignal
    callback: Callable[[Trace], object] | None
    unmet_target: str | None = None
    """What the last check of `until` found wanting."""

    def execute(self, existing: ExistingTrace | None) -> Trace:
        """Sample into a new trace, or resume an existing one, and return it."""
        with contextlib.ExitStack() as stack:
            with self.display.spinner("Compiling the model"):
                driver = self._prepare(existing, stack)
            if driver is None:
                assert existing is not None
                info, target = self.destination.info, existing.destination.target
                self.display.say(f"{target} already has these draws.")
                source = StoredSource(info, target, existing.manifest)
                verdict = stored_verdict(existing.manifest)
                self._show(self._judge(TraceView(source)) if verdict is None else verdict)
                return Trace(source)
            self.stop.defer()
            queue = self._open_queue(driver.plan, existing)
            stack.callback(queue.abandon)  # it is closed by then, unless Ctrl-C came twice
            self._announce(driver, resuming=existing is not None)
            self._announce_replacement(queue.session)
            progress = RunProgress(driver.plan.settings, queue)
            self._sample(driver, queue, progress)
            self._say_how_it_ended(driver.plan, queue, progress)
            self._call_back(queue)
        release_free_memory()  # or what the run has freed would add to the caller's next peak
        return Trace(committed_source(queue))

    def _prepare(
        self, existing: ExistingTrace | None, stack: contextlib.ExitStack
    ) -> Driver | None:
        """Return the run's driver, or None if the existing trace has all that is asked for."""
        if isinstance(self.executor, DaskExecutor):
            return stack.enter_context(
                cluster_driver(self.executor, self.factory, self.spec, self.destination, existing)
            )
        prepared = prepare_run(self.factory, self.spec, existing)
        return BlockLoop(prepared) if prepared else None

    def _open_queue(self, plan: RunPlan, existing: ExistingTrace | None) -> WriteQueue:
        """Create or reopen the trace. The queue commits only when the checkpoints tell it to."""
        writes = plan.memory.writes
        if existing:
            counts = existing.manifest.counts
            session = existing.reopen(plan.schema, writes, counts, run=plan.record)
        else:
            session = create_trace(
                self.destination,
                plan.schema,
                writes,
                remedy="store less with var_names or thin",
                entries=FIRST_BATCH_ENTRY + len(plan.settings.batches),
                entry_bytes=plan.entry_bytes,
                run=plan.record,
                fingerprint=plan.fit.to_json(),
            )
        return WriteQueue(session, writes)

    def _announce(self, driver: Driver, *, resuming: bool) -> None:
        settings, record = driver.plan.settings, driver.plan.record
        chains = plural(settings.chains, "vectorized chain" if settings.vectorized else "chain")
        warmup = f"{'up to ' if settings.shortens_warmup else ''}{settings.warmup:,}"
        self.display.say(
            f"{'Resuming' if resuming else 'Sampling'} {chains} of {warmup} warmup + "
            f"{settings.draws:,} draws with {record['kernel']}, in {record['precision']} on "
            f"{driver.describe_place()}."
        )
        self.display.say(
            f"The trace will take {format_size(driver.plan.schema.nbytes)} at "
            f"{self.destination.target} (memory budget {format_size(self.spec.budget.total)})."
        )
        if settings.warm_start and not resuming:
            how = "keeps its metric" if settings.keeps_metric else "adapts from there"
            self.display.say(f"The chains start where the other trace ended, and warmup {how}.")
        if not resuming:
            for advice in advice_on(driver.plan):
                self.display.say(advice)

    def _announce_replacement(self, session: WriteSession) -> None:
        if session.destination.target.replaces is not None:
            when = "has its first draws, as the disk cannot hold both"
            self.display.say(
                f"The old trace stays until the new one "
                f"{when if session.is_short_of_room else 'is complete'}."
            )

    def _sample(self, driver: Driver, queue: WriteQueue, progress: RunProgress) -> None:
        """Advance the chains, and close the trace as complete, stopped or failed."""
        checkpoints = CheckpointManager(queue, driver.plan.settings)
        try:
            with self.display.follow(progress.current_status) as refresh:
                run = RunContext(
                    queue=queue,
                    checkpoints=checkpoints,
                    progress=progress,
                    stop=self.stop,
                    commit_interval=self.destination.commit_interval,
                    on_progress=refresh,
                    on_commit=lambda: self._call_back(queue),
                )
                self.stop.start_sampling()
                if reason := self._advance(driver, run):
                    self._examine(driver.plan, run)
                    checkpoints.close("complete", reason)
                else:
                    is_quick = _finalizes_quickly(self.destination, progress.bytes_written)
                    checkpoints.close("stopped", str(self.stop.reason), finalize=is_quick)
        except BaseException as error:
            if not self.stop.forced:
                with noted_on(error):
                    is_failure = isinstance(error, Exception)
                    checkpoints.close("failed" if is_failure else "stopped", "error")
                if _can_be_resumed_after(error):
                    self.display.say(progress.outcome())
            raise

    def _advance(self, driver: Driver, run: RunContext) -> str | None:
        """Return the reason why the run is complete, or None if it was stopped before that."""
        settings, until, chains = driver.plan.settings, self.spec.until, run.progress.chains
        if run.queue.session.is_short_of_room:
            driver.advance(run, min(settings.thin, settings.draws))
            run.commit()
            run.queue.call(lambda session: session.make_room())
        goals = [settings.draws]
        if until:
            done = max(chain.draws for chain in chains)
            goals = check_points(done, settings.draws, settings.thin)
        for draws in goals:
            driver.advance(run, draws)
            if any(chain.draws < draws for chain in chains):
                return None
            if until is None:
                return "draws"
            run.commit()
            self.unmet_target = self._check_targets(
                until, TraceView(committed_source(run.queue)), driver.plan
            )
            if self.unmet_target is None:
                return "converged"
            if self.stop.reason:
                return None
        return "unconverged"

    def _examine(self, plan: RunPlan, run: RunContext) -> None:
        """Commit all the draws, and then read them back for what the last commit stores."""
        results = run.checkpoints.results
        if self.unmet_target:
            results[UNMET_TARGET] = self.unmet_target
        run.checkpoints.commit()
        view = TraceView(committed_source(run.queue))
        if plan.schema.unstored and (digests := self._digests(view)):
            results[UNSTORED_DIGESTS] = digests
        if (verdict := self._judge(view)) is not None:
            results[VERDICT] = verdict.to_dict()

    def _digests(self, view: TraceView) -> Mapping[str, object]:
        """Return checksums of the deterministics that were not stored, for `with_model`."""
        digest = self.factory.digester(self.spec.request)
        # Without them the probes still serve, so this need not hold up a stop or fail the run.
        with contextlib.closing(view.source), contextlib.suppress(ModelError, InterruptedError):
            return self.executor.run(lambda _: digest(view), lambda: not self.stop.was_signalled())
        return {}

    def _check_targets(self, until: Until, view: TraceView, plan: RunPlan) -> str | None:
        task = functools.partial(until.unmet_target, view, plan.memory.until_bytes)
        try:
            return self.executor.run(task, lambda: not self.stop.is_due())
        except InterruptedError:
            return CHECK_CUT_SHORT

    def _call_back(self, queue: WriteQueue) -> None:
        if self.callback is None:
            return
        try:
            answer = self.callback(Trace(committed_source(queue)))
        except StopIteration:
            answer = True
        # Not just any truthy value: a callback may return what it drew or logged.
        is_flag = getattr(answer, "shape", None) == () and getattr(answer, "dtype", None) == "bool"
        if answer is True or (is_flag and answer):
            self.stop.request("callback")

    def _say_how_it_ended(self, plan: RunPlan, queue: WriteQueue, progress: RunProgress) -> None:
        self.stop.advice = outcome = progress.outcome()
        for failure, count in progress.failures.most_common():
            show = self.display.warn if failure.spoils_draws else self.display.say
            show(printable(f"{failure.message} ({plural(count, 'time')})"))
        if queue.session.committed.status == "stopped":
            self.display.warn(outcome)
            return
        self.display.say(outcome)
        if plan.settings.shortens_warmup:
            lengths = sorted({chain.warmup for chain in progress.chains})
            span = " to ".join(dict.fromkeys(f"{each:,}" for each in (lengths[0], lengths[-1])))
            self.display.say(f"Warmup took {span} iterations.")
        if sites := plan.settings.reparameterized:
            self.display.say(
                f"Warmup learnt the centring of {listing(sites)}. "
                "The draws are those of the model as you wrote it."
            )
        if self.spec.until and not self.unmet_target:
            self.display.say("Every parameter meets the targets for ESS and R-hat.")
        self._show(stored_verdict(queue.session.committed))

    def _judge(self, view: TraceView) -> Verdict | None:
        """Return the verdict, unless it is cut short. A failed check does not fail the run."""
        task = functools.partial(_judge_run, view, self.spec.budget)
        try:
            return self.executor.run(task, lambda: not self.stop.was_signalled())
        except InterruptedError:
            why = "it was cut short."
        except (TracekitError, OSError) as error:
            why = str(error)
        self.display.warn(
            f"The draws are stored, but their convergence could not be checked: {why} "
            "tracekit.diagnose gives the verdict."
        )
        return None

    def _show(self, verdict: Verdict | None) -> None:
        if verdict is None:
            return
        self.display.say(printable(f"{headline(verdict)} {verdict.checked}"))
        for finding in verdict.findings:
            show = self.display.warn if calls_for_warning(finding) else self.display.say
            show(printable(as_line(finding)))


def _judge_run(view: TraceView, budget: Budget, context: TaskContext) -> Verdict:
    """Read a run's latents back from the sink, and judge them."""
    release_free_memory()  # what sampling has freed would otherwise add to the peak
    share = Budget(budget.total // 2)  # The writer still holds the shards in which the chains end.
    with contextlib.closing(view.source):
        return judge(view, judged_variables(view), share, context.should_stop)


def _can_be_resumed_after(error: BaseException) -> bool:
    """Return False for a store that is stalled, damaged or taken over by another writer."""
    is_taken_over = isinstance(error.__cause__, TargetError)
    return not is_taken_over and not isinstance(error, StalledError | FormatError)


def _finalizes_quickly(destination: Destination, size: int) -> bool:
    """Return whether there is time to finalize a stopped trace of this size.

    Some sinks copy a trace to cut it short, and a scheduler's stop leaves no time for that. An
    upload is worth trying all the same.
    """
    copies = destination.info.finalize_copies and not destination.is_staged
    return not copies or size <= MAX_QUICK_COPY_BYTES
