"""Dask still has its private API. If a test fails, update tracekit/executors/dask_private.py."""

from tracekit.executors import dask_private


def test_the_scheduler_gives_each_workers_status(client):
    assert dask_private.is_connected(client)
    assert dask_private.worker_statuses(client) == dict.fromkeys(client.nthreads(), "running")


def test_a_result_is_fetched_in_the_background(client):
    future = client.submit(abs, -3)
    assert dask_private.fetch_in_background(client, future).result(timeout=120) == 3


def test_a_worker_knows_its_number_of_threads(client):
    counts = client.run(lambda dask_worker: dask_private.thread_count(dask_worker))
    assert counts == client.nthreads()
