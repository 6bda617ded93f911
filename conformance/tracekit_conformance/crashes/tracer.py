"""Stopping a forked process at each system call that changes a folder, whichever library makes it.

This uses ptrace itself, because strace cannot shorten a write, and counts each thread's calls
apart. The calls are let through one at a time. One from a background thread waits until every other
thread is asleep. That is the worst that a real system could do, and it is the same in every run.
"""

import contextlib
import ctypes
import os
import platform
import signal
import struct
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias, TypeVar

from tracekit_conformance.crashes.forks import Fork
from tracekit_conformance.crashes.syscalls import NAMES, SIGNATURES, Signature, tracing_filter

T = TypeVar("T")

REGISTERS = {"x86_64": ((14, 13, 12, 7, 9, 8), 10), "aarch64": ((0, 1, 2, 3, 4, 5), 0)}
"""For each processor, which of its registers hold a call's arguments, and which its result."""

# From <linux/ptrace.h>, <linux/wait.h> and <fcntl.h>.
_TRACE_ME, _CONTINUE, _RUN_TO_RETURN = 0, 7, 24
_SET_OPTIONS, _GET_REGISTERS, _SET_REGISTERS, _GET_CALL = 0x4200, 0x4204, 0x4205, 0x420E
_OPTIONS = 0x10009F  # follow threads and forks, report seccomp's stops, and die with the tracer
_SECCOMP_EVENT, _RETURN_SIGNAL = 7, signal.SIGTRAP | 0x80
_GENERAL_REGISTERS, _ALL_THREADS, _AT_FDCWD, _PATH_MAX = 1, 0x40000000, -100, 4096
_STOPPED_CALL = struct.Struct("32x6QI")  # the arguments, and the number that the filter gave
_LENGTH = struct.Struct("Q")  # the second field of a `struct iovec`

