"""The block loop: advance a batch of chains by one block, append its draws, and repeat.

The chains run on threads of their own. The caller's thread stays free to take signals, show
progress and commit, however long one transition takes. A cluster's workers run this same loop.
"""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from tracekit.errors import ModelError, SinkError
from tracekit.format.run_record import ChainProgress
from tracekit.machine import release_free_memory
from tracekit.run.checkpoints import CheckpointManager
from tracekit.run.prepare import PreparedRun
from tracekit.run.status import RunProgress
from tracekit.run.stopping import StopSignal
from tracekit.samplers.interface import BlockLimits, BlockResult, RepeatBlock, State
from tracekit.samplers.settings import MAX_ITERATIONS
from tracekit.write.queue import WriteQueue
from tracekit.write.writer import writer_into

MIN_BLOCK_SECONDS = 0.01
MAX_BLOCK_GROWTH = 4  # from one block to the next, in case the last was quick by chance
MAX_BLOCK_WORK = 2**29  # a sampler may count its work in 32 bits
POLL_SECONDS = 0.1


@dataclass
class RunContext:
    """The writer, checkpoints, progress counters and stop signal that a running sampler shares."""

    queue: WriteQueue
    """What is behind `writer`, the `TraceWriter` that the draws are appended to."""
    checkpoints: CheckpointManager
    progress: RunProgress
    stop: StopSignal
    commit_interval: float
    on_progress: Callable[[], None]
    on_commit: Callable[[], None] | None
    """None on a cluster's worker, which leaves committing to the client."""

    def __post_init__(self) -> None:
        self.writer = writer_into(self.queue)
        self.next_commit = time.monotonic() + self.commit_interval if self.on_commit else math.inf

    def commit(self) -> None:
        """Commit the states that were saved since the last commit, if there are any."""
        if self.on_commit and not self.checkpoints.is_committed:
            self.next_commit = time.monotonic() + self.commit_interval
            self.checkpoints.commit()
            if not self.stop.reason:
                self.on_commit()


class ChainSnapshot(NamedTuple):
    """A batch's state and its chains' progress, taken at the end of a block."""

    state: State | None
    """None if the batch has not advanced since the loop took it up."""
    progress: Sequence[ChainProgress]


@dataclass
class ChainBatch:
    """Chains that advance together. One thread replaces `snapshot`, and any may read it."""

    chains: range
    snapshot: ChainSnapshot
    """The latest for which every earlier draw has reached the writer, so that it can be saved."""

    @property
    def draws(self) -> int:
        """The iterations after warmup that are done."""
        return self.snapshot.progress[0].draws


