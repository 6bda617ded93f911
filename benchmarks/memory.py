"""Peak memory of one workload, printed as JSON in MiB. Each figure needs a process of its own.

python benchmarks/memory.py outer /tmp/outer.zarr --draws 1000
"""

import argparse
import dataclasses
import json
import os
import resource
import time
from pathlib import Path

import numpy as np

import tracekit

MIB = 2**20
STATUS = Path("/proc/self/status")
ON_LINUX = STATUS.exists()


def _status(field):
    line = next(line for line in STATUS.read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def peak():
    """Peak RSS. On Linux getrusage would include the parent's, from before the exec."""
    return _status("VmHWM") if ON_LINUX else resource.getrusage(resource.RUSAGE_SELF)[2] / MIB


def forget_peak():
    if ON_LINUX:
        Path("/proc/self/clear_refs").write_text("5")


class Stretches:
    """The peak of each stretch of a run, which compilation's earlier peak would otherwise hide."""

    def __init__(self):
        self.overall = 0.0
        self.starts = []
        self.peaks = []

    def __enter__(self):
        self.overall = max(self.overall, peak())
        forget_peak()
        self.starts.append(peak())

    def __exit__(self, *exception):
        self.peaks.append(peak())


class Paced:
    """A sink that is no faster than `rate` MiB/s, or with `discard`, that drops every draw."""

    def __init__(self, sink, rate, discard):
        self._sink, self._rate, self._discard = sink, rate, discard

    def __getattr__(self, name):
        return getattr(self._sink, name)

    def append(self, block):
        due = time.monotonic() + sum(p.values.nbytes for p in block) / MIB / self._rate
        self._sink.append(tuple(p for p in block if p.array.role != "draws" or not self._discard))
        time.sleep(max(due - time.monotonic(), 0))


def paced_sink(options):
    info = tracekit.sinks()[options.sink].info
    return dataclasses.replace(
        info, open=lambda *args: Paced(info.open(*args), options.throttle, options.discard)
    )


def feed_writer(options, stretches):
    """Draws of 1 MB, as fast as they can be copied."""
    block = np.random.default_rng(0).random((10, 125_000))
    variables = [tracekit.Variable("x", block.shape[1:])]
    schema = tracekit.Schema(chains=options.chains, draws=options.draws, variables=variables)
    sink = paced_sink(options)
    writer = tracekit.TraceWriter(options.target, schema, sink, options.budget, overwrite=True)
    with stretches, writer:
        for first in range(0, options.draws, len(block)):
            for chain in range(options.chains):
                writer.append(posterior={"x": block[: options.draws - first]}, chain=chain)
    return writer.finalize(), {}


def sample_model(options, stretches):
    import jax

    import workloads
    from tracekit.run.checkpoints import CheckpointManager
    from tracekit.run.loop import BlockLoop, ChainThread

    device_peaks, seconds, saving, closing = [], [], [], []
    run_chains, pace = BlockLoop.advance_batches, ChainThread.resize_blocks

    def measured(*arguments):
        device_peaks.append(0)
        with stretches:
            timed(run_chains, seconds)(*arguments)

    def looking_at_device(*arguments):
        pace(*arguments)
        device_peaks[-1] = max(device_peaks[-1], sum(a.nbytes for a in jax.live_arrays()) / MIB)

    BlockLoop.advance_batches, ChainThread.resize_blocks = measured, looking_at_device
    BlockLoop._save_states = timed(BlockLoop._save_states, saving)
    CheckpointManager._save_probes = timed(CheckpointManager._save_probes, saving)
    CheckpointManager.close = timed(CheckpointManager.close, closing)
    for batch in range(options.batches):
        trace = tracekit.sample(
            getattr(workloads, options.workload),
            options.target,
            model_kwargs=getattr(workloads, f"{options.workload}_data", dict)(),
            draws=options.draws * (batch + 1),
            warmup=options.warmup,
            chains=options.chains,
            chain_method=options.chain_method,
            adaptation=options.adaptation,
            max_tree_depth=options.max_tree_depth,
            memory_budget=options.budget,
            precision="float64",
            sink=paced_sink(options),
            overwrite=batch == 0,
            resume=batch > 0,
            commit_interval=options.commit_interval,
            progress=False,
        )
    times = {
        "sampling_seconds": sum(seconds),
        "closing_seconds": sum(closing),
        "checkpoint_seconds": sum(saving),
    }
    return trace, {"device_by_chain": device_peaks, **times}


def timed(function, seconds):
    def call(*arguments, **options):
        started = time.monotonic()
        function(*arguments, **options)
        seconds.append(time.monotonic() - started)

    return call


def sample_in_memory(options):
    """The same work with NumPyro alone."""
    import jax
    import numpyro
    from numpyro.infer import MCMC, NUTS

    import workloads

    numpyro.enable_x64()
    sizes = {
        "num_warmup": options.warmup,
        "num_samples": options.draws,
        "num_chains": options.chains,
    }
    kernel = NUTS(getattr(workloads, options.workload))
    mcmc = MCMC(kernel, **sizes, chain_method="sequential", progress_bar=False)
    mcmc.run(jax.random.key(0))
    jax.block_until_ready(mcmc.get_samples(group_by_chain=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", help="`writer`, or a model in workloads.py")
    parser.add_argument("target")
    parser.add_argument("--sink", default="zarr")
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--batches", type=int, default=1, help="extend the run by --draws so often")
    parser.add_argument("--warmup", type=int, default=200)
    parser.add_argument("--chains", type=int, default=4)
    parser.add_argument(
        "--chain-method", default="auto", help="`sequential` gives figures by chain"
    )
    parser.add_argument("--adaptation", default="auto")
    parser.add_argument("--max-tree-depth", type=int, default=10)
    parser.add_argument("--commit-interval", type=float, default=30)
    parser.add_argument("--budget", default="256MiB")
    parser.add_argument("--throttle", type=float, default=float("inf"), metavar="MIB_PER_S")
    parser.add_argument("--discard", action="store_true", help="store no draws")
    parser.add_argument("--numpyro", action="store_true", help="run NumPyro's MCMC instead")
    parser.add_argument(
        "--one-core",
        action="store_true",
        help="on more, a race between XLA's compiler threads moves the peak by several percent",
    )
    options = parser.parse_args()
    if options.one_core and ON_LINUX:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[os.getpid() % len(cores)]])
    if options.numpyro:
        sample_in_memory(options)
        print(json.dumps({"peak": peak()}))
        return
    stretches = Stretches()
    workload = feed_writer if options.workload == "writer" else sample_model
    trace, figures = workload(options, stretches)
    figures |= {
        "status": trace.status,
        "draws": trace.draws,
        "trace": trace.posterior.nbytes / MIB,
        "peak": max(stretches.overall, peak()),
        "at_start": stretches.starts[0],
        "peak_by_chain": stretches.peaks,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
