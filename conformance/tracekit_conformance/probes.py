"""What the rules run in a process of its own: to measure it, to kill it, or to deny it writes."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import tracekit
from tracekit_conformance import samples
from tracekit_conformance.subject import REPORT, Setup, Subject

BUDGET = 16  # MiB
MEASURED_WIDTH = 25_000
WIDTH = 500
STEP = 7


def measure(subject: Subject, location: str, count: int) -> None:
    for draws in (1, count):  # the first round loads whatever is loaded on first use
        schema = samples.schema(1, draws, MEASURED_WIDTH)
        with subject.writer(
            location, schema, memory_budget=BUDGET * 2**20, overwrite=True
        ) as writer:
            for start in range(0, draws, 2):
                writer.append(**samples.draws(0, start, min(start + 2, draws), MEASURED_WIDTH))
            writer.flush()
            peaks, read = {"written": _peak()}, _bytes_read()
        with subject.open(location) as trace:
            trace.split_warmup(draws // 2).to_datatree()
            peaks |= {"opened": _peak(), "read_by_opening": (_bytes_read() - read) / 2**20}
            trace.posterior["x"][:, :, 7].load()
            peaks["series"] = _peak()
    _report(peaks)


def write_until_killed(subject: Subject, location: str) -> None:
    schema = samples.schema(2, 5000 * STEP, WIDTH)
    with subject.writer(location, schema, memory_budget="2MiB", overwrite=True) as writer:
        for start in range(0, schema.draws, STEP):
            for chain in (0, 1):
                writer.append(**samples.draws(chain, start, start + STEP, WIDTH))
            writer.flush()
            _report(start + STEP)
            time.sleep(0.002 if start < 1000 * STEP else 0.1)  # never to finish, nor fill the pipe


def write_while_refused(subject: Subject, location: str, during: list[str]) -> None:
    """Reports whether the producer heard of an error."""
    usual, refusing = resource.getrlimit(resource.RLIMIT_FSIZE), False

    def around(name: str, method: Any, *arguments: Any) -> Any:
        if refusing and name in during:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
        try:
            return method(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    sink = samples.intercepted(subject.info, around)
    try:
        with subject.writer(location, samples.schema(1, 3 * STEP, WIDTH), sink=sink) as writer:
            for start in range(0, 3 * STEP, STEP):
                writer.append(**samples.draws(0, start, start + STEP, WIDTH))
                writer.flush()
                refusing = True
    except tracekit.SinkError:
        _report(True)
    else:
        _report(False)


def append_as_guest(subject: Subject, location: str, ticket: str, chain: int, count: int) -> None:
    sink: Any = subject.info.open(subject.target(location), False)
    sink.join(ticket)
    for start in range(0, count, STEP):
        samples.append(sink, chain, start, start + STEP, WIDTH)
    sink.sync()
    _report("synced")
    sys.stdin.readline()  # to be killed, so that closing cannot make up for anything


def haunt(subject: Subject, location: str) -> None:
    """For each ticket that it is told, append wrong draws until that fails."""
    for ticket in sys.stdin:
        sink: Any = subject.info.open(subject.target(location), False)
        sink.join(ticket.strip())
        _report("joined")
        try:
            for error in range(1, 2000):
                samples.append(sink, 0, 0, STEP, WIDTH, error)
        except Exception:
            _report("refused")
        else:
            _report("never refused")
        sink.close()


def _report(value: Any) -> None:
    print(f"\n{REPORT}{json.dumps(value)}", flush=True)


def _from_proc(file: str, field: str) -> int | None:
    path = Path("/proc/self", file)
    lines = path.read_text().splitlines() if path.exists() else []
    return next((int(line.split()[1]) for line in lines if line.startswith(field)), None)


def _peak() -> float:
    """On Linux getrusage would count the parent's peak too. Elsewhere it is in bytes."""
    kibibytes = _from_proc("status", "VmHWM")
    return kibibytes / 1024 if kibibytes else resource.getrusage(resource.RUSAGE_SELF)[2] / 2**20


def _bytes_read() -> int:
    return _from_proc("io", "rchar") or 0


if __name__ == "__main__":
    order = json.loads(sys.stdin.readline())
    globals()[order.pop("task")](Subject(Setup(**order.pop("setup"))), **order)