class BlockLoop:
    """Advances chains in this process, on as many threads as the memory plan allows."""

    def __init__(self, prepared: PreparedRun) -> None:
        self.plan = prepared.plan
        self._sampler, self._probes = prepared.sampler, prepared.plan.probes
        self._threads = [ChainThread(prepared, device) for device in self.plan.memory.devices]

    def describe_place(self) -> str:
        """Say where the chains run, such as "2 threads of cpu"."""
        devices, kind = self.plan.memory.devices, self.plan.record["device"]
        if len(set(devices)) > 1:
            return f"{len(set(devices))} devices of {kind}"
        return f"{len(devices)} threads of {kind}" if len(devices) > 1 else str(kind)

    def advance(self, run: RunContext, draws: int) -> None:
        """Take every chain to `draws` iterations after warmup, unless told to stop."""
        for batches in self.plan.memory.rounds:
            self.advance_batches(run, batches, draws)

    def advance_batches(self, run: RunContext, batches: Sequence[range], draws: int) -> None:
        """Take some batches to `draws`. However that ends, their states are saved, and dropped."""
        saved = run.checkpoints.saved
        unfinished = [
            ChainBatch(chains, ChainSnapshot(None, saved[chains.start : chains.stop]))
            for chains in batches
            if saved[chains.start].draws < draws
        ]
        if not unfinished or run.stop.reason:
            return
        release_free_memory()
        self._sampler.take_failures()  # Those of the checks are no part of the run.
        try:
            self._run_threads(run, unfinished, draws)
        except BaseException:
            if not run.stop.forced:
                with contextlib.suppress(SinkError):  # the last commit reports it
                    self._save_states(run, unfinished)
            raise
        run.progress.failures += self._sampler.take_failures()
        self._save_states(run, unfinished)

    def _run_threads(self, run: RunContext, batches: list[ChainBatch], draws: int) -> None:
        threads = self._threads[: len(batches)]
        waiting = deque(batches[len(threads) :])
        # The batches take turns, so that each commit advances all of them.
        turn_seconds = run.commit_interval * len(threads) / len(batches)
        errors: list[BaseException] = []

        def work(thread: ChainThread, first: ChainBatch, ended: threading.Event) -> None:
            try:
                thread.take_turns(run, first, waiting, draws, turn_seconds)
            except BaseException as error:
                errors.append(error)
                run.stop.request("error")
            finally:
                ended.set()

        endings = [threading.Event() for _ in threads]
        for args in zip(threads, batches, endings, strict=False):
            threading.Thread(target=work, args=args, name="tracekit-chains", daemon=True).start()
        try:
            for ended in endings:
                self._supervise(run, batches, ended)
        except BaseException:
            run.stop.request("error")
            if not run.stop.forced:
                for ended in endings:
                    ended.wait()
            raise
        if errors:
            raise errors[0]

    def _supervise(
        self, run: RunContext, batches: list[ChainBatch], ended: threading.Event
    ) -> None:
        """Show progress, and commit whenever that is due, until a thread has ended."""
        has_ended = False
        while not has_ended:
            until_commit = max(run.next_commit - time.monotonic(), MIN_BLOCK_SECONDS)
            has_ended = ended.wait(min(until_commit, POLL_SECONDS))
            run.on_progress()
            if not run.stop.is_due() and time.monotonic() >= run.next_commit:
                self._save_states(run, batches)
                run.commit()

    def _save_states(self, run: RunContext, batches: list[ChainBatch]) -> None:
        """Save the state of each batch that has advanced, and probe the model at the last one."""
        latest = None
        for batch in batches:
            state, progress = batch.snapshot
            if progress[0] != run.checkpoints.saved[batch.chains.start]:
                run.checkpoints.save(batch.chains, self._sampler.state_to_arrays(state), progress)
                latest = state
        if latest is not None:
            with contextlib.suppress(ModelError):  # if the model is failing, the last probe stays
                self._probes = [*self._probes[:1], self._sampler.examiner.probe(latest)]
            run.checkpoints.new_probes = self._probes


