"""The `Sampler` that runs compiled JAX programs, for every kind of model that `sample` takes."""

import contextlib
import dataclasses
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np

from tracekit.budget import MIB
from tracekit.errors import Failure, ModelError, warn
from tracekit.format.chunks import draw_bytes
from tracekit.format.fit import Fit, pack_mask
from tracekit.format.manifest import Manifest
from tracekit.format.migrate import upgrade_state
from tracekit.format.schema import Schema
from tracekit.format.stat_names import with_both_names
from tracekit.machine import stop_keeping_large_blocks
from tracekit.models.arguments import Call, PyTree
from tracekit.models.checks import may_fail, model_errors
from tracekit.models.compiling import (
    Arithmetic,
    CompiledProgram,
    compile_for_few_runs,
    for_another_thread,
    local_devices,
    memory_of,
    runs_on_cpu,
)
from tracekit.models.data_checks import explain_bad_start
from tracekit.models.frontends import ModelCall, load_model, own_precision
from tracekit.models.identity import describe_model, digest, program_hash
from tracekit.models.interface import Model, seed_words
from tracekit.models.preparation import preparing
from tracekit.models.recall import Recipe
from tracekit.models.variables import nbytes
from tracekit.read.view import TraceView
from tracekit.samplers.blocks import BlockSummary, LoopLimits
from tracekit.samplers.choices import choose_settings, make_kernel
from tracekit.samplers.contents import build_schema
from tracekit.samplers.description import describe_environment
from tracekit.samplers.devices import (
    CompiledPrograms,
    free_memory,
    is_out_of_memory,
)
from tracekit.samplers.examiner import JaxExaminer
from tracekit.samplers.interface import (
    BLOCK_SECONDS,
    Arrays,
    BatchTooLarge,
    BlockLimits,
    BlockResult,
    Compiled,
    MemoryNeeds,
    RepeatBlock,
    Sampler,
    SamplerFactory,
    State,
    WarmupReport,
)
from tracekit.samplers.nuts.descent import MAX_GRADIENTS
from tracekit.samplers.nuts.desynchronised import DESYNCHRONISED_BLOCK_SECONDS
from tracekit.samplers.nuts.modes import MAX_CLIMB, STARTS
from tracekit.samplers.programs import BlockSize, Part, trace_programs
from tracekit.samplers.settings import Request
from tracekit.samplers.starts import Starts
from tracekit.samplers.states import leaves_of, tree_of

_USABLE_SHARE = 0.8  # of a device's free memory; its allocator fragments the rest
_LARGE_STATE = 16 * MIB
_LARGE_STATE_BLOCK_SECONDS = 1.0
"""Each block copies the state into fresh memory, which would slow short blocks down."""
_LARGE_DRAW = 4 * MIB
_LEARNING_COPIES = 3.5
_CHAINS_TO_START = 4
"""The start is compiled as if for so many chains, as a chain must not depend on their number."""
_MAX_KEPT_STARTS = 4 * MIB
"""Each batch is started once to check it. Up to this size, those states are kept for the run."""


class JaxSamplerFactory(SamplerFactory):
    """Makes a `JaxSampler`. It holds only the precision, so it pickles without the model."""

    def __init__(self, precision: str | None) -> None:
        """`precision` is the run's, if that is known before the model has been tried."""
        self._arithmetic = Arithmetic.current()._replace(x64=precision != "float32")

    def own_precision(self, model: object) -> str | None:
        """Return that of a PyMC model."""
        return own_precision(model)

    def digester(self, request: Request) -> Callable[[TraceView], Mapping[str, object]]:
        """Return what evaluates the model at some of a trace's draws."""
        from tracekit.models.matching import digest_unstored_of  # pandas is slow to import.

        return partial(digest_unstored_of, ModelCall(request.model, request.args, request.kwargs))

    def activate(self) -> contextlib.AbstractContextManager[object]:
        """Return the context that sets JAX's precision in this thread."""
        return self._arithmetic.active()

    @contextlib.contextmanager
    def prepare(self, request: Request, machines: int) -> Iterator[Sampler]:
        """Make the sampler. Inside the block, a foreign exception becomes a `ModelError`."""
        arithmetic = self._arithmetic._replace(x64=request.settings.precision == "float64")
        with arithmetic.active(), preparing(), model_errors("Preparing the model"):
            call, strategy = Call(request.args, request.kwargs), request.nuts.init_strategy
            model = load_model(request.model, call, sampled=True, init_strategy=strategy)
            with arithmetic._replace(needs_cpu=model.needs_cpu).active():
                yield JaxSampler(model, request, machines)


