"""Rules for durability: kills, refused writes, other processes, damage and takeovers."""

import contextlib
import random
import time
from pathlib import Path

import fsspec
import numpy as np

import tracekit
from tracekit_conformance import samples, tasks
from tracekit_conformance.harness import Child, Harness
from tracekit_conformance.rules import NotApplicable, RuleFailed, require, require_same, rule
from tracekit_conformance.samples import STEP, WIDTH

_COMMIT_TIMEOUT = 120  # seconds
_EXTRA_KILLS_AT_COMMITS = 6  # On a busy machine, such a kill can come too late.
_PATTERN_BYTES = 32  # enough to find one draw among a sink's files


@rule("durability.kills", "In `commit`, make all appends durable first, then swap the manifest.")
def kills(harness: Harness) -> None:
    """Kill writers at random moments, and just as a commit appears.

    Each writer first clears the last one's trace, so the kill must have freed its lock.
    """
    moments = random.Random(0)
    for attempt in range(harness.kills + _EXTRA_KILLS_AT_COMMITS):
        with harness.start_child(tasks.write_until_killed) as child:
            promised = child.receive()
            time.sleep(moments.random() / 4)
            # The worst moment is just as a commit appears, if it came too early.
            if attempt % 2 or attempt >= harness.kills:
                _await_commit(harness, child)
            child.process.kill()
            promised = max([promised, *child.reports()])
        with harness.open() as trace:
            require(trace.draws >= promised, f"{promised} draws were committed; {trace.draws} open")
            require(trace.status == "running", f"a killed run has the status {trace.status!r}")
            samples.require_draws(trace)


@rule("durability.failed-writes", "Let write errors escape, and never harm what is committed.")
def failed_writes(harness: Harness) -> None:
    """Have the system refuse the writes of some of the sink's methods."""
    if harness.is_remote:
        raise NotApplicable("the system cannot be made to refuse writes to a remote target")
    for during in (["append"], ["commit"], ["append", "commit", "finalize"]):
        harness.use_new_location()
        with harness.start_child(tasks.write_while_refused, during) as child:
            raised = child.receive()
        require(raised or len(during) == 1, "every write was refused, but no error was raised")
        with harness.open() as trace:
            committed = STEP if raised else 3 * STEP
            require(trace.draws >= committed, f"after refusals in {during}, it opened as {trace!r}")
            samples.require_draws(trace)


@rule("durability.live-readers", "Let readers in without a lock, and show them only whole commits.")
def live_readers(harness: Harness) -> None:
    """Open a trace again and again while it is being written, and hold it open too."""
    with harness.start_child(tasks.write_until_killed) as child:
        child.receive()
        with harness.open() as held:
            seen = held.draws
            for _ in range(10):
                _await_commit(harness, child)
                with harness.open() as trace:
                    require(trace.draws > seen, f"a reader went from {seen} to {trace.draws} draws")
                    samples.require_draws(trace, last=2 * STEP)
                    seen = trace.draws
            samples.require_draws(held)
        if harness.info.plain_reader and harness.info.plain_readers_see_commits:
            with harness.info.plain_reader(harness.target) as tree:
                lp = tree["sample_stats"]["lp"][1].values
            expected = samples.draws(1, 0, len(lp))["sample_stats"]["lp"]
            require_same(lp, expected, "to the plain reader, 'lp'")
        require(child.process.poll() is None, "the writer died while it was being read")


@rule("durability.one-writer", "Take a lock that dies with its process, or else raise TargetError.")
def one_writer(harness: Harness) -> None:
    """Start a second writer between two commits of the first, which must then finish unharmed.

    The first waits meanwhile. If it kept committing, the two might notice each other by chance.
    """
    if harness.is_remote:
        raise NotApplicable("object stores have no locks")
    with harness.start_child(tasks.write_with_a_pause) as child:
        require((first := child.receive()) == "paused", f"the first writer failed: {first}")
        try:
            harness.writer(samples.schema(1, 1, 1), overwrite=True).finalize()
        except tracekit.TargetError:
            pass
        except tracekit.SinkError as error:
            raise RuleFailed(f"a second writer did not get a TargetError, but: {error}") from error
        else:
            raise RuleFailed("a second writer replaced a trace that was being written")
        child.send("go on")
        error_of_first = child.receive()
    require(not error_of_first, f"a second writer was refused too late: {error_of_first}")
    samples.require_trace(harness, "complete", 2 * STEP)


