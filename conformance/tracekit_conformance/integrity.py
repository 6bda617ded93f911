"""Integrity: damage that is followed by an append, and a target that another writer takes over."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

import tracekit
from tracekit_conformance import samples
from tracekit_conformance.probes import STEP, WIDTH
from tracekit_conformance.rules import Broken, NotApplicable, require, require_same, rule
from tracekit_conformance.subject import Subject

_PATTERN_BYTES = 32


@rule("durability.damage", "Check a checksum in `read`, and raise for a chunk that is missing.")
def damage(subject: Subject) -> None:
    if not subject.info.detects_damage:
        raise NotApplicable("the sink does not claim detects_damage")
    # Random bits, which even a compressor stores as they are, so that they can be found.
    values = np.random.default_rng(0).integers(0, 2**63, (3 * STEP, WIDTH)) * 2
    variables = [tracekit.Variable("x", (WIDTH,), values.dtype)]
    schema = tracekit.Schema(chains=1, draws=len(values), variables=variables)
    for delete in (False, True) if subject.info.file_per_shard else (False,):
        location = subject.new_location()
        with contextlib.suppress(tracekit.FormatError), subject.writer(location, schema) as writer:
            writer.append(posterior={"x": values[:STEP]}, chain=0)
            writer.flush()
            _damage(subject, location, values[1].tobytes()[:_PATTERN_BYTES], delete=delete)
            writer.append(posterior={"x": values[STEP : 2 * STEP]}, chain=0)
        _require_error_or(subject, location, values, "an append")
        with (
            contextlib.suppress(tracekit.FormatError),
            subject.writer(location, schema, resume=True) as writer,
        ):
            writer.append(posterior={"x": values[writer.chain_draws[0] :]}, chain=0)
        _require_error_or(subject, location, values, "a resume")


@rule("durability.takeover", "Before each write, check that the target is still this writer's.")
def takeover(subject: Subject) -> None:
    if not subject.info.detects_takeover:
        raise NotApplicable("the sink does not claim detects_takeover")
    location, schema = subject.new_location(), samples.schema(1, 2 * STEP, WIDTH)
    try:
        with subject.writer(location, schema) as first:
            first.append(**samples.draws(0, 100, 100 + STEP, WIDTH))
            first.flush()
            if not subject.remote:  # with whatever lies beside it, such as its lock
                for path in Path(location).parent.glob(f"{Path(location).name}*"):
                    path.rename(path.with_name(f"moved-{path.name}"))
            with subject.writer(location, schema, overwrite=True) as second:
                second.append(**samples.draws(0, 0, 2 * STEP, WIDTH))
            first.append(**samples.draws(0, 200, 200 + STEP, WIDTH))
    except tracekit.SinkError:
        pass
    else:
        raise Broken("a writer reported success after another had taken its target over")
    with subject.open(location) as trace:
        require(trace.status == "complete", f"the second writer's trace opened as {trace!r}")
        samples.require_draws(trace, WIDTH)


def _damage(subject: Subject, location: str, pattern: bytes, *, delete: bool) -> None:
    """Change a bit of each stored copy of `pattern`, or delete the files that hold one."""
    fs, root = fsspec.core.url_to_fs(location, **subject.setup.storage_options)
    holding = [(path, content) for path, content in _files(fs, root) if pattern in content]
    if not holding:
        raise NotApplicable("the sink encodes its draws, so the suite cannot find one to damage")
    for path, content in holding:
        damaged = content.replace(pattern, bytes([pattern[0] ^ 1]) + pattern[1:])
        if delete:
            fs.rm_file(path)
        else:
            fs.pipe_file(path, damaged)


def _files(fs: Any, root: str) -> Iterator[tuple[str, bytes]]:
    """Yield the files at or under `root`, and those beside it whose names begin with its name."""
    fs.invalidate_cache()
    for path in fs.find(root.rpartition("/")[0]):
        if path.startswith(root):
            yield path, fs.cat_file(path)


def _require_error_or(subject: Subject, location: str, values: Any, after: str) -> None:
    with subject.open(location) as trace, contextlib.suppress(tracekit.FormatError):
        require(trace.draws >= STEP, f"after damage and {after}, it opened as {trace!r}")
        found = trace.posterior["x"].values[0]
        require_same(found, values[: trace.draws], f"after damage and {after}, 'x'")
