"""The devices that a run may use, and its programs as compiled for one of them."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from tracekit.models.compiling import compile_program, memory_of
from tracekit.models.interface import HostValues, PyTree
from tracekit.samplers.programs import BlockPrograms, BlockSummary, LoopLimits, Programs


def local_devices() -> list[jax.Device]:
    """Return all of JAX's devices on this machine, or only the default if the user has set one."""
    chosen = jax.config.values["jax_default_device"]
    if isinstance(chosen, str):
        return list(jax.local_devices(backend=chosen))
    return [chosen] if chosen else list(jax.local_devices())


def free_memory(device: jax.Device) -> int | None:
    """Return a device's free bytes, or None for one that does not say, such as the CPU."""
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None


def is_out_of_memory(error: jax.errors.JaxRuntimeError) -> bool:
    """Return whether an error means that a device's memory ran out."""
    return "RESOURCE_EXHAUSTED" in str(error)


class CompiledPrograms:
    """The programs of a block, compiled for one device. Any number of threads may call them."""

    def __init__(
        self, programs: Programs, traced: BlockPrograms, names: Sequence[str], device: jax.Device
    ) -> None:
        self.device, self.capacity, self._names = device, traced.capacity, names
        self._x64, self._state_bytes = jax.enable_x64.value, programs.state_bytes
        self._positions = programs.positions(traced.capacity)
        self._data = jax.device_put(programs.data, device)
        with self.active():
            self._advance = compile_program(traced.advance.lower())
            self._recorders = [
                (recorder.group, compile_program(recorder.program.lower()))
                for recorder in traced.recorders
            ]
        self.block = min(recorder.block for recorder in traced.recorders)
        """The most draws that one call of `record` returns."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Set this thread's precision and default device."""
        with jax.enable_x64(self._x64), jax.default_device(self.device):
            yield

    def host_bytes(self) -> int:
        """Return what one thread needs of the host's memory, which excludes an accelerator's."""
        if self.device.platform == "cpu":
            return self.device_bytes()
        return sum(memory_of(program).results for _, program in self._recorders)

    def device_bytes(self) -> int:
        """Return what one thread needs of the device's memory."""
        programs = [self._advance, *(program for _, program in self._recorders)]
        sizes = [memory_of(program) for program in programs]
        # One program runs at a time, but the results of all are held together. Besides the new
        # state there is the one before it, and one that is being saved.
        scratch = max(size.scratch for size in sizes)
        results = sum(size.results for size in sizes)
        return scratch + results + 2 * self._state_bytes

    def advance(
        self, state: PyTree, limits: LoopLimits, spare: PyTree
    ) -> tuple[PyTree, PyTree, BlockSummary]:
        """Return the new state and the kept positions on the device, and a summary on the host.

        `spare` is None, or earlier positions whose memory is used again.
        """
        if spare is None:
            spare = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), self._positions)
        if jax.tree.leaves(state)[0].devices() != {self.device}:
            state = jax.device_put(state, self.device)
        limits = jax.tree.map(np.int32, limits)
        state, positions, summary = self._advance(state, limits, self._data, spare)
        return state, positions, jax.device_get(summary)

    def record(self, positions: PyTree, first: int, count: int) -> dict[str, HostValues]:
        """Return, by group, the values at `count` of the kept positions."""
        groups: dict[str, PyTree] = {"posterior": {}, "log_likelihood": {}}
        for group, program in self._recorders:
            groups[group] |= program(positions, np.int32(first), np.int32(count), self._data)
        groups["posterior"] = {name: groups["posterior"][name] for name in self._names}
        return {
            group: {name: values[:, :count] for name, values in draws.items()}
            for group, draws in jax.device_get(groups).items()
        }
