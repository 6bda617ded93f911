"""Rules that call the sink directly, and compare it with a model."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tracekit import Piece, split_region
from tracekit_conformance import samples
from tracekit_conformance.driver import ModelledSink, partly_written, require_manifest
from tracekit_conformance.harness import Harness
from tracekit_conformance.model import CHAINS, MAX_DRAWS, WIDTH
from tracekit_conformance.rules import require, require_same, rule

_GROUP = "log_likelihood"


@contextlib.contextmanager
def _checked_afterwards(harness: Harness) -> Iterator[ModelledSink]:
    """Start a trace with 7 and 3 of its 10 draws committed. Afterwards, commit it and check it."""
    with partly_written(harness) as model:
        yield model
        model.check()  # nothing so far may have harmed the last commit
        model.commit()
        model.check()


def require_forgotten(model: ModelledSink, group: str, old: dict[str, np.ndarray]) -> None:
    """Fail if a group that was declared anew holds the draws that it had before it was removed."""
    for array, region in model.draw_regions(0, 0, 1, group):
        for part in split_region(region, array.shards):
            found = None
            with contextlib.suppress(Exception):  # It was never appended, so any error is right.
                found = model.sink.read(array, part.in_array)
            is_back = found is not None and np.array_equal(found, old[array.path][part.in_array])
            require(not is_back, f"{array.path} was removed, but has its old draws again")


@rule("correctness.manifest", "In `manifest`, read the stored one each time, and keep no copy.")
def manifest(harness: Harness) -> None:
    """A reader that stays open, and the writer, see each commit and nothing uncommitted.

    Ask a reader that stays open, and the writer, before and after each commit.
    """
    with partly_written(harness) as model, harness.open_sink(writable=False) as reader:
        for draws in (12, 14):
            model.resize(draws)
            model.append(1, 2)
            for is_committed in (False, True):
                if is_committed:
                    model.commit()
                for who, sink in (("an open reader", reader), ("the writer", model.sink)):
                    require_manifest(sink.manifest(), model.committed.manifest, who)
                    model.committed.require_values(sink)


@rule("correctness.threads", "Tie nothing to a thread: calls never overlap, so share it freely.")
def threads(harness: Harness) -> None:
    """Each call may come from another thread.

    Make each call from another thread than the one before, and than the one that opened it.
    """
    with (
        contextlib.closing(ModelledSink(harness)) as model,
        ThreadPoolExecutor(1) as one,
        ThreadPoolExecutor(1) as other,
    ):
        turns = [one, other]

        def call(*arguments: Any) -> Any:
            turns.reverse()
            return turns[0].submit(model.call_sink, *arguments).result()

        model.call = call
        model.create()
        model.append(0, 3)
        model.commit(final=True)
        with harness.open_sink(writable=False) as reader:
            for thread in turns:
                thread.submit(reader.manifest).result()
                thread.submit(model.committed.require_values, reader).result()
        model.call("close")


@rule("correctness.pieces", "Take any array as `values`, in any order, and do not write to it.")
def pieces(harness: Harness) -> None:
    """Values may be strided, read-only or in any order, two may share a shard, and none is changed.

    Append values that are strided, in Fortran's order or read-only, and reuse their memory.
    """
    with _checked_afterwards(harness) as model:

        def call(method: str, block: tuple[Piece, ...]) -> None:
            given = [piece._replace(values=arrange(piece.values)) for piece in reversed(block)]
            model.call_sink(method, tuple(given))
            for (array, region, values), original in zip(given, reversed(block), strict=True):
                what = f"after `append`, the caller's own {samples.describe(array, region)}"
                require_same(values, original.values, what)
                if values.flags.writeable:
                    values[...] = 0

        model.call = call
        for chain, arrange in ((1, np.asfortranarray), (1, _strided), (0, _read_only)):  # noqa: B007
            model.append(chain, 3)
        model.call = model.call_sink
    harness.use_new_location()
    with _checked_afterwards(harness) as model:  # These two pieces of `n` are in one shard.
        model.call = lambda *_: None
        model.append(0, 1)
        model.append(1, 5)
        model.call = model.call_sink
        model.store([*model.draw_regions(0, 7, 8), *model.draw_regions(1, 3, 8)])


def _strided(values: np.ndarray) -> np.ndarray:
    return np.repeat(values, 2, axis=-1)[..., ::2]


def _read_only(values: np.ndarray) -> np.ndarray:
    return np.broadcast_to(values, values.shape)


@rule("correctness.regions", "Cut the region with `split_region`, and copy each part to its place.")
def regions(harness: Harness) -> None:
    """A read may lie inside a chunk, or cross chunks, shards and chains.

    Read regions inside a chunk, and across the edges of chunks, shards and chains.
    """
    with partly_written(harness) as model, harness.open_sink(writable=False) as reader:
        reader.manifest()
        arrays = {array.path: array for array in model.layout.arrays}
        for path, region in (
            ("posterior/x", np.s_[0:1, 5:6, 41:42]),
            ("posterior/x", np.s_[0:1, 1:7, 3:91]),
            ("posterior/x", np.s_[0:2, 1:3, 0:WIDTH]),
            ("posterior/n", np.s_[0:2, 1:3]),
            ("posterior/k", (np.s_[5:9],)),
            ("observed_data/y", (np.s_[1:2],)),
        ):
            what = samples.describe(arrays[path], region)
            require_same(reader.read(arrays[path], region), model.values[path][region], what)


@rule("correctness.read-results", "Return a new array from each `read`.")
def read_results(harness: Harness) -> None:
    """What `read` returns is the caller's own.

    Keep the results of several reads, and then write to them and read again.
    """
    with partly_written(harness) as model, harness.open_sink(writable=False) as reader:
        reader.manifest()
        kept = [(a, region, reader.read(a, region)) for a, region in model.committed.regions()]
        for array, region, found in kept:
            what = f"after later reads, the result for {samples.describe(array, region)}"
            require_same(found, model.values[array.path][region], what)
        for array, region, _ in kept:
            if (found := reader.read(array, region)).flags.writeable:
                found[...] = 0
            what = f"once the caller had written to an earlier result, {array.path}"
            require_same(reader.read(array, region), model.values[array.path][region], what)


@rule("correctness.read-back", "Have a writer's `read` see what it has appended.")
def read_back(harness: Harness) -> None:
    """A writer can read what it has appended, at the latest after repeating its last commit.

    Read draws that are not committed: at once, or else after the last commit is repeated.
    """
    with _checked_afterwards(harness) as model:
        model.committed.require_values(model.sink)
        model.append(1, 4)
        if not harness.info.detects_damage:
            model.repeat_commit()
        for array, region in model.draw_regions(1, 0, 7):
            what = f"to its writer, {samples.describe(array, region)}"
            require_same(model.call("read", array, region), model.values[array.path][region], what)


@rule("correctness.repeated-append", "Let a piece replace what its region holds.")
def repeated_append(harness: Harness) -> None:
    """Storing a region again replaces it.

    Store committed draws again, and other values over draws that are not committed.
    """
    with _checked_afterwards(harness) as model:
        model.repeat(0, 2, 7)
        model.append(1, 6)
        model.counts["posterior"][1] = 3
        model.append(1, 6)


@rule("correctness.repeated-commit", "Allow a `commit` or a `finalize` with nothing new before it.")
def repeated_commit(harness: Harness) -> None:
    """`commit` and `finalize` can come twice with nothing new between.

    Commit twice, commit with only the manifest changed, and finalize twice.
    """
    with partly_written(harness) as model:
        model.repeat_commit()
        for final in (False, True, True):
            model.commit(final=final)
            model.check()


@rule("correctness.partial-commit", "Keep appended draws even if a commit does not count them yet.")
def partial_commit(harness: Harness) -> None:
    """Draws that a commit does not count yet are kept for the next.

    Commit fewer draws than were appended, and then the rest.
    """
    with _checked_afterwards(harness) as model:
        model.append(1, 7)
        model.counts["posterior"][1] = 5
        model.commit()
        model.counts["posterior"][1] = 10


@rule("correctness.rewind", "Store the manifest that you are given, even if it counts fewer draws.")
def rewind(harness: Harness) -> None:
    """A commit can take draws back.

    Take committed draws back, as a resume may, and append others in their place.
    """
    with _checked_afterwards(harness) as model:
        model.rewind(0, 2)
        model.check()
        model.append(0, 7)


@rule("correctness.state", 'Store an array with the role "state" like any other.')
def state(harness: Harness) -> None:
    """Checkpoints are stored, replaced and lengthened.

    Store checkpoints in two slots by turns, lengthen them, and finalize.
    """
    with _checked_afterwards(harness) as model:
        for stripes in (1, 1, 1, 2):
            model.save_state(stripes)
            model.check()
            model.commit()
        model.commit(final=True)


@rule("correctness.reopen", "Opening for writing must keep the trace, and `close` must not commit.")
def reopen(harness: Harness) -> None:
    """A writer resumes from the last commit, after `close` or `finalize`.

    Resume after `close`, and after `finalize`.
    """
    with _checked_afterwards(harness) as model:
        model.append(0, 3)
        model.reopen()
        model.check()
        model.append(0, 2)
        model.commit(final=True)
        model.reopen()
        model.append(1, 7)


@rule("correctness.extend", "When `declare` lengthens an array, keep its values.")
def extend(harness: Harness) -> None:
    """Lengthening arrays keeps their values.

    Lengthen arrays that hold uncommitted draws.
    """
    with _checked_afterwards(harness) as model:
        model.append(0, 3)
        model.resize(25)
        model.append(0, 15)


@rule("correctness.trim", "When `declare` shortens an array, keep the values that still fit.")
def trim(harness: Harness) -> None:
    """Shortening arrays keeps the values that still fit.

    Shorten arrays, and lengthen them again.
    """
    with _checked_afterwards(harness) as model:
        model.resize(7)
        model.commit()
        model.check()
        model.resize(14)
        model.append(0, 7)


@rule("correctness.add-group", "When `declare` adds arrays, leave the others as they are.")
def add_group(harness: Harness) -> None:
    """Adding a group leaves the others as they are.

    Add a group of draws and one of constants, whose arrays have the names of existing ones.
    """
    with _checked_afterwards(harness) as model:
        model.data_groups.append("constant_data")
        model.add_group(_GROUP)
        model.append(1, 5, _GROUP)


@rule("correctness.drop-group", "When `declare` leaves arrays out, remove those and no others.")
def drop_group(harness: Harness) -> None:
    """Dropping a group removes it, and no other.

    Drop a group whose name begins as another's does, and declare it again.
    """
    with _checked_afterwards(harness) as model:
        for group in ("post", "posterior_predictive"):
            model.add_group(group)
            model.append(0, 5, group)
        model.commit()
        old = model.values
        model.drop_group("post")
        model.check()
        model.commit()
        model.add_group("post")
        model.commit()
        require_forgotten(model, "post", old)
        model.append(0, 2, "post")


@rule("correctness.state-machine", "Repeat the listed steps, and fix the first that goes wrong.")
def state_machine(harness: Harness) -> None:
    """After each step of random sequences of calls, a reader agrees with a NumPy model.

    Run random sequences of all of these steps, and check the last commit after each step.
    """
    from hypothesis import HealthCheck, Phase, settings, stateful
    from hypothesis import strategies as st

    chains, groups = st.integers(0, CHAINS - 1), st.sampled_from(["posterior", _GROUP])

    class Machine(stateful.RuleBasedStateMachine):
        def __init__(self) -> None:
            super().__init__()
            harness.use_new_location()
            self.model = ModelledSink(harness)

        @stateful.initialize()
        def create(self) -> None:
            self.model.create()

        @stateful.rule(chain=chains, size=st.integers(1, 9), group=groups, commit=st.booleans())
        def append(self, chain: int, size: int, group: str, commit: bool) -> None:
            if group not in self.model.counts:
                self.model.add_group(group)
            self.model.append(chain, size, group)
            if commit:
                self.model.commit()

        @stateful.rule(chain=chains, start=st.integers(0, 9))
        def repeat(self, chain: int, start: int) -> None:
            self.model.repeat(chain, start, self.model.counts["posterior"][chain])

        @stateful.rule(draws=st.integers(1, MAX_DRAWS))
        def resize(self, draws: int) -> None:
            self.model.resize(draws)

        @stateful.rule(stripes=st.integers(1, 3))
        def save_state(self, stripes: int) -> None:
            self.model.save_state(stripes)

        @stateful.precondition(lambda self: _GROUP in self.model.counts)
        @stateful.rule()
        def drop_group(self) -> None:
            self.model.drop_group(_GROUP)

        @stateful.rule(finalize=st.booleans())
        def reopen(self, finalize: bool) -> None:
            if finalize:
                self.model.commit(final=True)
            self.model.reopen()

        @stateful.invariant()
        def holds_its_last_commit(self) -> None:
            self.model.check()

        def teardown(self) -> None:
            self.model.close()

    run = settings(
        max_examples=8,
        stateful_step_count=12,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking against a real store takes minutes
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    stateful.run_state_machine_as_test(Machine, settings=run)
