"""Replacing a trace, so that the old one stays until the new one is ready to take its place.

The new trace is written at its `incoming_target`, while the old one's lock is held. A commit there
says when it is *due*. It is then swapped in or copied over, and if a kill comes in between, the
next writer does that.
"""

import contextlib
import dataclasses
import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tracekit.errors import FormatError, TargetError, TracekitError
from tracekit.format.arrays import ArraySpec, Layout
from tracekit.format.incoming import incoming_target, is_left_over, is_meant_for
from tracekit.format.manifest import Manifest, Replaces
from tracekit.format.schema import WARMUP_PREFIX
from tracekit.protocol import SwappingSink, TraceSink, as_editable, as_swapping
from tracekit.read.source import StoredSource
from tracekit.sinkkit.additions import belongs_to_run, name_taken_error
from tracekit.sinkkit.disk import fsync_path, make_folder_for
from tracekit.supervision import open_reader
from tracekit.write.copying import Excerpt, copy_into, empty_copy
from tracekit.write.destination import Destination, Share
from tracekit.write.session import WriteSession
from tracekit.write.walk import Walk


class _LockedSource(StoredSource):
    """A trace that is read under the writer's lock, which `close` has released when it returns.

    Only a writer can see a trace that is staged for an upload.
    """

    def __init__(self, destination: Destination, manifest: Manifest) -> None:
        super().__init__(destination.info, destination.target, manifest)
        self._destination = destination

    def _new_sink(self) -> TraceSink:
        return self._destination.open()


