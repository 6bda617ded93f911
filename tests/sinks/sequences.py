"""Random sequences of all that can happen to a trace, beside a model of what it should hold.

The tests run a few. For a long search:
PYTHONPATH=tests python tests/sinks/sequences.py SINK MINUTES
"""

import collections
import contextlib
import itertools
import os
import random
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import fsspec
import hypothesis
import numpy as np
import pytest
import xarray as xr
from fsspec.implementations.local import LocalFileSystem
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from tampering import KINDS, copy_trace, parts_of, tamper

import tracekit
from bare_sink import EVERY_SINK
from support import SINKS, add_group, add_with_xarray, damage, kill, schema, settle
from tracekit.trace import view_of

CHAINS, WIDTH, BUDGET = 2, 1500, "2MiB"  # which gives `x` a shard for every few draws
MAX_CONVERSIONS = 4  # in one sequence, as they are slow and change nothing
VARIABLES = {"x": "posterior", "lp": "sample_stats", "extra": "derived"}
PRIOR = xr.Dataset({"p": ("n", [1.5, 2.5])}, attrs={"by": "hand"})

chains, sizes = st.integers(0, CHAINS - 1), st.integers(1, 9)
seen = collections.Counter()
"""How often each step and outcome has come up."""


class Alias(LocalFileSystem):
    """Another spelling of a local path, which tracekit cannot know to be one."""

    protocol = "alias"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("alias://"))


fsspec.register_implementation("alias", Alias, clobber=True)


def values_of(name, ids):
    """Each draw has a number that no other ever has, from which all its values follow."""
    ids = np.array(ids, float)
    if name == "x":
        return ids[:, None] + np.arange(WIDTH) / (WIDTH + 1)
    return -ids / 7 if name == "lp" else ids / 11


