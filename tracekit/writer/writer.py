"""`TraceWriter`: what any sampler calls to store its draws."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tracekit.arrays import ArraySpec
from tracekit.checks import describe, listing, mapping, seconds, suggestion, whole_number
from tracekit.encoding.state import encode_state
from tracekit.errors import InputError, SinkError
from tracekit.layout.chunks import Arrival, WritePlan, plan_writes
from tracekit.protocol import SinkInfo
from tracekit.registry import choose_sink
from tracekit.schema import WARMUP_PREFIX, Schema
from tracekit.sizes import parse_budget
from tracekit.target import Location, resolve_target
from tracekit.trace.trace import Trace
from tracekit.writer.create import Destination, create_trace
from tracekit.writer.pipeline import Pipeline, timed_out
from tracekit.writer.resume import Stored
from tracekit.writer.staging import Lane
from tracekit.writer.store import Store
from tracekit.writer.view import running_trace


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
    ) -> None:
        if not isinstance(schema, Schema):
            raise InputError(f"schema must be a tracekit.Schema, not {type(schema).__name__}.")
        budget, arrival = parse_budget(memory_budget), Arrival(active=schema.chains)
        where = resolve_target(target, storage_options, sink_options)
        interval = seconds("commit_interval", commit_interval)
        self._destination = Destination(
            choose_sink(where, sink), where, overwrite, interval, resume
        )
        self._schema = schema
        self._appending = threading.Lock()
        self.state: Any = None
        """The state that this writer resumed from, if any."""
        with Stored.find(self._destination) as stored:
            plan = plan_writes(schema, budget, arrival, stored.shard_bytes if stored else 0)
            if stored is None:
                store = create_trace(self._destination, schema, plan)
            else:
                store = self._resume(stored, plan)
        self._pipeline = Pipeline(store, where, plan, interval)

    @property
    def chain_draws(self) -> tuple[int, ...]:
        """The draws after warmup that each chain has: its next is appended there."""
        return tuple(self._pipeline.staging.counts[False])

    @property
    def chain_warmup(self) -> tuple[int, ...]:
        return tuple(self._pipeline.staging.counts[True]) or (0,) * self._schema.chains

    def append(
        self,
        *,
        chain: int | None = None,
        warmup: bool = False,
        timeout: float | None = None,
        **groups: Mapping[str, ArrayLike],
    ) -> None:
        """Add the next draws of every variable, as `posterior={...}, sample_stats={...}`.

        With `chain=i` arrays lead with the draw axis, and with `chain=None` with (chain, draw).
        They may be reused once this returns. It blocks while the queue is full; after `timeout`
        seconds it raises `BackpressureTimeout` instead, having taken none of the draws.
        """
        chains = range(self._schema.chains)
        if chain is not None:
            chain = whole_number("chain", chain, 0, len(chains) - 1)
            chains = range(chain, chain + 1)
        if warmup and not self._schema.warmup:
            raise InputError("The schema has no room for warmup. Create it with warmup=<draws>.")
        lane = Lane(bool(warmup), chains)
        timeout = None if timeout is None else seconds("timeout", timeout)
        values = self._checked(lane, groups, one_chain=chain is not None)
        with self._appending if timeout is None else _within(timeout, self._appending):
            self._check_room(lane, values)
            self._pipeline.put(lane, values, timeout)

    def flush(self, state: Any = None) -> None:
        """Commit now: when this returns, every appended draw survives a kill.

        `state` is the sampler's own after those draws, as numbers, text and arrays in lists and
        dicts. A writer that resumes the trace has it as `.state`.
        """
        with self._appending:
            if state is not None:
                counts = self._pipeline.staging.group_counts()
                parts = encode_state({"counts": counts, "state": state})
                self._pipeline.call(lambda store: store.save(0, parts))
            self._pipeline.commit()

    def finalize(self) -> Trace:
        """End the run, as "complete" or, if draws are missing, "stopped". May be called again."""
        full = min(self._pipeline.staging.counts[False]) == self._schema.draws
        self._pipeline.close("complete" if full else "stopped")
        return running_trace(self._pipeline, self._destination)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.finalize()
        else:
            with noted_on(error):
                self._pipeline.close("failed" if isinstance(error, Exception) else "stopped")

    def _resume(self, stored: Stored, plan: WritePlan) -> Store:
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
                values[array.path] = _as_draws(array, given[name], one_chain)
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


def _as_draws(array: ArraySpec, given: Any, one_chain: bool) -> NDArray[Any]:
    """`given` as a view that leads with (chain, draw), if it fits `array`."""
    try:
        values = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise InputError(f"{array.label!r} is not an array ({describe(error)}).") from error
    shape, chains = array.shape[2:], () if one_chain else array.shape[:1]
    lead = len(chains) + 1
    if values.ndim < lead or values.shape[lead:] != shape or values.shape[: lead - 1] != chains:
        wanted = ", ".join(map(str, (*chains, "draws", *shape)))
        hint = "" if one_chain else " For one chain's draws, pass chain=i."
        raise InputError(f"{array.label!r} has the shape {values.shape}, not ({wanted}).{hint}")
    if values.size and not _fits(values, array.numpy_dtype):
        raise InputError(
            f"{array.label!r} is declared as {array.dtype}, which cannot hold these "
            f"{values.dtype} values. Convert them, or declare another dtype."
        )
    return values[None] if one_chain else values


def _fits(values: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    """Rounding to a narrower float is what the schema asked for; any other change is a mistake."""
    if values.dtype.kind in "iu" and dtype.kind in "iu" and not np.can_cast(values.dtype, dtype):
        limits = np.iinfo(dtype)
        return limits.min <= int(values.min()) and int(values.max()) <= limits.max
    return bool(np.can_cast(values.dtype, dtype, "same_kind"))
