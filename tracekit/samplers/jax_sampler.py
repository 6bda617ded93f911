"""The `Sampler` that runs compiled JAX programs, for every kind of model that `sample` takes."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tracekit.errors import ModelError
from tracekit.format.manifest import Manifest
from tracekit.format.run_record import environment
from tracekit.format.stat_names import with_both_names
from tracekit.models.compiling import preparing
from tracekit.models.faults import bad_site, check_start, model_errors
from tracekit.models.fingerprint import describe_run, fingerprint
from tracekit.models.frontends import own_precision, problem_for
from tracekit.models.indexes import warn_of_bad_indexes
from tracekit.models.narrowing import warn_of_wrapped_integers
from tracekit.samplers.checksum import Behaviour
from tracekit.samplers.choices import choose, devices
from tracekit.samplers.contents import build_schema
from tracekit.samplers.engines import Engine, Engines, free_memory, is_out_of_memory
from tracekit.samplers.interface import (
    Arrays,
    BatchTooLarge,
    BlockLimits,
    BlockResult,
    MemoryNeeds,
    Probe,
    RepeatBlock,
    Sampler,
    SamplerFactory,
    State,
)
from tracekit.samplers.programs import Limits, Stride, trace_programs
from tracekit.samplers.settings import Request
from tracekit.samplers.states import leaves_of, tree_of
from tracekit.samplers.values import nbytes
from tracekit.schema import Schema

_USABLE = 0.8  # of a device's free memory; its allocator fragments the rest


class JaxSamplerFactory(SamplerFactory):
    """Makes a `JaxSampler`. It holds only the precision, so it pickles without the model."""

    def __init__(self, model: object, precision: str | None = None) -> None:
        """Use `precision` if it is given, or else a PyMC model's own, or else JAX's present one."""
        precision = precision or own_precision(model)
        self._x64 = precision == "float64" if precision else bool(jax.enable_x64.value)

    def activate(self) -> contextlib.AbstractContextManager[object]:
        """Return the context that sets JAX's precision in this thread."""
        context: contextlib.AbstractContextManager[object] = jax.enable_x64(self._x64)
        return context

    @contextlib.contextmanager
    def prepare(self, request: Request, machines: int) -> Iterator[Sampler]:
        """Make the sampler. Inside the block, a foreign exception becomes a `ModelError`."""
        with self.activate(), preparing(), model_errors("Preparing the model", request.model):
            yield JaxSampler(request, machines)


