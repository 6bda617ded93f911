"""A log of operations on files, and every state that a kill or a power cut can leave of it.

The method is that of ALICE (Pillai et al., OSDI 2014). A kill leaves a prefix of the log. A power
cut may also undo whatever was not synced: a file's data need an fsync of the file, and a name needs
an fsync of its folder. A disk writes whole sectors, so a write can be torn between two of them.
"""

import itertools
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

SECTOR_BYTES = 512
ROOT = 0
"""The node of the recorded folder. A node is a file or a folder, whatever names it has."""

State: TypeAlias = dict[str, bytes | str | None]
"""Each path's content: a file's bytes, a symbolic link's target, or None for a folder."""

Kind: TypeAlias = Literal["write", "sync", "rename", "other"]


@dataclass(frozen=True, eq=False)
class Name:
    """A name in the folder `node` now leads to `child`, or with None to nothing."""

    node: int
    name: str
    child: int | None


@dataclass(frozen=True, eq=False)
class Sectors:
    """Consecutive sectors of a file have new bytes."""

    node: int
    offset: int
    data: bytes


@dataclass(frozen=True, eq=False)
class Truncation:
    """A file was cut to a size."""

    node: int
    size: int


Change: TypeAlias = Name | Sectors | Truncation


@dataclass(frozen=True)
class Operation:
    """One system call or request, and what it changed."""

    text: str
    """How a message shows it, such as "rename(a.tmp, a)"."""
    kind: Kind
    moment: int
    """How many times a call of the protocol had begun or returned before it."""
    changes: tuple[Change, ...] = ()
    synced: frozenset[int] = frozenset()
    """The nodes that it made durable."""
    can_be_short: bool = False


@dataclass
class Log:
    """What a store held at the start, and all that was then done to it."""

    start: tuple[Change, ...] = ()
    operations: list[Operation] = field(default_factory=list)
    folders: set[int] = field(default_factory=lambda: {ROOT})
    links: dict[int, str] = field(default_factory=dict)
    """The target of each node that is a symbolic link."""

    def state(self, operations: Iterable[Operation], without: Container[Change] = ()) -> State:
        """Return what the store holds after these operations, if some changes are undone."""
        names: dict[int, dict[str, int | None]] = {folder: {} for folder in self.folders}
        files: dict[int, bytearray] = {}
        later = (change for each in operations for change in each.changes if change not in without)
        for change in (*self.start, *later):
            if isinstance(change, Name):
                names[change.node][change.name] = change.child
                continue
            file = files.setdefault(change.node, bytearray())
            if isinstance(change, Truncation):
                del file[change.size :]
            else:
                file += bytes(max(change.offset - len(file), 0))
                file[change.offset : change.offset + len(change.data)] = change.data
        state: State = {}

        def walk(folder: int, prefix: str, above: set[int]) -> None:
            for name, node in names[folder].items():
                if node is None or node in above:  # Undone renames can put a folder inside itself.
                    continue
                if node in names:
                    state[prefix + name] = None
                    walk(node, f"{prefix}{name}/", above | {node})
                else:
                    state[prefix + name] = self.links.get(node) or bytes(files.get(node, b""))

        walk(ROOT, "", {ROOT})
        return state


class Crash(NamedTuple):
    """One state that a crash can leave."""

    state: State
    moments: range
    """The moments at which a crash can leave it."""
    after: Operation | None
    """The last operation before the crash."""
    undone: Operation | None = None
    """The one operation that a power cut undid, if it undid just one."""
    is_torn: bool = False
    """Whether half of that operation, or else of the last one, was done."""


def kill_states(log: Log, last_moment: int, *, tears: bool) -> Iterator[Crash]:
    """Yield the state after each operation, and with `tears` those in the middle of each write."""
    for done, moments in _prefixes(log, last_moment):
        last = done[-1] if done else None
        if tears and last and len(sectors := _sectors(last)) > 1:
            torn = log.state(done, without=set(sectors[len(sectors) // 2 :]))
            yield Crash(torn, moments[:1], last, is_torn=True)
        yield Crash(log.state(done), moments, last)


def power_cut_states(log: Log, last_moment: int) -> Iterator[Crash]:
    """After each operation, yield the states with each unsynced one undone, and then with all.

    A write is also undone by half: its end is on the disk, but not its beginning.
    """
    unsynced: list[Operation] = []
    for done, moments in _prefixes(log, last_moment):
        if not done:
            continue
        unsynced = still_unsynced([*unsynced, done[-1]], done[-1].synced)
        for each in unsynced:
            yield Crash(log.state(done, set(each.changes)), moments, done[-1], each)
            if len(sectors := _sectors(each)) > 1:
                torn = log.state(done, set(sectors[: len(sectors) // 2]))
                yield Crash(torn, moments, done[-1], each, is_torn=True)
        everything = {change for each in unsynced for change in each.changes}
        yield Crash(log.state(done, everything), moments, done[-1])


def still_unsynced(operations: Iterable[Operation], synced: Container[int]) -> list[Operation]:
    """Return what a sync of some nodes leaves of these operations.

    A rename is atomic, so it is durable as a whole once its new name is.
    """
    left = []
    for each in operations:
        new_names = [c for c in each.changes if isinstance(c, Name) and c.child is not None]
        changes = tuple(change for change in each.changes if change.node not in synced)
        if changes and not any(name.node in synced for name in new_names):
            left.append(replace(each, changes=changes))
    return left


def content_changes(node: int, old: bytes, new: bytes) -> list[Change]:
    """Return the changes that turn one content of a file into another."""
    changes: list[Change] = [Truncation(node, len(new))] if len(new) < len(old) else []
    old = old[: len(new)]

    def has_changed(start: int) -> bool:
        return new[start : start + SECTOR_BYTES] != old[start : start + SECTOR_BYTES]

    for is_run, run in itertools.groupby(range(0, len(new), SECTOR_BYTES), has_changed):
        starts = list(run) if is_run else []
        # A run of changed sectors is kept in two halves, so that it can be torn.
        for half in filter(None, (starts[: len(starts) // 2], starts[len(starts) // 2 :])):
            changes.append(Sectors(node, half[0], new[half[0] : half[-1] + SECTOR_BYTES]))
    return changes


def _prefixes(log: Log, last_moment: int) -> Iterator[tuple[list[Operation], range]]:
    """Yield each prefix of the log, with the moments from its last operation to the next."""
    edges = [0, *(operation.moment for operation in log.operations), last_moment]
    for count in range(len(log.operations) + 1):
        yield log.operations[:count], range(edges[count], edges[count + 1] + 1)


def _sectors(operation: Operation) -> list[Change]:
    return [change for change in operation.changes if isinstance(change, Sectors)]
