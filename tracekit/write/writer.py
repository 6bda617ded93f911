"""`TraceWriter`: what any sampler calls to store its draws."""

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self, cast

from numpy.typing import ArrayLike

from tracekit.budget import Budget
from tracekit.errors import InputError, ResumeError, SinkError, warn
from tracekit.format.chunks import WritePattern, WritePlan, plan_lockstep_writes, plan_writes
from tracekit.format.incoming import describe_wait
from tracekit.format.manifest import Status
from tracekit.format.schema import WARMUP_PREFIX, Schema
from tracekit.protocol import SinkInfo
from tracekit.registry import choose_sink
from tracekit.supervision import SupervisedSink
from tracekit.target import Location, resolve_target
from tracekit.trace import Trace
from tracekit.validation import seconds, whole_number
from tracekit.waiting import preserve_interrupts
from tracekit.write.create import create_trace
from tracekit.write.destination import Destination
from tracekit.write.queue import DrawCounts, Phase, WriteQueue, backpressure_timeout
from tracekit.write.resume import ExistingTrace, largest_shard
from tracekit.write.session import WriteSession
from tracekit.write.values import check_length, checked_values
from tracekit.write.view import committed_source

_RELEASE_TIMEOUT = 10.0  # seconds
_IN_STEP = "in_step"
"""The key that marks a state whose writer commits no draws without one until it is complete."""