class Replacement:
    """A destination, and the place for the trace that is to replace its own.

    Making one takes the destination's lock, until `close`.
    """

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self.incoming = dataclasses.replace(destination, target=incoming_target(destination.target))
        location = self.incoming.target.location
        self._folder = None if destination.target.scheme else Path(location).parent
        self._is_inside = location.startswith(destination.target.location.rstrip("/") + "/")
        self.sink = destination.open()

    def close(self) -> None:
        """Release the lock."""
        self.sink.close()

    @property
    def swapping(self) -> SwappingSink | None:
        """The sink, if it can swap the two traces."""
        if self._folder is None or self._is_inside:
            return None
        return as_swapping(self.destination.info, self.sink)

    def present(self) -> Manifest | None:
        """Read the manifest at the destination. One that is damaged counts as none."""
        with self.destination.errors("open"), contextlib.suppress(FormatError):
            return self.sink.manifest()
        return None

    def old_id(self) -> str:
        """Return the id of the trace at the destination, which is empty if it has none."""
        return present.id if (present := self.present()) else ""

    def read_incoming(self) -> Manifest | None:
        """Read the manifest in the place for the new trace, if there is one."""
        if self._folder is not None and not self._folder.exists():
            return None
        try:
            with contextlib.closing(self.incoming.open()) as sink, self.incoming.errors("open"):
                return sink.manifest()
        except TracekitError as error:
            if self._folder is None and not isinstance(error, FormatError):
                return None  # The user's keys may reach nothing but the target.
            raise FormatError(
                f"The unfinished replacement of {self.destination.target} cannot be read. To give "
                f"it up, call tracekit.remove with only='new' (tracekit remove --only new). {error}"
            ) from error

    def settle(self, *, needs_incoming: bool = False) -> Manifest | None:
        """Finish whatever a kill cut short. Return the manifest of a run that is still incoming.

        One that is damaged is an error only with `needs_incoming`.
        """
        present = self.present()
        try:
            incoming = self.read_incoming()
        except FormatError:
            if needs_incoming:
                raise
            return None
        if incoming is None:
            if self._folder is not None:
                self.remove_incoming()
        elif is_left_over(incoming, present):
            self.remove_incoming()
        elif incoming.replaces and is_meant_for(incoming, present):
            if not incoming.replaces.is_due:
                return incoming
            self.take_over(incoming)
            self._reopen()
        return None

    def open_incoming(self) -> TraceSink:
        """Open the place for the new trace, which none can read who cannot read the old one."""
        if self._is_inside and not self.destination.info.keeps_additions:  # `clear` may take both.
            raise TargetError(
                f"No new trace can be written beside {self.destination.target}. "
                f"{self._how_to_do_without()}"
            )
        if self._folder is not None:
            with self.destination.errors("replace", self._how_to_do_without()):
                make_folder_for(Path(self.destination.target.location), self._folder)
        return self.incoming.open()

    def shut_out_old_writer(self) -> None:
        """Make a writer that is still at the old trace fail, as it must where locks do not work."""
        if (present := self.present()) and present.status == "running":
            with self.destination.errors("replace"):
                self.sink.declare(present.layout)
                self.sink.commit(dataclasses.replace(present, writer=uuid.uuid4().hex))

    def require_free(self, layout: Layout) -> None:
        """Refuse now if the new trace has a group of the same name as one that is to stay."""
        if editable := as_editable(self.destination.info, self.sink):
            with contextlib.suppress(FormatError), self.destination.errors("open"):
                for group in set(editable.added_groups()) & set(layout.groups):
                    if not belongs_to_run(group):
                        raise name_taken_error(self.destination.target, group)

    def require_nothing_lost(self, new: TraceSink) -> None:
        """Refuse a new trace that has one of the user's groups, without all its variables."""
        ours, theirs = (as_editable(self.destination.info, sink) for sink in (self.sink, new))
        if ours is None or theirs is None or not (arriving := set(theirs.added_groups())):
            return
        with contextlib.suppress(FormatError):
            for group in arriving & set(ours.added_groups()):
                if not belongs_to_run(group.partition("/")[0]):
                    before, after = (set(s.added_variables(group) or ()) for s in (ours, theirs))
                    if lost := sorted(map(str, before - after)):
                        raise name_taken_error(self.destination.target, f"{group}/{lost[0]}")

    def has_room(self, arrays: Iterable[ArraySpec], share: Share) -> bool:
        """Return whether this share of the new trace fits beside the old, and can then be moved."""
        arrays = list(arrays)
        try:
            self.incoming.check_room(arrays, share)
            if self.swapping is None:
                self.destination.check_room(arrays, lambda a: 2 * share(a), replacing=True)
        except TargetError:
            return False
        return True

    def no_room_error(self) -> TargetError:
        """Return the refusal for when the old trace could not be kept for long enough."""
        return TargetError(
            f"The disk of {self.destination.target} has no room to write the new trace beside the "
            f"old one. Make room, or choose another disk. {self._how_to_do_without()}"
        )

    def take_over(self, incoming: Manifest) -> None:
        """Put the incoming trace, which is due and closed, in the old one's place."""
        target, new = self.destination.target, self.incoming.target
        if not is_meant_for(incoming, self.present()):
            raise TargetError(f"Another writer has replaced {target}. This trace is kept at {new}.")
        advice = f"The new trace is kept at {new}, and resume=True (--resume) tries again."
        with self.destination.errors("replace", advice):
            if self.swapping is None or not os.path.exists(target.location):
                self._copy_over(incoming)
            else:
                self.swapping.replace_with(new)
        with contextlib.suppress(TracekitError):  # The next writer tries again.
            self.remove_incoming()

    def remove_incoming(self) -> None:
        """Remove all that is in the place for the new trace."""
        with self.incoming.errors("remove"):
            if self._folder is None:
                with contextlib.closing(self.incoming.open()) as sink:
                    sink.clear()
            elif self._folder.exists():
                # It is renamed first, so that no writer can swap in a trace that is half removed.
                with contextlib.suppress(FileNotFoundError):
                    path = Path(self.incoming.target.location)
                    shutil.rmtree(path.with_name("removed"), ignore_errors=True)
                    path.rename(path.with_name("removed"))
                shutil.rmtree(self._folder)
                fsync_path(self._folder.parent)

    def _copy_over(self, incoming: Manifest) -> None:
        """Replace the old trace by a copy of the incoming one, through the protocol."""
        layout, new = incoming.layout, self.incoming.target
        walk = Walk(layout.arrays, layout, max(array.shard_bytes for array in layout.arrays))
        first = empty_copy(incoming, layout, incoming.id)
        session = WriteSession(self.destination, self.sink, first, walk.unit_bytes, is_new=True)
        with (
            contextlib.closing(_LockedSource(self.incoming, incoming)) as source,
            session.creating(permissions_of=new),
        ):
            copy_into(session, Excerpt(source, incoming), walk, incoming.status)

    def _reopen(self) -> None:
        """Lock the trace that has taken the old one's place."""
        self.sink.close()
        self.sink = self.destination.open()

    def _how_to_do_without(self) -> str:
        return "To give the old trace up first, call tracekit.remove (tracekit remove)."


