"""Learning which files an inspection opened, so that it need not be repeated for the others' sake.

Most crash states differ only in the bytes of a temporary file that no one will ever open.
"""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterable, Iterator

_OPENED, _ONCE = 0x20, 0x80000000  # from <sys/inotify.h>
_EVENT = struct.Struct("iI8x")  # the watch, and what happened
_libc = ctypes.CDLL(None)


class Openings:
    """Watches files with inotify. One that cannot be watched counts as opened."""

    def __init__(self) -> None:
        self._descriptor = _libc.inotify_init1(os.O_NONBLOCK)

    def close(self) -> None:
        """Stop watching."""
        if self._descriptor >= 0:
            os.close(self._descriptor)

    @contextlib.contextmanager
    def among(self, folder: str, names: Iterable[str]) -> Iterator[set[str]]:
        """Yield a set that, after the block, holds those of these files that were opened in it."""
        watches, opened = {}, set()
        for name in names:
            path = os.fsencode(f"{folder}/{name}")
            watch = _libc.inotify_add_watch(self._descriptor, path, ctypes.c_uint(_OPENED | _ONCE))
            if watch < 0:
                opened.add(name)
            watches[watch] = name
        yield opened
        with contextlib.suppress(BlockingIOError):
            while self._descriptor >= 0:
                for watch, event in _EVENT.iter_unpack(os.read(self._descriptor, 2**16)):
                    if event & _OPENED and watch in watches:
                        opened.add(watches[watch])