class JaxSampler:
    """Implements `Sampler`, which documents the methods."""

    def __init__(self, model: Model, request: Request, machines: int) -> None:
        self._model = model
        self.settings = choose_settings(self._model, request, machines)
        self._request = dataclasses.replace(request, settings=self.settings)
        self._kernel = make_kernel(self._model, self._request)
        self._starts = Starts(self._model, self._request)
        self._arithmetic, self._devices = Arithmetic.current(), local_devices()
        self._may_regroup = request.settings.group_size is None
        self._lock = threading.Lock()
        self._start: CompiledProgram | None = None
        self._kept_starts: dict[range, State] = {}

    def describe(self) -> dict[str, object]:
        info = self._kernel.info
        return {"kernel": info.name, **info.shown} | describe_environment(self._model)

    def fit(self) -> Fit:
        starts, masks = {"initial_values": digest(self._starts.initial_values)}, None
        with may_fail("Finding the masks"):
            masks = {name: pack_mask(each) for name, each in self._model.inspector.masks().items()}
        return dataclasses.replace(
            describe_model(self._model),
            masks=masks,
            program=program_hash(self._model),
            kernel={**self._kernel.info.fixed, **starts},
        )

    def schema(self, stored: Manifest | None) -> Schema:
        try:
            self._programs = programs = trace_programs(self._kernel, self._starts)
        except (ValueError, RuntimeError) as error:
            # NumPyro refuses an invalid constant without saying at which site.
            if fault := explain_bad_start(self._model, self._starts.hint(0)):
                raise fault from error
            raise
        self.examiner = JaxExaminer(self._model, programs)
        schema = build_schema(programs, self._request.contents, stored)
        self._names = [v.name for v in schema.variables if v.group == "posterior"]
        names = {variable.name for variable in schema.variables}
        self.own_likelihoods = [name for name in self._model.own_likelihoods if name in names]
        self._names += self.own_likelihoods
        self.stat_names = [v.name for v in schema.variables if v.group == "sample_stats"]
        self.examiner.prepare_probes(schema)
        if draw_bytes(schema) > _LARGE_DRAW:
            stop_keeping_large_blocks()  # or the heaps would grow with the draws that pass through
        return schema

    def compile(self, *, may_shrink: bool) -> Compiled:
        programs, chains = self._programs, self.settings.chains
        if is_large := programs.state_bytes > _LARGE_STATE:
            stop_keeping_large_blocks()  # or each thread would keep the states that it made
        size, with_start = programs.size, may_shrink  # A resumed run may need no start.
        while (fitting := self._compile_if_it_fits(size, with_start)) < size.part_size:
            if may_shrink and self._may_regroup:
                raise BatchTooLarge(math.ceil(chains / math.ceil(chains / fitting)))  # equal ones
            size = size._replace(part_size=fitting)
        if size != programs.size:
            warn(f"The device has too little free memory, so {_describe_size(size, programs.size)}")
        # A thread holds three states, and needs a little more for what they have learnt.
        learnt = int(_LEARNING_COPIES * nbytes(self._kernel.host_adaptation.learnt(programs.state)))
        needs = MemoryNeeds(
            thread_bytes=self._compiled[0].host_bytes(),
            state_bytes=programs.state_bytes,
            devices=1 if self._compiled[0].is_sharded else len(self._devices),
            on_cpu=runs_on_cpu(),
            floor_bytes=learnt + (programs.bytes_for_speed(self._traced) if runs_on_cpu() else 0),
        )
        seconds = _LARGE_STATE_BLOCK_SECONDS if is_large else BLOCK_SECONDS
        if programs.is_desynchronised:
            seconds = DESYNCHRONISED_BLOCK_SECONDS
        return Compiled(needs, seconds)

    def use_devices(self, count: int) -> None:
        self._compiled[1:] = self._compile_for(self._devices[1:count])

    def start(self, chains: range) -> State:
        programs = self._programs
        if (state := self._kept_starts.pop(chains, None)) is not None:
            return state
        with model_errors("Preparing the model"), self._compiled[0].active():
            if programs.start is None:
                with self._lock:
                    state = programs.start_eagerly(chains.start)
            else:
                with self._lock:  # It is compiled on first use, which a resumed run may not reach.
                    self._start = self._start or self._compile_start(programs.start)
                state = self._start(*programs.start_inputs(chains.start), programs.data)
            self.examiner.check_start(state, chains)
        if len(self.settings.batches) * programs.state_bytes <= _MAX_KEPT_STARTS:
            self._kept_starts[chains] = state
        return state

    def advance(
        self, state: State, limits: BlockLimits, device: int, spare: BlockResult | None
    ) -> tuple[State, BlockResult]:
        compiled, on_host = self._compiled[device], self._kernel.host_adaptation
        in_warmup, afterwards = self._kernel.info.depth_limits or (0, 0)
        pauses = [at for at in on_host.pauses if limits.warmup and at > limits.first]
        loop_limits = LoopLimits(
            first=limits.first,
            stop=min([limits.stop, *pauses]),
            keep_every=limits.keep_every,
            max_work=limits.max_work,
            tree_depth=in_warmup if limits.warmup else afterwards,
        )
        buffer = None
        if isinstance(spare, JaxBlock) and spare.compiled is compiled:
            buffer = spare.positions
        with self.running(compiled):
            state, positions, summary = compiled.advance(
                state, loop_limits, buffer, in_warmup=limits.warmup
            )
            if (done := int(summary.iterations)) in pauses:
                state = on_host.adapt(state, done)
            report = on_host.report(state) if limits.warmup else None
        return state, JaxBlock(self, compiled, positions, summary, report)

    def take_failures(self) -> Counter[Failure]:
        return self._model.inspector.take_failures()

    def state_to_arrays(self, state: State) -> Arrays:
        with self._arithmetic.active():
            return leaves_of(state)

    def state_from_arrays(self, arrays: Mapping[str, np.ndarray]) -> State:
        with self._arithmetic.active(), jax.default_device(self._devices[0]):
            return tree_of(upgrade_state(arrays), self._programs.state)

    @contextlib.contextmanager
    def running(self, compiled: CompiledPrograms) -> Iterator[None]:
        """Run on a device. If its memory runs out, shrink the blocks and raise `RepeatBlock`."""
        with model_errors("Sampling"), compiled.active():
            try:
                yield
            except Exception as error:
                if is_out_of_memory(error) and self._shrink(compiled):
                    raise RepeatBlock from error
                raise

    def _compile_for(self, devices: Sequence[jax.Device]) -> list[CompiledPrograms]:
        return [CompiledPrograms(self._programs, self._traced, self._names, d) for d in devices]

    def _compile_start(self, start: Recipe) -> CompiledProgram:
        searching = STARTS * MAX_CLIMB if self.settings.seeks_peak else 0
        runs = _CHAINS_TO_START * (MAX_GRADIENTS + searching)
        with self._arithmetic.active(), jax.default_device(self._devices[0]):
            return compile_for_few_runs(start, runs, reproducible=self.settings.reproducible)

    def _compile_if_it_fits(self, size: BlockSize, with_start: bool) -> int:
        """Compile for the first device. Return how many chains it has room to compute at once."""
        programs, device = self._programs, self._devices[0]
        self._traced = programs.for_block(self._names, size)
        try:
            with ThreadPoolExecutor(1, "tracekit-compile") as beside:  # on a core that is idle
                starting = None
                if with_start and programs.start and not self._start:
                    task = partial(self._compile_start, programs.start)
                    starting = beside.submit(for_another_thread(task))
                self._compiled = self._compile_for([device])
                self._start = starting.result() if starting else self._start
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if size.part_size > 1:
                return size.part_size // 2
            raise ModelError(
                "The device has too little free memory for this run's chains. Free some, or lower "
                "max_tree_depth."
            ) from error
        # There is a second buffer of positions, as one block is stored while the next is computed.
        needed = self._compiled[0].device_bytes() + nbytes(programs.positions(size.capacity))
        # The start takes all of a group's chains at once, so only smaller groups make room for it.
        if self._start and with_start and self._may_regroup:
            needed = max(needed, sum(memory_of(self._start)))
        if (free := free_memory(device)) is None or needed <= _USABLE_SHARE * free:
            return size.part_size
        return max(int(size.part_size * _USABLE_SHARE * free / needed), 1)

    def _shrink(self, failed: CompiledPrograms) -> bool:
        """Halve a block's memory after running out. Return False if it cannot be smaller."""
        with self._lock:
            if failed not in self._compiled:
                return True  # Another thread has done it.
            size = BlockSize(*(math.ceil(number / 2) for number in failed.size))
            if size == failed.size:
                return False
            with preparing(self._model):
                self._traced = self._programs.for_block(self._names, size)
                self._compiled = self._compile_for([each.device for each in self._compiled])
        warn(f"The device ran out of memory, so {_describe_size(size, self._programs.size)}")
        return True