class TraceWriter:
    """Writes any sampler's draws to `target` in the background, within `memory_budget`.

    Leaving a `with` block finalizes the trace. Leaving it by an exception keeps the draws too.
    Once `flush` has been given a state, draws are committed only with a state, or when the run is
    complete. So a resume never has to take a committed draw back.

    Args:
        overwrite: Replace the trace at `target`, once the new one is complete.
        resume: Continue the trace at `target`, if there is one. It continues from the last state
            that was given to `flush`, or else from the last commit.
        commit_interval: The most seconds that appended draws wait for a commit to begin.
        lockstep: Promise that every append has all the chains. They then share shards, which
            makes far fewer files when there are many chains or variables.
    """

    def __init__(
        self,
        target: Location,
        schema: Schema,
        sink: str | SinkInfo | None = None,
        memory_budget: int | str = "64MiB",
        *,
        storage_options: Mapping[str, object] | None = None,
        sink_options: Mapping[str, object] | None = None,
        overwrite: bool = False,
        resume: bool = False,
        commit_interval: float = 30.0,
        lockstep: bool = False,
    ) -> None:
        if not isinstance(schema, Schema):
            raise InputError(f"schema must be a tracekit.Schema, not {type(schema).__name__}.")
        budget = Budget.parse(memory_budget).total
        where = resolve_target(target, storage_options, sink_options)
        interval = seconds("commit_interval", commit_interval)
        destination = Destination(choose_sink(where, sink), where, overwrite, interval, resume)
        self.state: Any = None
        """The state that this writer resumed from, if any."""
        with ExistingTrace.find(destination) as existing:
            stored_shard = largest_shard(existing.manifest) if existing else 0
            if lockstep:
                plan = plan_lockstep_writes(schema, budget, stored_shard)
                remedy = "raise memory_budget"
            else:
                plan = plan_writes(schema, budget, WritePattern(schema.chains), stored_shard)
                remedy = "pass lockstep=True if all chains advance together"
            if existing:
                session = self._resume(existing, schema, plan)
            else:
                session = create_trace(destination, schema, plan, remedy)
        self._is_read_only = existing is not None and existing.unwritable is not None
        queue = WriteQueue(session, plan, None if any(session.committed.checkpoint) else interval)
        self._attach(queue, lockstep=lockstep)
        weakref.finalize(self, _release, self._queue, self._process).atexit = False

    def _attach(self, queue: WriteQueue, *, lockstep: bool) -> None:
        self._queue, self._lockstep, self._process = queue, lockstep, os.getpid()
        self._appending, self._is_finalized = threading.Lock(), False

    @property
    def chain_draws(self) -> tuple[int, ...]:
        """How many draws after warmup each chain has, which is where its next is appended."""
        return tuple(self._queue.buffers[Phase.SAMPLING].counts)

    @property
    def chain_warmup(self) -> tuple[int, ...]:
        """How many warmup draws each chain has."""
        return tuple(self._queue.buffers[Phase.WARMUP].counts)

    @preserve_interrupts()
    def append(
        self,
        *,
        chain: int | range | None = None,
        warmup: bool = False,
        timeout: float | None = None,
        **groups: Mapping[str, ArrayLike],
    ) -> None:
        """Add the next draws of every variable, as `posterior={...}, sample_stats={...}`.

        This blocks while the queue is full. The arrays may be reused once it returns.

        Args:
            chain: One chain, whose arrays lead with the draw axis. With a range of chains, or
                None for all of them, the arrays lead with (chain, draw).
            warmup: Store the draws in the `warmup_*` groups.
            timeout: Raise `BackpressureTimeout` after this many seconds of blocking, having taken
                none of the draws. The block must then fit the budget whole.
        """
        self._check_process()
        chains, phase = self._checked_chains(chain), Phase.WARMUP if warmup else Phase.SAMPLING
        buffers = self._queue.buffers[phase]
        if not buffers.arrays:
            raise InputError("The schema has no room for warmup. Create it with warmup=<draws>.")
        timeout = None if timeout is None else seconds("timeout", timeout)
        has_chain_axis = chain is None or isinstance(chain, range)
        values = checked_values(buffers.arrays, groups, len(chains) if has_chain_axis else None)
        with self._appending if timeout is None else _held_within(timeout, self._appending):
            check_length(buffers.arrays, values, chains, buffers.counts)
            self._queue.put(phase, chains, values, timeout)

    def flush(self, state: object = None) -> None:
        """Commit now. When this returns, every appended draw survives a kill.

        `state` is the sampler's own state after those draws: numbers, text and arrays, in lists
        and dicts. A writer that resumes the trace has it as `.state`. Once it has been given, each
        later flush needs it too.
        """
        self._check_process()
        if self._is_read_only:
            return
        with self._appending:
            if state is not None:
                counts = self._queue.group_counts()
                self._queue.commit_with_state({"counts": counts, "state": state, _IN_STEP: True})
            elif not _has_state(self._queue):
                self._queue.commit()
            elif _uncommitted_draws(self._queue):
                warn(
                    "flush() has committed nothing: a writer that has saved a state commits "
                    "draws only together with one. Call flush(state=...)."
                )

    def finalize(self) -> Trace:
        """End the run and return the trace. It is safe to call this again.

        The status is "complete", or "stopped" if some chain has fewer draws than the schema.
        """
        self._check_process()
        queue, status = self._queue, _final_status(self._queue)
        is_repeated, self._is_finalized = self._is_finalized, True
        queue.close(status, _final_counts(queue))
        if not is_repeated and queue.session.destination.target.replaces:
            warn(f"The run ended early. {describe_wait(queue.session.destination.target)}")
        if not is_repeated and (left_out := _uncommitted_draws(queue)):
            warn(
                f"The run ended early, so {queue.session.destination.target} ends at its last "
                f"state, and a resume makes the {left_out:,} draws after that again. To keep them, "
                "call flush(state=...) after the last append."
            )
        return Trace(committed_source(self._queue))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.finalize()
        elif os.getpid() == self._process:
            is_interrupt = not isinstance(error, Exception)
            if is_interrupt:
                cast(SupervisedSink, self._queue.session.sink).request_stop()
            with noted_on(error):
                status: Status = "stopped" if is_interrupt else "failed"
                self._queue.close(status, _final_counts(self._queue))

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise InputError(
                f"This process is a fork of the one that opened "
                f"{self._queue.session.destination.target}, and cannot use its writer. Send the "
                "draws to that process, or give this one a writer and a target of its own."
            )

    def _checked_chains(self, chain: int | range | None) -> range:
        """Return the chains that `append`'s argument names."""
        every = chains = range(len(self._queue.buffers[Phase.SAMPLING].counts))
        if isinstance(chain, range):
            chains = every[chain.start : chain.stop]
            if not chain or chain != chains:
                raise InputError(f"chain must be consecutive chains within {every}, not {chain}.")
        elif chain is not None:
            chain = whole_number("chain", chain, 0, len(every) - 1)
            chains = range(chain, chain + 1)
        if self._lockstep and chains != every:
            raise InputError(
                "With lockstep=True, each append needs all the chains. Leave out chain=, and pass "
                "arrays that lead with (chain, draw), or create the writer without lockstep."
            )
        return chains

    def _resume(self, existing: ExistingTrace, schema: Schema, plan: WritePlan) -> WriteSession:
        """Load the saved state, and reopen the trace at the draws that came before it."""
        counts = stored = existing.manifest.counts
        if existing.manifest.fingerprint:
            existing.refuse(["it was made by tracekit.sample, so resume it with that"])
        existing.check_schema(schema, plan)
        existing.require_checkpoint()
        if (most := max(stored["posterior"])) > schema.draws:
            existing.refuse([f"it has {most:,} draws, but the schema has only {schema.draws:,}"])
        is_finished = min(stored["posterior"]) == schema.draws
        if (saved := existing.load(0)) is not None:
            self.state = saved["state"]
            if not is_finished:
                counts = _counts_to_resume_from(existing, saved)
        if existing.unwritable and is_finished:
            return existing.keep_open()
        return existing.reopen(schema, plan, counts)