class ChainThread:
    """One thread's share of the loop: it advances one batch at a time, on one device."""

    def __init__(self, prepared: PreparedRun, device: int) -> None:
        self._sampler, self._settings = prepared.sampler, prepared.plan.settings
        self._device, self._overlap = device, prepared.plan.memory.overlap
        self._block_seconds = prepared.plan.block_seconds
        self.max_work = {"warmup": 1, "sampling": 1}
        """The work that fits a block in each phase, which is learnt by timing them."""

    def take_turns(
        self,
        run: RunContext,
        batch: ChainBatch,
        waiting: deque[ChainBatch],
        draws: int,
        turn_seconds: float,
    ) -> None:
        """Advance `batch`, and then the waiting ones in turn, until all have `draws` iterations."""
        while not run.stop.reason:
            deadline = time.monotonic() + turn_seconds
            try:
                self._take_turn(run, batch, draws, waiting, deadline)
            except RepeatBlock:
                continue
            run.queue.seal(batch.chains)  # These chains get no draws for a while.
            if batch.draws < draws:
                waiting.append(batch)
            try:
                batch = waiting.popleft()
            except IndexError:
                return

    def _take_turn(
        self,
        run: RunContext,
        batch: ChainBatch,
        draws: int,
        waiting: deque[ChainBatch],
        deadline: float,
    ) -> None:
        """Advance a batch block by block, until it is done or must make way for a waiting one."""
        state, progress = self._state_of(run, batch), batch.snapshot.progress
        spare: BlockResult | None = None
        appending: Future[BlockResult] | None = None
        with ThreadPoolExecutor(1, "tracekit-store") as background:
            while progress[0].draws < draws and not run.stop.reason:
                started, limits = time.perf_counter(), self._limits(progress[0], draws)
                if not limits.warmup and progress[0].rounding is None:
                    rounding = self._sampler.examiner.measure_rounding(state)
                    progress = [chain._replace(rounding=rounding) for chain in progress]
                state, block = self._sampler.advance(state, limits, self._device, spare)
                progress = _progress_after(progress, block, limits.warmup)
                arguments = run, batch, block, limits.warmup, ChainSnapshot(state, progress)
                if self._overlap:
                    spare = appending.result() if appending else None
                    appending = background.submit(self.append_block, *arguments)
                else:
                    spare = self.append_block(*arguments)
                self.resize_blocks(run, limits, block.work, time.perf_counter() - started)
                if waiting and time.monotonic() >= deadline:
                    break
            if appending:
                appending.result()

    def append_block(
        self,
        run: RunContext,
        batch: ChainBatch,
        block: BlockResult,
        warmup: bool,
        snapshot: ChainSnapshot,
    ) -> BlockResult:
        """Hand a block's draws to the writer, and only then allow its state to be saved."""
        chains, writer = batch.chains, run.writer
        if block.kept:
            # A block that is repeated for want of memory may have been appended in part.
            appended = (writer.chain_warmup if warmup else writer.chain_draws)[chains.start]
            before_block = block.iterations // self._settings.thin - block.kept
            for part in block.draws(chains, skip=appended - before_block):
                groups = {
                    group: {name: values[: len(chains)] for name, values in arrays.items()}
                    for group, arrays in part.items()
                }
                writer.append(chain=chains, warmup=warmup, timeout=None, **groups)
                del part, groups  # the budget has room for only one part at a time
        batch.snapshot = snapshot
        run.progress.update(chains, snapshot.progress)
        return block

    def resize_blocks(self, run: RunContext, last: BlockLimits, work: int, seconds: float) -> None:
        """Set the next block's work from the time that the last took, appending included."""
        wanted = min(max(run.commit_interval / 2, MIN_BLOCK_SECONDS), self._block_seconds)
        fitting = max(int(work * wanted / max(seconds, 1e-6)), 1)
        phase = "warmup" if last.warmup else "sampling"
        self.max_work[phase] = min(fitting, MAX_BLOCK_GROWTH * last.max_work, MAX_BLOCK_WORK)

    def _state_of(self, run: RunContext, batch: ChainBatch) -> State:
        state, progress = batch.snapshot
        if state is not None:
            return state
        if progress[0].has_started:
            return self._sampler.state_from_arrays(run.checkpoints.load(batch.chains))
        return self._sampler.start(batch.chains)

    def _limits(self, chain: ChainProgress, draws: int) -> BlockLimits:
        """Return the next block's limits. This is where a run passes from warmup to sampling."""
        settings = self._settings
        if chain.warmup_left(settings.warmup):
            return BlockLimits(
                warmup=True,
                first=chain.warmup,
                stop=settings.warmup,
                keep_every=settings.thin if settings.save_warmup else MAX_ITERATIONS + 1,
                max_work=self.max_work["warmup"],
            )
        return BlockLimits(
            warmup=False,
            first=chain.draws,
            stop=draws,
            keep_every=settings.thin,
            max_work=self.max_work["sampling"],
        )


def _progress_after(
    before: Sequence[ChainProgress], block: BlockResult, warmup: bool
) -> list[ChainProgress]:
    """Return the progress of a batch's chains after one more block."""
    after = []
    for index, chain in enumerate(before):
        step_size = float(block.step_size[index])
        chain = chain._replace(step_size=step_size if math.isfinite(step_size) else None)
        if warmup:
            length, gains = block.warmup
            chain = chain._replace(
                warmup=block.iterations,
                warmup_length=length,
                mode_gain=0.0 if gains is None else float(gains[index]),
            )
        else:
            chain = chain._replace(
                draws=block.iterations,
                divergences=chain.divergences + int(block.divergences[index]),
                saturated=chain.saturated + int(block.saturated[index]),
            )
        after.append(chain)
    return after