def _describe_size(size: BlockSize, usual: BlockSize) -> str:
    """Say how a run goes on with less of a device's memory, and what that means for its draws."""
    how = "in smaller blocks"
    if size.part_size < usual.part_size:
        how += f", computing {size.part_size} of a group's {usual.part_size} chains at a time"
    return (
        f"the run continues {how}. The draws are valid, but may not match those of another run "
        "exactly."
    )


class JaxBlock:
    """Implements `BlockResult`. The kept positions stay on the device until they are read."""

    def __init__(
        self,
        sampler: JaxSampler,
        compiled: CompiledPrograms,
        positions: PyTree,
        done: BlockSummary,
        warmup: WarmupReport | None,
    ) -> None:
        self.warmup, self._is_warmup = warmup or WarmupReport(), warmup is not None
        self._sampler, self.compiled, self.positions = sampler, compiled, positions
        self.iterations, self.kept, self.work = int(done.iterations), int(done.kept), int(done.work)
        self.divergences, self.saturated = done.divergences, done.saturated
        self.step_size, self._stats = done.step_size, with_both_names(done.stats)

    def draws(self, chains: range, skip: int) -> Iterator[dict[str, Arrays]]:
        seed, thin = self._sampler.settings.seed, self._sampler.settings.thin
        kept_before = self.iterations // thin - self.kept
        place = seed_words(seed).view("int32"), chains.start, self._is_warmup, kept_before, thin
        for first in range(skip, self.kept, self.compiled.block):
            yield self._part(Part(first, min(self.compiled.block, self.kept - first), *place))

    def _part(self, part: Part) -> dict[str, Arrays]:
        first, count = part.first, part.count
        with self._sampler.running(self.compiled):
            groups = self.compiled.record(self.positions, part)
        for name in self._sampler.own_likelihoods:
            groups["log_likelihood"][name] = groups["posterior"].pop(name)
        groups["sample_stats"] = {
            name: self._stats[name][:, first : first + count] for name in self._sampler.stat_names
        }
        return {group: values for group, values in groups.items() if values}
