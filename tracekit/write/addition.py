"""Adding a group of draws to a trace, so that no reader ever sees a part of it.

Nothing is committed until the group is whole. One that replaces another is first stored under a
stand-in's name. Readers take the stand-in for the group while it is being copied into place.
"""

import contextlib
import dataclasses
import functools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tracekit.budget import Budget
from tracekit.errors import InputError, TargetError
from tracekit.executors.interface import Executor
from tracekit.format.arrays import STAND_IN, ArraySpec, Layout, Piece
from tracekit.format.chunks import WritePattern, WritePlan, plan_writes
from tracekit.format.layout import Blueprint, lay_out
from tracekit.format.manifest import NO_POSTERIOR, Manifest
from tracekit.format.regions import committed_regions
from tracekit.format.schema import FOR_NEW_DATA, SAMPLE_DIMS, Schema, Variable, is_prior
from tracekit.read.source import StoredSource
from tracekit.write.buffers import ShardBuffers
from tracekit.write.create import creating
from tracekit.write.destination import Destination
from tracekit.write.guests import Advance, WriteChains, write_on_workers
from tracekit.write.resume import ExistingTrace
from tracekit.write.session import WriteSession

BlocksOf: TypeAlias = Callable[[range, Advance], Iterable[tuple[int, Mapping[str, np.ndarray]]]]
"""For these chains, one after another, yields a chain and its next draws of each variable."""


@contextlib.contextmanager
def adding_to(source: StoredSource) -> Iterator["Addition"]:
    """Take a trace's lock, and yield the means to add a group to its latest commit."""
    source.check_unchanged()
    destination = Destination(source.info, source.target, overwrite=False, resume=True)
    with ExistingTrace.find(destination, newest=False) as existing:
        if existing is None:
            raise TargetError(f"There is no trace at {source.target}. Check the path.")
        existing.require_writable()
        source.check_unchanged()  # Taking the lock may have finished a replacement.
        with contextlib.closing(
            StoredSource(source.info, source.target, existing.manifest)
        ) as latest:
            yield Addition(existing.session, latest)


