"""Peak memory of a run on a Dask cluster on loopback, printed as JSON in MiB.

The client's process holds the scheduler too. Each of `--draws` is a run, on the same workers.

python benchmarks/dask_memory.py outer /tmp/outer.zarr --draws 2,100,1000
"""

import argparse
import contextlib
import json
import logging
import time

import memory
import tracekit
import workloads


@contextlib.contextmanager
def running_cluster(workers=2):
    import dask
    from distributed import Client, LocalCluster

    quiet = {"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "1s"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set(quiet),
        LocalCluster(n_workers=workers, threads_per_worker=1, memory_limit=0, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def measure(client, options, draws):
    client.run(memory.forget_peak)
    memory.forget_peak()
    started = time.monotonic()
    trace = tracekit.sample(
        getattr(workloads, options.workload),
        options.target,
        draws=draws,
        warmup=200,
        chains=options.chains,
        precision="float64",
        storage_options=json.loads(options.storage_options),
        commit_interval=options.commit_interval,
        overwrite=True,
        progress=False,
        client=client,
    )
    figures = {"seconds": time.monotonic() - started, "client": memory.peak()}
    figures["worker"] = max(client.run(memory.peak).values())
    return {"draws": trace.draws, "trace": trace.posterior.nbytes / memory.MIB, **figures}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", help="a model in workloads.py")
    parser.add_argument("target")
    parser.add_argument("--draws", default="2,100,1000")
    parser.add_argument("--chains", type=int, default=4)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--commit-interval", type=float, default=30)
    parser.add_argument("--storage-options", default="null", metavar="JSON")
    options = parser.parse_args()
    with running_cluster(options.workers) as client:
        runs = [measure(client, options, int(draws)) for draws in options.draws.split(",")]
    print(json.dumps(runs))


if __name__ == "__main__":
    main()