class Machine(RuleBasedStateMachine):
    def __init__(self, sink, locks):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.cleanup.enter_context(warnings.catch_warnings(action="ignore"))
        if not locks:
            self.cleanup.enter_context(mock.patch("fcntl.flock"))
        self.cleanup.enter_context(mock.patch.dict(os.environ, XDG_STATE_HOME=str(self.folder)))
        (self.sink, ending), self.locks = EVERY_SINK[sink], locks
        self.target, self.is_bundled = self.folder / f"run{ending}", sink in SINKS
        self.older, self.other_run, self.rewinds = collections.deque(maxlen=4), None, False
        self.numbers = itertools.count(1001)
        self.writer, self.overtaken, self.backups = None, [], {}
        self.conversions = 0
        self.forget()

    def forget(self):
        self.ids = [[] for _ in range(CHAINS)]
        """The numbers of the draws that were appended to each chain."""
        self.committed, self.derived = [0] * CHAINS, None
        self.length, self.damaged, self.has_prior = 20, set(), False
        self.state = None
        """The counts at the last state that was committed."""

    def teardown(self):
        for writer in filter(None, [self.writer, *(old for old, _ in self.overtaken)]):
            kill(writer)
        self.cleanup.close()

    def open(self):
        return tracekit.open(self.target, self.sink)

    def new_writer(self, **options):
        plan = schema(CHAINS, self.length, WIDTH)
        return tracekit.TraceWriter(
            self.target, plan, self.sink, BUDGET, commit_interval=1e6, **options
        )

    @contextlib.contextmanager
    def damage_may_stop(self, step):
        """Let a step fail, but only from damage. It may still have made its commit."""
        try:
            yield
            seen[step] += 1
        except tracekit.FormatError:
            if not self.damaged:
                raise
            seen[f"{step}, stopped by damage"] += 1
            self.drop_writer()

    def drop_writer(self):
        if self.writer is not None:
            kill(self.writer)
        self.writer, counts = None, self.open().chain_draws
        assert list(counts) in (self.committed, list(map(len, self.ids)))
        self.committed = list(counts)
        self.ids = [ids[:count] for ids, count in zip(self.ids, counts, strict=True)]

    def note_commit(self):
        self.committed = list(map(len, self.ids))

    @property
    def needs_state(self):
        """Whether draws are committed only together with a state."""
        return self.state is not None and not self.rewinds

    def resume_writer(self):
        """Only an earlier release's draws after the last state are taken back."""
        writer = self.new_writer(resume=True)
        if writer.state is not None and min(self.committed) < self.length:
            assert self.rewinds or self.committed == writer.state
            self.committed = writer.state
        assert list(writer.chain_draws) == self.committed
        self.ids = [ids[:count] for ids, count in zip(self.ids, self.committed, strict=True)]
        self.derived = self.derived and list(map(min, self.derived, self.committed))
        return writer

    @initialize(
        sizes=st.tuples(sizes, sizes), page=st.sampled_from([4, 4096]), rewinds=st.booleans()
    )
    def start(self, sizes, page, rewinds):
        patches = {"tracekit.format.checksums.PAGE_ENTRIES": page}
        if rewinds:  # as the writers of earlier releases did
            patches["tracekit.write.writer._has_state"] = lambda _: False
            patches["tracekit.write.writer._counts_to_resume_from"] = lambda _, s: s["counts"]
        for name, value in patches.items():
            self.cleanup.enter_context(mock.patch(name, value))
        self.writer, self.rewinds = self.new_writer(), rewinds
        for chain, size in enumerate(sizes):
            self.append(chain, size, flush=True)

    @precondition(lambda self: self.writer)
    @rule(chain=chains, size=sizes, flush=st.booleans())
    def append(self, chain, size, flush):
        size = min(size, self.length - len(self.ids[chain]))
        self.ids[chain] += (ids := list(itertools.islice(self.numbers, size)))
        with self.damage_may_stop("append"):
            append(self.writer, chain, ids)
            settle(self.writer)
        if flush and self.writer:
            self.flush(with_state=False)

    @precondition(lambda self: self.writer)
    @rule(chain=chains, size=sizes, with_state=st.booleans())
    def append_and_flush(self, chain, size, with_state):
        self.append(chain, size, flush=False)
        if self.writer:
            self.flush(with_state)

    def flush(self, with_state):
        with self.damage_may_stop("flush"):
            self.writer.flush(list(map(len, self.ids)) if with_state else None)
            if with_state or not self.needs_state:
                self.note_commit()
            self.state = self.committed if with_state else self.state
            self.older.append(parts_of(self.target))

    @precondition(lambda self: self.writer)
    @rule(killed=st.booleans())
    def stop(self, killed):
        with self.damage_may_stop("kill" if killed else "stop"):
            if not killed:
                self.writer.finalize()
                if not self.needs_state or min(map(len, self.ids)) == self.length:
                    self.note_commit()
            self.drop_writer()

    @precondition(lambda self: not self.writer)
    @rule(more=st.sampled_from([0, 0, 3, 12]))
    def resume(self, more):
        self.length += more
        if more and self.needs_state and self.state != self.committed:
            with pytest.raises((tracekit.ResumeError, tracekit.FormatError)):
                self.new_writer(resume=True)
            self.length -= more
            seen["extend, refused for want of a state"] += 1
            return
        with self.damage_may_stop("extend" if more else "resume"):
            self.writer = self.resume_writer()

    @precondition(lambda self: not self.writer and any(self.committed))
    @rule()
    def add_a_group(self):
        values = [{"extra": values_of("extra", ids)} for ids in self.ids]
        with self.damage_may_stop("add a group"):
            try:
                add_group(self.open(), "derived", values)
            finally:
                if "derived" in (counts := view_of(self.open()).manifest.counts):
                    assert list(counts["derived"]) in (self.derived, self.committed)
                    self.derived = list(counts["derived"])

    @precondition(lambda self: not self.writer and not self.has_prior and self.is_bundled)
    @rule()
    def add_a_group_with_xarray(self):
        add_with_xarray(self.target, "prior", PRIOR)
        self.has_prior = True
        seen["add a group with xarray"] += 1

    @precondition(lambda self: self.conversions < MAX_CONVERSIONS)
    @rule(sink=st.sampled_from(list(SINKS)), salvage=st.booleans())
    def convert(self, sink, salvage):
        self.conversions += 1
        backup, options = self.folder / f"backup{SINKS[sink]}", {"progress": False}
        is_sound = self.check(self.open(), self.ids, self.has_prior, errors=self.damaged)
        try:
            copy = tracekit.convert(
                self.open(), backup, sink, overwrite=True, salvage=salvage, **options
            )
        except tracekit.FormatError:
            assert self.damaged
            assert not salvage
            assert backup.exists() == (backup in self.backups)
            seen["convert, stopped by damage"] += 1
        else:
            assert is_sound or salvage
            assert list(copy.chain_draws) == self.committed or not is_sound
            self.backups[backup] = list(map(list, self.ids)), self.has_prior, copy.chain_draws
            seen["convert" if is_sound else "salvage"] += 1
        if backup in self.backups:
            ids, has_prior, counts = self.backups[backup]
            copy = tracekit.verify(backup, **options)
            assert copy.chain_draws == counts
            self.check(copy, ids, has_prior)

    @precondition(lambda self: self.writer)
    @rule(overwrite=st.sampled_from([False, False, False, True]))
    def start_a_second_writer(self, overwrite):
        if self.locks:
            with pytest.raises(tracekit.TargetError, match="Another writer"):
                self.new_writer(overwrite=overwrite, resume=not overwrite)
            seen["second writer, refused"] += 1
            return
        first, length = self.writer, self.length
        with self.damage_may_stop("second writer, taking over"):
            if overwrite:
                self.overwrite(lambda: self.new_writer(overwrite=True))
            else:
                self.writer = self.resume_writer()
            self.overtaken.append((first, length))

    def overwrite(self, new_writer, ids=None):
        """Complete a run that replaces the trace."""
        ids = ids or [[] for _ in range(CHAINS)]
        with new_writer() as writer:
            for chain in range(CHAINS):
                more = list(itertools.islice(self.numbers, self.length - len(ids[chain])))
                append(writer, chain, more)
                ids[chain] += more
        length = self.length
        self.forget()
        self.writer, self.ids, self.length = None, ids, length
        self.note_commit()
        assert not list(self.folder.glob("*incoming*"))

    @precondition(lambda self: not self.writer)
    @rule(size=st.integers(0, 9), killed=st.booleans(), resumed=st.sampled_from([0, 0, 1]))
    def fail_to_overwrite(self, size, killed, resumed):
        with self.damage_may_stop("failed overwrite"):
            writer, ids = (
                self.new_writer(overwrite=True),
                list(itertools.islice(self.numbers, size)),
            )
            append(writer, 0, ids)
            writer.flush()
            kill(writer) if killed else writer.__exit__(None, RuntimeError(), None)
            self.each_committed_draw_is_exact_or_an_error()
            if size and resumed:
                self.overwrite(lambda: self.new_writer(resume=True), [ids, []])
                seen["failed overwrite, resumed"] += 1
            elif size:
                tracekit.remove(self.target, self.sink, only="new")

    @precondition(lambda self: not self.writer and not self.overtaken)
    @rule(spelling=st.sampled_from(["link", "file://", "simplecache::file://", "alias://"]))
    def convert_onto_itself(self, spelling):
        (link := self.folder / str(next(self.numbers))).symlink_to(self.folder)
        other = link / self.target.name if spelling == "link" else f"{spelling}{self.target}"
        try:
            tracekit.convert(self.open(), other, self.sink, overwrite=True, progress=False)
            seen["convert onto itself"] += 1
        except (tracekit.InputError, tracekit.SinkError, tracekit.FormatError):
            seen["convert onto itself, refused"] += 1
        assert not list(self.folder.glob("*incoming*"))

    @precondition(lambda self: not self.damaged)
    @rule(kind=st.sampled_from(KINDS), seed=st.integers(0, 2**32), then_write=st.booleans())
    def tamper_with_a_copy(self, kind, seed, then_write):
        """Whatever was done to a file, each read is exact or an error, even after more writing."""
        store = copy_trace(self.target, self.folder / f"tampered{self.target.suffix}")
        name = tamper(store, kind, random.Random(seed), self.older, self.parts_of_another_run())
        # Where the manifest is stored once, an older one is simply the trace as it was then.
        if name and not (kind == "older version" and name == "manifest.json"):
            seen[f"{kind}, {self.check_tampered(store, self.ids)}"] += 1
            with contextlib.suppress(tracekit.TracekitError):
                self.check_salvage(store)
            if then_write:
                ids = [each[:count] for each, count in zip(self.ids, self.committed, strict=True)]
                with contextlib.suppress(tracekit.TracekitError):
                    self.write_on(store, ids)
                self.check_tampered(store, ids, has_moved=True)
        for path in self.folder.glob("tampered*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def parts_of_another_run(self):
        if self.other_run is None:
            place = self.folder / f"other{self.target.suffix}"
            with tracekit.TraceWriter(
                place, schema(CHAINS, 20, WIDTH), self.sink, BUDGET
            ) as writer:
                for chain in range(CHAINS):
                    append(writer, chain, list(itertools.islice(self.numbers, 20)))
                    writer.flush([0, 0])
            self.other_run = parts_of(place)
        return self.other_run

    def check_tampered(self, store, ids, has_moved=False):
        """Return what reading finds. `verify` must fail whenever that does."""
        try:
            with tracekit.open(store, self.sink) as trace:
                is_sound = self.check(trace, ids, False, errors=VARIABLES)
                assert not is_sound or has_moved or list(trace.chain_draws) == self.committed
        except tracekit.TracekitError:
            is_sound = False
        try:
            tracekit.verify(store, self.sink, progress=False)
        except tracekit.TracekitError:
            return "only verify fails" if is_sound else "an error"
        assert is_sound
        return "exact"

    def check_salvage(self, store):
        source = store if self.is_bundled else tracekit.open(store, self.sink)
        place = self.folder / "tampered-salvage.zarr"
        self.check(tracekit.convert(source, place, salvage=True, progress=False), self.ids, False)

    def write_on(self, store, ids):
        plan = schema(CHAINS, self.length, WIDTH)
        with tracekit.TraceWriter(store, plan, self.sink, BUDGET, resume=True) as writer:
            for chain, count in enumerate(writer.chain_draws):
                more = list(itertools.islice(self.numbers, self.length - count))
                ids[chain][count:] = more
                append(writer, chain, more)

    @precondition(lambda self: self.overtaken)
    @rule(chain=chains)
    def finish_an_overtaken_writer(self, chain):
        old, length = self.overtaken.pop()
        ids = list(itertools.islice(self.numbers, length - old.chain_draws[chain]))
        with pytest.raises(tracekit.SinkError, match="Another writer"), old:
            append(old, chain, ids)
        seen["overtaken writer, refused"] += 1

    @precondition(lambda self: self.damaged and not self.writer)
    @rule()
    def continue_from_a_salvaged_copy(self):
        """Without this step, most sequences would get no further than their first damage."""
        place, quiet = self.folder / str(next(self.numbers)), {"progress": False}
        copy = tracekit.convert(self.open(), place, self.sink, salvage=True, **quiet)
        if view_of(copy).manifest.checkpoint:
            trace = tracekit.convert(copy, self.target, self.sink, overwrite=True, **quiet)
            self.committed, self.damaged = list(trace.chain_draws), set()
            self.ids = [ids[:count] for ids, count in zip(self.ids, self.committed, strict=True)]
            self.derived = self.derived and list(view_of(trace).manifest.counts["derived"])
            seen["salvage, and continue"] += 1

    @precondition(lambda self: any(self.ids))
    @rule(name=st.sampled_from(list(VARIABLES)), back=st.integers(0, 12), delete=st.booleans())
    def damage_a_chunk(self, name, back, delete):
        """Recent draws are the likeliest to be rewritten. They need not be committed."""
        ids = sorted(itertools.chain(*self.ids), reverse=True)
        number = ids[back % len(ids)]
        if damage(self.target, values_of(name, [number]).ravel()[-1], delete=delete):
            self.damaged.add(name)
            seen["delete a chunk" if delete else "damage a chunk"] += 1

    @invariant()
    def each_committed_draw_is_exact_or_an_error(self):
        with self.open() as trace:
            assert list(trace.chain_draws) == self.committed
            assert list(view_of(trace).manifest.counts.get("derived", ())) == (self.derived or [])
            assert ("prior" in trace.groups) == self.has_prior
            if not self.check(trace, self.ids, self.has_prior, errors=self.damaged):
                with pytest.raises(tracekit.FormatError):
                    tracekit.verify(trace, progress=False)

    def check(self, trace, ids, has_prior, *, errors=()):
        """Read each shard alone, so that one error hides nothing. Return True if none came."""
        is_sound, manifest = True, view_of(trace).manifest
        for array in (array for array in manifest.layout.arrays if array.role == "draws"):
            for chain, count in enumerate(manifest.counts[array.group]):
                draws = view_of(trace.select_chains([chain])).variables(array.group)[array.label]
                for start in range(0, count, array.shards[1]):
                    span = range(start, min(start + array.shards[1], count))
                    try:
                        found = draws.read(range(1), span)
                    except tracekit.FormatError:
                        if array.label not in errors:
                            raise
                        is_sound = False
                        continue
                    expected = values_of(array.label, ids[chain][span.start : span.stop])
                    assert found.tobytes() == expected.tobytes(), (array.label, chain, span)
        if has_prior:
            xr.testing.assert_identical(trace.prior, PRIOR)
        return is_sound


def append(writer, chain, ids):
    groups = {VARIABLES[name]: {name: values_of(name, ids)} for name in ("x", "lp")}
    writer.append(**groups, chain=chain)


def run(sink, *, locks, sequences, steps=30, seed=0):
    options = hypothesis.settings(
        max_examples=sequences,
        stateful_step_count=steps,
        derandomize=False,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],  # shrinking against a real store takes many minutes
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run_state_machine_as_test(hypothesis.seed(seed)(lambda: Machine(sink, locks)), settings=options)


if __name__ == "__main__":
    sink, minutes, first_seed = sys.argv[1], float(sys.argv[2]), int((sys.argv[3:] or [0])[0])
    # A sink that does not detect a takeover relies on its lock.
    started, cases = time.monotonic(), itertools.cycle([True, sink not in SINKS])
    for seed, locks in enumerate(cases, first_seed):
        if time.monotonic() > started + 60 * minutes:
            break
        print(f"seed {seed}: {sink}, {'with' if locks else 'without'} locks", flush=True)
        run(sink, locks=locks, sequences=10, steps=50, seed=seed)
    print(f"{seen.total():,} steps in {(time.monotonic() - started) / 60:.1f} minutes")
    print(*(f"{count:8,} {step}" for step, count in sorted(seen.items())), sep="\n")
