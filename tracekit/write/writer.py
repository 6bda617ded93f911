"""`TraceWriter`: what any sampler calls to store its draws."""

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, cast

from numpy.typing import ArrayLike, NDArray

from tracekit.budget import parse_budget
from tracekit.errors import InputError, SinkError, warn
from tracekit.format.arrays import ArraySpec
from tracekit.format.chunks import WritePattern, WritePlan, plan_lockstep_writes, plan_writes
from tracekit.format.manifest import Status
from tracekit.format.state import encode_state
from tracekit.protocol import SinkInfo
from tracekit.read.trace import Trace
from tracekit.registry import choose_sink
from tracekit.schema import WARMUP_PREFIX, Schema
from tracekit.supervision import SupervisedSink
from tracekit.target import Location, resolve_target
from tracekit.validation import listing, mapping, seconds, suggestion, whole_number
from tracekit.waiting import preserve_interrupts
from tracekit.write.buffers import Lane
from tracekit.write.create import create_trace
from tracekit.write.destination import Destination
from tracekit.write.queue import WriteQueue, timed_out
from tracekit.write.resume import ExistingTrace
from tracekit.write.session import WriteSession
from tracekit.write.values import as_draws, describe_loss
from tracekit.write.view import running_trace

_RELEASE_TIMEOUT = 10.0  # seconds