def _counts_to_resume_from(
    existing: ExistingTrace, saved: Mapping[str, Any]
) -> Mapping[str, tuple[int, ...]]:
    """Return the counts at a saved state. Only an earlier release's trace may be cut to them."""
    existing.require_writable()
    stored, target = existing.manifest.counts, existing.destination.target
    counts: Mapping[str, tuple[int, ...]] = saved["counts"]
    groups = stored.keys() & {"posterior", WARMUP_PREFIX + "posterior"}
    before, after = (sum(sum(each[group]) for group in groups) for each in (stored, counts))
    gap = f"{target} has {before:,} draws, but its last state was saved at {after:,}"
    if after < before and saved.get(_IN_STEP):
        raise ResumeError(
            f"{gap}, so it cannot be extended. Nothing was changed. A run can be extended if it "
            "calls flush(state=...) after its last append."
        )
    if after < before:
        warn(f"{gap}, so the {before - after:,} after that are taken back, to be made again.")
    return counts


def writer_into(queue: WriteQueue) -> TraceWriter:
    """Return a writer that only appends to this queue. Its caller commits and closes the queue."""
    writer = TraceWriter.__new__(TraceWriter)
    writer._attach(queue, lockstep=False)
    return writer


@contextlib.contextmanager
def noted_on(error: BaseException) -> Iterator[None]:
    """Turn a failure to save the draws before `error` into a note on it, so as not to hide it."""
    try:
        yield
    except SinkError as failure:
        if failure.__cause__ is not error.__cause__:
            error.add_note(str(failure))


def _final_status(queue: WriteQueue) -> Status:
    """Return "complete" if every chain has all its draws, and otherwise "stopped"."""
    buffers = queue.buffers[Phase.SAMPLING]
    return "complete" if min(buffers.counts) == buffers.arrays[0].shape[1] else "stopped"


def _has_state(queue: WriteQueue) -> bool:
    """Return whether the writer has a state, after which draws are committed only with one."""
    return queue.commit_interval is None


def _uncommitted_draws(queue: WriteQueue) -> int:
    """Return how many draws were appended after the last commit."""
    committed = queue.session.committed.counts
    return sum(
        sum(buffers.counts) - sum(committed.get(phase.value + "posterior", ()))
        for phase, buffers in queue.buffers.items()
    )


def _final_counts(queue: WriteQueue) -> DrawCounts | None:
    """Return the counts for the last commit: None for all the draws, or {} for no further one."""
    return {} if _has_state(queue) and _final_status(queue) != "complete" else None


def _release(queue: WriteQueue, process: int) -> None:
    """Finalize the trace of a writer that was dropped, which frees its lock."""
    if os.getpid() != process or queue.is_closed:
        return
    queue.request_close(_final_status(queue), _final_counts(queue))
    # The garbage collector may call this from anywhere, even from a thread that the sink needs.
    if not threading.current_thread().name.startswith("tracekit-"):
        queue.wait_until_closed(_RELEASE_TIMEOUT)
    warnings.warn(
        f"The writer of {queue.session.destination.target} was dropped without finalize(), so it "
        "was finalized now, and any error went unseen. Use it in a with block.",
        ResourceWarning,
        stacklevel=1,
    )


@contextlib.contextmanager
def _held_within(timeout: float, lock: threading.Lock) -> Iterator[None]:
    """Hold a lock, or time out. Prefer a plain `with`, as Ctrl-C in here may leave it taken."""
    if not lock.acquire(timeout=timeout):
        raise backpressure_timeout(timeout)
    try:
        yield
    finally:
        lock.release()
