"""Every use of Dask's private API. tests/cluster/test_dask_private.py fails if any of it moves."""

import asyncio
import concurrent.futures
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client, Future, Worker

_SCHEDULER_TIMEOUT = 120  # seconds


def is_connected(client: "Client") -> bool:
    """Return whether the client still has a connection to its scheduler."""
    return client.scheduler is not None


def worker_statuses(client: "Client") -> dict[str, str]:
    """Return each worker's status, such as "running" or "paused", by its address.

    `Client.scheduler_info` will not do, because it hides a failure behind old values.
    """
    info = client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=_SCHEDULER_TIMEOUT)
    return {address: worker["status"] for address, worker in info["workers"].items()}


def fetch_in_background(client: "Client", future: "Future") -> concurrent.futures.Future[object]:
    """Start to fetch a task's result. `Future.result` waits for ever if the worker is lost."""
    gathering = client.gather(future, asynchronous=True)
    return asyncio.run_coroutine_threadsafe(gathering, client.loop.asyncio_loop)


def thread_count(worker: "Worker") -> int:
    """Return how many threads a worker was started with."""
    return int(worker.state.nthreads)