@rule("durability.damage", "In `read`, raise for a bad or missing chunk.", needs="detects_damage")
def damage(harness: Harness) -> None:
    """Damage a committed draw, and then append beside it, and resume."""
    # Even a compressor stores random bits as they are, so that they can be found.
    values = np.random.default_rng(0).integers(0, 2**63, (3 * STEP, WIDTH)) * 2
    variables = [tracekit.Variable("x", (WIDTH,), values.dtype)]
    schema = tracekit.Schema(chains=1, draws=len(values), variables=variables)

    def require_error_or_exact(after: str, opened: tracekit.Trace) -> None:
        with opened as trace, contextlib.suppress(tracekit.FormatError):
            require(trace.draws >= STEP, f"after {after}, it opened as {trace!r}")
            found = trace.posterior["x"].values[0]
            require_same(found, values[: trace.draws], f"after {after}, 'x'")

    def open_checked() -> tracekit.Trace:
        return tracekit.open(harness.location, harness.info, harness.storage_options)

    for delete in (False, True) if harness.info.file_per_shard else (False,):
        harness.use_new_location()
        with contextlib.suppress(tracekit.FormatError), harness.writer(schema) as writer:
            writer.append(posterior={"x": values[:STEP]}, chain=0)
            writer.flush()
            _damage(harness, values[1].tobytes()[:_PATTERN_BYTES], delete=delete)
            require_error_or_exact("damage", harness.open())
            writer.append(posterior={"x": values[STEP : 2 * STEP]}, chain=0)
        # A sink cannot tell a lost shard from a new one, so after a write tracekit's check counts.
        require_error_or_exact("damage and an append", open_checked())
        with contextlib.suppress(tracekit.FormatError), harness.writer(schema, resume=True) as new:
            new.append(posterior={"x": values[new.chain_draws[0] :]}, chain=0)
        require_error_or_exact("damage and a resume", open_checked())


@rule("durability.takeover", "Check for a new writer before each write.", needs="detects_takeover")
def takeover(harness: Harness) -> None:
    """Move a trace away while it is being written, and have another writer take its place."""
    path, schema = Path(harness.location), samples.schema(2, 2 * STEP)
    with contextlib.suppress(tracekit.SinkError):
        with harness.writer(schema) as first:
            first.append(**samples.draws(0, 100, 100 + STEP))
            first.flush()
            if not harness.is_remote:
                for each in path.parent.glob(f"{path.name}*"):  # a lock may lie beside it
                    each.rename(each.with_name(f"moved-{each.name}"))
            with harness.writer(schema, overwrite=True) as second:
                for chain in (0, 1):
                    second.append(**samples.draws(chain, 0, 2 * STEP))
            # This goes to a new shard. tracekit would check one that it had to rewrite.
            first.append(**samples.draws(1, 200, 200 + STEP))
        raise RuleFailed("a writer reported success after another had taken its target over")
    samples.require_trace(harness, "complete", 2 * STEP, 2 * STEP)


def _await_commit(harness: Harness, writer: Child) -> None:
    """Wait until one open reader sees a new commit of this writer's."""
    with harness.open_sink(writable=False) as reader:
        first, deadline = reader.manifest(), time.monotonic() + _COMMIT_TIMEOUT
        while reader.manifest() == first:
            require(writer.process.poll() is None, "the writing process has ended")
            require(time.monotonic() < deadline, f"a reader saw no commit for {_COMMIT_TIMEOUT} s")


def _damage(harness: Harness, pattern: bytes, *, delete: bool) -> None:
    """Change a bit of each stored copy of `pattern`, or delete the files that hold one."""
    fs, root = fsspec.core.url_to_fs(harness.location, **harness.storage_options)
    fs.invalidate_cache()
    # A sink may keep files beside the target, under names that begin with the target's.
    paths = [path for path in fs.find(root.rpartition("/")[0]) if path.startswith(root)]
    holding = {path: data for path in paths if pattern in (data := fs.cat_file(path))}
    if not holding:
        raise NotApplicable("the sink encodes its draws, so the suite cannot find one to damage")
    for path, data in holding.items():
        if delete:
            fs.rm_file(path)
        else:
            fs.pipe_file(path, data.replace(pattern, bytes([pattern[0] ^ 1]) + pattern[1:]))
