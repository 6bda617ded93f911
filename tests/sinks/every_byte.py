"""Change each byte of a small trace in turn, and see what `tracekit.open` then gives.

The tests try a sample. For all of them: PYTHONPATH=tests python tests/sinks/every_byte.py SINK
"""

import collections
import json
import os
import random
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import tracekit
from bare_sink import EVERY_SINK

MAX_BYTES = 100_000
"""In a larger trace, only this share of the zeros is tried: they are nearly all unused room."""
SHARE_OF_ZEROS = 0.05
SECONDS_FOR_ONE = 20


def make(target, sink):
    variables = [
        tracekit.Variable("x", 2, dims="town"),
        tracekit.Variable("y", value=[1.5, 2.5], dims="town"),
    ]
    coords, attrs = {"town": ["Oslo", "Bergen"]}, {"year": 2024}
    plan = tracekit.Schema(chains=2, draws=4, variables=variables, coords=coords, attrs=attrs)
    with tracekit.TraceWriter(target, plan, sink, lockstep=True) as writer:
        writer.append(posterior={"x": np.random.default_rng(0).random((2, 4, 2))})


def contents(target, sink):
    """Return all that a user can see, by name."""
    with tracekit.open(target, sink) as trace:
        found = {"run": (trace.status, trace.chain_draws, trace.settings), **trace.attrs}
        for group in ("posterior", "observed_data"):
            found |= {(group, key): value for key, value in trace[group].attrs.items()}
            for name, variable in trace[group].variables.items():
                found[group, name] = variable.dims, variable.values.tolist()
    return found


def outcome(target, sink, expected):
    """A changed name looks like something that another program added, so extra names are fine."""
    try:
        found = contents(target, sink)
    except tracekit.TracekitError:
        return "error"
    except Exception as error:
        return f"raw {type(error).__name__}: {error}"[:100]
    wrong = [name for name in expected if found.get(name) != expected[name]]
    return f"wrong {wrong}" if wrong else "stored value"


def try_bytes(places, target, sink, expected, report):
    for path, at in places:
        with open(path, "r+b", buffering=0) as file:
            (byte,) = os.pread(file.fileno(), 1, at)
            # A low bit turns a digit into a digit, and a letter into a letter.
            os.pwrite(file.fileno(), bytes([byte ^ (1 if at % 4 else 1 << at // 4 % 8)]), at)
            signal.alarm(SECONDS_FOR_ONE)
            print(outcome(target, sink, expected).replace("\n", " "), file=report, flush=True)
            os.pwrite(file.fileno(), bytes([byte]), at)


def in_child(function, *arguments):
    """Return the lines that a function reports. A C library may crash or hang on damage."""
    ours, theirs = os.pipe()
    if (child := os.fork()) == 0:
        with open(theirs, "w") as report:
            function(*arguments, report)
        os._exit(0)
    os.close(theirs)
    with open(ours) as lines:
        found = lines.read().splitlines()
    return found, os.waitpid(child, 0)[1]


def sweep(name, sample=None):
    """Return how often each outcome came up. Run it before the process has started any thread."""
    sink, ending = EVERY_SINK[name]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        target, chance = Path(folder, "run" + ending), random.Random(0)
        in_child(lambda _: make(target, sink))
        files = {p: p.read_bytes() for p in sorted([target, *target.rglob("*")]) if p.is_file()}
        is_large = sum(map(len, files.values())) > MAX_BYTES
        places = [
            (path, at)
            for path, data in files.items()
            for at, byte in enumerate(data)
            if byte or not is_large or chance.random() < SHARE_OF_ZEROS
        ]
        places = chance.sample(places, sample) if sample else places

        def work(report):
            try_bytes(places, target, sink, contents(target, sink), report)

        outcomes = collections.Counter()
        while places:
            lines, status = in_child(work)
            outcomes.update(lines)
            if status:
                outcomes["hang" if status == signal.SIGALRM else f"crash {status}"] += 1
                path, _ = places[len(lines)]
                path.write_bytes(files[path])
            places = places[len(lines) + bool(status) :]
    return {"bytes": sum(map(len, files.values())), **outcomes}


if __name__ == "__main__":
    print(json.dumps(sweep(sys.argv[1], *map(int, sys.argv[2:]))))
