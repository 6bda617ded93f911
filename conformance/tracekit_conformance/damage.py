"""Rules for damage to a sink's files: it must be an error, and never a value."""

import contextlib
import json
from collections.abc import Iterator

from tracekit import ArraySpec, Region
from tracekit_conformance import samples
from tracekit_conformance.driver import ModelledSink, partly_written
from tracekit_conformance.harness import Harness, NotChecked
from tracekit_conformance.model import Commit
from tracekit_conformance.rules import require, require_same, rule
from tracekit_conformance.targets import stored_files

_PATTERN_BYTES = 32  # enough to find one draw among a sink's files


@rule("durability.lost-files", "In `read`, raise for a chunk that is missing or cut short.")
def lost_files(harness: Harness) -> None:
    """A file that is missing or cut short never reads as a wrong value.

    Remove each of a trace's files in turn, and cut each to half its length.
    """
    with contextlib.closing(ModelledSink(harness, compact=True)) as model:
        model.create()
        model.append(0, 5)
        model.save_state()
        model.commit(final=True)
    files = stored_files(harness)
    if not (stored := files.read_all()):
        raise NotChecked("the sink has no files at its target")
    for name, data in stored.items():
        files.write(name, data[: len(data) // 2])
        _require_error_or_exact(harness, model.committed, f"with TARGET{name} cut short")
        files.remove(name)
        _require_error_or_exact(harness, model.committed, f"without TARGET{name}")
        files.write(name, data)


@rule("durability.bad-manifest", "Let the error of `Manifest.from_json` escape from `manifest`.")
def bad_manifest(harness: Harness) -> None:
    """A trace with a damaged manifest is not taken for no trace.

    Damage the last manifest. With no manifest, a new run would clear the trace.
    """
    with partly_written(harness) as model:
        model.append(0, 1)
        model.commit(final=True)
    assert model.committed.manifest is not None
    text = model.committed.manifest.to_json()

    def require_noticed(damage: str) -> None:
        is_missing = False
        with contextlib.suppress(Exception), harness.open_sink(writable=False) as reader:
            is_missing = reader.manifest() is None
        require(not is_missing, f"a trace whose manifest {damage} was taken for no trace")

    holding = _change_a_bit(harness, json.loads(text)["checksums"].encode(), "the manifest")
    require_noticed("had a changed bit")
    for name, data in holding.items():
        if len(data) < 2 * len(text):  # A file with draws in it may be cut to before any commit.
            harness.files.write(name, data[: len(data) // 2])
    require_noticed("was cut short")


@rule(
    "durability.damage",
    "Check a chunk's checksum in `read`, and in `append` before you write it again.",
    needs="detects_damage",
)
def damage(harness: Harness) -> None:
    """A draw with changed bytes never reads as a wrong value, even after an append beside it.

    Change a bit of a committed draw. Then append beside it, resume, and extend the run.
    """
    with contextlib.closing(ModelledSink(harness)) as model:
        model.create()
        model.append(0, 2)
        model.append(1, 2)
        model.commit(final=True)
        model.close()
        pattern = model.values["posterior/x"][0, 1].tobytes()[:_PATTERN_BYTES]
        _change_a_bit(harness, pattern, "a draw")
        _require_error_or_exact(harness, model.committed, "after a bit was changed")
        for draws in (10, 20):
            with contextlib.suppress(Exception):  # The sink may refuse to build on the damage.
                model.reopen(draws)
                model.append(0, 1)
                model.commit()
            _require_error_or_exact(harness, model.committed, "after damage and an append")


def _require_error_or_exact(harness: Harness, commit: Commit, when: str) -> None:
    """Fail if a reader that finds this commit is given a wrong value."""
    with contextlib.ExitStack() as stack:
        try:
            reader = stack.enter_context(harness.open_sink(writable=False))
            if reader.manifest() != commit.manifest:
                return  # A file that was cut short can be one of an earlier commit.
        except Exception:
            return
        for array, region in _regions_to_read(commit):
            try:
                found = reader.read(array, region)
            except Exception:  # Any error is right.
                continue
            what = f"{when}, {samples.describe(array, region)}"
            require_same(found, commit.values[array.path][region], what)


def _regions_to_read(commit: Commit) -> Iterator[tuple[ArraySpec, Region]]:
    """Yield all that is committed, and then a single value of the draw that `damage` changes."""
    yield from (regions := list(commit.regions()))
    x = next(array for array, _ in regions if array.name == "x")
    yield x, (slice(0, 1), slice(1, 2), slice(0, 1))


def _change_a_bit(harness: Harness, pattern: bytes, what: str) -> dict[str, bytes]:
    """Change a bit of each stored copy of some bytes. Return those files as they were."""
    files = stored_files(harness)
    holding = {name: data for name, data in files.read_all().items() if pattern in data}
    if not holding:
        raise NotChecked(f"the sink encodes {what}, so the suite cannot find where to damage it")
    for name, data in holding.items():
        files.write(name, data.replace(pattern, bytes([pattern[0] ^ 1]) + pattern[1:]))
    return holding