@dataclasses.dataclass(frozen=True)
class Addition:
    """A locked trace that a group can be added to. `source` reads what it holds so far."""

    session: WriteSession
    source: StoredSource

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
        """Store a group that `schema` describes as if it were a posterior, and return the commit.

        The executor's workers call `blocks_of`, and `advance` is told the bytes that they report.
        `same_data` says whether the values are for the data that the trace was fitted to.
        """
        blueprint = _renamed(lay_out(schema, plan), {"posterior": group})
        if not same_data:
            arrays = (
                dataclasses.replace(a, attrs={**a.attrs, FOR_NEW_DATA: 1})
                if a.role == "draws"
                else a
                for a in blueprint.layout.arrays
            )
            blueprint = Blueprint(Layout(tuple(arrays)), blueprint.values)

        def write(write_chains: WriteChains) -> None:
            write_on_workers(executor, self.session, write_chains, advance)

        counts = self.session.committed.counts["posterior"]
        derived = self._derived_groups_with(group, schema, same_data)
        return self._store(blueprint, plan, blocks_of, write, counts, derived)

    def add_prior(
        self,
        schema: Schema,
        names: Mapping[str, str],
        plan: WritePlan,
        blocks_of: BlocksOf,
        advance: Advance,
    ) -> Manifest:
        """Store a schema's groups under other `names`, all at once, and return the commit.

        Their chains and draws are not the posterior's, so the format holds them as constants.
        """

        def write(write_chains: WriteChains) -> None:
            write_chains(self.session, range(schema.chains), advance)

        return self._add_as_data(_as_prior(schema, plan, names), plan, blocks_of, write)

    def add_constants(self, variables: Sequence[Variable], budget: Budget) -> Manifest:
        """Store a group of constants, in place of any that tracekit has added under that name."""
        schema = Schema(chains=1, draws=1, variables=[Variable("unused"), *variables])
        whole = lay_out(schema, plan := plan_writes(schema, budget.free, WritePattern(1)))
        arrays = tuple(array for array in whole.layout.arrays if array.group != "posterior")
        return self._add_as_data(
            Blueprint(Layout(arrays), whole.values), plan, lambda *_: (), lambda _: None
        )

    def _add_as_data(
        self,
        blueprint: Blueprint,
        plan: WritePlan,
        blocks_of: BlocksOf,
        share_out: Callable[[WriteChains], None],
    ) -> Manifest:
        """Store groups that do not follow the posterior's chains and draws."""
        old, groups = self.session.committed, blueprint.layout.groups
        for group in groups:
            self._refuse_to_replace_an_addition(group)
            if group in old.counts and group not in old.derived:
                raise InputError(f"The run itself stores {group!r}, so that is not replaced.")
        derived = {**old.derived, **{group: uuid.uuid4().hex for group in groups}}
        return self._store(blueprint, plan, blocks_of, share_out, None, derived)

    def _store(
        self,
        blueprint: Blueprint,
        plan: WritePlan,
        blocks_of: BlocksOf,
        share_out: Callable[[WriteChains], None],
        counts: tuple[int, ...] | None,
        derived: Mapping[str, str],
    ) -> Manifest:
        """Write and commit some groups. `share_out` has each chain written, here or on a worker."""
        session, old, groups = self.session, self.session.committed, blueprint.layout.groups
        session.block_bytes = plan.shard_bytes
        stand_ins = [STAND_IN + group for group in groups]
        is_replacement = not set(groups).isdisjoint(old.layout.groups)
        session.destination.check_room(blueprint.layout.arrays * (2 if is_replacement else 1))

        def store(names: Sequence[str], write: Callable[..., None]) -> Sequence[ArraySpec]:
            """Write the whole groups under these names, without committing. Return their arrays."""
            named = _renamed(blueprint, dict(zip(groups, names, strict=True)))
            session.declare(self._layout(named.layout.arrays))
            session.write(named.fixed_pieces())
            drawn = [array for array in named.layout.arrays if array.dims[:2] == SAMPLE_DIMS]
            share_out(functools.partial(write, drawn))
            return named.layout.arrays

        def counted(names: Sequence[str]) -> dict[str, tuple[int, ...]]:
            return dict.fromkeys(names, counts) if counts else {}

        doing = f"add {' and '.join(groups)} to"
        with session.destination.errors(doing, "What it held before is unchanged."):
            # A group itself may be damaged, and computing it again is the cure.
            others = old.counts.keys() - {*groups, *stand_ins}
            session.check_last_chunks({other: old.counts[other] for other in others})
            first_names = stand_ins if is_replacement else groups
            if not set(first_names).isdisjoint(old.layout.groups):  # left by one that was killed
                self._commit_and_drop(self._layout(without=stand_ins), {}, old.derived)
            arrays = store(first_names, functools.partial(_write_blocks, blocks_of, plan))
            if is_replacement:
                self._commit_and_drop(self._layout(arrays, groups), counted(stand_ins), derived)
                arrays = store(groups, _copy_from_stand_in)
            layout = self._layout(arrays, without=stand_ins)
            if not set(stand_ins).isdisjoint(session.committed.layout.groups):
                self._commit_and_drop(layout, counted(groups), derived)
            has_ended = old.status != "running"
            session.commit(counted(groups), layout=layout, derived=derived, finalize=has_ended)
        return session.committed

    def _derived_groups_with(
        self, group: str, schema: Schema, same_data: bool
    ) -> Mapping[str, str]:
        """Return the manifest's `derived` once it has this group. Refuse one that must stay."""
        old = self.session.committed
        if group in old.layout.groups and group not in old.counts:
            raise InputError(
                f"{group!r} holds the trace's data or its prior. Choose another group."
            )
        self._refuse_to_replace_an_addition(group)
        names = (group, STAND_IN + group)
        stored = [a for a in old.layout.arrays if a.group in names and a.role == "draws"]
        if not stored or group in old.derived:
            return {**old.derived, group: uuid.uuid4().hex}
        # A group that the run itself wrote stays the run's, and is extended with it.
        variables = {(v.name, v.shape, v.dtype.name) for v in schema.variables}
        if not same_data or variables != {(a.label, a.shape[2:], a.dtype) for a in stored}:
            raise InputError(
                f"The run itself stores {group!r}, for other data or sites than these. "
                "Name another with group=."
            )
        return old.derived

    def _refuse_to_replace_an_addition(self, group: str) -> None:
        if group in self.source.added_groups():
            remedy = (
                "Remove that one first"
                if is_prior(group)
                else "Name another with group=, or remove that one"
            )
            raise InputError(
                f"Another program added {group!r} to the trace, so tracekit will not replace it. "
                f"{remedy}."
            )

    def _layout(self, added: Sequence[ArraySpec] = (), without: Sequence[str] = ()) -> Layout:
        """Return the committed layout, with some arrays added and some groups left out."""
        layout = self.session.committed.layout
        kept = [array for array in layout.arrays if array.group not in without]
        return dataclasses.replace(layout, arrays=(*kept, *added))

    def _commit_and_drop(
        self, layout: Layout, counts: Mapping[str, tuple[int, ...]], derived: Mapping[str, str]
    ) -> None:
        """Commit a layout, and only then remove the arrays that it no longer has."""
        self.session.commit(counts, layout=layout, derived=derived)
        self.session.declare(layout)


