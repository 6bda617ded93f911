"""What the rules run in a child process: to measure it, to kill it, or to deny it writes."""

import itertools
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

import tracekit
from tracekit_conformance import samples
from tracekit_conformance.harness import Harness, report
from tracekit_conformance.samples import STEP

BUDGET_MIB = 16
MEASURED_WIDTH = 25_000
SHARD_MIB = 32


def measure(harness: Harness, count: int) -> None:
    """Write, open and read a trace. Report the peak RSS after each step, in MiB."""
    for draws in (1, count):  # the first round loads whatever is loaded on first use
        schema = samples.schema(1, draws, MEASURED_WIDTH)
        with harness.open_sink(writable=True) as sink:
            sink.clear()
        with harness.writer(schema, memory_budget=BUDGET_MIB * 2**20) as writer:
            for start in range(0, draws, 2):
                writer.append(**samples.draws(0, start, min(start + 2, draws), MEASURED_WIDTH))
            writer.flush()
            peaks, read = {"written": _peak_mib()}, _proc_field("io", "rchar")
        with harness.open() as trace:
            trace.split_warmup(draws // 2).to_datatree()
            peaks["opened"] = _peak_mib()
            peaks["read_by_opening"] = (_proc_field("io", "rchar") - read) / 2**20
            trace.posterior["x"][:, :, 7].load()
            peaks["series"] = _peak_mib()
    report(peaks)


def measure_append(harness: Harness) -> None:
    """Fill two large shards, in quarters and in halves. Report the rise in peak RSS, in MiB."""
    shape = (1, 1024, SHARD_MIB * 2**20 // (512 * 8))
    with harness.writer(samples.schema(*shape)) as writer:
        writer.append(**samples.draws(0, 0, 1, shape[2]))  # This loads what is loaded on first use.
    with harness.open_sink(writable=True) as sink:
        layout = samples.manifest_of(sink).layout
        (x,) = (array for array in layout.arrays if array.name == "x")
        others = tuple(array for array in layout.arrays if array != x)
        x = replace(x, chunks=(1, 512, shape[2] // 16), shards=(1, 512, shape[2]))
        sink.clear()
        sink.declare(replace(layout, arrays=(*others, x)))
        values = np.random.default_rng(0).random((1, 256, shape[2]))
        before = _peak_mib()
        for start, stop in itertools.pairwise((0, 128, 256, 384, 512, 768, 1024)):
            region = samples.region(x, 0, start, stop)
            sink.append((tracekit.Piece(x, region, values[:, : stop - start]),))
        report(_peak_mib() - before)


def write_until_killed(harness: Harness) -> None:
    """Append and commit again and again, and report the number of draws after each commit."""
    schema = samples.schema(2, 5000 * STEP)
    with harness.open_sink(writable=True) as sink:
        sink.clear()
    with harness.writer(schema, memory_budget="2MiB") as writer:
        for start in range(0, schema.draws, STEP):
            for chain in (0, 1):
                writer.append(**samples.draws(chain, start, start + STEP))
            writer.flush()
            report(start + STEP)
            # It slows down so that it neither finishes nor fills the pipe.
            time.sleep(0.002 if start < 1000 * STEP else 0.1)


def write_with_a_pause(harness: Harness) -> None:
    """Commit once, and finish after the next line of input. Report any error's text, or ""."""
    try:
        with harness.writer(samples.schema(1, 2 * STEP)) as writer:
            writer.append(**samples.draws(0, 0, STEP))
            writer.flush()
            report("paused")
            input()
            writer.append(**samples.draws(0, STEP, 2 * STEP))
    except tracekit.TracekitError as error:
        report(str(error))
    else:
        report("")


def write_while_refused(harness: Harness, during: list[str]) -> None:
    """After one commit, have the system refuse writes in these methods. Report if that raised."""
    usual, refusing = resource.getrlimit(resource.RLIMIT_FSIZE), False

    def around(name: str, method: Callable[..., object], *arguments: object) -> object:
        if refusing and name in during:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
        try:
            return method(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    sink = samples.intercept(harness.info, around)
    try:
        with harness.writer(samples.schema(1, 3 * STEP), sink=sink) as writer:
            for start in range(0, 3 * STEP, STEP):
                writer.append(**samples.draws(0, start, start + STEP))
                writer.flush()
                refusing = True
    except tracekit.SinkError:
        report(True)
    else:
        report(False)


def append_as_guest(harness: Harness, ticket: str, chain: int, count: int) -> None:
    """Append and sync one chain as a guest, and then wait to be killed."""
    with harness.join_as_guest(ticket) as guest:
        for start in range(0, count, STEP):
            samples.append(guest, chain, start, start + STEP)
        guest.sync()
        report("synced")
        sys.stdin.readline()  # closing the sink could make up for a faulty `sync`


def append_until_revoked(harness: Harness) -> None:
    """For each ticket that is sent, join and append wrong draws until that fails."""
    for ticket in sys.stdin:
        with harness.join_as_guest(ticket.strip()) as guest:
            report("joined")
            try:
                for error in range(1, 2000):
                    samples.append(guest, 0, 0, STEP, error)
            except Exception:  # a sink may refuse with any exception
                report("refused")
            else:
                report("never refused")


def _proc_field(file: str, field: str) -> int:
    """Read a number from a file in /proc/self, or return 0 on a system that has none."""
    path = Path("/proc/self", file)
    lines = path.read_text().splitlines() if path.exists() else []
    return next((int(line.split()[1]) for line in lines if line.startswith(field)), 0)


def _peak_mib() -> float:
    """Return the peak RSS. On Linux, getrusage would count the parent's peak too."""
    kibibytes = _proc_field("status", "VmHWM")
    return kibibytes / 1024 if kibibytes else resource.getrusage(resource.RUSAGE_SELF)[2] / 2**20