class JaxSampler:
    """Implements `Sampler`, which documents the methods."""

    def __init__(self, request: Request, machines: int) -> None:
        self._problem = problem_for(request)
        self.settings = choose(self._problem, machines)
        self._problem.settle(self.settings)
        self._x64, self._devices = bool(jax.enable_x64.value), devices()

    def describe(self) -> dict[str, Any]:
        left_out = {*vars(self.settings), "until"} - {"precision"}
        return {k: v for k, v in describe_run(self._problem).items() if k not in left_out}

    def fingerprint(self) -> dict[str, Any]:
        return fingerprint(self._problem)

    def schema(self, stored: Manifest | None) -> Schema:
        problem = self._problem
        try:
            self._programs = programs = trace_programs(problem)
        except (ValueError, RuntimeError) as error:
            # NumPyro refuses an invalid constant without saying at which site.
            if fault := bad_site(problem, chain=0):
                raise fault from error
            raise
        schema = build_schema(problem, programs, stored)
        self._names = [v.name for v in schema.variables if v.group == "posterior"]
        self._stats = [v.name for v in schema.variables if v.group == "sample_stats"]
        self._checksum = Behaviour(problem, programs, self._names, environment(self.describe()))
        warn_of_wrapped_integers(problem)
        warn_of_bad_indexes(problem, programs.arguments, latents={})
        return schema

    def max_tree_depth(self) -> int | None:
        limits = self._programs.depth_limits
        return None if limits is None else limits[1]

    def compile(self, *, may_shrink: bool) -> MemoryNeeds:
        programs, device, chains = self._programs, self._devices[0], self.settings.chains
        may_shrink = may_shrink and programs.width > 1
        try:
            self._engines = Engines(programs, self._names, device)
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if may_shrink:
                raise BatchTooLarge(programs.width // 2) from error
            raise ModelError(
                "The device has too little free memory for this run's chains. Free some, or lower "
                "max_tree_depth."
            ) from error
        free = free_memory(device)
        # A second buffer of positions, as one block is stored while the next is computed.
        spare = sum(map(nbytes, jax.tree.leaves(programs.positions(programs.capacity))))
        needed = self._engines.first.device_bytes() + spare
        if may_shrink and free is not None and needed > _USABLE * free:
            fitting = max(int(programs.width * _USABLE * free / needed), 1)
            raise BatchTooLarge(math.ceil(chains / math.ceil(chains / fitting)))  # equal batches
        return MemoryNeeds(
            thread_bytes=self._engines.first.host_bytes(),
            state_bytes=programs.state_bytes,
            devices=len(self._devices),
            on_cpu=device.platform == "cpu",
        )

    def use_devices(self, count: int) -> None:
        for device in self._devices[1:count]:
            self._engines.add(device)

    def start(self, chains: range) -> State:
        model = self._problem.request.model
        with jax.enable_x64(self._x64), model_errors("Preparing the model", model):
            state = self._engines.start(chains)
            check_start(self._problem, state, chains)
        return state

    def advance(
        self, state: State, limits: BlockLimits, device: int, spare: BlockResult | None
    ) -> tuple[State, BlockResult]:
        engine = self._engines[self._devices[device]]
        early, late = self._programs.depth_limits or (0, 0)
        bounds = Limits(
            first=limits.first,
            stop=limits.stop,
            keep_every=limits.keep_every,
            work=limits.max_work,
            tree_depth=early if limits.warmup else late,
        )
        reusable = isinstance(spare, JaxBlock) and spare.engine is engine
        with self.running(engine):
            buffer = spare.positions if isinstance(spare, JaxBlock) and reusable else None
            state, positions, stride = engine.advance(state, bounds, buffer)
        return state, JaxBlock(self, engine, positions, stride)

    def state_to_arrays(self, state: State) -> Arrays:
        with jax.enable_x64(self._x64):
            return leaves_of(state)

    def state_from_arrays(self, arrays: Mapping[str, np.ndarray]) -> State:
        with jax.enable_x64(self._x64), jax.default_device(self._devices[0]):
            return tree_of(arrays, self._programs.state)

    def probe(self, state: State) -> Probe:
        with jax.enable_x64(self._x64), model_errors("Evaluating the model"):
            return self._checksum.probe(self._programs.first_position(state))

    def repeat_probes(self, stored: Sequence[Probe]) -> tuple[list[Probe], list[str]]:
        with jax.enable_x64(self._x64):
            return self._checksum.repeat(stored)

    @contextlib.contextmanager
    def running(self, engine: Engine) -> Iterator[None]:
        """Run on a device. If its memory runs out, shrink the blocks and raise `RepeatBlock`."""
        with model_errors("Sampling"), engine.active():
            try:
                yield
            except jax.errors.JaxRuntimeError as error:
                if is_out_of_memory(error) and self._engines.shrink(engine):
                    raise RepeatBlock from error
                raise


class JaxBlock:
    """Implements `BlockResult`. The kept positions stay on the device until they are read."""

    def __init__(self, sampler: JaxSampler, engine: Engine, positions: Any, stride: Stride) -> None:
        self._sampler, self.engine, self.positions = sampler, engine, positions
        self.iterations, self.kept, self.work = map(int, stride[:3])
        self.divergences, self.saturated = stride.divergences, stride.saturated
        self.step_size, self._stats = stride.step_size, with_both_names(stride.stats)

    def draws(self, skip: int) -> Iterator[dict[str, Arrays]]:
        for first in range(skip, self.kept, self.engine.block):
            yield self._part(first, min(self.engine.block, self.kept - first))

    def _part(self, first: int, count: int) -> dict[str, Arrays]:
        with self._sampler.running(self.engine):
            groups = self.engine.record(self.positions, first, count)
        groups["sample_stats"] = {
            name: self._stats[name][:, first : first + count] for name in self._sampler._stats
        }
        return {group: values for group, values in groups.items() if values}