class TraceWriter:
    """Writes draws to `target` in the background, holding no more than `memory_budget`.

    Draws are committed at least every `commit_interval` seconds. Leaving a `with` block
    finalizes the trace; leaving it by an exception keeps every appended draw too.

    With `resume`, it goes on with the trace at `target`, if there is one: from the last state
    that was given to `flush`, or else from the last commit.
    """

    def __init__(
        self,
        target: Location,
        schema: Schema,
        sink: str | SinkInfo | None = None,
        memory_budget: int | str = "64MiB",
        *,
        storage_options: Mapping[str, Any] | None = None,
        sink_options: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        resume: bool = False,
        commit_interval: float = 30.0,
        lockstep: bool = False,
    ) -> None:
        if not isinstance(schema, Schema):
            raise InputError(f"schema must be a tracekit.Schema, not {type(schema).__name__}.")
        budget = parse_budget(memory_budget)
        where = resolve_target(target, storage_options, sink_options)
        interval = seconds("commit_interval", commit_interval)
        destination = Destination(choose_sink(where, sink), where, overwrite, interval, resume)
        self._set_up(destination, schema)
        with ExistingTrace.find(self._destination) as stored:
            stored_shard = stored.shard_bytes if stored else 0
            if lockstep:
                plan = plan_lockstep_writes(schema, budget, stored_shard)
                remedy = "raise memory_budget"
            else:
                plan = plan_writes(schema, budget, WritePattern(schema.chains), stored_shard)
                remedy = "pass lockstep=True if all chains advance together"
            if stored is None:
                store = create_trace(self._destination, schema, plan, remedy)
            else:
                store = self._resume(stored, plan)
        self._lockstep = lockstep
        self._is_read_only = stored is not None and stored.unwritable is not None
        self._pipeline = WriteQueue(store, plan, interval)
        release = weakref.finalize(self, _release, self._pipeline, schema.draws, self._process)
        release.atexit = False

    def _set_up(self, destination: Destination, schema: Schema) -> None:
        self._destination, self._schema = destination, schema
        self._appending = threading.Lock()
        self._process = os.getpid()
        self._lockstep = False
        self._warned_of: set[str] = set()
        self.state: Any = None
        """The state that this writer resumed from, if any."""

    @property
    def chain_draws(self) -> tuple[int, ...]:
        """The draws after warmup that each chain has: its next is appended there."""
        return tuple(self._pipeline.staging.counts[False])

    @property
    def chain_warmup(self) -> tuple[int, ...]:
        return tuple(self._pipeline.staging.counts[True]) or (0,) * self._schema.chains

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

        With `chain=i` arrays lead with the draw axis, and with a range of chains, or None for
        all, they lead with (chain, draw).
        They may be reused once this returns. It blocks while the queue is full; after `timeout`
        seconds it raises `BackpressureTimeout` instead, having taken none of the draws.
        """
        self._check_process()
        chains = range(self._schema.chains)
        if isinstance(chain, range):
            if not chain or chain != chains[chain.start : chain.stop]:
                raise InputError(f"chain must be consecutive chains of {chains}, not {chain}.")
            chains, chain = chains[chain.start : chain.stop], None
        elif chain is not None:
            chain = whole_number("chain", chain, 0, len(chains) - 1)
            chains = range(chain, chain + 1)
        if self._lockstep and len(chains) < self._schema.chains:
            raise InputError(
                "With lockstep=True, each append needs all the chains. Leave out chain=, and pass "
                "arrays that lead with (chain, draw), or create the writer without lockstep."
            )
        if warmup and not self._schema.warmup:
            raise InputError("The schema has no room for warmup. Create it with warmup=<draws>.")
        lane = Lane(bool(warmup), chains)
        timeout = None if timeout is None else seconds("timeout", timeout)
        values = self._checked(lane, groups, one_chain=chain is not None)
        with self._appending if timeout is None else _within(timeout, self._appending):
            self._check_room(lane, values)
            self._warn_of_losses(lane, values)
            self._pipeline.put(lane, values, timeout)

    def flush(self, state: Any = None) -> None:
        """Commit now: when this returns, every appended draw survives a kill.

        `state` is the sampler's own after those draws, as numbers, text and arrays in lists and
        dicts. A writer that resumes the trace has it as `.state`.
        """
        self._check_process()
        if self._is_read_only:
            return
        with self._appending:
            if state is not None:
                counts = self._pipeline.staging.group_counts()
                parts = encode_state({"counts": counts, "state": state})
                self._pipeline.call(lambda store: store.save(0, parts))
            self._pipeline.commit()

    def finalize(self) -> Trace:
        """End the run, as "complete" or, if draws are missing, "stopped". May be called again."""
        self._check_process()
        self._pipeline.close(_final_status(self._pipeline, self._schema.draws))
        return running_trace(self._pipeline, self._destination)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.finalize()
        elif os.getpid() == self._process:
            interrupted = not isinstance(error, Exception)
            if interrupted:
                cast(SupervisedSink, self._pipeline.store.sink).request_stop()
            with noted_on(error):
                self._pipeline.close("stopped" if interrupted else "failed")

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise InputError(
                f"This process is a fork of the one that opened {self._destination.target}, and "
                "cannot write through its writer. Send the draws to that process, or give this "
                "one a writer and a target of its own."
            )

    def _warn_of_losses(self, lane: Lane, values: Mapping[str, NDArray[Any]]) -> None:
        for array in self._pipeline.staging.arrays[lane.warmup]:
            variable = array.path.removeprefix(WARMUP_PREFIX)
            if variable in self._warned_of:
                continue
            if loss := describe_loss(array, values[array.path]):
                warn(loss)
                self._warned_of.add(variable)

    def _resume(self, stored: ExistingTrace, plan: WritePlan) -> WriteSession:
        manifest, draws = stored.manifest, self._schema.draws
        if manifest.fingerprint:
            stored.refuse(["it was made by tracekit.sample, which can resume it"])
        stored.check_schema(self._schema, plan)
        stored.require_checkpoint()
        counts = manifest.counts
        if (most := max(counts["posterior"])) > draws:
            stored.refuse([f"it has {most:,} draws, and the schema has room for {draws:,}"])
        if (saved := stored.load(0)) is not None:
            self.state = saved["state"]
            if min(counts["posterior"]) < draws:  # what came after the state will come again
                counts = saved["counts"]
        if stored.unwritable and min(counts["posterior"]) == draws:
            return stored.hand_over(plan)
        before, after = _total_draws(manifest.counts), _total_draws(counts)
        if after < before and not stored.unwritable:
            warn(
                f"{self._destination.target} has {before:,} draws, but its last state was saved "
                f"at {after:,}, so the {before - after:,} after that are taken back. To keep "
                "them all next time, call flush(state=...) after the last append."
            )
        return stored.reopen(self._schema, plan, counts)

    def _checked(
        self, lane: Lane, groups: Mapping[str, Any], *, one_chain: bool
    ) -> dict[str, NDArray[Any]]:
        expected: dict[str, dict[str, ArraySpec]] = {}
        for array in self._pipeline.staging.arrays[lane.warmup]:
            expected.setdefault(array.group.removeprefix(WARMUP_PREFIX), {})[array.label] = array
        for group in groups.keys() - expected.keys():
            if groups[group] is not None and mapping(group, groups[group]):
                raise InputError(
                    f"The schema has no group of draws {group!r}. {suggestion(group, expected)}"
                )
        values = {}
        for group, arrays in expected.items():
            given = mapping(group, groups.get(group))
            for name in given.keys() - arrays.keys():
                raise InputError(f"{group} has no variable {name!r}. {suggestion(name, arrays)}")
            if missing := [name for name in arrays if name not in given]:
                raise InputError(
                    f"{group} lacks {listing(missing)}. Each append needs every variable."
                )
            for name, array in arrays.items():
                values[array.path] = as_draws(
                    array, given[name], None if one_chain else lane.chains
                )
        return values

    def _check_room(self, lane: Lane, values: Mapping[str, NDArray[Any]]) -> None:
        first, *others = self._pipeline.staging.arrays[lane.warmup]
        draws = values[first.path].shape[1]
        for other in others:
            if values[other.path].shape[1] != draws:
                raise InputError(
                    f"{first.label!r} has {draws} draws but {other.label!r} has "
                    f"{values[other.path].shape[1]}. Append the same number of each."
                )
        counts = self._pipeline.staging.counts[lane.warmup]
        chain = max(lane.chains, key=counts.__getitem__)
        if counts[chain] + draws > first.shape[1]:
            kind = "warmup" if lane.warmup else "draws"
            raise InputError(
                f"Chain {chain} has {counts[chain]} of the schema's {kind}={first.shape[1]}, "
                f"so {draws} more do not fit. Create the schema with room for them."
            )


def _total_draws(counts: Mapping[str, Sequence[int]]) -> int:
    """Count the draws of all chains, with any warmup that is stored."""
    return sum(counts["posterior"]) + sum(counts.get(WARMUP_PREFIX + "posterior", ()))


def _final_status(pipeline: WriteQueue, draws: int) -> Status:
    return "complete" if min(pipeline.staging.counts[False]) == draws else "stopped"


def _release(pipeline: WriteQueue, draws: int, process: int) -> None:
    """Finalize the trace of a writer that was dropped, which frees its lock."""
    if os.getpid() != process or not pipeline.is_open:
        return
    pipeline.request_close(_final_status(pipeline, draws), finalize=True)
    # The garbage collector may call this from anywhere, even from a thread that the sink needs.
    if not threading.current_thread().name.startswith("tracekit-"):
        pipeline.wait_until_closed(_RELEASE_TIMEOUT)
    warnings.warn(
        f"The writer of {pipeline.store.destination.target} was dropped without finalize(), so it "
        "was finalized now, and any error went unseen. Use it in a with block.",
        ResourceWarning,
        stacklevel=1,
    )


@contextlib.contextmanager
def noted_on(error: BaseException) -> Iterator[None]:
    """For saving what came before `error`, without hiding that error behind another."""
    try:
        yield
    except SinkError as failure:
        if failure.__cause__ is not error.__cause__:
            error.add_note(str(failure))


@contextlib.contextmanager
def _within(timeout: float, lock: threading.Lock) -> Iterator[None]:
    """Only where it is needed: unlike a plain `with`, Ctrl-C may leave the lock taken."""
    if not lock.acquire(timeout=timeout):
        raise timed_out(timeout)
    try:
        yield
    finally:
        lock.release()