class ReplacingSession(WriteSession):
    """A session in an incoming trace, which goes on at the destination once it has moved there."""

    def __init__(
        self,
        replacement: Replacement,
        sink: TraceSink,
        manifest: Manifest,
        block_bytes: int = 0,
        *,
        is_new: bool = False,
    ) -> None:
        super().__init__(replacement.incoming, sink, manifest, block_bytes, is_new=is_new)
        self._replacement: Replacement | None = replacement
        self._old_id, self._is_run = replacement.old_id(), manifest.replaces is not None

    def check_room(self, arrays: Iterable[ArraySpec], share: Share = lambda _: 1) -> None:
        """Refuse a run whose first draws do not fit beside the old trace, and any such copy."""
        arrays, replacement = list(arrays), self._replacement
        if replacement is None or replacement.has_room(arrays, share):
            return

        def first_draws(array: ArraySpec) -> float:
            is_posterior = array.role == "draws" and not array.group.startswith(WARMUP_PREFIX)
            return min(share(array), array.shards[1] / array.shape[1] if is_posterior else 1)

        replacement.destination.check_room(arrays, share, replacing=True)
        if not self._is_run or not replacement.has_room(arrays, first_draws):
            raise replacement.no_room_error()
        self.is_short_of_room = True

    def commit(self, counts: Mapping[str, tuple[int, ...]], /, **changes: Any) -> None:
        """Commit, and if the run is complete, take the old trace's place."""
        if self._replacement and changes.get("status") == "complete":
            self.finish(counts, **changes)
        else:
            super().commit(counts, **changes)

    def finish(self, counts: Mapping[str, tuple[int, ...]], /, **changes: Any) -> None:
        """Finalize the trace, and take the old one's place."""
        if (replacement := self._replacement) is None:
            super().finish(counts, **changes)
            return
        if not self._is_run:
            replacement.require_nothing_lost(self.sink)
        changes |= {"finalize": True, "replaces": Replaces(self._old_id, is_due=True)}
        super().commit(counts, **changes)
        self.sink.close()
        replacement.take_over(self.committed)
        replacement.close()
        self._replacement, self.is_short_of_room = None, False
        self.destination = destination = replacement.destination
        with (
            destination.errors("open"),
            contextlib.closing(open_reader(destination.info, destination.target)) as reader,
        ):
            stored = reader.manifest()
        if stored is None or stored.id != self.committed.id:
            raise TargetError(f"Another writer has replaced {destination.target}.")
        self.committed = stored

    def make_room(self) -> None:
        """Take the old trace's place now, if its room is needed and this one has draws."""
        if self.is_short_of_room and any(self.committed.counts["posterior"]):
            self.finish({})
            self._attach(self.destination.open(), self.committed)
            self.resize(self.committed.layout)
            self.commit({})

    def close(self) -> None:
        """Release both traces. The new one goes unless the user would lose something by that."""
        if (replacement := self._replacement) is None:
            super().close()
            return
        with contextlib.closing(replacement):
            may_go = False
            # A fault of the store may be the reason for closing, and must not be hidden.
            with contextlib.suppress(Exception):
                may_go = self._may_go(replacement)
            super().close()
            with contextlib.suppress(TracekitError):
                if may_go:
                    replacement.remove_incoming()

    def _may_go(self, replacement: Replacement) -> bool:
        if not self.committed.replaces or not self.committed.replaces.is_due:
            if (stored := self.sink.manifest()) is None:
                return True
            has_work = any(stored.checkpoint) or any(map(any, stored.counts.values()))
            return stored.writer == self._pending.writer and not (self._is_run and has_work)
        # It could not be moved. A copy can be made again, as long as the old trace is still there.
        return not self._is_run and bool(self._old_id) and replacement.old_id() == self._old_id


def check_target(destination: Destination) -> None:
    """Refuse a target that is taken, locked or cannot be written, before any work is done."""
    with contextlib.closing(Replacement(destination)) as replacement:
        replacement.settle()
        destination.holds_trace(replacement.sink)
