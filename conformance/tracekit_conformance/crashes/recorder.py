"""Turning the system calls that the tracer stops at into a log, and making one of them fail."""

import errno
import os
import re
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

from tracekit_conformance.crashes import tracer
from tracekit_conformance.crashes.search import Fault
from tracekit_conformance.crashes.states import Log, Name, Operation
from tracekit_conformance.crashes.watcher import MAX_FILE_BYTES, FolderWatcher
from tracekit_conformance.crashes.workloads import Progress


class Recorder:
    """Logs the calls that the tracer stops at, and makes one of them go wrong."""

    def __init__(
        self, folder: str, progress: Progress, fault: Fault | None, *, with_changes: bool
    ) -> None:
        self._progress, self._fault = progress, fault
        self.log = Log()
        self._watcher = FolderWatcher(folder, self.log) if with_changes else None
        self._changed_unseen: set[int] = set()

    def around(self, call: tracer.SystemCall) -> Generator[None, None, None]:
        """Log one call."""
        signature, watcher = call.signature, self._watcher
        moment = self._progress.moment
        operation = Operation(call.text, signature.kind, moment, can_be_short=call.size > 1)
        if signature.kind == "sync":
            call.result = 0  # No real crash is coming, so it need not wait for the disk.
        if self._fault and self._fault.position == len(self.log.operations):
            self._progress.has_met_fault = True
            if self._fault.error is None:
                call.is_short = operation.can_be_short
            elif signature.kind != "other":
                call.result = -self._fault.error
        elif self._fault and self._fault.lasts and self._progress.has_met_fault:
            call.result = -errno.ENOSPC if signature.kind == "write" else call.result
        if watcher is None:
            self.log.operations.append(operation)
            yield
            return
        self._note_unseen_changes()
        subject = [] if signature.descriptor is None else [watcher.node_of(call.file)]
        is_sync = signature.kind == "sync" or (subject and _writes_through(call))
        yield
        changes = watcher.changes(*subject) if signature.kind != "sync" else []
        if signature.kind == "rename":  # A file with content has come from somewhere else.
            self._changed_unseen |= {c.node for c in changes if not isinstance(c, Name)}
        synced = watcher.reachable if signature.verb == "sync" else subject if is_sync else ()
        logged = replace(operation, changes=tuple(changes), synced=frozenset(synced))
        self.log.operations.append(logged)

    def what_was_unseen(self) -> str | None:
        """Say why the log is not whole. A mapped file that goes at `close` is only a cache."""
        if self._watcher is None:
            return None
        self._note_unseen_changes()
        if name := self._watcher.too_large:
            return f"for a few draws, the sink makes {name} over {MAX_FILE_BYTES >> 20} MiB long"
        for node in self._changed_unseen & self._watcher.reachable.keys():
            name = self._watcher.reachable[node]
            return f"the sink changes {name} with no system call, as through `mmap` or a server"
        return None

    def close(self) -> None:
        """Close the watcher's files."""
        if self._watcher is not None:
            self._watcher.close()

    def _note_unseen_changes(self) -> None:
        """Add changes that no system call explains to the log's last operation."""
        assert self._watcher is not None
        if changes := self._watcher.changes():
            self._changed_unseen |= {change.node for change in changes}
            if operations := self.log.operations:
                last = operations[-1]
                operations[-1] = replace(last, changes=(*last.changes, *changes))


def _writes_through(call: tracer.SystemCall) -> bool:
    """Return whether a call's file was opened with O_SYNC or O_DSYNC."""
    flags = re.search(r"flags:\s*(\d+)", Path(call.file.replace("/fd/", "/fdinfo/")).read_text())
    return bool(flags and int(flags[1], 8) & os.O_DSYNC)
