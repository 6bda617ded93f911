"""Each local sink's write speed beside a plain file's, in one run. Prints medians as JSON.

python benchmarks/sinks.py /tmp/scratch
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time

import numpy as np

import tracekit

BLOCK = np.random.default_rng(0).random((20, 90_000))  # draws of `outer`


def plain_file(folder, blocks):
    with open(f"{folder}/plain", "wb", buffering=0) as file:
        for _ in range(blocks):
            file.write(BLOCK.data)
            os.fsync(file.fileno())


def through(sink):
    def write(folder, blocks):
        variables = [tracekit.Variable("x", BLOCK.shape[1:])]
        schema = tracekit.Schema(chains=1, draws=blocks * len(BLOCK), variables=variables)
        with tracekit.TraceWriter(f"{folder}/run", schema, sink, "256MiB") as writer:
            for _ in range(blocks):
                writer.append(posterior={"x": BLOCK}, chain=0)

    return write


def measure(folder, blocks=75, repeats=5):
    writers = {"plain": plain_file, **{s: through(s) for s in ("zarr", "tensorstore", "hdf5")}}
    speeds = {name: [] for name in writers}
    for size in (1, *[blocks] * repeats):  # the first round loads the libraries
        for name, write in writers.items():
            scratch, started = tempfile.mkdtemp(dir=folder), time.perf_counter()
            write(scratch, size)
            speeds[name].append(size * BLOCK.nbytes / 2**20 / (time.perf_counter() - started))
            shutil.rmtree(scratch)
            os.sync()
    medians = {name: statistics.median(found[1:]) for name, found in speeds.items()}
    return {
        n: {"MiB/s": round(m), "ratio": round(m / medians["plain"], 2)} for n, m in medians.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print(json.dumps(measure(options.folder, repeats=options.repeats)))