def create_prior(
    destination: Destination,
    schema: Schema,
    names: Mapping[str, str],
    plan: WritePlan,
    blocks_of: BlocksOf,
    advance: Advance,
) -> Manifest:
    """Like `Addition.add_prior`, for a new trace that has nothing else."""
    blueprint = _as_prior(schema, plan, names)
    # Sinks may keep their own records with the posterior's axes, so every trace has those.
    empty = lay_out(Schema(chains=1, draws=1, variables=[Variable("unused")]), plan).layout
    axes = tuple(array for array in empty.arrays if array.role == "range")
    layout = Layout(axes + blueprint.layout.arrays, lay_out(schema, plan).layout.attrs)
    first = Manifest(uuid.uuid4().hex, "running", layout, NO_POSTERIOR)
    drawn = [array for array in layout.arrays if array.dims[:2] == SAMPLE_DIMS]
    with (
        creating(destination, first, plan.shard_bytes, "take fewer draws", is_run=False) as session,
        destination.errors("write"),
    ):
        session.write(Blueprint(layout, blueprint.values).fixed_pieces())
        _write_blocks(blocks_of, plan, drawn, session, range(schema.chains), advance)
        session.finish({}, status="complete")
    session.close()
    return session.committed


def _as_prior(schema: Schema, plan: WritePlan, names: Mapping[str, str]) -> Blueprint:
    """Lay out a schema's groups under other names, with their draws as constants."""
    drawn = _renamed(lay_out(schema, plan), names)
    arrays = (
        dataclasses.replace(a, role="constant") if a.role == "draws" else a
        for a in drawn.layout.arrays
    )
    return Blueprint(Layout(tuple(arrays)), drawn.values)


def _write_blocks(
    blocks_of: BlocksOf,
    plan: WritePlan,
    arrays: Sequence[ArraySpec],
    session: WriteSession,
    chains: range,
    advance: Advance,
) -> None:
    """Gather some chains' blocks into shards, and write each shard as soon as it is full."""
    no_draws = [0] * arrays[0].shape[0]
    buffers = ShardBuffers(arrays, no_draws, plan, lambda sealed: session.write([sealed.piece]))
    for chain, block in blocks_of(chains, advance):
        lane = range(chain, chain + 1)
        buffers.seal(range(chain))  # The chains before this one are done.
        values = {array.path: block[array.label][None] for array in arrays}
        for part in buffers.parts(lane, len(block[arrays[0].label])):
            buffers.add(lane, values, part)
    buffers.seal()


def _copy_from_stand_in(
    arrays: Sequence[ArraySpec], session: WriteSession, chains: range, _: Advance
) -> None:
    """Copy some chains of a group's committed stand-in into the group itself."""
    for array in arrays:
        origin = dataclasses.replace(array, group=STAND_IN + array.group)
        for region in committed_regions(session.committed, origin):
            if region[0].start in chains:
                session.write([Piece(array, region, session.read(origin, region))])


def _renamed(blueprint: Blueprint, names: Mapping[str, str]) -> Blueprint:
    """Return a blueprint in which some groups have other names."""
    renamed = {
        array.path: dataclasses.replace(array, group=names.get(array.group, array.group))
        for array in blueprint.layout.arrays
    }
    values = {renamed[path].path: values for path, values in blueprint.values.items()}
    return Blueprint(Layout(tuple(renamed.values())), values)
