"""A run's programs, compiled for each device that it uses."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tracekit.errors import warn
from tracekit.models.compiling import compile_program, preparing
from tracekit.samplers.programs import Limits, Programs, Recorder, Stride


class Engine:
    """For one device. Any number of threads may call it at once."""

    def __init__(
        self, programs: Programs, device: Any, names: Sequence[str], advance: Any, recorders: Any
    ) -> None:
        self.device, self._programs, self._names = device, programs, names
        self._x64 = jax.config.values["jax_enable_x64"]
        self._positions = advance.out_info[1]
        self._data = jax.device_put(programs.data, device)
        with self.active():
            self._advance = compile_program(advance.lower())
            self._recorders: list[Recorder] = [
                each._replace(program=compile_program(each.program.lower())) for each in recorders
            ]
        self.block = min(recorder.block for recorder in recorders)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """JAX keeps these settings for each thread."""
        with jax.enable_x64(self._x64), jax.default_device(self.device):
            yield

    def host_bytes(self) -> int:
        """What one thread needs for computing. An accelerator's own memory is not the host's."""
        if self.device.platform == "cpu":
            return self.device_bytes()
        return sum(each.program.memory_analysis().output_size_in_bytes for each in self._recorders)

    def device_bytes(self) -> int:
        programs = [self._advance, *(recorder.program for recorder in self._recorders)]
        sizes = [program.memory_analysis() for program in programs]
        # One program runs at a time, but the results of all are held together. Besides the new
        # state there is the one before it, and one that is being saved.
        scratch = max(size.temp_size_in_bytes for size in sizes)
        results = sum(size.output_size_in_bytes for size in sizes)
        return int(scratch + results + 2 * self._programs.state_bytes)

    def advance(self, state: Any, limits: Limits, spare: Any) -> tuple[Any, Any, Stride]:
        """The new state and the kept positions, on the device, and the rest on the host.

        `spare` is positions that are done with, whose memory is used again, or None.
        """
        if spare is None:
            spare = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), self._positions)
        if jax.tree.leaves(state)[0].devices() != {self.device}:
            state = jax.device_put(state, self.device)
        limits = Limits(*map(np.int32, limits))
        state, positions, stride = self._advance(state, limits, self._data, spare)
        return state, positions, jax.device_get(stride)

    def record(self, positions: Any, first: int, count: int) -> dict[str, dict[str, Any]]:
        """By group, the values at `count` of the kept positions, at most `block`, on the host."""
        groups: dict[str, dict[str, Any]] = {"posterior": {}, "log_likelihood": {}}
        for group, _, program in self._recorders:
            groups[group] |= program(positions, np.int32(first), np.int32(count), self._data)
        groups["posterior"] = {name: groups["posterior"][name] for name in self._names}
        return {
            group: {name: values[:, :count] for name, values in draws.items()}
            for group, draws in jax.device_get(groups).items()
        }


class Engines:
    def __init__(self, programs: Programs, names: Sequence[str], first_device: Any) -> None:
        self._programs, self._names = programs, names
        self._capacity, self._lock = programs.capacity, threading.Lock()
        self._start: Any = None
        with programs.problem.params_held():
            self._traced = programs.advance, programs.trace_recorders(names, self._capacity)
        self._engines: dict[Any, Engine] = {}
        self.first = self.add(first_device)

    def add(self, device: Any) -> Engine:
        self._engines[device] = Engine(self._programs, device, self._names, *self._traced)
        return self._engines[device]

    def __getitem__(self, device: Any) -> Engine:
        return self._engines[device]

    def start(self, chains: range) -> Any:
        """Always on the first device. Compiled on first use, which a resumed run may spare."""
        programs = self._programs
        with self._lock, self.first.active():
            if programs.start is None:
                return programs.start_eagerly(chains.start, programs.data)
            self._start = self._start or compile_program(programs.start.lower(), runs_once=True)
        return self._start(*programs.start_inputs(chains.start), programs.data)

    def shrink(self, failed: Engine) -> bool:
        """After `failed` ran out of memory: halve the blocks. False if they cannot be smaller."""
        with self._lock:
            if self._engines[failed.device] is not failed:
                return True  # another thread has done it
            if self._capacity == 1:
                return False
            programs, capacity = self._programs, self._capacity // 2
            with failed.active(), preparing(), programs.problem.params_held():
                recorders = programs.trace_recorders(self._names, capacity)
                self._traced, self._capacity = (
                    (programs.trace_advance(capacity), recorders),
                    capacity,
                )
                for device in self._engines:
                    self.add(device)
        warn(
            "The device ran out of memory, so the run goes on in smaller blocks. "
            "Its bits may differ from those of a run that did not."
        )
        return True


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error)


def free_memory(device: Any) -> int | None:
    """None for a device that does not say, such as the CPU."""
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None
