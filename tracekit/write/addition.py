"""Adding a group of draws to a trace, so that no reader ever sees a part of it.

Nothing is committed until the group is whole. One that replaces another is first stored under a
stand-in's name, which readers take for the group while that is being copied into place.
"""

import contextlib
import dataclasses
import functools
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from tracekit.errors import InputError, TargetError
from tracekit.executors.interface import Executor
from tracekit.format.arrays import STAND_IN, ArraySpec, Layout, Piece, shard_pieces
from tracekit.format.chunks import WritePlan
from tracekit.format.layout import Blueprint, lay_out
from tracekit.format.manifest import Manifest
from tracekit.format.regions import committed_regions
from tracekit.protocol import TraceSink
from tracekit.read.source import Source
from tracekit.registry import sink_errors
from tracekit.schema import Schema
from tracekit.write.buffers import Lane, ShardBuffers
from tracekit.write.destination import Destination, check_room
from tracekit.write.guests import share_writing
from tracekit.write.resume import ExistingTrace
from tracekit.write.session import WriteSession, blocks

Advance = Callable[[int], None]
Write = Callable[[TraceSink, range, Advance], None]
"""Appends some chains' part of a group through this sink, and reports its progress."""

BlocksOf = Callable[[range, Advance], Iterable[tuple[int, Mapping[str, NDArray[Any]]]]]
"""For these chains, one after another: a chain, and its next draws of each variable."""


@contextlib.contextmanager
def adding_to(source: Source) -> Iterator["Addition"]:
    """Holds the trace's lock."""
    source.check_unchanged()
    with ExistingTrace.find(Destination(source.info, source.target, False, resume=True)) as stored:
        if stored is None:
            raise TargetError(f"There is no trace at {source.target}. Check the path.")
        stored.require_writable()
        with contextlib.closing(Source(source.info, source.target, stored.manifest)) as latest:
            yield Addition(stored, latest)


