"""Measure the conformance suite: its crash states, the faults it catches, and its false alarms.

python benchmarks/conformance.py states [SINK ...] [--s3]
python benchmarks/conformance.py faults [--runs 3]
python benchmarks/conformance.py overlaps [SINK ...]
python benchmarks/conformance.py false-alarms [SINK ...] [--runs 20]
"""

import argparse
import collections
import contextlib
import os
import shutil
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import tracekit_conformance
from tracekit_conformance.rules import RULES

TESTS = Path(__file__).parents[1] / "tests"
sys.path[:0] = [str(TESTS), str(TESTS / "sinks")]

BUNDLED = ["zarr", "hdf5", "tensorstore"]
CRASH_RULES = ["kills", "power-cuts", "failed-writes", "short-writes"]


@contextlib.contextmanager
def on_s3():
    """Yield the suite's settings for a server on loopback."""
    import s3_server

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with (
        tempfile.TemporaryDirectory() as folder,
        s3_server.running_server(shutil.which("weed"), Path(folder)) as port,
    ):
        s3_server.await_settled(port)
        os.environ["XDG_STATE_HOME"] = folder
        prefix = f"s3://{s3_server.BUCKET}/conformance"
        yield {"prefix": prefix, "storage_options": s3_server.options_for(port)}


def failures(sink, **settings):
    """Run the suite, and return the results of the rules that fail."""
    warnings.simplefilter("ignore")
    results = tracekit_conformance.run(sink, **settings)
    return [result for result in results if result.outcome == "failed"]


def states(arguments):
    """Print how many cases each crash rule tries, and how long the whole suite takes."""
    print("| sink |", " | ".join(CRASH_RULES), "| seconds | failed |")
    with on_s3() if arguments.s3 else contextlib.nullcontext({}) as settings:
        for sink in arguments.sinks or BUNDLED:
            start = time.monotonic()
            results = {r.id: r for r in tracekit_conformance.run(sink, **settings)}
            counts = [f"{results[f'durability.{rule}'].states:,}" for rule in CRASH_RULES]
            failed = [r for r in results.values() if r.outcome == "failed"]
            seconds = f"{time.monotonic() - start:.0f}"
            print(f"| {sink} | {' | '.join(counts)} | {seconds} | {failed or ''} |", flush=True)


def faults(arguments):
    """Print how many faulty sinks the rule that is meant for each catches, in every run."""
    from faulty_sinks import FAULTS, SETTINGS

    missed = [
        sink
        for sink, (rule, _) in FAULTS.items()
        if not all(
            failures(sink, rules=[rule], **SETTINGS.get(rule, {}))
            for _ in range(arguments.runs or 3)
        )
    ]
    print(f"{len(FAULTS) - len(missed)} of {len(FAULTS)} were caught every time. Missed: {missed}")


def overlaps(arguments):
    """Look, for each rule, for a faulty sink that no other rule catches."""
    from faulty_sinks import FAULTS, SETTINGS

    warnings.simplefilter("ignore")
    with_own_fault = set()
    for sink in arguments.sinks or FAULTS:
        rule = FAULTS[sink][0]
        if rule in with_own_fault:
            continue
        others = [other for other in RULES if other != rule]
        results = tracekit_conformance.run(sink, rules=others, **SETTINGS.get(rule, {}))
        also = next((result for result in results if result.outcome == "failed"), None)
        if also is None:
            with_own_fault.add(rule)
        print(sink, rule, f"and {also.id}: {also.message}" if also else "alone", flush=True)
    print("No fault of their own:", *(rule for rule in RULES if rule not in with_own_fault))


def false_alarms(arguments):
    """Run whole suites side by side, twice as many as there are cores, and print what fails."""
    sinks, passed = (arguments.sinks or BUNDLED) * (arguments.runs or 20), collections.Counter()
    workers = 2 * os.cpu_count()
    with ProcessPoolExecutor(workers, get_context("spawn"), max_tasks_per_child=1) as pool:
        for sink, failed in zip(sinks, pool.map(failures, sinks), strict=True):
            passed[sink] += not failed
            print(dict(passed), *failed, flush=True)


if __name__ == "__main__":
    tasks = {
        task.__name__.replace("_", "-"): task for task in (states, faults, overlaps, false_alarms)
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=tasks)
    parser.add_argument("sinks", nargs="*")
    parser.add_argument("--runs", type=int)
    parser.add_argument("--s3", action="store_true")
    given = parser.parse_args()
    tasks[given.task](given)
