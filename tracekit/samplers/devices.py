"""The devices that a run may use, and its programs as compiled for one of them."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tracekit.models.arguments import PyTree
from tracekit.models.compiling import Arithmetic, compile_loops, compile_program, memory_of
from tracekit.models.interface import HostValues
from tracekit.samplers.blocks import BlockSummary, LoopLimits
from tracekit.samplers.programs import BlockPrograms, Part, Programs


def free_memory(device: jax.Device) -> int | None:
    """Return a device's free bytes, or None for one that does not say, such as the CPU."""
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None


def is_out_of_memory(error: Exception) -> bool:
    """Return whether an error means that a device's memory ran out. Its class does not tell."""
    return "RESOURCE_EXHAUSTED" in str(error)


class CompiledPrograms:
    """The programs of a block, compiled for one device. Any number of threads may call them."""

    def __init__(
        self, programs: Programs, traced: BlockPrograms, names: Sequence[str], device: jax.Device
    ) -> None:
        self.device, self.size, self._names = device, traced.size, names
        self._arithmetic, self._state_bytes = Arithmetic.current(), programs.state_bytes
        self._positions = programs.positions(traced.size.capacity)
        self._data = jax.device_put(programs.data, device)
        reproducible = programs.kernel.settings.reproducible
        with self.active():
            self._advance = compile_loops(traced.advance, reproducible=reproducible)
            self._recorders = [
                (recorder.group, compile_program(recorder.program)) for recorder in traced.recorders
            ]
        self.is_sharded = self._advance[0].is_sharded
        self.block = min(recorder.block for recorder in traced.recorders)
        """The most draws that one call of `record` returns."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Set this thread's precision and default device."""
        with self._arithmetic.active(), jax.default_device(self.device):
            yield

    def host_bytes(self) -> int:
        """Return what one thread needs of the host's memory, which excludes an accelerator's."""
        if self.device.platform == "cpu":
            return self.device_bytes()
        return sum(memory_of(program).results for _, program in self._recorders)

    def device_bytes(self) -> int:
        """Return what one thread needs of the device's memory."""
        programs = [*self._advance, *(program for _, program in self._recorders)]
        sizes = [memory_of(program) for program in programs]
        # One program runs at a time, but the results of all are held together. Besides the new
        # state there is the one before it, and one that is being saved.
        scratch = max(size.scratch for size in sizes)
        one_advance, recorders = sizes[0], sizes[len(self._advance) :]
        results = sum(size.results for size in (one_advance, *recorders))
        return scratch + results + 2 * self._state_bytes

    def advance(
        self, state: PyTree, limits: LoopLimits, spare: PyTree, *, in_warmup: bool
    ) -> tuple[PyTree, PyTree, BlockSummary]:
        """Return the new state and the kept positions on the device, and a summary on the host.

        `spare` is None, or earlier positions whose memory is used again.
        """
        if spare is None:
            # On the CPU, NumPy's zeros save compiling a program that makes them.
            zeros = np.zeros if self.device.platform == "cpu" else jnp.zeros
            spare = jax.tree.map(lambda like: zeros(like.shape, like.dtype), self._positions)
        if not self.is_sharded and jax.tree.leaves(state)[0].devices() != {self.device}:
            state = jax.device_put(state, self.device)
        limits = jax.tree.map(np.int32, limits)
        program = self._advance[0 if in_warmup else -1]
        state, positions, summary = program(state, limits, self._data, spare)
        return state, positions, jax.device_get(summary)

    def record(self, positions: PyTree, part: Part) -> dict[str, HostValues]:
        """Return, by group, the values at some of the kept positions."""
        groups: dict[str, PyTree] = {"posterior": {}, "log_likelihood": {}}
        for group, program in self._recorders:
            groups[group] |= program(positions, jax.tree.map(np.int32, part), self._data)
        groups["posterior"] = {name: groups["posterior"][name] for name in self._names}
        return {
            group: {name: values[:, : part.count] for name, values in draws.items()}
            for group, draws in jax.device_get(groups).items()
        }