class Addition:
    def __init__(self, stored: ExistingTrace, source: Source) -> None:
        self.source, self.sink = source, stored.sink
        self._store = WriteSession(stored.destination, stored.sink, stored.manifest, 0)

    def add(
        self,
        group: str,
        schema: Schema,
        plan: WritePlan,
        blocks_of: BlocksOf,
        *,
        same_data: bool,
        executor: Executor,
        advance: Advance,
    ) -> Manifest:
        """Store a group, which `schema` describes as though it were a posterior.

        The executor's workers call `blocks_of`, and `advance` is told the bytes that they report.
        """

        def spread(write: Write) -> None:
            info, target = self.source.info, self.source.target
            if executor.is_remote:
                share_writing(executor, self.sink, info, target, schema.chains, write, advance)
            else:
                write(self.sink, range(schema.chains), advance)

        store, target, stand_in = self._store, self.source.target, STAND_IN + group
        store.block_bytes, old = plan.shard_bytes, store.committed
        if group in old.layout.groups and group not in old.counts:
            raise InputError(f"{group!r} holds the trace's data. Choose another group.")
        if group in self.source.added_groups():
            raise InputError(
                f"Another program added {group!r} to the trace, so tracekit will not replace it. "
                "Name another with group=, or remove that one."
            )
        name = stand_in if group in old.layout.groups else group
        blueprint = _renamed(lay_out(schema, plan), name)
        copies = 1 if name == group else 2
        check_room(store.destination, ((array, copies) for array in blueprint.layout.arrays))
        # A group that the run itself wrote stays the run's, and is extended with it.
        own = [a for a in old.layout.arrays if a.group in (group, stand_in) and a.role == "draws"]
        own = [] if group in old.derived else own
        shapes = {(v.name, v.shape, v.dtype.name) for v in schema.variables}
        if own and not (same_data and shapes == {(a.label, a.shape[2:], a.dtype) for a in own}):
            raise InputError(
                f"The run itself stores {group!r}, for other data or sites than these. "
                "Name another with group=."
            )
        derived = old.derived if own else {**old.derived, group: uuid.uuid4().hex}
        with sink_errors(f"add {group} to {target}", "What it held before is unchanged."):
            # The group itself may be damaged: computing it again is the cure.
            others = old.counts.keys() - {group, stand_in}
            store.check_last_shards({other: old.counts[other] for other in others})
            if name in old.layout.groups:  # left over from a replacement that was killed
                self._commit(self._layout(without=[name]))
                store.declare(store.committed.layout)
            store.declare(self._layout(blueprint.layout.arrays))
            store.write(blueprint.fixed_pieces())
            spread(functools.partial(_append_draws, blueprint.layout, plan, blocks_of))
            counts = {name: old.counts["posterior"]}
            if name != group:
                self._commit(self._layout(blueprint.layout.arrays, [group]), counts, derived)
                blueprint, counts = _renamed(blueprint, group), {group: counts[name]}
                self._copy(stand_in, blueprint, spread)
            layout = self._layout(blueprint.layout.arrays, [stand_in])
            if stand_in in store.committed.layout.groups:
                self._commit(layout, counts, derived)
                store.declare(layout)
            self._commit(layout, counts, derived, finalize=old.status != "running")
        return store.committed

    def _layout(self, added: Sequence[ArraySpec] = (), without: Sequence[str] = ()) -> Layout:
        layout = self._store.committed.layout
        kept = [array for array in layout.arrays if array.group not in without]
        return dataclasses.replace(layout, arrays=(*kept, *added))

    def _commit(
        self, layout: Layout, counts: Any = None, derived: Any = None, *, finalize: bool = False
    ) -> None:
        derived = self._store.committed.derived if derived is None else derived
        self._store.commit(counts or {}, layout=layout, derived=derived, finalize=finalize)

    def _copy(self, stand_in: str, blueprint: Blueprint, spread: Callable[[Write], None]) -> None:
        store = self._store
        store.declare(store.committed.layout)  # the old group goes first
        store.declare(self._layout(blueprint.layout.arrays))
        store.write(blueprint.fixed_pieces())
        spread(functools.partial(_copy_draws, store.committed, stand_in, blueprint.layout))


def _append_draws(
    layout: Layout,
    plan: WritePlan,
    blocks_of: BlocksOf,
    sink: TraceSink,
    chains: range,
    advance: Advance,
) -> None:
    drawn = [array for array in layout.arrays if array.role == "draws"]
    staging = ShardBuffers(drawn, {drawn[0].group: (0,) * drawn[0].shape[0]}, plan)

    def drain() -> None:
        while staging.sealed:
            for block in blocks(shard_pieces(staging.sealed.popleft().piece), plan.shard_bytes):
                sink.append(block)

    for chain, own in itertools.groupby(blocks_of(chains, advance), key=lambda pair: pair[0]):
        lane = Lane(False, range(chain, chain + 1))
        for _, given in own:
            values = {array.path: given[array.label][None] for array in drawn}
            for part in staging.parts(lane, len(given[drawn[0].label])):
                staging.take(lane, values, part)
                drain()
        staging.seal_all()
        drain()


def _copy_draws(
    manifest: Manifest, stand_in: str, layout: Layout, sink: TraceSink, chains: range, _: Advance
) -> None:
    for array in (array for array in layout.arrays if array.role == "draws"):
        origin = dataclasses.replace(array, group=stand_in)
        for region in (r for r in committed_regions(manifest, origin) if r[0].start in chains):
            sink.append((Piece(array, region, sink.read(origin, region)),))


def _renamed(blueprint: Blueprint, group: str) -> Blueprint:
    arrays = tuple(dataclasses.replace(array, group=group) for array in blueprint.layout.arrays)
    values = {f"{group}/{path.partition('/')[2]}": v for path, v in blueprint.values.items()}
    return Blueprint(Layout(arrays), values)
