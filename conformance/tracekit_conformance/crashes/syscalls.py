"""The Linux system calls that change files, and seccomp filters that single them out.

libseccomp knows each call's number on each processor, and compiles the filters.
"""

import ctypes
import errno
import functools
import os
from typing import NamedTuple

from tracekit_conformance.crashes.states import Kind


class Signature(NamedTuple):
    """What a system call does, and the positions of the arguments that say to what."""

    verb: str
    kind: Kind
    descriptor: int | None = None
    paths: tuple[tuple[int | None, int], ...] = ()
    """For each path, the descriptor of the folder that it is relative to, and the path itself."""
    length: int | None = None
    """The number of bytes to write or, if `is_vector`, of buffers."""
    is_vector: bool = False
    flags: int | None = None
    """The flags of `open`, which changes something only if they create or truncate."""


_PATH, _PATH_AT = ((None, 0),), ((0, 1),)
_TWO_PATHS, _TWO_PATHS_AT = ((None, 0), (None, 1)), ((0, 1), (2, 3))

SIGNATURES = {
    **dict.fromkeys(["write", "pwrite64"], Signature("write", "write", 0, length=2)),
    **dict.fromkeys(
        ["writev", "pwritev", "pwritev2"], Signature("write", "write", 0, length=2, is_vector=True)
    ),
    **dict.fromkeys(["copy_file_range", "splice"], Signature("write", "write", 2, length=4)),
    "sendfile": Signature("write", "write", 0, length=3),
    "fallocate": Signature("fallocate", "write", 0),
    "ftruncate": Signature("truncate", "write", 0),
    "truncate": Signature("truncate", "write", paths=_PATH),
    **dict.fromkeys(["fsync", "fdatasync"], Signature("fsync", "sync", 0)),
    **dict.fromkeys(["sync", "syncfs"], Signature("sync", "other")),
    "rename": Signature("rename", "rename", paths=_TWO_PATHS),
    **dict.fromkeys(["renameat", "renameat2"], Signature("rename", "rename", paths=_TWO_PATHS_AT)),
    "link": Signature("link", "rename", paths=_TWO_PATHS),
    "linkat": Signature("link", "rename", paths=_TWO_PATHS_AT),
    "symlink": Signature("symlink", "other", paths=((None, 1),)),
    "symlinkat": Signature("symlink", "other", paths=((1, 2),)),
    "open": Signature("open", "other", paths=_PATH, flags=1),
    "openat": Signature("open", "other", paths=_PATH_AT, flags=2),
    "openat2": Signature("open", "other", paths=_PATH_AT),
    "creat": Signature("open", "other", paths=_PATH),
    "mkdir": Signature("mkdir", "other", paths=_PATH),
    "mkdirat": Signature("mkdir", "other", paths=_PATH_AT),
    "rmdir": Signature("remove", "other", paths=_PATH),
    "unlink": Signature("remove", "other", paths=_PATH),
    "unlinkat": Signature("remove", "other", paths=_PATH_AT),
}
NAMES = list(SIGNATURES)
"""A stopped call tells the tracer its position in this list."""

# From <seccomp.h>.
_ALLOW, _TRACE, _RETURN_ERROR, _MASKED_EQUAL = 0x7FFF0000, 0x7FF00000, 0x00050000, 7


class _Comparison(ctypes.Structure):
    """A condition on one argument of a call."""

    _fields_ = (
        *(("argument", ctypes.c_uint), ("operator", ctypes.c_int)),
        *(("mask", ctypes.c_uint64), ("value", ctypes.c_uint64)),
    )


class Filter:
    """What a process's system calls are to do instead of running. Forks can `load` it."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libseccomp.so.2")
        self._library.seccomp_init.restype = ctypes.c_void_p
        self._context = ctypes.c_void_p(self._library.seccomp_init(_ALLOW))

    def add(self, name: str, action: int, *comparisons: _Comparison) -> None:
        """Give a call an action, unless this processor has no such call."""
        if (number := self._library.seccomp_syscall_resolve_name(name.encode())) >= 0:
            given = (_Comparison * len(comparisons))(*comparisons)
            add = self._library.seccomp_rule_add_array
            _check(add(self._context, action, number, len(given), given))

    def load(self) -> None:
        """Apply it for good to this thread, and to those that it starts."""
        _check(self._library.seccomp_load(self._context))


@functools.cache
def tracing_filter() -> Filter:
    """Return the filter that stops each call in `SIGNATURES` for a tracer."""
    made = Filter()
    for position, (name, signature) in enumerate(SIGNATURES.items()):
        if signature.flags is None:
            made.add(name, _TRACE | position)
            continue
        for flag in (os.O_CREAT, os.O_TRUNC):
            has_flag = _Comparison(signature.flags, _MASKED_EQUAL, flag, flag)
            made.add(name, _TRACE | position, has_flag)
    # It would write with no system call, and libraries do without it where it is missing.
    made.add("io_uring_setup", _RETURN_ERROR | errno.ENOSYS)
    return made


@functools.cache
def no_sync_filter() -> Filter:
    """Return the filter that makes each sync succeed at once, so that no check waits for a disk."""
    made = Filter()
    for name in ("fsync", "fdatasync", "sync", "syncfs"):
        made.add(name, _RETURN_ERROR | 0)
    return made


def _check(result: int) -> None:
    if result < 0:
        raise OSError(-result, f"seccomp: {os.strerror(-result)}")