_PATIENCE = 0.5  # seconds for which a held call waits for a thread that never sleeps
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass
class SystemCall:
    """A call at which a thread has been stopped."""

    thread: int
    signature: Signature
    arguments: tuple[int, ...]
    paths: list[str] = field(default_factory=list)
    """The files that it acts on, relative to the traced folder."""
    result: int | None = None
    """Set this to skip the call, and have it return this number."""
    is_short: bool = False
    """Set this to have it write only half of its bytes."""

    @property
    def text(self) -> str:
        """How a message shows it, such as "rename(a.tmp, a)"."""
        return f"{self.signature.verb}({', '.join(self.paths)})"

    @property
    def file(self) -> str:
        """A path that opens the file of its descriptor, even one that has no name."""
        assert self.signature.descriptor is not None
        descriptor = ctypes.c_int(self.arguments[self.signature.descriptor]).value
        return f"/proc/{self.thread}/fd/{descriptor}"

    @property
    def size(self) -> int:
        """The number of bytes that it writes from its first buffer."""
        if self.signature.length is None or not (count := self.arguments[self.signature.length]):
            return 0
        if not self.signature.is_vector:
            return count
        return int(_LENGTH.unpack(self.peek(self.arguments[1] + 8, _LENGTH.size))[0])

    def peek(self, address: int, size: int) -> bytes:
        """Read the stopped process's memory."""
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def poke(self, address: int, data: bytes) -> None:
        """Write to the stopped process's memory."""
        with open(f"/proc/{self.thread}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), data, address)


Around: TypeAlias = Callable[[SystemCall], Generator[None, None, None]]
"""Given a call that is about to run. It yields once, and goes on when the call has returned."""


def trace(function: Callable[[], T], folder: str, around: Around, seconds: int) -> T:
    """Return the result of a function that runs in a fork. This process must have no other."""
    stops = tracing_filter()

    def traced() -> T:
        _ptrace(_TRACE_ME, 0)
        signal.raise_signal(signal.SIGSTOP)
        stops.load()
        return function()

    fork = Fork(traced, seconds)
    status = os.waitpid(fork.pid, 0)[1]
    if os.WIFSTOPPED(status):
        _ptrace(_SET_OPTIONS, fork.pid, 0, _OPTIONS)
        _ptrace(_CONTINUE, fork.pid)
        status = _Tracer(fork.pid, folder, around).run()
    return fork.result(status)


class _Tracer:
    """The calls of one process that are waiting, and the one that is running."""

    def __init__(self, pid: int, folder: str, around: Around) -> None:
        self._pid, self._folder, self._around = pid, folder, around
        self._held: list[SystemCall] = []
        self._running: Generator[None, None, None] | None = None

    def run(self) -> int:
        """Serve the process until it ends, and return its status."""
        quiet_looks, last_event = 0, time.monotonic()
        while True:
            can_release = self._held and not self._running
            thread, status = os.waitpid(-1, _ALL_THREADS | (os.WNOHANG if can_release else 0))
            if thread == self._pid and not os.WIFSTOPPED(status):
                return status
            with contextlib.suppress(ProcessLookupError):  # The process is ending.
                if thread:
                    quiet_looks, last_event = 0, time.monotonic()
                    self._on_event(thread, status)
                    continue
                # One thread may wake another between two glances, so it takes two looks.
                call = min(self._held, key=lambda held: (held.thread != self._pid, held.paths))
                is_urgent = call.thread == self._pid or time.monotonic() > last_event + _PATIENCE
                quiet_looks = quiet_looks + 1 if is_urgent or self._is_asleep() else 0
                if is_urgent or quiet_looks == 2:
                    self._held.remove(call)
                    next(running := self._let_through(call))
                    self._running = running
                elif not quiet_looks:
                    time.sleep(0.0002)

    def _on_event(self, thread: int, status: int) -> None:
        if not os.WIFSTOPPED(status):
            return
        received, event = os.WSTOPSIG(status), status >> 16
        if event == _SECCOMP_EVENT and (call := self._call_in_folder(thread)):
            self._held.append(call)
        elif received == _RETURN_SIGNAL:
            running, self._running = self._running, None
            assert running is not None
            next(running, None)
        else:  # Each new thread starts with a SIGSTOP, which is not meant for it.
            _ptrace(_CONTINUE, thread, 0, 0 if event or received == signal.SIGSTOP else received)

    def _call_in_folder(self, thread: int) -> SystemCall | None:
        """Return the call at which a thread has stopped, unless it concerns other files."""
        stopped = ctypes.create_string_buffer(_STOPPED_CALL.size)
        _ptrace(_GET_CALL, thread, len(stopped), ctypes.addressof(stopped))
        *arguments, position = _STOPPED_CALL.unpack(stopped.raw)
        call = SystemCall(thread, SIGNATURES[NAMES[position]], tuple(arguments))
        try:
            if call.signature.descriptor is not None:
                call.paths.append(os.readlink(call.file))
            for base, address in call.signature.paths:
                descriptor = _AT_FDCWD if base is None else ctypes.c_int(arguments[base]).value
                start = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
                path = os.fsdecode(call.peek(arguments[address], _PATH_MAX).partition(b"\0")[0])
                if not os.path.isabs(path):
                    path = os.path.join(os.readlink(f"/proc/{thread}/{start}"), path)
                call.paths.append(os.path.normpath(path))
        except OSError:  # It has a bad argument, and will fail by itself.
            return None
        is_inside = any(f"{path}/".startswith(f"{self._folder}/") for path in call.paths)
        if call.paths and not is_inside:
            return None
        call.paths = [os.path.relpath(path, self._folder) for path in call.paths]
        return call

    def _let_through(self, call: SystemCall) -> Generator[None, None, None]:
        """Start a call as `around` wants it. Once it has returned, hide what was done to it."""
        next(around := self._around(call))
        places, result_place = REGISTERS[platform.machine()]
        signature, changed, size = call.signature, {}, call.size if call.is_short else 0
        if call.result is not None:
            changed = {0: -1, 1: 0, 2: -1}  # No descriptor or path is valid, so nothing happens.
        elif call.is_short and signature.length is not None:
            changed = {signature.length: 1 if signature.is_vector else size // 2}
            if signature.is_vector:
                call.poke(call.arguments[1] + 8, _LENGTH.pack(size // 2))
        _set_registers(call.thread, {places[at]: value for at, value in changed.items()})
        _ptrace(_RUN_TO_RETURN, call.thread)
        yield
        restored = {places[at]: call.arguments[at] for at in changed}
        if call.result is not None:
            restored[result_place] = call.result
        elif call.is_short and signature.is_vector:
            call.poke(call.arguments[1] + 8, _LENGTH.pack(size))
        _set_registers(call.thread, restored)
        next(around, None)
        _ptrace(_CONTINUE, call.thread)

    def _is_asleep(self) -> bool:
        """Return whether no thread is running, is ready to, or is waiting for a disk."""
        for thread in os.listdir(f"/proc/{self._pid}/task"):
            with contextlib.suppress(OSError):  # The thread has ended.
                line = Path(f"/proc/{self._pid}/task/{thread}/stat").read_bytes()
                if line.rpartition(b") ")[2][:1] in (b"R", b"D"):
                    return False
        return True


def _set_registers(thread: int, values: dict[int, int]) -> None:
    if values:
        registers = (ctypes.c_uint64 * 64)()
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
        _ptrace(_GET_REGISTERS, thread, _GENERAL_REGISTERS, ctypes.addressof(vector))
        for place, value in values.items():
            registers[place] = value
        _ptrace(_SET_REGISTERS, thread, _GENERAL_REGISTERS, ctypes.addressof(vector))


def _ptrace(request: int, thread: int, address: int = 0, data: int = 0) -> None:
    if _libc.ptrace(*map(ctypes.c_long, (request, thread, address, data))) == -1:
        raise OSError(ctypes.get_errno(), f"ptrace: {os.strerror(ctypes.get_errno())}")
